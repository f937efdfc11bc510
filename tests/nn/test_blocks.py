"""What the blocks can do that `nn` never asks of them."""

import numpy as np

from fastattn import reference
from fastattn._blocks import Attention, Heads, Linear, RaggedWorkspace
from fastattn._core.splits import split_rows

from support import assert_close, normal


def test_layers_share_a_workspace_whose_heads_need_not_fill_the_hidden_size():
    rng, hidden, heads, lengths = np.random.default_rng(0), 10, Heads(3, 7), [4, 0, 9]
    x = normal(rng, (sum(lengths), hidden))
    workspace = RaggedWorkspace(heads, split_rows(len(x), lengths, None))
    for _ in range(2):
        *qkv, output = normal(rng, (4, heads.width, hidden)) / 4
        attention = Attention(heads, Linear(heads.join(*qkv), None), Linear(output.T, None))
        q, k, v = ((x.astype("d") @ weight.T).reshape(len(x), heads.count, -1) for weight in qkv)
        mixed = reference.ragged_attention(q, k, v, lengths=lengths).reshape(len(x), -1)
        expected = x + mixed @ output
        x = attention(x, workspace, residual=x)
        assert_close(x, expected)
