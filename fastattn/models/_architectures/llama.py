"""Llama (Touvron et al., 2023): causal, with RMSNorm first, rope, grouped heads and SwiGLU."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from fastattn._blocks import Heads, Norm, RaggedWorkspace, Workspace
from fastattn._core.checks import Array
from fastattn._kernels import Split
from fastattn.models._architectures.base import (
    EPS,
    LAYERS,
    Architecture,
    Classifier,
    Layer,
    Network,
    look_up,
    read_activation,
)
from fastattn.models._architectures.rotary import POSITIONS, THETA, read_rope, rope_section
from fastattn.models._loader import Loader
from fastattn.models._pooling import last_rows
from fastattn.models._values import FLAG, SIZE, Values, whole


class Llama(Architecture):
    prefix = "model"
    names: Mapping[str, str] = {
        "words": "embed_tokens",
        "attention_norm": "layers.{}.input_layernorm",
        "query": "layers.{}.self_attn.q_proj",
        "key": "layers.{}.self_attn.k_proj",
        "value": "layers.{}.self_attn.v_proj",
        "attention_output": "layers.{}.self_attn.o_proj",
        "mlp_norm": "layers.{}.post_attention_layernorm",
        "gate": "layers.{}.mlp.gate_proj",
        "up": "layers.{}.mlp.up_proj",
        "down": "layers.{}.mlp.down_proj",
        "last_norm": "norm",
        "classifier": "score",
    }
    refused: tuple[str, ...] = ("auto_map", "use_bidirectional_attention")
    default_head_size: int | None = None
    word_scale = 1.0

    def __init__(self, config: Values) -> None:
        self.vocabulary = config.read("vocab_size", SIZE)
        self.hidden = config.read("hidden_size", SIZE)
        self.inner = config.read("intermediate_size", SIZE)
        self.heads = _grouped_heads(config, self.hidden, self.default_head_size)
        self.longest = config.read("max_position_embeddings", POSITIONS)
        self.layers = config.read("num_hidden_layers", LAYERS)
        self.eps = config.read("rms_norm_eps", EPS, 1e-6)
        self.attention_bias = bool(config.optional("attention_bias", FLAG))
        self.padding_id = config.read("pad_token_id", whole(-1, 2**24), -1)
        self.read_layer_settings(config)

    def read_layer_settings(self, config: Values) -> None:
        self.activation = read_activation(config, "hidden_act", "silu")
        self.mlp_bias = bool(config.optional("mlp_bias", FLAG))
        self.visibility = {"causal": bool(config.read("is_causal", FLAG, True))}
        theta = config.read("rope_theta", THETA, 10000.0)
        self.rope = read_rope(rope_section(config), self.heads.size, theta)

    def check_overrides(self, config: Values) -> None:
        super().check_overrides(config)
        if config.get("is_causal", True) is None:  # transformers is then causal in some batches
            raise ValueError(f"{config.place('is_causal')} must be true or false, got null")
        key = "original_max_position_embeddings"
        if key in config and (in_rope := rope_section(config).get(key)):
            config.choice(key, [in_rope])  # transformers prefers the outer one

    def norm(self, load: Loader, part: str, size: int | None = None) -> Norm:
        return load.rms_norm(part, size or self.hidden, self.eps)

    def head_norms(self, load: Loader) -> tuple[Norm, Norm] | None:
        return None

    def layer(self, load: Loader) -> Layer:
        attention_norm, mlp_norm = self.norm(load, "attention_norm"), self.norm(load, "mlp_norm")
        attention = load.attention(
            self.hidden,
            self.heads,
            rope=self.rope,
            bias=self.attention_bias,
            head_norms=self.head_norms(load),
        )
        mlp = load.gate_up_mlp(self.hidden, self.inner, self.activation, bias=self.mlp_bias)

        def forward(x: Array, workspace: Workspace) -> Array:
            x = attention(attention_norm(x), workspace, options=self.visibility, residual=x)
            return mlp(mlp_norm(x), residual=x, out=x)

        return forward

    def network(self, load: Loader) -> Network:
        words = load.table("words", self.vocabulary, self.hidden)
        layers = [self.layer(load.in_layer(i)) for i in range(self.layers)]
        last_norm = self.norm(load, "last_norm")

        def forward(ids: Array, types: Array | None, split: Split) -> Array:
            x = look_up(words, ids) * np.float32(self.word_scale)
            workspace = RaggedWorkspace(self.heads, split)
            for layer in layers:
                x = layer(x, workspace)
            return last_norm(x, out=x)

        return forward

    def classifier(self, load: Loader, labels: int) -> Classifier:
        """Scores the last token that is not padding. A tokenizer may end a text with that one."""
        score = load.linear("classifier", self.hidden, labels, bias=False)
        return lambda x, batch: score(x[last_rows(batch.ids != self.padding_id, batch.split)])


def _grouped_heads(config: Values, hidden: int, size: int | None) -> Heads:
    count = config.read("num_attention_heads", SIZE)
    kv_count = config.read("num_key_value_heads", SIZE, count)
    size = config.read("head_dim", SIZE, size or hidden // count)
    if count % kv_count:
        place = config.place("num_key_value_heads")
        raise ValueError(f"{place} must divide num_attention_heads, {count}, got {kv_count}")
    if not size or size % 2 or count * size > 2**24:
        raise ValueError(f"{config.place('head_dim')} must be even, and fit a layer, got {size}")
    return Heads(count, size, kv_count)
