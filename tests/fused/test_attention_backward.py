"""The gradients of fused attention against the float64 reference, on every target."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastattn
from fastattn import reference

from attention_cases import (
    LOWEST,
    Problem,
    column,
    draw_problem,
    draw_ragged_problem,
    heads_first,
    ones,
    operands,
    ragged_operands,
    seeded_arrays,
    spoil,
)
from support import (
    HALF_TYPES,
    KERNEL_TYPES,
    LAYOUTS,
    TOLERANCES,
    assert_close,
    assert_same_bits,
    assert_same_bits_on_any_team,
    guarded,
    normal,
    peak_memory,
    poisoned,
    widen,
)

many, fewer = settings(max_examples=15), settings(max_examples=10)
DENSE = fastattn.attention, fastattn.attention_backward
RAGGED = fastattn.ragged_attention, fastattn.ragged_attention_backward


def gradients(grad, q, k, v, *, form=DENSE, out=None, **options):
    forward, backward = form
    saved = map(guarded, forward(q, k, v, return_lse=True, **options))
    return backward(grad, q, k, v, *saved, out=out, **options)


def run(problem, grad, out=None):
    return gradients(grad, problem.q, problem.k, problem.v, out=out, **problem.options)


def draw_case(arrays, **choices):
    problem = draw_problem(arrays, decoding=arrays.rng.random() < 0.2, tables=(), **choices)
    return problem, arrays.input(*problem.q.shape[:-1], problem.v.shape[-1])


def shifts_from_rounding(problem, grad):
    """What the rounding of a 16-bit `output` adds to dq and dk, through sum(grad * output)."""
    grad, q, k, output = widen(grad, problem.q, problem.k, problem.run()[0])
    group = q.shape[-3] // k.shape[-3]
    keys = np.repeat(k, group, -3)
    scale, softcap = problem.options["scale"], problem.options.get("softcap")
    slope = scale = q.shape[-1] ** -0.5 if scale is None else scale
    if softcap:
        slope = scale * (1 - np.tanh(scale * q @ keys.swapaxes(-1, -2) / softcap) ** 2)
    error = np.sum(grad * (output - problem.exact()[0]), -1, keepdims=True)
    ddots = -error * slope * reference.attention_weights(q, k, **problem.options)
    dk = (ddots.swapaxes(-1, -2) @ q).reshape(*k.shape[:-2], group, *k.shape[-2:]).sum(-3)
    return ddots @ keys, dk


def check(problem, grad, got):
    """The forward error rule, with slack for sums that cancel."""
    arrays = widen(grad, problem.q, problem.k, problem.v)
    dq, dk, dv = reference.attention_backward(*arrays, **problem.options)
    tolerance = 4 * (problem.error_unit() + TOLERANCES[grad.dtype.name])
    if grad.dtype in HALF_TYPES:
        dq_shift, dk_shift = shifts_from_rounding(problem, grad)
        dq, dk = dq + dq_shift, dk + dk_shift
        tolerance = 4 * problem.error_unit() + TOLERANCES[grad.dtype.name]
    for dx, exact in zip(got, (dq, dk, dv), strict=True):
        assert dx.dtype.name == grad.dtype.name
        assert_close(dx, exact, tolerance)


@pytest.mark.parametrize("dtype", KERNEL_TYPES + HALF_TYPES, ids=str)
@many
@given(data=st.data())
def test_against_the_reference(isa, dtype, data):
    arrays = seeded_arrays(data, dtype)
    problem, grad = draw_case(arrays)
    out = tuple(arrays.output(x.shape)[0] for x in (problem.q, problem.k, problem.v))
    assert all(a is b for a, b in zip(run(problem, grad, out), out, strict=True))
    check(problem, grad, out)


@many
@given(data=st.data())
def test_hidden_contents_change_nothing_and_have_no_gradient(isa, data):
    arrays = seeded_arrays(data)
    problem, grad = draw_case(arrays)
    visible, unseen = problem.visible(), problem.unseen()
    k, v = (spoil(arrays.rng, x, unseen) for x in (problem.k, problem.v))
    dq, dk, dv = got = run(replace(problem, k=k, v=v), grad)
    assert not any(dx.any() for dx in (dq[~visible.any(-1)], dk[unseen], dv[unseen]))
    for dx, clean in zip(got, run(problem, grad), strict=True):
        assert np.array_equal(dx, clean)


@pytest.mark.parametrize("name", ["k", "v"])
def test_nan_spares_the_rows_that_do_not_see_it(isa, name):
    q, k, v = operands(queries=70, keys=70)
    arrays = {"grad": ones(2, 4, 70, 5), "q": q, "k": k, "v": v}
    clean, _, _ = gradients(**arrays, causal=True)
    arrays[name][..., 37, :] = np.nan
    dq, _, _ = gradients(**arrays, causal=True)
    assert np.isnan(dq[..., 37:, :]).all()
    assert np.array_equal(dq[..., :37, :], clean[..., :37, :])


@pytest.mark.parametrize("name", ["grad", "q"])
@pytest.mark.parametrize("scale", [0.5, 0.0])
def test_one_nan_reaches_just_the_keys_that_its_row_sees(isa, name, scale):
    """A scale of 0 turns negative queries into -0, which elsewhere marks a hidden pair."""
    grad, q, k, v = normal(np.random.default_rng(0), (4, 1, 16, 8))
    {"grad": grad, "q": q}[name][0, 2, 0] = np.nan
    options = {"causal": True, "scale": scale}
    saved = fastattn.attention(q, k, v, return_lse=True, **options)
    _, dk, _ = fastattn.attention_backward(grad, q, k, v, *saved, **options)
    assert np.isnan(dk[0, :3]).all()
    assert np.isfinite(dk[0, 3:]).all()


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("bias", [LOWEST, -1e9, 1e9])
def test_a_finite_bias_is_only_a_bias(isa, bias, queries):
    grad, q = ones(1, queries, 1) / queries, column([0] * queries)
    _, _, dv = gradients(grad, q, column([0, 0]), column([1, 3]), bias=[[bias, bias]])
    assert_close(dv, column([0.5, 0.5]))


@fewer
@given(data=st.data())
def test_same_bits_for_any_thread_count_and_batch(isa, data):
    problem, grad = draw_case(seeded_arrays(data), batches=[(2,), (3,), (2, 2)])
    assert_same_bits_on_any_team(partial(run, problem, grad))
    whole = run(problem, grad)
    for index in np.ndindex(problem.q.shape[:-3]):
        assert_same_bits(run(problem.entry(index), grad[index]), tuple(dx[index] for dx in whole))


@pytest.mark.parametrize(
    ("queries", "options"),
    [(2531, {"causal": True}), (150, {}), (300, {"window": (1500, 9), "q_offset": "end"})],
)
def test_one_long_head(isa, queries, options):
    rng = np.random.default_rng(0)
    grad, q, k, v = (normal(rng, (2, 1, n, 8)) for n in (queries, queries, 2531, 2531))
    batch = Problem(q, k, v, {"scale": None, **options})
    problem = batch.entry(1)
    alone = run(problem, grad[1])
    check(problem, grad[1], alone)
    assert_same_bits_on_any_team(partial(run, problem, grad[1]))
    assert_same_bits(tuple(dx[1] for dx in run(batch, grad)), alone)


@many
@given(data=st.data())
def test_ragged_sequences_are_as_if_alone(isa, data):
    arrays = seeded_arrays(data)
    problem = draw_ragged_problem(arrays, max_sequences=4, max_queries=200, max_keys=300, tables=())
    q, k, v = problem.q, problem.k, problem.v
    grad = arrays.input(*q.shape[:-1], v.shape[-1])

    call = partial(gradients, grad, q, k, v, form=RAGGED, **problem.split, **problem.options)
    dq, dk, dv = call(out=tuple(arrays.output(x.shape)[0] for x in (q, k, v)))
    assert_same_bits_on_any_team(call)
    for rows, keys, dense in problem.sequences():
        own_grad, got = grad[rows].swapaxes(0, 1), heads_first(dq[rows], dk[keys], dv[keys])
        check(dense, own_grad, got)
        assert_same_bits(run(dense, own_grad), got)


@pytest.mark.parametrize("axis", range(5), ids=["batch", "queries", "keys", "dim", "value_dim"])
def test_empty_axes(axis):
    batch, queries, keys, dim, value_dim = (0 if i == axis else 3 for i in range(5))
    shapes = (queries, value_dim), (queries, dim), (keys, dim), (keys, value_dim)
    grad, *inputs = (ones(batch, 2, *shape) for shape in shapes)
    out = tuple(np.full_like(x, np.nan) for x in inputs)
    problem = Problem(*inputs, {"scale": 1})
    check(problem, grad, run(problem, grad, out))


def dense_arguments(queries=19, keys=23):
    q, k, v = operands(queries=queries, keys=keys)
    output, lse = fastattn.attention(q, k, v, return_lse=True)
    grad = normal(np.random.default_rng(1), output.shape)
    return {"grad": grad, "q": q, "k": k, "v": v, "output": output, "lse": lse}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_does_not_change_the_bits(layout):
    arguments = dense_arguments().values()
    got = fastattn.attention_backward(*map(LAYOUTS[layout], arguments))
    assert_same_bits(got, fastattn.attention_backward(*arguments))


def test_out_may_be_the_inputs():
    arguments = dense_arguments(100, 100)
    expected = fastattn.attention_backward(**arguments)
    out = tuple(arguments[name] for name in "qkv")
    assert_same_bits(fastattn.attention_backward(**arguments, out=out), expected)


def test_memory_is_linear(set_threads):
    set_threads(1)
    x = ones(1, 4096, 4)
    assert peak_memory(lambda: gradients(x, x, x, x, causal=True)) < 4096**2 // 4


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("grad", ones(2, 4, 19, 9), ValueError),
        ("grad", np.ones((2, 4, 19, 5), int), TypeError),
        ("output", ones(2, 4, 18, 5), ValueError),
        ("lse", ones(2, 4, 19, 1), ValueError),
        ("lse", ones(2, 2, 19), ValueError),
        ("lse", None, TypeError),
        ("v", ones(2, 2, 22, 5), ValueError),
        ("kv_lengths", [1, 24], ValueError),
        ("out", ones(2, 4, 19, 9), (TypeError, ValueError)),
        ("out", tuple(operands()[:2]), (TypeError, ValueError)),
        ("out", tuple(operands()[::-1]), ValueError),
        ("out", tuple(operands(np.float64)), TypeError),
    ],
)
def test_bad_arguments(name, value, error):
    out = tuple(poisoned(x.shape) for x in operands())
    with pytest.raises(error, match=rf"\b{name}\b"):
        fastattn.attention_backward(**{**dense_arguments(), "out": out, name: value})
    assert all(np.isnan(dx).all() for dx in out)


def test_gradients_may_not_share_memory():
    x, dx = ones(1, 4, 4), ones(1, 4, 4)
    with pytest.raises(ValueError, match="out"):
        gradients(x, x, x, x, out=(dx, dx, dx))


@pytest.mark.parametrize(
    ("name", "value"), [("grad", ones(18, 4, 5)), ("lse", ones(4, 19)), ("lengths", [4, 16])]
)
def test_bad_ragged_arguments(name, value):
    arguments = dict(zip("qkv", ragged_operands(), strict=True), lengths=[4, 15])
    output, lse = fastattn.ragged_attention(**arguments, return_lse=True)
    arguments |= {"grad": output, "output": output, "lse": lse, name: value}
    with pytest.raises(ValueError, match=rf"\b{name}\b"):
        fastattn.ragged_attention_backward(**arguments)
