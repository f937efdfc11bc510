"""Attention with integer products: the error bounds, and the contracts that still hold."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastattn
from fastattn import reference

from attention_cases import (
    RELATIVE_TABLES,
    draw_problem,
    draw_ragged_problem,
    draw_relative_tables,
    seeded_arrays,
    spoil,
)
from support import (
    BOUNDS,
    HALF_TYPES,
    REAL_BOUNDS,
    assert_same_bits,
    assert_same_bits_on_any_team,
    computes_in,
    guarded,
    normal,
    relative_error,
    widen,
)

pytestmark = pytest.mark.usefixtures("isa")
FLOAT32 = np.dtype(np.float32)


@pytest.fixture(scope="module", params=BOUNDS)
def quantize(request):
    return request.param


def gaussian(queries=200, keys=300, dim=64, value_dim=64):
    rng = np.random.default_rng(0)
    shapes = (2, queries, dim), (2, keys, dim), (2, keys, value_dim)
    return [guarded(normal(rng, shape)) for shape in shapes]


def error(q, k, v, quantize, **options):
    got = fastattn.attention(q, k, v, quantize=quantize, **options)
    return relative_error(got, reference.attention(*widen(q, k, v), **options))


@pytest.mark.parametrize(
    "shape",
    [
        (197, 197, 64, 64),
        (130, 2500, 128, 128),
        (129, 257, 65, 67),
        (140, 200, 512, 80),
        (1, 99, 8, 8),
    ],
)
def test_the_bound_on_gaussian_input(quantize, shape):
    assert error(*gaussian(*shape), quantize) <= BOUNDS[quantize]


def test_integers_are_used_where_the_target_has_them(isa, quantize):
    got = error(*gaussian(), quantize)
    assert (got > 1e-5) == computes_in("int16")
    assert (got > BOUNDS["int16"]) == (
        quantize == "int8" and isa in ("avxvnni", "avx512") and computes_in("int8")
    )


@pytest.mark.parametrize("size", [1e-33, 1e-20, 1e20, 1e33])
def test_extreme_scales(quantize, size):
    q, k, v = gaussian()
    size = np.float32(size)
    assert error(q * size, k / size, v, quantize) <= BOUNDS[quantize]
    assert error(q, k, v * size * 100, quantize) <= BOUNDS[quantize]


def test_values_whose_sum_would_overflow(quantize):
    q, k, v = gaussian()
    assert error(0 * q, k, np.abs(v) * np.float32(5e37), quantize) <= BOUNDS[quantize]


def test_rows_of_zeros_and_of_unlike_sizes(quantize):
    q, k, v = gaussian()
    q[:, ::7], k[:, ::5], v[:, ::3] = 0, 0, 0
    v[:, 1::3] *= 1000
    assert error(q, k, v, quantize) <= BOUNDS[quantize]


def test_int16_has_room_for_an_outlying_feature():
    q, k, v = gaussian()
    k[:, :, 9] *= 30
    q[:, :, 9] /= 30
    assert error(q, k, v, "int16") <= REAL_BOUNDS["int16"]


@pytest.mark.parametrize("dim", [64, 512])
def test_the_largest_sums_do_not_overflow(quantize, dim):
    q, k, v = (np.ones_like(x) for x in gaussian(dim=dim))
    k[:, 256:] = -1
    v[:, :, ::2] = -1
    assert error(q, k, v, quantize) <= 0.5 / 4095  # equal weights get 12 bits


def test_the_tail_behind_a_sink_is_kept(quantize):
    q, k, v = gaussian(keys=4096)
    bias = np.zeros((1, 4096), np.float32)
    bias[0, 0], v[:, 0] = 12, 0
    assert error(q, k, v, quantize, bias=bias) <= BOUNDS[quantize]


@pytest.mark.parametrize("height", [6, 8, 9.1, 10])
def test_int16_keeps_the_weight_of_the_keys_beside_a_sink(height):
    q, k, v = gaussian(256, 256)
    bias = np.zeros((1, 256), np.float32)
    bias[0, 0] = height
    assert error(q, k, v, "int16", bias=bias) <= BOUNDS["int16"]
    assert error(q, k, v + 1, "int16", bias=bias) <= BOUNDS["int16"]


@pytest.mark.parametrize("heavy", [1, 15, 16, 17, 127])
def test_weights_of_the_largest_total_do_not_overflow(quantize, heavy):
    q, k, v = (np.ones_like(x) for x in gaussian())
    assert error(q, k, v, quantize, mask=np.arange(300)[None] % 128 < heavy) <= BOUNDS[quantize]


@pytest.mark.parametrize("operand", range(3))
@pytest.mark.parametrize("value", [np.nan, -np.nan])
def test_a_nan_reaches_just_the_queries_that_see_it(quantize, operand, value):
    operands = gaussian(300)
    clean = fastattn.attention(*operands, causal=True, quantize=quantize)
    operands[operand][:, 171, 5] = value
    got = fastattn.attention(*operands, causal=True, quantize=quantize)
    sees = np.arange(300) == 171 if operand == 0 else np.arange(300) >= 171
    assert np.isnan(got[:, sees, 5]).all()
    assert_same_bits(got[:, ~sees], clean[:, ~sees])


def widened(problem, arrays):
    """With heads that are large enough for integers."""
    dim, value_dim = arrays.rng.integers(60, 100, 2)
    q, k = (arrays.input(*x.shape[:-1], dim) for x in (problem.q, problem.k))
    options = problem.options | {"scale": None}
    tables = [name for name in RELATIVE_TABLES if name in options]
    heads = q.shape[1]  # of a ragged batch, or a dense one with one leading axis
    options |= draw_relative_tables(arrays.rng, heads, dim, tables)
    v = arrays.input(*problem.v.shape[:-1], value_dim)
    return replace(problem, q=q, k=k, v=v, options=options)


@given(data=st.data(), dtype=st.sampled_from([FLOAT32, FLOAT32, *HALF_TYPES]))
def test_every_mixture_of_options(quantize, data, dtype):
    arrays = seeded_arrays(data, dtype)
    problem = widened(draw_problem(arrays, decoding=False, batches=[(2,)]), arrays)
    output, lse = problem.run(quantize=quantize)
    exact, exact_lse = problem.exact()
    rounding = {"float32": 0, "float16": 2**-11, "bfloat16": 2**-8}[dtype.name]
    assert relative_error(output, exact) <= BOUNDS[quantize] + rounding
    np.testing.assert_allclose(lse, exact_lse, atol=2 * BOUNDS[quantize])

    assert_same_bits(problem.entry(1).run(quantize=quantize), (output[1], lse[1]))
    assert_same_bits_on_any_team(lambda: problem.run(quantize=quantize))
    k, v = (spoil(arrays.rng, x, problem.unseen()) for x in (problem.k, problem.v))
    assert_same_bits(replace(problem, k=k, v=v).run(quantize=quantize), (output, lse))


@given(data=st.data())
def test_ragged_sequences_are_as_if_alone(quantize, data):
    arrays = seeded_arrays(data, FLOAT32)
    batch = draw_ragged_problem(arrays, max_sequences=4, max_queries=260, max_keys=400)
    batch = widened(batch, arrays)
    options = batch.options | batch.split
    output = fastattn.ragged_attention(batch.q, batch.k, batch.v, quantize=quantize, **options)
    for rows, _, alone in batch.sequences():
        assert_same_bits(output[rows].swapaxes(0, 1), alone.run(quantize=quantize)[0])


@pytest.mark.parametrize(
    ("dtype", "options", "refusal"),
    [
        ("f", {"quantize": "int4"}, ValueError),
        ("f", {"quantize": True}, ValueError),
        ("f", {"quantize": "int16", "dropout": 0.1}, ValueError),
        ("d", {"quantize": "int8"}, TypeError),
    ],
)
def test_refusals(dtype, options, refusal):
    x = np.ones((1, 2, 3), dtype)
    with pytest.raises(refusal, match="quantize must"):
        fastattn.attention(x, x, x, **options)
