"""The transformer that every architecture is a variant of."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from fastattn._core.checks import Array
from fastattn._core.options import Options, checked
from fastattn._kernels import Split
from fastattn.fused._options import DenseForward
from fastattn.layers import Attention, Heads, Mlp, Norm, Rope, Workspace
from fastattn.models._loader import QKV, Loader
from fastattn.models._pooling import sequence_starts
from fastattn.models._text import Batch
from fastattn.models._values import FACTOR, LAYERS, SIZE, TEXTS, THETA, Values, number, supported

Layer: TypeAlias = Callable[[Array, Workspace], Array]
# Token ids and their types to hidden states. No id is negative, and no sequence over `longest`.
Network: TypeAlias = Callable[[Array, Array | None, Split], Array]
# A batch's hidden states to each sequence's logits.
Head: TypeAlias = Callable[[Array, Batch], Array]

FULL, SLIDING = "full_attention", "sliding_attention"

_ACTIVATIONS = {
    "gelu": "gelu_erf",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}


class Architecture(ABC):
    """The settings in a config.json, and the computation that they describe."""

    # The checkpoint's name for each part, where "{}" is the layer. If "query", "key" and "value"
    # have the same one, they are stacked in that tensor. "first_norm", "last_norm", "gate" and the
    # pair "query_norm" and "key_norm" are in the network only if they are named here.
    names: Mapping[str, str]
    aliases: Mapping[str, str] = {}  # the keys that its config.json has in place of the usual ones
    refused: tuple[str, ...] = ("is_decoder", "is_causal", "auto_map")  # keys that must be off

    longest: int  # sequence, in tokens
    trained = 0  # the length that it was trained on, if that may be less
    layers: list[tuple[Rope | None, Options]]  # each one's rope, and the options of its attention
    activation: str
    eps: float
    positions = token_types = 0  # the rows of their tables; 0 if there is none
    attention_bias = mlp_bias = norm_bias = True
    is_rotary = up_holds_gate = False
    word_scale = 1.0

    def __init__(self, config: Values) -> None:
        self.vocabulary: int = config.read("vocab_size", SIZE)
        self.hidden: int = config.read(self.key("hidden_size"), SIZE)
        self.inner: int = config.read(self.key("intermediate_size"), SIZE)
        self.heads = self.read_heads(config)

    def key(self, usual: str) -> str:
        return self.aliases.get(usual, usual)

    def read_heads(self, config: Values) -> Heads:
        """Heads that share the hidden size between them."""
        count = config.read(key := self.key("num_attention_heads"), SIZE)
        if self.hidden % (2 * count if self.is_rotary else count):
            evenly = ", into heads of even size for rotary positions" if self.is_rotary else ""
            hidden = f"{self.key('hidden_size')}, {self.hidden}"
            raise ValueError(f"{config.place(key)} must divide {hidden}{evenly}, got {count}")
        return Heads(count, self.hidden // count)

    @property
    def context(self) -> int:
        """The length to which texts are cut, unless a setting gives another."""
        return self.trained or self.longest

    def check_overrides(self, config: Values) -> None:
        """Refuse keys that would make transformers compute something else.

        Only a checkpoint is checked: a stored pickle may hold such keys, and must still open.
        """
        config.choice("transformers_weights", ["model.safetensors"], "model.safetensors")

    def norm(self, load: Loader, part: str, size: int | None = None) -> Norm:
        return load.norm(part, size or self.hidden, self.eps, bias=self.norm_bias)

    def attention(self, load: Loader) -> Attention:
        rope, options = self.layers[load.layer or 0]
        heads, hidden, bias = self.heads, self.hidden, self.attention_bias
        norms, size = None, heads.size
        if "query_norm" in self.names:
            norms = self.norm(load, "query_norm", size), self.norm(load, "key_norm", size)
        widths = dict(zip(QKV, (heads.width, heads.kv_width, heads.kv_width), strict=True))
        qkv = load.joined_linear(widths, hidden, bias, heads=heads)
        output = load.joined_linear({"attention_output": hidden}, heads.width, bias)
        options = checked(options | {"quantize": load.quantize}, DenseForward)
        return Attention(heads, qkv, output, rope, options, norms)

    def mlp(self, load: Loader) -> Mlp:
        """down(activation(up(x))), or down(activation(gate(x)) * up(x))."""
        parts = ("gate", "up") if "gate" in self.names else ("up",)
        widths = dict.fromkeys(parts, self.inner * (2 if self.up_holds_gate else 1))
        gated = len(parts) == 2 or self.up_holds_gate
        up = load.joined_linear(widths, self.hidden, self.mlp_bias, self.activation, gated)
        return Mlp(up, load.joined_linear({"down": self.hidden}, self.inner, self.mlp_bias))

    def layer(self, load: Loader) -> Layer:
        """A norm before each block. The first needs none if the embeddings have just had one."""
        is_normed = load.layer == 0 and "first_norm" in self.names
        attention_norm = (lambda x: x) if is_normed else self.norm(load, "attention_norm")
        attention, mlp_norm, mlp = self.attention(load), self.norm(load, "mlp_norm"), self.mlp(load)

        def forward(x: Array, workspace: Workspace) -> Array:
            x = attention(attention_norm(x), workspace, residual=x)
            return mlp(mlp_norm(x), residual=x, out=x)

        return forward

    def position_ids(self, ids: Array, split: Split) -> Array:
        rows = np.arange(len(ids))
        return rows if split.count == 1 else rows - sequence_starts(split)

    def network(self, load: Loader) -> Network:
        words = load.table("words", self.vocabulary, self.hidden)
        if self.positions:
            positions = load.table("positions", self.positions, self.hidden)
        if self.token_types:
            token_types = load.table("token_types", self.token_types, self.hidden)
        first_norm = self.norm(load, "first_norm") if "first_norm" in self.names else None
        layers = [self.layer(replace(load, layer=i)) for i in range(len(self.layers))]
        last_norm = self.norm(load, "last_norm") if "last_norm" in self.names else None

        def forward(ids: Array, types: Array | None, split: Split) -> Array:
            x = _look_up(words, ids)
            if self.word_scale != 1:
                x *= np.float32(self.word_scale)
            if self.token_types:
                x += token_types[0] if types is None else _look_up(token_types, types)
            if self.positions:
                x += _look_up(positions, self.position_ids(ids, split))
            x = first_norm(x, out=x) if first_norm else x
            workspace = Workspace(self.heads, split)
            for layer in layers:
                x = layer(x, workspace)
            return last_norm(x, out=x) if last_norm else x

        return forward

    @abstractmethod
    def classifier(self, load: Loader, labels: int) -> Head: ...


def read_activation(config: Values, key: str, default: str = "gelu") -> str:
    return _ACTIVATIONS[config.choice(key, _ACTIVATIONS, default)]


def read_layer_types(config: Values) -> list[str] | None:
    """FULL or SLIDING for each layer, if config.json lists them."""
    if not (kinds := config.optional("layer_types", TEXTS)):
        return None
    count, place = config.read("num_hidden_layers", LAYERS, len(kinds)), config.place("layer_types")
    if len(kinds) != count:
        raise ValueError(f"{place} must have one entry per layer, {count}, got {len(kinds)}")
    return [supported(place, kind, [FULL, SLIDING]) for kind in kinds]


def _look_up(table: Array, ids: Array) -> Array:
    try:
        return table.take(ids, axis=0)
    except IndexError as error:
        raise ValueError(
            f"tokenizer.json gives a token or a type that has no embedding ({error})"
        ) from None


def read_rope(rope: Values, head_size: int, theta: float) -> Rope:
    """From a section in the form of `rope_parameters`, which may override `theta`."""
    rope.choice("partial_rotary_factor", [1], 1)
    key = "rope_type" if rope.get("rope_type") else "type"
    kind = rope.choice(key, ["default", "linear", "llama3"], "default")
    frequencies = Rope.frequencies(head_size, rope.read("rope_theta", THETA, theta))
    if kind == "default":
        return Rope(frequencies)
    slowed = frequencies / rope.read("factor", FACTOR)
    if kind == "linear":
        return Rope(slowed)
    # Llama 3 slows the pairs that made few turns over the original context, and blends in the rest.
    turns = frequencies * (rope.read("original_max_position_embeddings", SIZE) / math.tau)
    few = rope.read("low_freq_factor", FACTOR)
    kept = np.interp(turns, [few, rope.read("high_freq_factor", number(few, 1e6))], [0, 1])
    return Rope(kept * frequencies + (1 - kept) * slowed)


def rope_section(config: Values) -> Values:
    """transformers 4 writes `rope_scaling`; 5, `rope_parameters`."""
    config.choice("partial_rotary_factor", [1], 1)
    return config.section("rope_scaling") or config.section("rope_parameters")
