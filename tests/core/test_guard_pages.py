"""Kernel operands that no other test puts beside an unreadable page.

The operators' own tests guard their data and outputs. These are the parameters, the rotary tables,
and the rarer types of bias.
"""

import numpy as np
import pytest

import fastattn
from fastattn import _kernels, reference
from fastattn._core import checks, splits
from fastattn._core.quantize import arithmetic_for

from support import HALF_TYPES, KERNEL_TYPES, assert_close, guarded, normal, poisoned, widen

pytestmark = pytest.mark.usefixtures("isa")

SIZES = [1, 2, 3, 7, 8, 9, 15, 16, 17, 33, 65]


@pytest.fixture(params=["start", "end"])
def guard(request):
    return lambda array: guarded(array, side=request.param)


def test_rotary_positions(rng, guard):
    split, positions = splits.split_rows(7, [2, 0, 5], None), [0, 1, 0, 1, 2, 3, 4]
    for half in SIZES:
        x, turns = guard(normal(rng, (7, 3, 2 * half))), guard(normal(rng, (5, 2 * half)))
        (a, b), (cos, sin) = np.split(x, 2, -1), np.split(turns[positions, None], 2, -1)
        expected = np.concatenate([a * cos - b * sin, b * cos + a * sin], -1)
        _kernels.rotate_by_table(split, turns, x)
        assert_close(x, expected)


@pytest.mark.parametrize("shifted", [False, True])
def test_layer_norm_parameters(rng, guard, shifted):
    for size in SIZES:
        x, (gamma, beta) = guard(normal(rng, (5, size))), map(guard, normal(rng, (2, size)))
        out = guard(poisoned(x.shape))
        _kernels.layer_norm(x, gamma, beta if shifted else None, 0.1, True, out)
        standard = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 0.1)
        assert_close(out, standard * gamma + beta * shifted)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("quantize", [None, "int16", "int8"])
def test_linear_parameters(rng, guard, quantize, gated):
    dtype = arithmetic_for(quantize)
    for width, depth in zip(SIZES, SIZES[::-1], strict=True):
        weight = rng.integers(-127, 128, (width * (1 + gated), depth))
        stored, extra = weight.astype(np.float32), ()
        if dtype.kind == "i":
            stored = np.pad(weight, [(0, 0), (0, -depth % (32 if dtype == "i1" else 2))])
            stored, extra = guard(stored.astype(dtype)), [guard(np.ones(len(weight), "f"))]
        if dtype == "i1":
            _kernels.round_weights(guard(weight.astype("f")), stored, *extra)
            _kernels.rotate_back(weight := guard(stored[:, :depth] * extra[0][:, None]))
        matrix = _kernels.PackedMatrix(guard(stored), gated, *map(guard, extra))
        unpacked = guard(np.zeros_like(stored))
        matrix.unpack(unpacked)
        np.testing.assert_array_equal(unpacked, stored)

        x, bias = guard(normal(rng, (7, depth))), guard(normal(rng, len(weight)))
        out = guard(poisoned((7, width)))
        matrix.apply(x, bias, _kernels.ACTIVATIONS["identity"], None, out, 0)
        y = x @ weight.T + bias
        assert_close(out, y[:, :width] * y[:, width:] if gated else y, 0.05 if quantize else None)


@pytest.mark.parametrize("bias_type", KERNEL_TYPES + HALF_TYPES, ids=str)
@pytest.mark.parametrize("dtype", KERNEL_TYPES + HALF_TYPES, ids=str)
def test_attention_weights_and_bias_rows(rng, guard, dtype, bias_type):
    for queries, keys, dim in [(1, 17, 9), (3, 1, 1), (17, 33, 7), (33, 7, 17)]:
        q, k = (guard(normal(rng, (2, n, dim), dtype)) for n in (queries, keys))
        bias, out = (
            guard(normal(rng, (queries, keys), bias_type)),
            poisoned((2, queries, keys), dtype),
        )
        wide_q, wide_k, wide_bias = widen(q, k, bias.astype(checks.compute_type(dtype)))
        expected = reference.attention_weights(wide_q, wide_k, bias=wide_bias)
        assert_close(fastattn.attention_weights(q, k, bias=bias, out=guard(out)), expected)
        assert_close(fastattn.attention(q, k, k, bias=bias), expected @ wide_k)
