"""Nomic BERT (Nussbaum et al., 2024): BERT with rope and SwiGLU, and no bias in its maps."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from fastattn._blocks import Attention, Mlp
from fastattn.models._architectures.base import EPS, LAYERS, read_activation, read_heads
from fastattn.models._architectures.bert import Bert
from fastattn.models._architectures.rotary import (
    FACTOR,
    POSITIONS,
    THETA,
    DynamicRope,
    read_rope,
    rope_section,
)
from fastattn.models._loader import Loader
from fastattn.models._values import SIZE, Values, whole

_EXTRAPOLATED = 8192  # tokens that its authors allow, beyond the 2,048 of training


class NomicBert(Bert):
    prefix = "nomic_bert"
    has_position_table = False
    names: Mapping[str, str] = {
        **Bert.names,
        "first_norm": "emb_ln",
        **dict.fromkeys(["query", "key", "value"], "encoder.layers.{}.attn.Wqkv"),
        "attention_output": "encoder.layers.{}.attn.out_proj",
        "attention_norm": "encoder.layers.{}.norm1",
        "up": "encoder.layers.{}.mlp.fc11",
        "gate": "encoder.layers.{}.mlp.fc12",
        "down": "encoder.layers.{}.mlp.fc2",
        "mlp_norm": "encoder.layers.{}.norm2",
    }
    # `auto_map` is allowed, as it names the authors' own code. These keys choose variants of it.
    refused = (
        *("is_decoder", "is_causal", "causal", "prenorm", "parallel_block", "use_rms_norm"),
        *("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "moe_every_n_layers"),
        *("rotary_emb_interleaved", "rotary_emb_scale_base", "scale_attn_by_inverse_layer_idx"),
    )

    def __init__(self, config: Values) -> None:
        def key(in_transformers: str, original: str) -> str:
            return in_transformers if in_transformers in config else original

        config.choice("activation_function", ["swiglu"], "swiglu")
        config.choice("rotary_emb_fraction", [1], 1)
        hidden = key("hidden_size", "n_embd")
        self.vocabulary = config.read("vocab_size", SIZE)
        self.hidden = config.read(hidden, SIZE)
        self.inner = config.read(key("intermediate_size", "n_inner"), SIZE)
        self.heads = read_heads(config, key("num_attention_heads", "n_head"), hidden, rotary=True)
        config.choice("head_dim", [self.heads.size], self.heads.size)
        self.layers = config.read(key("num_hidden_layers", "n_layer"), LAYERS)
        self.activation = read_activation(config, "hidden_act", "silu")
        self.eps = config.read(key("layer_norm_eps", "layer_norm_epsilon"), EPS, 1e-12)
        self.token_types = config.read("type_vocab_size", whole(0, 2**24), 2)
        theta = config.read(key("rope_theta", "rotary_emb_base"), THETA, 1000.0)
        self.positions = 0
        self.trained = config.read("max_position_embeddings", POSITIONS, 2048)
        self.longest = max(self.trained, _EXTRAPOLATED)
        rope = rope_section(config)
        is_dynamic = rope.get("rope_type") == "dynamic"
        if is_dynamic:
            rope["rope_type"] = "default"
        self.rope = read_rope(rope, self.heads.size, theta)
        if is_dynamic and (factor := rope.optional("factor", FACTOR)):
            theta = rope.read("rope_theta", THETA, theta)
            self.rope = DynamicRope(self.heads.size, theta, factor, self.trained)
        elif is_dynamic or config.get("rotary_scaling_factor"):
            self.longest = self.trained  # past this, the authors' code and transformers disagree

    @property
    def context(self) -> int:
        return int(self.trained)

    def attention_for_layers(self, load: Loader) -> Callable[[Loader], Attention]:
        return lambda layer: layer.attention(self.hidden, self.heads, rope=self.rope, bias=False)

    def mlp(self, load: Loader) -> Mlp:
        return load.gate_up_mlp(self.hidden, self.inner, self.activation, bias=False)
