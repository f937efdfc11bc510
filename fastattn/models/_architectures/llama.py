"""Llama and its descendants: causal, with RMSNorm first, rope, grouped heads and a gated MLP."""

import math
from collections.abc import Mapping

from fastattn._core.checks import Array
from fastattn._core.options import Options
from fastattn.layers import Heads, Norm, Workspace
from fastattn.models._architectures import base
from fastattn.models._architectures.base import FULL, SLIDING, Architecture, Head, Layer
from fastattn.models._loader import Loader
from fastattn.models._pooling import last_rows
from fastattn.models._values import EPS, FLAG, LAYERS, POSITIONS, SIZE, THETA, Values, number, whole


class Llama(Architecture):
    """Touvron et al., 2023."""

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
    norm_offset = 0  # which is added to each norm's stored weight

    def __init__(self, config: Values) -> None:
        super().__init__(config)
        self.longest = config.read("max_position_embeddings", POSITIONS)
        self.eps = config.read("rms_norm_eps", EPS, 1e-6)
        self.attention_bias = config.flag("attention_bias")
        self.padding_id = config.read("pad_token_id", whole(-1, 2**24), -1)
        self.read_layers(config, config.read("num_hidden_layers", LAYERS))

    def read_heads(self, config: Values) -> Heads:
        count = config.read("num_attention_heads", SIZE)
        kv_count = config.read("num_key_value_heads", SIZE, count)
        size = config.read("head_dim", SIZE, self.default_head_size or self.hidden // count)
        if count % kv_count:
            place = config.place("num_key_value_heads")
            raise ValueError(f"{place} must divide num_attention_heads, {count}, got {kv_count}")
        if not size or size % 2 or count * size > 2**24:
            raise ValueError(f"{config.place('head_dim')} must be even and fit a layer, got {size}")
        return Heads(count, size, kv_count)

    def read_layers(self, config: Values, count: int) -> None:
        self.activation = base.read_activation(config, "hidden_act", "silu")
        self.mlp_bias = config.flag("mlp_bias")
        theta = config.read("rope_theta", THETA, 10000.0)
        rope = base.read_rope(base.rope_section(config), self.heads.size, theta)
        self.layers = [(rope, {"causal": bool(config.read("is_causal", FLAG, True))})] * count

    def check_overrides(self, config: Values) -> None:
        super().check_overrides(config)
        if config.get("is_causal", True) is None:  # transformers is then causal in some batches
            raise ValueError(f"{config.place('is_causal')} must be true or false, got null")
        key = "original_max_position_embeddings"
        if key in config and (in_rope := base.rope_section(config).get(key)):
            config.choice(key, [in_rope])  # transformers prefers the outer one

    def norm(self, load: Loader, part: str, size: int | None = None) -> Norm:
        return Norm("rms", self.norm_offset + load.table(part, size or self.hidden), eps=self.eps)

    def classifier(self, load: Loader, labels: int) -> Head:
        """Scores the last token that is not padding. A tokenizer may end a text with that one."""
        score = load.linear("classifier", self.hidden, labels, bias=False)
        return lambda x, batch: score(x[last_rows(batch.ids != self.padding_id, batch.split)])


class Qwen3(Llama):
    """Yang et al., 2025: Llama, with an RMSNorm on each head of the queries and the keys."""

    names: Mapping[str, str] = {
        **Llama.names,
        "query_norm": "layers.{}.self_attn.q_norm",
        "key_norm": "layers.{}.self_attn.k_norm",
    }
    refused: tuple[str, ...] = (*Llama.refused, "use_sliding_window", "mlp_bias")
    default_head_size = 128


class Gemma3(Qwen3):
    """Gemma Team, 2025: Qwen3, with norms after each block too, and mostly a window."""

    names: Mapping[str, str] = {
        **Qwen3.names,
        "attention_output_norm": "layers.{}.post_attention_layernorm",
        "mlp_norm": "layers.{}.pre_feedforward_layernorm",
        "mlp_output_norm": "layers.{}.post_feedforward_layernorm",
    }
    refused = ("auto_map", "attn_logit_softcapping")
    default_head_size = 256
    norm_offset, mlp_bias = 1, False

    def read_layers(self, config: Values, count: int) -> None:
        self.word_scale = math.sqrt(self.hidden)
        self.activation = base.read_activation(config, "hidden_activation", "gelu_pytorch_tanh")
        self.padding_id = self.padding_id if "pad_token_id" in config else 0

        scale = config.read("query_pre_attn_scalar", number(1e-6, 1e12), 256) ** -0.5
        causal = not config.flag("use_bidirectional_attention")
        config.choice("is_causal", [causal], causal)
        span = config.read("sliding_window", SIZE, 4096)
        window = (span - 1, 0) if causal else (span // 2, span // 2)
        options: dict[str, Options] = {
            FULL: {"scale": scale, "causal": causal},
            SLIDING: {"scale": scale, "window": window},
        }

        ropes = {}
        for kind, key, theta in (FULL, "rope_theta", 1e6), (SLIDING, "rope_local_base_freq", 1e4):
            rope = config.section("rope_parameters").section(kind)
            if kind == FULL:
                rope.override(config.section("rope_scaling"))
            ropes[kind] = base.read_rope(rope, self.heads.size, config.read(key, THETA, theta))

        every = config.read("sliding_window_pattern", SIZE, 6)
        kinds = [SLIDING if (i + 1) % every else FULL for i in range(count)]
        self.layers = [(ropes[x], options[x]) for x in base.read_layer_types(config) or kinds]

    def layer(self, load: Loader) -> Layer:
        attention_norm, attention_output_norm, mlp_norm, mlp_output_norm = (
            self.norm(load, f"{part}_norm")
            for part in ("attention", "attention_output", "mlp", "mlp_output")
        )
        attention, mlp = self.attention(load), self.mlp(load)

        def forward(x: Array, workspace: Workspace) -> Array:
            y = attention(attention_norm(x), workspace)
            x += attention_output_norm(y, out=y)
            y = mlp(mlp_norm(x))
            x += mlp_output_norm(y, out=y)
            return x

        return forward
