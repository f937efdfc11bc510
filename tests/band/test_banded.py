"""Kaldi's band primitives, and the fused forward and backward passes."""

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
    head_axes,
    normal,
    poisoned,
    sizes,
    widen,
)

pytestmark = pytest.mark.usefixtures("device")

# (rows, shift, taps, heads). A shift above the row count leaves rows that no tap touches.
bands = st.tuples(st.integers(1, 24), st.integers(1, 7), sizes(2, 40), head_axes)
dims = sizes(1, 130)
alphas = st.sampled_from([1.0, 0.375, -2.0, 0.0])


def operands(rng, rows=9, shift=2, taps=5, key_dim=6, value_dim=7, heads=(), dtype=np.float32):
    tap_rows = rows + (taps - 1) * shift
    return (
        normal(rng, (rows, *heads, key_dim + taps), dtype),
        normal(rng, (tap_rows, *heads, key_dim), dtype),
        normal(rng, (tap_rows, *heads, value_dim), dtype),
    )


def every_result(grad, queries, keys, values, shift):
    output, weights = fastattn.restricted_attention(queries, keys, values, output_context=True)
    q = queries[..., : keys.shape[-1]]
    return (
        output,
        weights,
        *fastattn.restricted_attention_backward(grad, queries, keys, values, weights),
        fastattn.attention_dot_products(q, keys, weights.shape[-1]),
        fastattn.apply_scales_to_output(values, weights),
        fastattn.apply_scales_to_input(q, weights, shift),
    )


@pytest.mark.parametrize("case", golden("kaldi_primitives"))
def test_primitives_match_kaldi(case):
    a, b, c = case.A.copy(), case.B.copy(), poisoned(case.C.shape)
    fastattn.attention_dot_products(case.A, case.B, c.shape[1], alpha=case.alpha, out=c)
    adding = {"alpha": case.alpha, "accumulate": True}
    fastattn.apply_scales_to_output(case.B, case.C, out=a, **adding)
    fastattn.apply_scales_to_input(case.A, case.C, case.row_shift, out=b, **adding)
    assert_close(c, case.expect_C_after_dot_products)
    assert_close(a, case.expect_A_after_scales_to_output)
    assert_close(b, case.expect_B_after_scales_to_input)


@pytest.mark.parametrize(
    "case", golden("kaldi_attention_no_context", "kaldi_attention_with_context")
)
def test_forward_and_backward_match_kaldi(case):
    inputs = case.queries, case.keys, case.values
    adding = {"scale": case.key_scale, "accumulate": True}
    output = case.output_initial.copy()
    context = output.shape[1] > case.values.shape[1]
    _, weights = fastattn.restricted_attention(
        *inputs, output_context=context, out=output, **adding
    )
    assert_close(output, case.expect_output)
    assert_close(weights, case.expect_c)

    names = "queries", "keys", "values"
    grads = tuple(getattr(case, f"{name}_deriv_initial").copy() for name in names)
    fastattn.restricted_attention_backward(
        case.output_deriv, *inputs, case.expect_c, out=grads, **adding
    )
    for name, got in zip(names, grads, strict=True):
        assert_close(got, getattr(case, f"expect_{name}_deriv"))


def test_primitives_match_plain_loops():
    rng = np.random.default_rng(0)
    for _ in range(20):
        rows, dim, shift, taps = rng.integers([1, 1, 1, 2], [50, 10, 5, 5], endpoint=True)
        a, c = normal(rng, (rows, dim)), normal(rng, (rows, taps))
        b = normal(rng, (rows + (taps - 1) * shift, dim))
        alpha = rng.uniform(0.25, 1.25)
        want_a, want_b, want_c = np.zeros(a.shape), np.zeros(b.shape), np.zeros(c.shape)
        for i, j in np.ndindex(rows, taps):
            want_c[i, j] = alpha * a[i] @ b[i + j * shift]
            want_a[i] += alpha * c[i, j] * b[i + j * shift]
            want_b[i + j * shift] += alpha * c[i, j] * a[i]
        assert_close(fastattn.attention_dot_products(a, b, taps, alpha=alpha), want_c)
        assert_close(fastattn.apply_scales_to_output(b, c, alpha=alpha), want_a)
        assert_close(fastattn.apply_scales_to_input(a, c, shift, alpha=alpha), want_b)


