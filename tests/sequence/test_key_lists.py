"""Attention and sums over lists of rows."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastattn
from fastattn import reference
from fastattn.sequence._sums import sequence_sum_backward

from support import (
    Arrays,
    assert_close,
    assert_gradient,
    assert_same_bits,
    assert_same_bits_on_any_team,
    guarded,
    normal,
    peak_memory,
    poisoned,
    sizes,
    widen,
)

pytestmark = pytest.mark.usefixtures("isa")

FORMS = ["lengths", "offsets", "index", "table"]
list_lengths = st.lists(st.integers(0, 4) | st.integers(0, 40) | st.just(300), max_size=9)


def edges_in(form, lengths, keys, rng):
    """`rows`, with duplicates, and the arguments that divide them."""
    rows, owners = rng.integers(0, keys, sum(lengths)), np.repeat(np.arange(len(lengths)), lengths)
    if form == "table":
        is_filled = np.arange(max(lengths, default=0) + 1) < np.array(lengths, int)[:, None]
        table = np.full(is_filled.shape, -1, np.int16)
        table[rng.permuted(is_filled, axis=1)] = rows
        return table, {}
    cut = {
        "lengths": lengths,
        "offsets": np.cumsum([0, *lengths]),
        "index": rng.permutation(owners),
    }
    return guarded(rows.astype(rng.choice(["u1", "i4", "i8", "u8"]))), {form: cut[form]}


def both_passes(q, k, v, rows, **options):
    y, lse = fastattn.sparse_attention(q, k, v, rows, return_lse=True, **options)
    gradients = fastattn.sparse_attention_backward(y, q, k, v, rows, y, lse, **options)
    return y, lse, *(x for x in gradients if x is not None)


@settings(max_examples=80)
@given(
    st.data(),
    list_lengths,
    st.sampled_from(FORMS),
    st.sampled_from([(1, 1), (4, 4), (6, 2), (3, 1), (17, 17)]),
    sizes(0, 70),
    sizes(0, 70),
)
def test_attention_matches_reference(data, lengths, form, heads, dim, value_dim):
    arrays, (heads, key_heads) = Arrays(data), heads
    rows, options = edges_in(form, lengths, 11, arrays.rng)
    q, grad = arrays.input(len(lengths), heads, dim), arrays.input(len(lengths), heads, value_dim)
    k, v = arrays.input(11, key_heads, dim), arrays.input(11, key_heads, value_dim)
    full = (*rows.shape, heads)
    shapes = [None, full, (*rows.shape, 1)] + [full[1:], full[2:]] * (form == "table")
    if shape := data.draw(st.sampled_from(shapes)):
        bias = arrays.rng.standard_normal(shape)
        options["bias"] = arrays.arrange(np.where(bias < -1, -np.inf, bias))
    wide = options | ({"bias": options["bias"].astype(float)} if shape else {})

    out, _ = arrays.output(grad.shape)
    y, lse = fastattn.sparse_attention(q, k, v, rows, return_lse=True, out=out, **options)
    expected = reference.sparse_attention(*widen(q, k, v), rows, return_lse=True, **wide)
    assert y is out
    assert_close(y, expected[0])
    assert_close(lse, expected[1])
    assert_same_bits(fastattn.sparse_attention(q, k, v, rows, **options), y.astype(arrays.dtype))

    outs = tuple(arrays.output(x.shape)[0] for x in (q, k, v))
    got = fastattn.sparse_attention_backward(grad, q, k, v, rows, y, lse, out=outs, **options)
    expected = reference.sparse_attention_backward(*widen(grad, q, k, v), rows, **wide)
    assert (got[3] is None) == (shape is None)
    for one, other in zip(got[: 3 + bool(shape)], expected, strict=False):
        assert_close(one, other)


@settings(max_examples=120)
@given(
    st.data(),
    list_lengths,
    st.sampled_from(FORMS),
    st.sampled_from([(), (1,), (0,), (4, 32), (3, 1), (2, 3, 5), (3, 700)])
    | st.tuples(sizes(1, 140)),
)
def test_sums_match_reference(data, lengths, form, step):
    arrays = Arrays(data)
    rows, options = edges_in(form, lengths, 11, arrays.rng)
    has_rows = form == "table" or data.draw(st.booleans())
    x = arrays.input(11 if has_rows else len(rows), *step)
    options |= {"rows": rows} if has_rows else {}
    options |= {"count": len(lengths)} if form == "index" else {}
    wide = dict(options)
    if (axes := data.draw(st.integers(-1, len(step)))) >= 0:
        options["weights"] = arrays.input(*rows.shape, *step[:axes])
        wide["weights"] = options["weights"].astype(float)
    out, _ = arrays.output((len(lengths), *step))
    assert fastattn.sequence_sum(x, out=out, **options) is out
    assert_close(out, reference.sequence_sum(*widen(x), **wide))


@pytest.mark.parametrize("form", FORMS)
def test_gradients_by_differences(form):
    rng = np.random.default_rng(0)
    rows, cut = edges_in(form, [3, 0, 7, 1], 5, rng)
    q, grad = normal(rng, (2, 4, 4, 3), float)
    given = {"q": q, "k": normal(rng, (5, 2, 3), float), "v": normal(rng, (5, 2, 3), float)}
    given["bias"] = normal(rng, (rows.shape[-1], 4), float)

    def attend(**changed):
        return fastattn.sparse_attention(**given | changed, rows=rows, **cut, scale=0.7)

    saved = {"output": attend(), "lse": np.zeros((4, 4)), "rows": rows, "scale": 0.7}
    gradients = fastattn.sparse_attention_backward(grad, **given, **saved, **cut)
    for (name, x), dx in zip(given.items(), gradients, strict=True):
        assert_gradient(lambda x, name=name: attend(**{name: x}), x, grad, dx, rng)

    x, weights = normal(rng, (5, 4, 3), float), normal(rng, (*rows.shape, 4), float)
    dx, dweights = sequence_sum_backward(grad, x, rows=rows, weights=weights, **cut)

    def total(x=x, weights=weights):
        return fastattn.sequence_sum(x, rows=rows, weights=weights, **cut)

    assert_gradient(total, x, grad, dx, rng)
    assert_gradient(lambda w: total(weights=w), weights, grad, dweights, rng)


def column(*values):
    return np.float32(values).reshape(-1, 1, 1)


def test_small_cases():
    zeros, v = column(0, 0, 0), column(1, 4, np.nan)
    y, lse = fastattn.sparse_attention(
        zeros, zeros, v, [[0, 1, 1], [-1, -1, -1], [1, -1, 2]], return_lse=True
    )
    assert_close(y, column(3, 0, np.nan))
    assert_close(lse, np.array([[np.log(3)], [-np.inf], [np.log(2)]]))

    large = fastattn.sparse_attention(column(1), column(1e5, 1e5 + 1), column(0, 1), [[0, 1]])
    assert_close(large, column(0.731059))
    lowest = {"rows": [[0, 1]], "bias": np.full(1, np.finfo(np.float64).min)}
    y, lse = fastattn.sparse_attention(zeros[:1], zeros, v, **lowest, return_lse=True)
    gradients = fastattn.sparse_attention_backward(
        column(1), zeros[:1], zeros, v, output=y, lse=lse, **lowest
    )
    assert (y.item(), gradients[2].ravel().tolist()) == (2.5, [0.5, 0.5, 0])


@pytest.mark.parametrize(("heads", "dim"), [(1, 1), (1, 16), (4, 5), (4, 32)])
@pytest.mark.parametrize("length", [6, 5000])
def test_nan_in_rows_that_are_hidden_or_in_no_list_changes_no_bit(heads, dim, length):
    rng = np.random.default_rng(0)
    q, k, v = normal(rng, (3, 9, heads, dim))
    rows = rng.integers(0, 8, (9, length))
    bias = np.where(rows[..., None] == 3, -np.inf, normal(rng, (9, length, heads)))
    clean = both_passes(q, k, v, rows, bias=bias)
    k[[3, 8]], v[[3, 8]] = np.nan, np.inf
    for got, expected in zip(both_passes(q, k, v, rows, bias=bias), clean, strict=True):
        np.testing.assert_array_equal(got, expected)


def test_a_nan_query_reaches_only_the_keys_that_it_sees():
    q, k, v = normal(np.random.default_rng(0), (3, 3, 2, 8))
    q[0], rows, bias = np.nan, [[0, 1], [1, 2], [2, 2]], np.zeros((3, 2, 1))
    bias[0, 1] = -np.inf
    y, _, dq, dk, dv, dbias = both_passes(q, k, v, rows, bias=bias)
    for x in y, dq, dk, dv:
        assert np.isnan(x).all(axis=(1, 2)).tolist() == [True, False, False]
        assert np.isfinite(x[1:]).all()
    assert dbias[0, 1] == 0


def test_a_hub_with_a_million_edges():
    rng, lengths = np.random.default_rng(0), [3, 1_000_000, 0, 5]
    q, k, v = normal(rng, (4, 2, 8)), *normal(rng, (2, 50, 2, 8))
    rows = rng.integers(0, 50, sum(lengths))
    y, lse = fastattn.sparse_attention(q, k, v, rows, lengths=lengths, return_lse=True)
    repeats = np.log(np.bincount(rows[3:-5]))[
        :, None
    ]  # a key listed n times is one with bias log n
    expected = reference.sparse_attention(
        *widen(q[1:2], k, v), [range(50)], bias=repeats, return_lse=True
    )
    assert_close(y[1:2], expected[0])
    assert_close(lse[1:2], expected[1])
    hub = fastattn.sparse_attention(q[1:2], k, v, rows[None, 3:-5])
    assert_same_bits(hub, y[1:2])


@pytest.mark.parametrize("heads", [1, 3])
def test_bits_depend_on_neither_the_form_nor_the_thread_count(heads):
    rng = np.random.default_rng(0)
    lengths = [*rng.integers(0, 9, 2000), 9000]
    q, k, v = normal(rng, (3, len(lengths), heads, 24))
    rows, cut = edges_in("index", lengths, 200, rng)
    bias, order = normal(rng, (len(rows), heads)), np.argsort(cut["index"], kind="stable")
    assert_same_bits_on_any_team(lambda: both_passes(q, k, v, rows, bias=bias, **cut))
    by_index = both_passes(q, k, v, rows, bias=bias, **cut)
    in_order = both_passes(q, k, v, rows[order], bias=bias[order], lengths=lengths)
    assert_same_bits((*by_index[:-1], by_index[-1][order]), in_order)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_nothing_as_large_as_the_gathered_rows_is_stored(dtype):
    rng, edges, dim = np.random.default_rng(0), 40_000, 256
    q, k, v = normal(rng, (3, 50, 2, dim), dtype)
    rows, index = rng.integers(0, 50, (2, edges))
    assert peak_memory(lambda: both_passes(q, k, v, rows, index=index)) < edges * dim
    x = np.ones((edges, 2, dim + 3), dtype)[..., :dim]
    assert peak_memory(lambda: fastattn.sequence_sum(x, index=index)) < x.nbytes / 8


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        ({"rows": [0, 4, 1]}, ValueError, r"4 rows that there are, got 4 at \[1\]"),
        ({"rows": [0, -1, 1]}, ValueError, "got -1 at"),
        ({"rows": np.uint64([0, 2**64 - 1, 1])}, ValueError, "rows must be below"),
        ({"rows": [[0], [-2]], "lengths": None}, ValueError, r"or be -1, got -2 at \[1, 0\]"),
        ({"rows": [[0], [1]]}, ValueError, "None when rows is a table"),
        ({"rows": [[0]] * 3, "lengths": None}, ValueError, "rows must make a list for each"),
        ({"rows": [0.0, 1.0, 2.0]}, TypeError, "rows must hold integers"),
        ({"rows": None}, TypeError, "rows must hold integers"),
        ({"rows": 1}, ValueError, "rows must be"),
        ({"lengths": [1, 1]}, ValueError, "lengths must sum"),
        ({"lengths": [3]}, ValueError, "lengths must make a list for each of the 2"),
        ({"lengths": None}, ValueError, "or else index"),
        ({"lengths": None, "index": [0, 2, 1]}, ValueError, "the 2 queries in q, got 2 at edge 1"),
        ({"bias": np.zeros(3)}, ValueError, "bias must be"),
        ({"bias": np.zeros((3, 3))}, ValueError, "bias must be"),
        ({"bias": np.zeros((3, 2), bool)}, TypeError, "bias"),
        ({"k": np.ones((4, 2, 6))}, ValueError, "the dim of q"),
        ({"v": np.ones((5, 2, 5))}, ValueError, "one per key"),
        ({"q": np.ones((2, 3, 5))}, ValueError, "multiple of the 2 heads"),
        ({"scale": 1e39}, ValueError, "scale must fit"),
        ({"causal": True}, TypeError, "causal"),
    ],
)
def test_bad_attention_is_refused_before_a_write(bad, error, message):
    out, k = poisoned((2, 2, 5)), np.ones((4, 2, 5), np.float32)
    good = {"q": k[:2], "k": k, "v": k, "rows": [0, 3, 1], "lengths": [1, 2]}
    with pytest.raises(error, match=message):
        fastattn.sparse_attention(**good | bad, out=out)
    assert np.isnan(out).all()


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"rows": [0, 4, 1]}, "got 4 at"),
        ({"weights": np.ones(4, "f")}, "weights must have shape"),
        ({"weights": np.ones((3, 5), "f")}, "weights must have shape"),
        ({"weights": np.ones((3, 2, 5, 1), "f")}, "weights must have shape"),
        ({"weights": np.float32(1)}, "weights must have shape"),
    ],
)
def test_a_bad_sum_is_refused_before_a_write(bad, message):
    out, good = poisoned((2, 2, 5)), {"rows": [0, 3, 1], "lengths": [1, 2]}
    with pytest.raises(ValueError, match=message):
        fastattn.sequence_sum(np.ones((4, 2, 5), np.float32), **good | bad, out=out)
    assert np.isnan(out).all()
