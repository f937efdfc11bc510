"""What the blocks can do that `nn` never asks of them."""

import numpy as np

from fastattn import reference
from fastattn._core.splits import split_rows
from fastattn.layers import Attention, Heads, Linear, Norm, Workspace

from support import assert_close, normal


def test_layers_share_a_workspace_whose_heads_need_not_fill_the_hidden_size():
    rng, hidden, heads, lengths = np.random.default_rng(0), 10, Heads(3, 7), [4, 0, 9]
    x = normal(rng, (sum(lengths), hidden))
    workspace = Workspace(heads, split_rows(len(x), lengths, None))
    for _ in range(2):
        *qkv, output = normal(rng, (4, heads.width, hidden)) / 4
        attention = Attention(heads, Linear(heads.join(*qkv), None), Linear(output.T, None))
        q, k, v = ((x.astype("d") @ weight.T).reshape(len(x), heads.count, -1) for weight in qkv)
        mixed = reference.ragged_attention(q, k, v, lengths=lengths).reshape(len(x), -1)
        expected = x + mixed @ output
        x = attention(x, workspace, residual=x)
        assert_close(x, expected)


def test_grouped_heads_with_a_norm_on_each(isa):
    rng, hidden, heads, lengths = np.random.default_rng(0), 10, Heads(6, 7, 2), [4, 0, 70]
    x, gains = normal(rng, (sum(lengths), hidden)), normal(rng, (2, 7))
    *qkv, output = (normal(rng, (count * 7, hidden)) / 4 for count in (6, 2, 2, 6))
    layers = Linear(heads.join(*qkv), None), Linear(output.T, None)
    attention = Attention(
        heads, *layers, head_norms=tuple(Norm("rms", gain, eps=0) for gain in gains)
    )
    q, k, v = ((x.astype("d") @ weight.T).reshape(len(x), -1, 7) for weight in qkv)
    q, k = (y / np.sqrt(np.mean(y * y, axis=2, keepdims=True)) for y in (q, k))
    q, k = q * gains[0], k * gains[1]
    expected = reference.ragged_attention(q, k, v, lengths=lengths).reshape(len(x), -1) @ output
    assert_close(attention(x, Workspace(heads, split_rows(len(x), lengths, None))), expected)


def test_a_layer_norm_needs_no_bias_to_subtract_the_mean():
    x = np.array([[1, 7]], np.float32)
    assert_close(Norm("layer", np.ones(2), eps=0)(x), np.array([[-1.0, 1.0]]))
    assert_close(Norm("rms", np.ones(2), eps=0)(x), np.array([[0.2, 1.4]]))
