"""Paddle's operators on ragged batches."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastattn
from fastattn import reference

from support import (
    KERNEL_TYPES,
    Arrays,
    assert_close,
    assert_gradient,
    assert_same_bits,
    assert_same_bits_on_any_team,
    golden,
    guarded,
    normal,
    poisoned,
    sizes,
    widen,
)

pytestmark = pytest.mark.usefixtures("device")

length_lists = st.lists(st.integers(0, 5) | sizes(0, 300), max_size=20)
steps = st.sampled_from([(), (1,), (1, 1), (2, 3)]) | st.tuples(sizes(1, 70))
# Runs of short sequences around some that are long enough to be cut into blocks.
UNEVEN = [3, 0, 20_011, 1, 1, 4096, 4097, 0, 17, 8192, 16_385, 2]


def cuts(lengths):
    """Either way of naming a split."""
    offsets = np.cumsum([0, *lengths])
    return st.sampled_from([{"lengths": lengths}, {"offsets": offsets}])


def every_result(x, grad, **cut):
    y = fastattn.sequence_softmax(x, **cut)
    return y, fastattn.sequence_softmax_backward(grad, y, **cut), fastattn.sequence_sum(x, **cut)


@pytest.mark.parametrize("case", golden("paddle_sequence_softmax"))
def test_softmax_matches_paddle(case):
    lod = [value.tolist() for name, value in sorted(vars(case).items()) if "level" in name]
    assert_close(fastattn.sequence_softmax(case.x, lengths=lod), case.expect_out)
    dx = fastattn.sequence_softmax_backward(case.out_grad, case.expect_out, lengths=lod)
    assert_close(dx, case.expect_x_grad)


@pytest.mark.parametrize("case", golden("paddle_sequence_pad_mask"))
def test_pad_unpad_and_mask_match_paddle(case):
    lengths = case.lengths
    if hasattr(case, "pad_value"):
        limit = None if case.maxlen < 0 else case.maxlen
        padded = fastattn.sequence_pad(
            case.x, lengths=lengths, pad_value=case.pad_value, max_length=limit
        )
        assert_same_bits(padded, case.expect_out)
        assert_same_bits(fastattn.sequence_unpad(case.out_grad, lengths), case.expect_x_grad)
    elif hasattr(case, "x"):
        shape = -1, *case.x.shape[2:]  # Paddle gives a 2-D input's result a trailing axis.
        assert_same_bits(fastattn.sequence_unpad(case.x, lengths), case.expect_out.reshape(shape))
        grad = case.out_grad.reshape(shape)
        dx = fastattn.sequence_pad(grad, lengths=lengths, max_length=case.x.shape[1])
        assert_same_bits(dx, case.expect_x_grad)
    else:
        assert_same_bits(fastattn.sequence_mask(lengths, case.maxlen), case.expect_out != 0)


@pytest.mark.parametrize("dtype", KERNEL_TYPES, ids=str)
@pytest.mark.parametrize(
    "lengths", [[40, 10, 30, 30], [40, 0, 40, 30], [0, 40, 70, 0], [0, 0, 0, 110]], ids=str
)
def test_softmax_and_gradient_of_110_rows(lengths, dtype):
    rng = np.random.default_rng(0)
    x, grad = rng.uniform(0.1, 1, (110, 1)).astype(dtype), normal(rng, (110, 1), dtype)
    y, dx, _ = every_result(x, grad, lengths=[lengths])
    for rows in np.split(np.arange(110), np.cumsum(lengths)[:-1]):
        terms = np.exp(x[rows, 0].astype(np.float64))
        p = terms / terms.sum()
        assert_close(y[rows, 0], p)
        assert_close(dx[rows, 0], (np.diag(p) - np.outer(p, p)) @ grad[rows, 0])


def test_gradient_along_random_directions():
    rng, lengths = np.random.default_rng(0), [40, 0, 1, 69]
    x, grad = rng.standard_normal((2, 110, 3))
    _, dx, _ = every_result(x, grad, lengths=lengths)
    assert_gradient(lambda x: fastattn.sequence_softmax(x, lengths=lengths), x, grad, dx, rng)


@given(st.data(), length_lists, steps)
def test_softmax_and_sum_match_reference(data, lengths, step):
    arrays, cut = Arrays(data), data.draw(cuts(lengths))
    x, grad = arrays.input(sum(lengths), *step), arrays.input(sum(lengths), *step)

    y, _ = arrays.output(x.shape)
    fastattn.sequence_softmax(x, out=y, **cut)
    assert_close(y, reference.sequence_softmax(*widen(x), **cut))

    dx, _ = arrays.output(x.shape)
    fastattn.sequence_softmax_backward(grad, y, out=dx, **cut)
    assert_close(dx, reference.sequence_softmax_backward(*widen(grad, y), **cut))

    sums, _ = arrays.output((len(lengths), *step))
    fastattn.sequence_sum(x, out=sums, **cut)
    assert_close(sums, reference.sequence_sum(*widen(x), **cut))


@pytest.mark.parametrize("dtype", KERNEL_TYPES, ids=str)
@pytest.mark.parametrize(
    ("lengths", "step"),
    [(UNEVEN, ()), (UNEVEN, (3,)), ([5, 9001], (19,)), ([2, 70], (1500,)), ([1, 0, 6] * 1500, ())],
    ids=["flat", "narrow", "wide", "very_wide", "many"],
)
def test_large_batches_match_reference(lengths, step, dtype):
    x, grad = map(guarded, normal(np.random.default_rng(0), (2, sum(lengths), *step), dtype))
    y, dx = poisoned(x.shape, dtype), poisoned(x.shape, dtype)
    fastattn.sequence_softmax(x, lengths=lengths, out=y)
    fastattn.sequence_softmax_backward(grad, y, lengths=lengths, out=dx)
    # A long sequence's weights are all small, so they are compared relative to their size.
    expected = reference.sequence_softmax(*widen(x), lengths=lengths)
    assert_close((y / expected).astype(dtype), np.ones(x.shape))
    expected = reference.sequence_softmax_backward(*widen(grad, y), lengths=lengths)
    assert_close(dx / y, expected / y)
    expected = reference.sequence_sum(*widen(x), lengths=lengths)
    assert_close(fastattn.sequence_sum(x, lengths=lengths), expected)
    assert_same_bits(fastattn.sequence_softmax(x, lengths=lengths, out=x), y)


@pytest.mark.parametrize(
    ("lengths", "step"),
    [([400_003], ()), (UNEVEN * 7, ()), (UNEVEN, (9,)), ([1, 7, 0, 30, 4] * 9000, ())],
    ids=["huge", "uneven", "columns", "short"],
)
def test_same_bits_for_any_thread_count(lengths, step):
    x, grad = normal(np.random.default_rng(0), (2, sum(lengths), *step))
    assert_same_bits_on_any_team(lambda: every_result(x, grad, lengths=np.array(lengths)))


@pytest.mark.parametrize("step", [(), (2,), (8,), (19,)], ids=str)
def test_same_bits_whatever_shares_the_call(step):
    lengths = [*range(36), 130, 20_011, 3, 4097, 1]
    x, grad = normal(np.random.default_rng(0), (2, sum(lengths), *step))
    y, dx, sums = every_result(x, grad, lengths=lengths)
    for b, stop in enumerate(np.cumsum(lengths)):
        rows = slice(stop - lengths[b], stop)
        alone = every_result(x[rows].copy(), grad[rows].copy(), lengths=[lengths[b]])
        assert_same_bits(alone, (y[rows], dx[rows], sums[b : b + 1]))


@pytest.mark.parametrize("dtype", KERNEL_TYPES, ids=str)
@pytest.mark.parametrize("longest", [1, 4, 8, 16, 32, 45])
def test_short_sequences_keep_their_bits_among_longer_ones_and_nan(longest, dtype):
    rng = np.random.default_rng(longest)
    lengths = rng.integers(0, longest + 1, 150)
    lengths[[0, 7, 8, 63, 64, 100]] = [33, longest + 1, 70, 40, 9, 17]
    x = guarded(normal(rng, lengths.sum(), dtype))
    x[::97], x[5::31] = np.nan, -np.inf
    parts = np.split(x, np.cumsum(lengths)[:-1])
    alone = np.concatenate([fastattn.sequence_softmax(p, lengths=[len(p)]) for p in parts])
    for out in (poisoned(x.shape, dtype), x):
        np.testing.assert_array_equal(fastattn.sequence_softmax(x, lengths=lengths, out=out), alone)


def test_each_sequence_has_its_own_maximum():
    x = np.float32([1000, 1000, -1000, -1000])
    assert fastattn.sequence_softmax(x, lengths=[2, 2]).tolist() == [0.5] * 4


def test_large_close_logits():
    y = fastattn.sequence_softmax(np.float32([100000, 100001]), lengths=[2])
    assert y[1] == pytest.approx(0.731059, abs=1e-6)


@pytest.mark.parametrize("dtype", KERNEL_TYPES, ids=str)
@pytest.mark.parametrize("columns", [1, 3])
@pytest.mark.parametrize("length", [2, 37, 20_011])
def test_extreme_logits_follow_the_rules_and_stay_in_their_sequence(length, columns, dtype):
    limits, lengths = np.finfo(dtype), [3, length, 5]
    x = normal(np.random.default_rng(0), (sum(lengths), columns), dtype)
    expected = fastattn.sequence_softmax(x, lengths=lengths)
    rules = [  # The other logits and the last; then the other weights and the last.
        (-np.inf, -np.inf, 0, 0),
        (-np.inf, -1000, 0, 1),
        (-np.inf, limits.min, 0, 1),
        (limits.min, limits.max, 0, 1),
        (np.log(limits.tiny) - 3, 0, 0, 1),
        (0, np.nan, np.nan, np.nan),
        (0, np.inf, np.nan, np.nan),
        (-np.inf, np.nan, np.nan, np.nan),
        (np.nan, 0, np.nan, np.nan),
    ]
    last = 2 + length
    for rule in rules:
        x[3:last, 0], x[last, 0], expected[3:last, 0], expected[last, 0] = rule
        y = fastattn.sequence_softmax(x, lengths=lengths)
        np.testing.assert_array_equal(y, expected, err_msg=str(rule))


def test_nan_stays_in_its_sequence_in_gradients_and_sums():
    x = np.float32([1, 2, np.nan, 4, 5, 6])
    dx = fastattn.sequence_softmax_backward(x, np.full_like(x, 0.5), lengths=[2, 2, 2])
    np.testing.assert_array_equal(dx, [-0.25, 0.25, np.nan, np.nan, -0.25, 0.25])
    np.testing.assert_array_equal(fastattn.sequence_sum(x, lengths=[2, 2, 2]), [3, np.nan, 11])


def test_empty_sequences_are_skipped():
    y, _, sums = every_result(np.ones(2), np.ones(2), offsets=[0, 0, 2, 2])
    assert y.tolist() == [0.5, 0.5]
    assert sums.tolist() == [0, 2, 0]


@pytest.mark.parametrize(("shape", "lengths"), [((0,), []), ((0, 3), [0, 0]), ((4, 0), [1, 3])])
def test_empty_axes(shape, lengths):
    y, dx, sums = every_result(np.ones(shape), np.ones(shape), lengths=lengths)
    assert y.shape == dx.shape == shape
    assert_same_bits(sums, np.zeros((len(lengths), *shape[1:])))


@given(st.data(), st.lists(st.integers(0, 20), max_size=8), steps, st.none() | st.integers(0, 3))
def test_pad_matches_reference_and_unpad_undoes_it(data, lengths, step, spare):
    arrays = Arrays(data)
    x = normal(arrays.rng, (sum(lengths), *step), arrays.dtype)
    options = data.draw(cuts(lengths)) | {
        "pad_value": data.draw(st.sampled_from([0, -1.5, normal(arrays.rng, step, x.dtype)])),
        "max_length": None if spare is None else max(lengths, default=0) + spare,
    }
    padded = fastattn.sequence_pad(arrays.arrange(x), **options)
    assert_same_bits(padded, reference.sequence_pad(x, **options))
    assert_same_bits(fastattn.sequence_unpad(arrays.arrange(padded), lengths), x)
    assert_same_bits(reference.sequence_unpad(padded, lengths), x)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.int32, np.int64])
def test_padding_keeps_integers_exact(dtype):
    top = np.iinfo(dtype).max
    ids = np.array([top, 2, top - 1], dtype)
    padded = fastattn.sequence_pad(ids, lengths=[1, 0, 2], pad_value=7)
    assert_same_bits(padded, np.array([[top, 7], [7, 7], [2, top - 1]], dtype))
    assert_same_bits(fastattn.sequence_unpad(padded, [1, 0, 2]), ids)


def test_padding_a_large_batch():
    rng = np.random.default_rng(0)
    lengths = rng.integers(0, 200, 100)
    x = normal(rng, (lengths.sum(), 40))
    padded = fastattn.sequence_pad(x, lengths=lengths, pad_value=-1)
    assert_same_bits(padded, reference.sequence_pad(x, lengths=lengths, pad_value=-1))
    assert_same_bits(fastattn.sequence_unpad(padded, lengths), x)


@pytest.mark.parametrize("bad", [{"max_length": 2}, {"pad_value": [1, 2, 3]}], ids=str)
def test_pad_refuses_what_does_not_fit(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        fastattn.sequence_pad(np.ones((4, 2)), lengths=[1, 3], **bad)


@pytest.mark.parametrize("lengths", [[1, 4], [1, -1], [1], [1, 1, 1]], ids=str)
def test_unpad_refuses_lengths_that_do_not_fit(lengths):
    with pytest.raises(ValueError, match="lengths"):
        fastattn.sequence_unpad(np.ones((2, 3, 5)), lengths)


@pytest.mark.parametrize(
    ("lengths", "max_length", "expected"),
    [
        ([2, 0, -3], None, [[1, 1], [0, 0], [0, 0]]),
        ([1, 2], -1, [[1, 0], [1, 1]]),
        ([1, 5], 2, [[1, 0], [1, 1]]),
        ([1, 2], 0, [[], []]),
        ([-2], None, [[]]),
        (2, 3, [1, 1, 0]),
        (np.uint8([[1], [2]]), None, [[[1, 0]], [[1, 1]]]),
        ([], None, np.zeros((0, 0))),
    ],
)
def test_mask(lengths, max_length, expected):
    for module in (fastattn, reference):
        assert_same_bits(module.sequence_mask(lengths, max_length), np.array(expected, bool))


def test_mask_refuses_fractional_lengths():
    with pytest.raises(TypeError, match="lengths"):
        fastattn.sequence_mask([1.5])