@pytest.mark.parametrize("context", [False, True])
@pytest.mark.parametrize("which", range(3), ids=["queries", "keys", "values"])
def test_gradients_along_random_directions(which, context):
    rng = np.random.default_rng(which)
    inputs = operands(rng, 31, 3, 4, 14, 19, dtype=np.float64)

    def forward(x):
        moved = *inputs[:which], x, *inputs[which + 1 :]
        return fastattn.restricted_attention(*moved, scale=0.5, output_context=context)

    output, weights = forward(inputs[which])
    grad = rng.standard_normal(output.shape)
    dx = fastattn.restricted_attention_backward(grad, *inputs, weights, scale=0.5)[which]
    assert_gradient(lambda x: forward(x)[0], inputs[which], grad, dx, rng)


def test_rows_that_no_tap_reads_are_zero_even_for_infinite_alpha():
    a, c = np.ones((2, 3), np.float32), np.ones((2, 2), np.float32)
    b = fastattn.apply_scales_to_input(a, c, 4, alpha=np.inf)
    assert b[:, 0].tolist() == [np.inf, np.inf, 0, 0, np.inf, np.inf]


@given(st.data(), bands, dims, alphas, st.booleans())
def test_primitives_match_reference(data, band, dim, alpha, accumulate):
    rows, shift, taps, heads = band
    arrays = Arrays(data)
    a, c = arrays.input(rows, *heads, dim), arrays.input(rows, *heads, taps)
    b = arrays.input(rows + (taps - 1) * shift, *heads, dim)
    adding = {"alpha": alpha, "accumulate": accumulate}

    out, _ = arrays.output(c.shape)
    fastattn.attention_dot_products(a, b, taps, alpha=alpha, out=out)
    assert_close(out, reference.attention_dot_products(*widen(a, b), taps, alpha=alpha))

    out, start = arrays.output(a.shape, accumulate)
    fastattn.apply_scales_to_output(b, c, out=out, **adding)
    assert_close(out, start + reference.apply_scales_to_output(*widen(b, c), alpha=alpha))

    out, start = arrays.output(b.shape, accumulate)
    fastattn.apply_scales_to_input(a, c, shift, out=out, **adding)
    assert_close(out, start + reference.apply_scales_to_input(*widen(a, c), shift, alpha=alpha))


@given(
    st.data(),
    bands,
    st.tuples(dims, dims),
    st.sampled_from([None, 0.25, -0.125, 0.0]),
    st.booleans(),
    st.booleans(),
)
def test_forward_and_backward_match_reference(data, band, widths, scale, context, accumulate):
    rows, shift, taps, heads = band
    arrays = Arrays(data)
    inputs = [arrays.arrange(x) for x in operands(arrays.rng, rows, shift, taps, *widths, heads)]
    options = {"scale": scale, "output_context": context}

    expected, expected_weights = reference.restricted_attention(*widen(*inputs), **options)
    out, start = arrays.output(expected.shape, accumulate)
    start[..., widths[1] :] = 0  # The context columns are overwritten even when accumulating.
    _, weights = fastattn.restricted_attention(*inputs, out=out, accumulate=accumulate, **options)
    assert_close(out, start + expected)
    assert_close(weights, expected_weights)

    saved = arrays.input(*out.shape), *inputs, arrays.arrange(weights)
    outs, starts = zip(*(arrays.output(x.shape, accumulate) for x in inputs), strict=True)
    fastattn.restricted_attention_backward(*saved, scale=scale, out=outs, accumulate=accumulate)
    grads = reference.restricted_attention_backward(*widen(*saved), scale=scale)
    for got, start, expected in zip(outs, starts, grads, strict=True):
        assert_close(got, start + expected)


def test_a_very_wide_band():
    rng = np.random.default_rng(0)
    inputs = operands(rng, 3, 1, 3000, 5, 9, dtype=np.float64)
    output, weights = fastattn.restricted_attention(*inputs)
    assert_close(output, reference.restricted_attention(*inputs)[0])
    saved = rng.standard_normal(output.shape), *inputs, weights
    grads = fastattn.restricted_attention_backward(*saved)
    for got, expected in zip(grads, reference.restricted_attention_backward(*saved), strict=True):
        assert_close(got, expected)


@pytest.mark.parametrize(("rows", "shift", "heads"), [(700, 16, (12,)), (9001, 1, ())])
def test_same_bits_for_any_thread_count(rows, shift, heads):
    rng = np.random.default_rng(0)
    inputs = operands(rng, rows, shift, 9, 37, 43, heads)
    grad = normal(rng, (rows, *heads, 43 + 9))
    assert_same_bits_on_any_team(lambda: every_result(grad, *inputs, shift))


@pytest.mark.parametrize("taps", [3, 8, 22])
def test_same_bits_whatever_shares_the_call(taps):
    rng = np.random.default_rng(0)
    batch, heads = 3, 5
    arrays = normal(rng, (33, heads, 30 + taps)), *operands(rng, 33, batch, taps, 15, 30, (heads,))
    together = every_result(*arrays, batch)
    for entry, head in np.ndindex(batch, heads):
        alone = every_result(*(x[entry::batch, head].copy() for x in arrays), 1)
        assert_same_bits(alone, tuple(x[entry::batch, head] for x in together))


