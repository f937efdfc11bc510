"""What an architecture provides, and the helpers that all of them use."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import TypeAlias

from fastattn._blocks import Heads, Workspace
from fastattn._core.checks import Array
from fastattn._kernels import Split
from fastattn.models._loader import Loader
from fastattn.models._text import Batch
from fastattn.models._values import SIZE, TEXTS, Values, number, supported, whole

Layer: TypeAlias = Callable[[Array, Workspace], Array]
# Token ids and their types to hidden states. No id is negative, and no sequence over `longest`.
Network: TypeAlias = Callable[[Array, Array | None, Split], Array]
# A batch's hidden states to each sequence's logits.
Classifier: TypeAlias = Callable[[Array, Batch], Array]

LAYERS, EPS, WINDOW = whole(0, 1024), number(0, 1e30), whole(0, 2**63 - 1)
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

    prefix: str  # of the encoder's tensors, in a checkpoint that has a head
    # The checkpoint's name for each part, where "{}" is the layer. If "query", "key" and "value"
    # have the same one, they are stacked in that tensor.
    names: Mapping[str, str]
    refused: tuple[str, ...] = ("is_decoder", "is_causal", "auto_map")  # keys that must be off

    vocabulary: int
    hidden: int
    longest: int  # sequence, in tokens
    token_types = 0
    has_position_table = False  # if it has, no library can run a sequence past `longest`

    @abstractmethod
    def __init__(self, config: Values) -> None: ...

    @property
    def context(self) -> int:
        """The length to which texts are cut, unless a setting gives another."""
        return self.longest

    def check_overrides(self, config: Values) -> None:
        """Refuse keys that would make transformers compute something else.

        Only a checkpoint is checked: a stored pickle may hold such keys, and must still open.
        """
        config.choice("transformers_weights", ["model.safetensors"], "model.safetensors")

    @abstractmethod
    def network(self, load: Loader) -> Network: ...

    @abstractmethod
    def classifier(self, load: Loader, labels: int) -> Classifier: ...


def read_activation(config: Values, key: str, default: str = "gelu") -> str:
    return _ACTIVATIONS[config.choice(key, _ACTIVATIONS, default)]


def read_heads(config: Values, key: str, hidden_key: str, *, rotary: bool = False) -> Heads:
    """Heads that share the hidden size between them."""
    count, hidden = config.read(key, SIZE), config.read(hidden_key, SIZE)
    if hidden % (2 * count if rotary else count):
        evenly = ", into heads of even size for rotary positions" if rotary else ""
        raise ValueError(
            f"{config.place(key)} must divide {hidden_key}, {hidden}{evenly}, got {count}"
        )
    return Heads(count, hidden // count)


def read_layer_types(config: Values) -> list[str] | None:
    """FULL or SLIDING for each layer, if config.json lists them."""
    if not (kinds := config.optional("layer_types", TEXTS)):
        return None
    count, place = config.read("num_hidden_layers", LAYERS, len(kinds)), config.place("layer_types")
    if len(kinds) != count:
        raise ValueError(f"{place} must have one entry per layer, {count}, got {len(kinds)}")
    return [supported(place, kind, [FULL, SLIDING]) for kind in kinds]


def look_up(table: Array, ids: Array) -> Array:
    try:
        return table.take(ids, axis=0)
    except IndexError as error:
        raise ValueError(
            f"tokenizer.json gives a token or a type that has no embedding ({error})"
        ) from None
