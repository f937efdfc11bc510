"""The band's results do not depend on how its chains are cut and walked."""

import numpy as np
import pytest

import fastattn
from fastattn import _kernels, reference

from support import assert_close, assert_same_bits, guarded, normal

pytestmark = pytest.mark.usefixtures("isa")


@pytest.mark.parametrize("shift", [2**40, 2**57, 2**60])
def test_a_shift_whose_multiples_overflow(shift):
    a, b = np.ones((3, 1), np.float32), np.broadcast_to(np.float32(2), (shift + 3, 1))
    out = np.zeros((3, 2), np.float32)
    assert (fastattn.attention_dot_products(a, b, 2, out=out) == 2).all()


@pytest.mark.parametrize("dim", [0, 3, 15, 16, 17])
def test_narrow_keys_with_any_number_of_taps(dim):
    """The number of taps chooses the tile, and one row alone must get the bits of a whole patch."""
    rng = np.random.default_rng(dim)
    for taps in range(2, 50):
        a, b = guarded(normal(rng, (7, 3, dim))), guarded(normal(rng, (6 + taps, 3, dim)))
        b[-1] = np.nan  # which only the last tap of the last row reads
        c = fastattn.attention_dot_products(a, b, taps)
        np.testing.assert_allclose(c, reference.attention_dot_products(a, b, taps), atol=1e-5)
        assert_same_bits(fastattn.attention_dot_products(a[2:3], b[2 : 2 + taps], taps), c[2:3])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_width_adds_each_column_once(dtype):
    """A tile's last vector overlaps the one before, and must not pass the end of the row."""
    rng = np.random.default_rng(0)
    for dim in range(1, 115):
        b, c = guarded(normal(rng, (20, 2, dim), dtype)), guarded(normal(rng, (13, 2, 8), dtype))
        before = normal(rng, (13, 2, dim), dtype)
        a = fastattn.apply_scales_to_output(b, c, out=guarded(before.copy()), accumulate=True)
        np.testing.assert_allclose(a, before + reference.apply_scales_to_output(b, c), atol=1e-5)
        np.testing.assert_allclose(
            fastattn.attention_dot_products(a, b, 8),
            reference.attention_dot_products(a, b, 8),
            atol=1e-3,
        )


@pytest.mark.parametrize("heads", [1, 3, 32])
def test_softmax_of_any_number_of_taps(heads):
    """Rows are reduced in groups, whose other members must not change a row's bits."""
    rng = np.random.default_rng(heads)
    for taps in range(2, 68):
        q = guarded(normal(rng, (9, heads, 4 + taps)))
        k, v = normal(rng, (2, 8 + taps, heads, 4))
        found = fastattn.restricted_attention(q, k, v)
        assert_close(found[1], reference.restricted_attention(q, k, v)[1])
        alone = fastattn.restricted_attention(q[:1, 0], k[:taps, 0], v[:taps, 0])
        assert_same_bits(alone, tuple(x[:1, 0] for x in found))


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


def test_uneven_utterances_make_no_empty_tasks(set_threads):
    set_threads(4)
    layer = fastattn.RestrictedAttention(2, 4, 4, 2, 1)
    x = normal(np.random.default_rng(0), (20_000, layer.input_dim))

    def tasks(lengths):
        runs = _kernels.time_tasks(lambda: layer(x, lengths=lengths))
        return sum(len(marks) for _, marks in runs)

    assert tasks([0] * 50 + [19_950] + [1] * 50) < 2 * tasks([10_000, 10_000])


@pytest.mark.parametrize("edges", ["repeat", "zeros", "valid"])
@pytest.mark.parametrize("dilation", [1, 3, 70])
def test_uneven_utterances_have_the_bits_of_each_alone(dilation, edges, set_threads):
    rng = np.random.default_rng(0)
    layer = fastattn.RestrictedAttention(2, 4, 4, 2, 1, dilation=dilation)
    lengths = [0, 1, 64 * dilation + 1, 0, 0, 2, 131 * dilation - 1, 8 * dilation, 0]
    alone = [normal(rng, (length, layer.input_dim)) for length in lengths]
    ys = [layer(x, edges=edges) for x in alone]
    dxs = [layer.backward(y, x, edges=edges) for y, x in zip(ys, alone, strict=True)]
    x, y, dx = map(np.concatenate, (alone, ys, dxs))
    for threads in (1, 5):
        set_threads(threads)
        assert_same_bits(layer(x, edges=edges, lengths=lengths), y)
        assert_same_bits(layer.backward(y, x, edges=edges, lengths=lengths), dx)
