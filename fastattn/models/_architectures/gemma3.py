"""Gemma 3 (Gemma Team, 2025): Qwen3, with norms after each block too, and mostly a window."""

from __future__ import annotations

import math
from collections.abc import Mapping

from fastattn._blocks import Norm, Workspace
from fastattn._core.checks import Array
from fastattn._core.options import Options
from fastattn.models._architectures.base import (
    FULL,
    SLIDING,
    Layer,
    read_activation,
    read_layer_types,
)
from fastattn.models._architectures.qwen3 import Qwen3
from fastattn.models._architectures.rotary import THETA, read_rope
from fastattn.models._loader import Loader
from fastattn.models._values import FLAG, SIZE, Values, number

_THETAS = {FULL: ("rope_theta", 1e6), SLIDING: ("rope_local_base_freq", 1e4)}


class Gemma3(Qwen3):
    names: Mapping[str, str] = {
        **Qwen3.names,
        "attention_output_norm": "layers.{}.post_attention_layernorm",
        "mlp_norm": "layers.{}.pre_feedforward_layernorm",
        "mlp_output_norm": "layers.{}.post_feedforward_layernorm",
    }
    refused = ("auto_map", "attn_logit_softcapping")
    default_head_size = 256

    def read_layer_settings(self, config: Values) -> None:
        self.word_scale = math.sqrt(self.hidden)
        self.activation = read_activation(config, "hidden_activation", "gelu_pytorch_tanh")
        self.scale = config.read("query_pre_attn_scalar", number(1e-6, 1e12), 256) ** -0.5
        self.padding_id = self.padding_id if "pad_token_id" in config else 0
        every = config.read("sliding_window_pattern", SIZE, 6)
        self.kinds = read_layer_types(config) or [
            SLIDING if (i + 1) % every else FULL for i in range(self.layers)
        ]

        causal = not config.optional("use_bidirectional_attention", FLAG)
        config.choice("is_causal", [causal], causal)
        span = config.read("sliding_window", SIZE, 4096)
        window = (span - 1, 0) if causal else (span // 2, span // 2)
        self.visibilities: dict[str, Options] = {
            FULL: {"causal": causal},
            SLIDING: {"window": window},
        }

        self.ropes = {}
        for kind, (key, default) in _THETAS.items():
            rope = config.section("rope_parameters").section(kind)
            if kind == FULL:
                rope.override(config.section("rope_scaling"))
            self.ropes[kind] = read_rope(rope, self.heads.size, config.read(key, THETA, default))

    def norm(self, load: Loader, part: str, size: int | None = None) -> Norm:
        return load.rms_norm(part, size or self.hidden, self.eps, offset=1)

    def layer(self, load: Loader) -> Layer:
        kind = self.kinds[load.layer or 0]
        attention_norm, attention_output_norm, mlp_norm, mlp_output_norm = (
            self.norm(load, f"{part}_norm")
            for part in ("attention", "attention_output", "mlp", "mlp_output")
        )
        attention = load.attention(
            self.hidden,
            self.heads,
            rope=self.ropes[kind],
            bias=self.attention_bias,
            scale=self.scale,
            head_norms=self.head_norms(load),
        )
        mlp = load.gate_up_mlp(self.hidden, self.inner, self.activation, bias=False)

        def forward(x: Array, workspace: Workspace) -> Array:
            y = attention(attention_norm(x), workspace, options=self.visibilities[kind])
            x += attention_output_norm(y, out=y)
            y = mlp(mlp_norm(x))
            x += mlp_output_norm(y, out=y)
            return x

        return forward
