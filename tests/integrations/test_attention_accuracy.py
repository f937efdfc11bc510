"""Attention against PyTorch: the size of the error, and the reference's gradients."""

import numpy as np
import pytest

import fastattn
from fastattn import reference

from support import assert_close, normal, widen

torch = pytest.importorskip("torch")
sdpa = torch.nn.functional.scaled_dot_product_attention


@pytest.mark.parametrize(
    ("queries", "keys", "dim", "causal"),
    [
        (128, 128, 32, False),
        (512, 512, 64, True),
        (256, 1024, 128, False),
        (64, 8192, 64, False),
        (1, 8192, 128, False),
        (4, 4096, 64, False),
    ],
)
def test_rms_error_is_within_twice_pytorchs(isa, queries, keys, dim, causal):
    rng = np.random.default_rng(0)
    q, k, v = (normal(rng, (1, 4, length, dim)) for length in (queries, keys, keys))
    exact = reference.attention(*widen(q, k, v), causal=causal)
    ours = fastattn.attention(q, k, v, causal=causal)
    theirs = sdpa(*map(torch.from_numpy, (q, k, v)), is_causal=causal).numpy()
    assert np.linalg.norm(ours - exact) <= 2 * np.linalg.norm(theirs - exact)


def test_reference_gradients_match_autograd():
    rng = np.random.default_rng(0)
    shapes = (2, 4, 9, 3), (2, 4, 9, 5), (2, 2, 11, 5), (2, 2, 11, 3), (2, 1, 9, 11)
    grad, q, k, v, bias = map(rng.standard_normal, shapes)
    bias[..., ::3] = -np.inf
    tensors = [torch.tensor(x, requires_grad=True) for x in (q, k, v)]
    sdpa(*tensors, torch.tensor(bias), enable_gqa=True).backward(torch.tensor(grad))
    gradients = reference.attention_backward(grad, q, k, v, bias=bias)
    for got, tensor in zip(gradients, tensors, strict=True):
        assert_close(got, tensor.grad.numpy())
