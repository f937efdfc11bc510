"""Key lists with empty axes, odd layouts and mixed types."""

import itertools

import numpy as np
import pytest

import fastattn
from fastattn import reference
from fastattn.sequence._sums import sequence_sum_backward

from support import LAYOUTS, assert_close, assert_same_bits, normal, widen

pytestmark = pytest.mark.usefixtures("isa")

ROWS = np.array([[2, 0, 0], [-1, -1, -1], [1, -1, 2]])


def both_passes(grad, q, k, v, rows, **options):
    y, lse = fastattn.sparse_attention(q, k, v, rows, return_lse=True, **options)
    return y, *fastattn.sparse_attention_backward(grad, q, k, v, rows, y, lse, **options)


@pytest.mark.parametrize("form", ["table", "index"])
def test_any_axis_may_be_empty(form):
    for queries, keys, heads, key_heads, dim, value_dim, width in itertools.product(
        *[(0, 2)] * 4, *[(0, 1)] * 3
    ):
        if (heads and not key_heads) or (width and not keys):
            continue
        q, grad = np.ones((queries, heads, dim)), np.ones((queries, heads, value_dim))
        k, v = np.ones((keys, key_heads, dim)), np.ones((keys, key_heads, value_dim))
        rows, cut = np.zeros((queries, width), int), {}
        if form == "index":
            rows, cut = rows.ravel(), {"index": np.arange(queries).repeat(width)}
        bias = np.zeros((*rows.shape, heads))
        y, dq, dk, dv, dbias = both_passes(grad, q, k, v, rows, bias=bias, **cut)
        np.testing.assert_array_equal(y, grad * width, strict=True)
        assert dv.sum() == y.sum()
        assert [x.shape for x in (dq, dk, dv, dbias)] == [x.shape for x in (q, k, v, bias)]
        assert not any(x.any() for x in (dq, dk, dbias))

        cut |= {"count": queries} if cut else {}
        given = {"rows": rows, "weights": np.ones((*rows.shape, key_heads)), **cut}
        sums = fastattn.sequence_sum(v, **given)
        np.testing.assert_array_equal(sums, np.full((queries, key_heads, value_dim), width))
        dx, dweights = sequence_sum_backward(sums, v, **given)
        assert dx.sum() == dweights.sum() == sums.sum()


@pytest.mark.parametrize(("heads", "dim"), [(1, 1), (3, 1), (1, 5), (2, 16)])
def test_layouts_change_no_bit(heads, dim):
    rng = np.random.default_rng(0)
    operands = np.broadcast_to(normal(rng, (4, 1, heads, dim)), (4, 3, heads, dim))
    bias = normal(rng, (3, 3, heads))
    expected = both_passes(*operands.copy(), ROWS, bias=bias)
    assert_same_bits(both_passes(*operands, ROWS, bias=bias), expected)
    for layout in LAYOUTS.values():
        assert_same_bits(both_passes(*map(layout, operands), ROWS, bias=layout(bias)), expected)


@pytest.mark.parametrize("step", [(), (1,), (5,), (3, 1), (2, 5), (2, 3, 1), (2, 3, 4)], ids=str)
def test_a_sum_into_a_slice_or_over_its_input(step):
    rng = np.random.default_rng(0)
    for axes, axis in itertools.product(range(len(step) + 1), repeat=2):
        x = normal(rng, (3, *step))
        given = {"rows": ROWS, "weights": normal(rng, (3, 3, *step[:axes]))}
        expected = reference.sequence_sum(*widen(x), **given)
        spaced = np.repeat(x, 2, axis)[(*[slice(None)] * axis, slice(None, None, 2))]
        assert_close(fastattn.sequence_sum(spaced, **given), expected)
        assert_close(fastattn.sequence_sum(x, **given, out=spaced), expected)
        assert_close(fastattn.sequence_sum(x, **given, out=x), expected)


def test_nan_in_the_gaps_of_a_table_is_ignored():
    x, numbers = normal(np.random.default_rng(0), (2, 3, 3, 2))
    spoiled = np.where(ROWS[..., None] < 0, np.nan, numbers)[..., :1].repeat(3, 2)
    clean = np.nan_to_num(spoiled)
    assert_same_bits(*(both_passes(x, x, x, x, ROWS, bias=b) for b in (spoiled, clean)))
    assert_same_bits(*(fastattn.sequence_sum(x, rows=ROWS, weights=w) for w in (spoiled, clean)))


def test_a_float32_bias_gets_a_gradient_beyond_float16():
    zeros, v = np.zeros((3000, 1, 1), np.float16), np.float16([[[0]], [[100]]])
    given = zeros + 1, zeros, zeros[:2], v, [[0, 1]] * len(zeros)
    *_, dv, dbias = both_passes(*given, bias=np.zeros((2, 1), np.float32))
    assert (dv.dtype, dbias.dtype, dbias.tolist()) == ("f2", "f4", [[-75_000], [75_000]])
    assert both_passes(*given, bias=zeros[:2, 0])[-1].dtype == np.float16


def test_a_huge_count_of_empty_rows_costs_nothing():
    assert fastattn.sequence_sum(np.ones((1, 0)), index=[2**40]).shape == (2**40 + 1, 0)
