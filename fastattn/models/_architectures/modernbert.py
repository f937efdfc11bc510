"""ModernBERT (Warner et al., 2024): norms first, gated MLPs, rope, and a window in most layers."""

from __future__ import annotations

from collections.abc import Mapping

from fastattn._blocks import Norm, RaggedWorkspace, Rope, Workspace
from fastattn._core.checks import Array
from fastattn._kernels import Split
from fastattn.models._architectures.base import (
    EPS,
    FULL,
    LAYERS,
    SLIDING,
    WINDOW,
    Architecture,
    Classifier,
    Layer,
    Network,
    look_up,
    read_activation,
    read_heads,
    read_layer_types,
)
from fastattn.models._architectures.rotary import POSITIONS, THETA
from fastattn.models._loader import Loader
from fastattn.models._pooling import pool
from fastattn.models._values import FLAG, SIZE, Values, number


class ModernBert(Architecture):
    prefix = "model"
    names: Mapping[str, str] = {
        "words": "embeddings.tok_embeddings",
        "first_norm": "embeddings.norm",
        "attention_norm": "layers.{}.attn_norm",
        "query": "layers.{}.attn.Wqkv",
        "key": "layers.{}.attn.Wqkv",
        "value": "layers.{}.attn.Wqkv",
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
        self.attention_bias, self.mlp_bias, self.norm_bias, self.head_bias = (
            bool(config.optional(f"{part}_bias", FLAG))
            for part in ("attention", "mlp", "norm", "classifier")
        )
        self.vocabulary = config.read("vocab_size", SIZE)
        self.hidden = config.read("hidden_size", SIZE)
        self.inner = config.read("intermediate_size", SIZE)
        self.heads = read_heads(config, "num_attention_heads", "hidden_size", rotary=True)
        self.longest = config.read("max_position_embeddings", POSITIONS)
        self.layers = [(_window(config, kind), _theta(config, kind)) for kind in _kinds(config)]
        self.activation = read_activation(config, "hidden_activation")
        self.eps = config.read("norm_eps", EPS, 1e-5)
        self.head_activation = read_activation(config, "classifier_activation")
        self.head_pooling = config.choice("classifier_pooling", ["cls", "mean"], "cls")

    def check_overrides(self, config: Values) -> None:
        super().check_overrides(config)
        config.section("rope_parameters").refuse("rope_theta")  # read only by the kind of layer

    def norm(self, load: Loader, part: str) -> Norm:
        return load.norm(part, self.hidden, self.eps, bias=self.norm_bias)

    def layer(self, load: Loader, window: int | None, rope: Rope) -> Layer:
        # The first layer follows the embeddings' norm, and has none of its own.
        attention_norm = self.norm(load, "attention_norm") if load.layer else lambda x: x
        attention = load.attention(self.hidden, self.heads, rope=rope, bias=self.attention_bias)
        visibility = {"window": (window, window)}
        mlp_norm = self.norm(load, "mlp_norm")
        mlp = load.mlp(self.hidden, self.inner, self.activation, gated=True, bias=self.mlp_bias)

        def forward(x: Array, workspace: Workspace) -> Array:
            x = attention(attention_norm(x), workspace, options=visibility, residual=x)
            return mlp(mlp_norm(x), residual=x, out=x)

        return forward

    def network(self, load: Loader) -> Network:
        words = load.table("words", self.vocabulary, self.hidden)
        first_norm, last_norm = self.norm(load, "first_norm"), self.norm(load, "last_norm")
        thetas = {theta for _, theta in self.layers}
        ropes = {theta: Rope(Rope.frequencies(self.heads.size, theta)) for theta in thetas}
        layers = [
            self.layer(load.in_layer(i), window, ropes[theta])
            for i, (window, theta) in enumerate(self.layers)
        ]

        def forward(ids: Array, types: Array | None, split: Split) -> Array:
            x = look_up(words, ids)
            x = first_norm(x, out=x)
            workspace = RaggedWorkspace(self.heads, split)
            for layer in layers:
                x = layer(x, workspace)
            return last_norm(x, out=x)

        return forward

    def classifier(self, load: Loader, labels: int) -> Classifier:
        hidden = self.hidden
        head = load.linear("head", hidden, hidden, self.head_activation, bias=self.head_bias)
        norm = self.norm(load, "head_norm")
        classifier = load.linear("classifier", hidden, labels)
        return lambda x, batch: classifier(norm(head(pool(self.head_pooling, x, batch.split))))


def _kinds(config: Values) -> list[str]:
    if kinds := read_layer_types(config):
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