@pytest.mark.parametrize("dtype", KERNEL_TYPES, ids=str)
class TestNumbers:
    @staticmethod
    def attend(dtype, values, *, q=0, keys=0, bias=0):
        """The output and weights of one query, with dim 1 and scale 1."""
        values = np.array(values, dtype)[:, None]
        queries = np.array([[q, *np.broadcast_to(bias, len(values))]], dtype)
        keys = np.broadcast_to(np.array(keys, dtype), len(values))[:, None]
        output, weights = fastattn.restricted_attention(queries, keys, values, scale=1)
        return output.item(), weights[0].tolist()

    def test_nothing_visible_gives_zeros(self, dtype):
        assert self.attend(dtype, [1, 3], bias=-np.inf) == (0, [0, 0])

    def test_leading_taps_hidden(self, dtype):
        assert self.attend(dtype, range(1025), bias=[-np.inf] * 1024 + [0])[0] == 1024

    def test_finite_bias_is_no_mask(self, dtype):
        queries = np.array([[0, np.finfo(dtype).min, np.finfo(dtype).min]], dtype)
        inputs = queries, np.zeros((2, 1), dtype), np.array([[1], [3]], dtype)
        output, weights = fastattn.restricted_attention(*inputs)
        _, _, dv = fastattn.restricted_attention_backward(np.ones_like(output), *inputs, weights)
        assert output.item() == 2
        assert dv.ravel().tolist() == [0.5, 0.5]

    def test_very_negative_scores(self, dtype):
        assert self.attend(dtype, [1, 3], q=1000, keys=-1000)[0] == 2

    def test_large_close_logits(self, dtype):
        output, _ = self.attend(dtype, [0, 1], q=1, keys=[100000, 100001])
        assert output == pytest.approx(0.731059, abs=1e-6)

    def test_logits_a_whole_range_apart(self, dtype):
        limits = np.finfo(dtype)
        assert self.attend(dtype, [1, 3], bias=[limits.min, limits.max]) == (3, [0, 1])

    def test_tiny_weights_are_exactly_zero(self, dtype):
        subnormal = np.log(np.finfo(dtype).tiny) - np.arange(1, 12)
        assert self.attend(dtype, range(12), bias=[0, *subnormal])[1] == [1] + [0] * 11

    @pytest.mark.parametrize("taps", [2, 64])
    def test_a_real_nan_stays(self, dtype, taps):
        assert np.isnan(self.attend(dtype, range(taps), q=np.nan)[0])

    def test_nan_among_hidden_taps_stays(self, dtype):
        assert np.isnan(self.attend(dtype, [1, 2, 3], bias=[-np.inf, np.nan, -np.inf])[0])

    @pytest.mark.parametrize("bad", [np.nan, np.inf])
    @pytest.mark.parametrize("tap", [0, 8, 18])
    def test_a_bad_logit_spoils_only_its_row(self, dtype, bad, tap):
        inputs = operands(np.random.default_rng(0), taps=19, heads=(3,), dtype=dtype)
        expected, _ = fastattn.restricted_attention(*inputs, output_context=True)
        expected[4, 1] = np.nan
        inputs[0][4, 1, 6 + tap] = bad
        assert_close(fastattn.restricted_attention(*inputs, output_context=True)[0], expected)

    @pytest.mark.parametrize("which", range(4), ids=["grad", "queries", "keys", "values"])
    def test_nan_reaches_only_what_depends_on_it(self, dtype, which):
        rng = np.random.default_rng(0)
        grad, *inputs = normal(rng, (20, 2, 7), dtype), *operands(rng, 20, heads=(2,), dtype=dtype)
        (grad, *inputs)[which][11, 1, 0] = np.nan
        found = []
        for module in (fastattn, reference):
            output, weights = module.restricted_attention(*inputs)
            found.append((output, *module.restricted_attention_backward(grad, *inputs, weights)))
        for got, expected in zip(*found, strict=True):
            assert_close(got, expected)

    def test_hidden_taps_have_zero_weight_and_finite_gradients(self, dtype):
        rng = np.random.default_rng(0)
        inputs = operands(rng, dtype=dtype)
        bias = inputs[0][:, 6:]
        bias[:, 1] = bias[3] = -np.inf
        output, weights = fastattn.restricted_attention(*inputs)
        grad = normal(rng, output.shape, dtype)
        grads = fastattn.restricted_attention_backward(grad, *inputs, weights)
        assert np.array_equal(weights == 0, np.isinf(bias))
        assert not grads[0][:, 6:][np.isinf(bias)].any()
        assert all(np.isfinite(x).all() for x in grads)


