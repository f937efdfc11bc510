"""Each score option against a definition from outside the project."""

from types import SimpleNamespace

import pytest
import torch
import transformers
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.testing import assert_close
from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward
from transformers.models.t5.modeling_t5 import T5Attention
from transformers.models.wav2vec2_bert.modeling_wav2vec2_bert import Wav2Vec2BertSelfAttention

import fastattn

pytestmark = pytest.mark.filterwarnings(
    "ignore:flex_attention called without torch.compile", "ignore:.*torch.jit.script"
)
HEADS, LENGTH, DIM = 4, 300, 16


@pytest.fixture(autouse=True)
def _inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def ours(q, k, v, **options):
    return torch.from_numpy(fastattn.attention(q, k, v, **options))


def by_head(x):
    return x.unflatten(-1, (HEADS, DIM)).transpose(1, 2)


def test_alibi_is_flex_attentions():
    q, k, v = torch.randn(3, 2, HEADS, LENGTH, DIM)
    slopes = 2.0 ** -torch.arange(1, HEADS + 1)
    expected = flex_attention(q, k, v, lambda s, b, h, i, j: s - slopes[h] * (i - j).abs())
    assert_close(ours(q, k, v, alibi_slopes=slopes), expected)


@pytest.mark.parametrize(("size", "left"), [(64, 0), (25, 3)])
def test_chunks_are_flex_attentions(size, left):
    def sees(b, h, i, j):
        return (j // size <= i // size) & (j // size >= i // size - left)

    q, k, v = torch.randn(3, 2, HEADS, LENGTH, DIM)
    blocks = create_block_mask(sees, None, None, LENGTH, LENGTH, "cpu")
    assert_close(ours(q, k, v, chunk=(size, left)), flex_attention(q, k, v, block_mask=blocks))


@pytest.mark.parametrize("is_decoder", [False, True])
def test_relative_bias_is_t5s(is_decoder):
    config = transformers.T5Config(
        d_model=24, d_kv=DIM, num_heads=HEADS, is_decoder=is_decoder, attn_implementation="eager"
    )
    layer = T5Attention(config, has_relative_attention_bias=True, layer_idx=0).eval()
    x, radius = torch.randn(2, LENGTH, 24), config.relative_attention_max_distance
    table = layer.compute_bias(radius + 1, 2 * radius + 1)[0, :, radius]
    q, k, v = (by_head(project(x)) for project in (layer.q, layer.k, layer.v))
    mixed = ours(q, k, v, scale=1, relative_bias=table)
    assert_close(layer.o(mixed.transpose(1, 2).flatten(2)), layer(x)[0])


def test_a_table_for_each_query_is_wav2vec2_berts():
    config = transformers.Wav2Vec2BertConfig(
        hidden_size=HEADS * DIM,
        num_attention_heads=HEADS,
        position_embeddings_type="relative_key",
        attn_implementation="eager",
    )
    layer, x = Wav2Vec2BertSelfAttention(config).eval(), torch.randn(2, LENGTH, HEADS * DIM)
    left, right = config.left_max_position_embeddings, config.right_max_position_embeddings
    embeddings = layer.distance_embedding(torch.arange(-left, left + 1).clamp(max=right) + left)
    q, k, v = (by_head(project(x)) for project in (layer.linear_q, layer.linear_k, layer.linear_v))
    mixed = ours(q, k, v, relative_bias=q @ embeddings.T * DIM**-0.5)
    assert_close(layer.linear_out(mixed.transpose(1, 2).flatten(2)), layer(x)[0])


def test_sinks_are_gpt_osss():
    q, (k, v) = torch.randn(2, HEADS, LENGTH, DIM), torch.randn(2, 2, 2, LENGTH, DIM)
    layer = SimpleNamespace(sinks=3 * torch.randn(HEADS), num_key_value_groups=2, training=False)
    causal = torch.full((1, 1, LENGTH, LENGTH), -torch.inf).triu(1)
    expected, weights = eager_attention_forward(layer, q, k, v, causal, scaling=0.3)
    options = {"sinks": layer.sinks, "causal": True, "scale": 0.3}
    assert_close(ours(q, k, v, **options), expected.transpose(1, 2))
    assert_close(torch.from_numpy(fastattn.attention_weights(q, k, **options)), weights)
