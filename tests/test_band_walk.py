"""The band's results do not depend on how its chains are cut and walked."""

import numpy as np
import pytest

import fastattn
from fastattn import reference

from support import assert_close, assert_same_bits, normal

pytestmark = pytest.mark.usefixtures("isa")


@pytest.mark.parametrize("shift", [2**40, 2**57, 2**60])
def test_a_shift_whose_multiples_overflow(shift):
    a, b = np.ones((3, 1), np.float32), np.broadcast_to(np.float32(2), (shift + 3, 1))
    out = np.zeros((3, 2), np.float32)
    assert (fastattn.attention_dot_products(a, b, 2, out=out) == 2).all()


@pytest.mark.parametrize("edges", ["repeat", "zeros", "valid"])
def test_backward_without_left_context_on_one_thread(edges, set_threads):
    """A repeated last frame joins the chains, so they cannot each be finished in turn."""
    set_threads(1)
    rng = np.random.default_rng(0)
    layer = fastattn.RestrictedAttention(2, 4, 4, 0, 3, dilation=3)
    x = rng.standard_normal((22, layer.input_dim))
    grad = rng.standard_normal(layer(x, edges=edges).shape)
    expected = reference.restricted_attention_layer_backward(layer, grad, x, edges=edges)
    assert_close(layer.backward(grad, x, edges=edges), expected)


@pytest.mark.parametrize("shift", [1, 12])
def test_backward_along_long_chains_is_the_same_on_a_team(shift, set_threads):
    """A task that read ahead of another would find NaN, but only if it won the race."""
    rng = np.random.default_rng(0)
    q, weights, grad = (normal(rng, (2000, 4, dim)) for dim in (41, 9, 32))
    k, v = normal(rng, (2, 2000 + 8 * shift, 4, 32))

    def backward(threads):
        set_threads(threads)
        out = tuple(np.full_like(x, np.nan) for x in (q, k, v))
        return fastattn.restricted_attention_backward(grad, q, k, v, weights, out=out)

    alone = backward(1)
    for _ in range(20):
        assert_same_bits(backward(3), alone)
