"""Making blocks from named tensors, which come from a checkpoint or a pickle."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from fastattn._core.checks import FLOAT32, Array
from fastattn._core.quantize import Quantize
from fastattn.layers import Heads, Linear, Norm

QKV = ("query", "key", "value")
# Fixed by the pickle's format. Any other part is pickled under its own name.
_PICKLED_PARTS = {
    "query": "attention.dense1",
    "key": "attention.dense2",
    "value": "attention.dense3",
    "attention_output": "attention.projection",
    "attention_norm": "layernorm1",
    "up": "output.mapping",
    "down": "output.projection",
    "mlp_norm": "layernorm2",
}
_PICKLED_NORM = {"weight": "gamma", "bias": "beta"}


class Tensor(NamedTuple):
    """The weight or the bias of a part, such as "query" in layer 3."""

    layer: int | None
    part: str
    kind: str
    shape: tuple[int, ...]

    @property
    def pickled_name(self) -> str:
        layer = "" if self.layer is None else f"layers.{self.layer}."
        kind = _PICKLED_NORM[self.kind] if self.part.endswith("norm") else self.kind
        return f"{layer}{_PICKLED_PARTS.get(self.part, self.part)}.{kind}"


@dataclass(frozen=True)
class Loader:
    """Reads one block at a time, so that little is in memory besides the packed weights.

    `quantize` applies to attention and MLPs. A bias that the checkpoint lacks is zeros.
    """

    read: Callable[[Tensor], Array]
    quantize: Quantize
    # Tensors, and how to get them back for a pickle from the block that alone holds them.
    held: list[tuple[list[Tensor], Callable[[], Iterable[Array]]]] = field(default_factory=list)
    layer: int | None = None  # in a copy for one layer, which shares `held`

    def table(self, part: str, *shape: int) -> Array:
        """A weight that is used as it is stored."""
        array = self.read(tensor := Tensor(self.layer, part, "weight", shape))
        self.held.append(([tensor], lambda: [array]))
        return array

    def norm(self, part: str, size: int, eps: float, *, bias: bool = True) -> Norm:
        tensors = self._weight_and_bias(part, size)
        norm = Norm("layer", *(self._array(tensor, bias) for tensor in tensors), eps=eps)
        self.held.append((tensors, norm.parameters))
        return norm

    def linear(
        self, part: str, inputs: int, outputs: int, activation: str = "identity", bias: bool = True
    ) -> Linear:
        """A head's linear layer, which is never quantized."""
        return replace(self, quantize=None).joined_linear({part: outputs}, inputs, bias, activation)

    def joined_linear(
        self,
        outputs: Mapping[str, int],
        inputs: int,
        bias: bool,
        activation: str = "identity",
        gated: bool = False,
        heads: Heads | None = None,
    ) -> Linear:
        """One linear layer for parts with the same input, in order or as `heads` lays them out."""

        def stacked(tensors: Iterable[Tensor]) -> Array:
            arrays = [self._array(tensor, bias) for tensor in tensors]
            if len(arrays) == 1:
                return arrays[0]
            return heads.join(*arrays) if heads else np.concatenate(arrays)

        def parts() -> Iterator[Array]:
            for array in linear.parameters(as_stored=True):
                yield from heads.split(array) if heads else np.split(array, len(outputs))

        pairs = [self._weight_and_bias(part, width, inputs) for part, width in outputs.items()]
        weights, biases = zip(*pairs, strict=True)
        arrays = stacked(weights), stacked(biases)
        linear = Linear(*arrays, activation=activation, gated=gated, quantize=self.quantize)
        self.held.append(([*weights, *biases], parts))
        return linear

    def _weight_and_bias(self, part: str, *shape: int) -> list[Tensor]:
        weight = Tensor(self.layer, part, "weight", shape)
        return [weight, weight._replace(kind="bias", shape=shape[:1])]

    def _array(self, tensor: Tensor, has_bias: bool) -> Array:
        is_absent = tensor.kind == "bias" and not has_bias
        return np.zeros(tensor.shape, FLOAT32) if is_absent else self.read(tensor)
