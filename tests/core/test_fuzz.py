"""A spoiled call that is still valid gives the right answer. Any other is refused unwritten."""

import itertools

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from fuzz_cases import NO_ARRAYS, assert_clear, spoiled
from fuzz_subjects import SUBJECTS
from support import LAYOUTS, assert_close, guarded, results

ROUNDS = 40


def each(subjects):
    return pytest.mark.parametrize("subject", subjects, ids=lambda subject: subject.name)


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def is_data(value):
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def arrays_in(value):
    if isinstance(value, tuple):
        return [array for item in value for array in arrays_in(item)]
    return [] if value is None else [np.asarray(value)]


def answer(subject, arguments):
    """What an accepted call should give."""
    if subject.oracle is None:
        plain = {n: x.astype(x.dtype.name) for n, x in arguments.items() if is_data(x)}
        return arrays_in(subject.function(**arguments | plain))
    wide = {n: x.astype(np.float64) for n, x in arguments.items() if is_data(x)}
    lengths = arguments.get("lengths")
    if isinstance(lengths, list) and lengths and isinstance(lengths[-1], list):  # a nested LoD
        wide["lengths"] = lengths[-1]
    with np.errstate(all="ignore"):
        return arrays_in(subject.oracle(**arguments | wide))


def call(subject, arguments, outs):
    extra = {"out": outs[0] if len(outs) == 1 else tuple(outs)} if outs else {}
    return arrays_in(subject.function(**arguments, **extra))


def assert_right(subject, arguments, outs=()):
    before = {n: x.copy() for n, x in arguments.items() if isinstance(x, np.ndarray)}
    got = call(subject, arguments, outs)
    for one, other in zip(got, answer(subject, arguments | before), strict=True):
        if is_data(one):
            assert_close(one, other, 2e-3 if one.itemsize == 2 else 1e-4)
        else:
            np.testing.assert_array_equal(one, other.astype(one.dtype))
    assert all(one is out for one, out in zip(got, outs, strict=False))
    return got


def assert_refused(subject, arguments, outs=()):
    targets = [(out, out.tobytes()) for out in outs if isinstance(out, np.ndarray)]
    with pytest.raises((ValueError, TypeError)) as caught:
        call(subject, arguments, outs)
    assert_clear(caught.value, [*arguments, "out"])
    assert all(out.tobytes() == contents for out, contents in targets)


def fresh_outs(subject):
    valid = results(subject.function(**subject.arguments))[: subject.outs]
    return [guarded(np.full_like(x, 7)) for x in valid]


def can_take(out, result):
    return (
        isinstance(out, np.ndarray)
        and (out.shape, out.dtype.char) == (result.shape, result.dtype.char)
        and out.flags.writeable
        and len({np.dot(index, out.strides) for index in np.ndindex(out.shape)}) == out.size
    )


@each(SUBJECTS)
def test_any_layout_is_accepted(subject):
    for layout in LAYOUTS.values():
        moved = {name: layout(x) for name, x in subject.arguments.items() if is_data(x)}
        assert_right(subject, subject.arguments | moved, fresh_outs(subject))


@each(SUBJECTS)
def test_spoiled_arguments(subject):
    outs = fresh_outs(subject)
    for name, valid in subject.arguments.items():
        for value in spoiled(valid):
            arguments = subject.arguments | {name: value}
            if not subject.accepts(name, value):
                assert_refused(subject, arguments)
                assert_refused(subject, arguments, outs)
                continue
            got = assert_right(subject, arguments)
            if outs:
                check = assert_right if all(map(can_take, outs, got)) else assert_refused
                check(subject, arguments, fresh_outs(subject))


@each([subject for subject in SUBJECTS if len(subject.arguments) > 1])
def test_one_spoiled_argument_does_not_hide_another(subject):
    rng, outs = np.random.default_rng(0), fresh_outs(subject)
    choices = {name: spoiled(value) for name, value in subject.arguments.items()}
    for _ in range(ROUNDS):
        one, other = rng.choice(list(choices), 2, replace=False).tolist()
        changes = {one: pick(rng, choices[one]), other: pick(rng, NO_ARRAYS)}
        assert_refused(subject, subject.arguments | changes, outs)


@each([subject for subject in SUBJECTS if subject.outs])
def test_spoiled_outputs(subject):
    for which, valid in enumerate(fresh_outs(subject)):
        overlapping_rows = as_strided(valid.copy(), strides=(4,) * valid.ndim)
        for out in [*spoiled(valid), overlapping_rows]:
            outs = fresh_outs(subject)
            outs[which] = out
            check = assert_right if can_take(out, valid) else assert_refused
            check(subject, subject.arguments, outs)


@each([subject for subject in SUBJECTS if subject.outs])
def test_outputs_that_overlap_inputs(subject):
    rng = np.random.default_rng(0)
    names = [name for name, value in subject.arguments.items() if is_data(value)]
    for _ in range(ROUNDS):
        outs, name, pool = fresh_outs(subject), pick(rng, names), np.zeros(1024, np.float32)

        def place(x, pool=pool):
            start = pick(rng, [0, 0, 1, x.shape[-1], rng.integers(x.size)])
            return pool[start : start + x.size].reshape(x.shape)[:: pick(rng, [1, 1, -1])]

        for which in rng.integers(subject.outs, size=2):
            outs[which] = place(outs[which])
        moved = place(subject.arguments[name])
        moved[...] = subject.arguments[name]
        collide = any(np.shares_memory(*pair) for pair in itertools.combinations(outs, 2))
        check = assert_refused if collide else assert_right
        check(subject, subject.arguments | {name: moved}, outs)