@pytest.mark.parametrize("spread", [0.1, 1, 30])
def test_error_is_within_the_promised_bound(spread):
    queries, keys, values = operands(np.random.default_rng(0), 200, 3, 22, 40, 60)
    queries *= spread
    q, bias = np.abs(queries[:, :40]), np.abs(queries[:, 40:])
    size = (reference.attention_dot_products(q, np.abs(keys), 22, alpha=40**-0.5) + bias).max()
    expected, _ = reference.restricted_attention(*widen(queries, keys, values))
    error = np.abs(fastattn.restricted_attention(queries, keys, values)[0] - expected).max()
    assert error <= 16 * np.finfo(np.float32).eps * max(size, 1) * np.abs(values).max()


@pytest.mark.parametrize(
    ("name", "shapes", "numbers"),
    [
        ("attention_dot_products", [(4, 3), (4, 3)], [1]),
        ("attention_dot_products", [(4, 3), (6, 3)], [0]),
        ("attention_dot_products", [(4, 3), (4, 3)], [3]),
        ("attention_dot_products", [(4, 3), (2, 3)], [3]),
        ("attention_dot_products", [(4, 3), (7, 3)], [3]),
        ("attention_dot_products", [(4, 3), (6, 2)], [3]),
        ("attention_dot_products", [(4, 2, 3), (6, 1, 3)], [3]),
        ("attention_dot_products", [(4, 1, 3), (6, 3)], [3]),
        ("attention_dot_products", [(4,), (6,)], [3]),
        ("attention_dot_products", [(4, 1, 1, 3), (6, 1, 1, 3)], [3]),
        ("apply_scales_to_output", [(4, 3), (4, 1)], []),
        ("apply_scales_to_output", [(7, 3), (4, 3)], []),
        ("apply_scales_to_output", [(6, 2, 3), (4, 3, 3)], []),
        ("apply_scales_to_input", [(4, 3), (4, 1)], [1]),
        ("apply_scales_to_input", [(4, 3), (5, 2)], [1]),
        ("apply_scales_to_input", [(4, 3), (4, 2)], [0]),
        ("apply_scales_to_input", [(4, 3), (4, 2)], [-1]),
        ("apply_scales_to_input", [(4, 3), (4, 5)], [2**62]),
        ("restricted_attention", [(4, 4), (4, 3), (4, 2)], []),
        ("restricted_attention", [(4, 2), (6, 3), (6, 2)], []),
        ("restricted_attention", [(4, 6), (7, 3), (7, 2)], []),
        ("restricted_attention", [(4, 6), (6, 3), (8, 2)], []),
        ("restricted_attention", [(4, 2, 6), (6, 0, 3), (6, 0, 2)], []),
        ("restricted_attention", [(4, 3, 6), (6, 2, 3), (6, 2, 2)], []),
        ("restricted_attention_backward", [(4, 3), (4, 6), (6, 3), (6, 2), (4, 3)], []),
        ("restricted_attention_backward", [(3, 2), (4, 6), (6, 3), (6, 2), (4, 3)], []),
        ("restricted_attention_backward", [(4, 2), (4, 6), (6, 3), (6, 2), (4, 2)], []),
        ("restricted_attention_backward", [(4, 2), (4, 6), (6, 3), (6, 2), (3, 3)], []),
    ],
    ids=str,
)
def test_shapes_that_make_no_band_are_refused(name, shapes, numbers):
    with pytest.raises(ValueError, match=r"\d"):
        getattr(fastattn, name)(*map(np.zeros, shapes), *numbers)


@pytest.mark.parametrize("scale", [np.nan, np.inf])
def test_scale_must_be_finite(scale):
    with pytest.raises(ValueError, match="scale"):
        fastattn.restricted_attention(*operands(np.random.default_rng(0)), scale=scale)


def test_no_heads_give_empty_results():
    inputs = operands(np.random.default_rng(0), heads=(0,))
    shapes = [x.shape for x in every_result(np.zeros((9, 0, 7), np.float32), *inputs, 2)]
    assert shapes[:5] == [(9, 0, 12), (9, 0, 5), (9, 0, 11), (17, 0, 6), (17, 0, 7)]


def test_dot_products_of_no_columns_are_zeros():
    out = poisoned((4, 3), np.float64)
    fastattn.attention_dot_products(np.zeros((4, 0)), np.zeros((6, 0)), 3, out=out)
    assert not out.any()
