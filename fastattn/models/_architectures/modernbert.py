"""ModernBERT (Warner et al., 2024): norms first, gated MLPs, rope, and a window in most layers."""

from collections.abc import Mapping

from fastattn.layers import Rope
from fastattn.models._architectures import base
from fastattn.models._architectures.base import FULL, SLIDING, Architecture, Head
from fastattn.models._loader import Loader
from fastattn.models._pooling import pool
from fastattn.models._values import EPS, LAYERS, POSITIONS, THETA, WINDOW, Values, number


class ModernBert(Architecture):
    is_rotary = up_holds_gate = True
    names: Mapping[str, str] = {
        "words": "embeddings.tok_embeddings",
        "first_norm": "embeddings.norm",
        "attention_norm": "layers.{}.attn_norm",
        **dict.fromkeys(["query", "key", "value"], "layers.{}.attn.Wqkv"),
        "attention_output": "layers.{}.attn.Wo",
        "mlp_norm": "layers.{}.mlp_norm",
        "up": "layers.{}.mlp.Wi",
        "down": "layers.{}.mlp.Wo",
        "last_norm": "final_norm",
        "head": "head.dense",
        "head_norm": "head.norm",
        "classifier": "classifier",
    }

    def __init__(self, config: Values) -> None:
        super().__init__(config)
        self.attention_bias, self.mlp_bias, self.norm_bias, self.head_bias = (
            config.flag(f"{part}_bias") for part in ("attention", "mlp", "norm", "classifier")
        )
        self.longest = config.read("max_position_embeddings", POSITIONS)
        kinds, size = _kinds(config), self.heads.size
        ropes = {kind: Rope(Rope.frequencies(size, _theta(config, kind))) for kind in set(kinds)}
        self.layers = [(ropes[kind], {"window": (_window(config, kind),) * 2}) for kind in kinds]
        self.activation = base.read_activation(config, "hidden_activation")
        self.eps = config.read("norm_eps", EPS, 1e-5)
        self.head_activation = base.read_activation(config, "classifier_activation")
        self.head_pooling = config.choice("classifier_pooling", ["cls", "mean"], "cls")

    def check_overrides(self, config: Values) -> None:
        super().check_overrides(config)
        config.section("rope_parameters").refuse("rope_theta")  # read only by the kind of layer

    def classifier(self, load: Loader, labels: int) -> Head:
        hidden = self.hidden
        head = load.linear("head", hidden, hidden, self.head_activation, bias=self.head_bias)
        norm = self.norm(load, "head_norm")
        classifier = load.linear("classifier", hidden, labels)
        return lambda x, batch: classifier(norm(head(pool(self.head_pooling, x, batch.split))))


def _kinds(config: Values) -> list[str]:
    if kinds := base.read_layer_types(config):
        return kinds
    count = config.read("num_hidden_layers", LAYERS)
    every = config.read("global_attn_every_n_layers", number(1, 2**63), 3)
    return [SLIDING if i % every else FULL for i in range(count)]


def _window(config: Values, kind: str) -> int | None:
    """The keys seen on each side. `local_attention` counts both."""
    if kind == FULL:
        return None
    window: int | None = config.read("sliding_window", WINDOW, None)
    return config.read("local_attention", WINDOW, 128) // 2 if window is None else window


def _theta(config: Values, kind: str) -> float:
    """transformers 4 writes `global_rope_theta` and `local_rope_theta`; 5, `rope_parameters`."""
    rope = config.section("rope_parameters")
    if kind in rope:
        rope = rope.section(kind)
    rope.override(config.section("rope_scaling"))
    rope.choice("type" if rope.get("type") else "rope_type", ["default"], "default")
    theta: float | None = rope.read("rope_theta", THETA, None)
    if theta is None and kind == SLIDING:  # null or 0 here means the global one
        key = "local_rope_theta"
        theta = config.optional(key, THETA) if key in config else 10000.0
    return theta or float(config.read("global_rope_theta", THETA, 160000.0))
