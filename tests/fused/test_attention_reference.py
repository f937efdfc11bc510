"""The reference's own gradients, by which the kernels' are judged."""

import numpy as np
import pytest

from fastattn import reference

from attention_cases import LOWEST, column, operands, ragged_operands
from support import (
    assert_gradient,
    normal,
    widen,
)


@pytest.mark.parametrize("ragged", [False, True])
def test_reference_gradients(ragged):
    rng, options = np.random.default_rng(0), {"window": (5, 2), "softcap": 1.5}
    if ragged:
        forward, backward = reference.ragged_attention, reference.ragged_attention_backward
        options |= {"lengths": [4, 0, 15], "kv_lengths": [9, 2, 8]}
    else:
        forward, backward = reference.attention, reference.attention_backward
        options |= {"q_offset": "end", "kv_lengths": [9, 23], "bias": normal(rng, (19, 23))}
    arrays = dict(zip("qkv", widen(*(ragged_operands() if ragged else operands())), strict=True))
    grad = rng.standard_normal(forward(**arrays, **options).shape)
    for name, dx in zip(arrays, backward(grad, **arrays, **options), strict=True):

        def function(x, name=name):
            return forward(**{**arrays, name: x}, **options)

        assert_gradient(function, arrays[name], grad, dx, rng)


def test_reference_gradients_under_a_finite_bias_and_of_a_hidden_key():
    q, k, v = column([0]), column([0, 0, np.nan]), column([1, 3, np.nan])
    bias = np.float32([[LOWEST, LOWEST, -np.inf]])
    gradients = reference.attention_backward(column([1]), q, k, v, bias=bias)
    assert [x.ravel().tolist() for x in gradients] == [[0], [0, 0, 0], [0.5, 0.5, 0]]
