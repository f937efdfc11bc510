"""Making blocks from named tensors, which come from a checkpoint or a pickle."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from fastattn._blocks import Attention, Heads, Linear, Mlp, Norm, Rope
from fastattn._core import checks
from fastattn._core.checks import FLOAT32, Array
from fastattn._core.options import Options, checked
from fastattn._core.quantize import Quantize
from fastattn.fused._options import DenseForward
from fastattn.models._weights import Weights

_QKV = ("query", "key", "value")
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
    is_table: bool = False

    @property
    def pickled_name(self) -> str:
        layer = "" if self.layer is None else f"layers.{self.layer}."
        kind = _PICKLED_NORM[self.kind] if self.part.endswith("norm") else self.kind
        return f"{layer}{_PICKLED_PARTS.get(self.part, self.part)}.{kind}"


Reader: TypeAlias = Callable[[Tensor], Array]
# Tensors, and how to get them back from the block that alone holds them.
Held: TypeAlias = tuple[list[Tensor], Callable[[], Iterable[Array]]]


def checkpoint_reader(weights: Weights, names: Mapping[str, str]) -> Reader:
    def read(tensor: Tensor) -> Array:
        name = f"{names.get(tensor.part, tensor.part).format(tensor.layer)}.{tensor.kind}"
        if tensor.part in _QKV and names["query"] == names["key"]:
            return weights.read(name, tensor.shape, _QKV.index(tensor.part), len(_QKV))
        return weights.read(name, tensor.shape, table=tensor.is_table)

    return read


def pickle_reader(params: Mapping[str, Array]) -> Reader:
    def read(tensor: Tensor) -> Array:
        name = tensor.pickled_name
        checks.expect_shape(name, params[name], tensor.shape, "by the pickle's config")
        return params[name]

    return read


def pickled(held: Iterable[Held]) -> dict[str, Array]:
    """The `params` that `pickle_reader` takes."""
    return {
        tensor.pickled_name: array
        for tensors, arrays in held
        for tensor, array in zip(tensors, arrays(), strict=True)
    }


@dataclass(frozen=True)
class Loader:
    """Reads one block at a time, so that little is in memory besides the packed weights.

    `quantize` applies to attention and MLPs. A bias that the checkpoint lacks is zeros.
    """

    read: Reader
    quantize: Quantize
    held: list[Held] = field(default_factory=list)
    layer: int | None = None

    def in_layer(self, layer: int) -> Loader:
        return replace(self, layer=layer)

    def table(self, part: str, rows: int, width: int) -> Array:
        return self._kept(Tensor(self.layer, part, "weight", (rows, width), is_table=True))

    def norm(self, part: str, size: int, eps: float, *, bias: bool = True) -> Norm:
        tensors = self._weight_and_bias(part, size)
        norm = Norm("layer", *(self._array(tensor, bias) for tensor in tensors), eps=eps)
        self.held.append((tensors, norm.parameters))
        return norm

    def rms_norm(self, part: str, size: int, eps: float, offset: int) -> Norm:
        """Its weight is `offset` plus the tensor."""
        weight = offset + self._kept(Tensor(self.layer, part, "weight", (size,)))
        return Norm("rms", weight, eps=eps)

    def linear(
        self, part: str, inputs: int, outputs: int, activation: str = "identity", bias: bool = True
    ) -> Linear:
        """A head's map, which is never quantized."""
        return replace(self, quantize=None)._map({part: outputs}, inputs, bias, activation)

    def mlp(
        self, hidden: int, inner: int, activation: str, parts: Sequence[str], bias: bool
    ) -> Mlp:
        """down(activation(up(x))), or down(activation(gate(x)) * up(x)) if `parts` has both.

        A part that is listed twice holds both of those maps, one above the other.
        """
        widths = {part: inner * parts.count(part) for part in parts}
        up = self._map(widths, hidden, bias, activation, gated=len(parts) == 2)
        return Mlp(up, self._map({"down": hidden}, inner, bias))

    def attention(
        self,
        hidden: int,
        heads: Heads,
        rope: Rope | None,
        options: Options,
        head_norms: tuple[Norm, Norm] | None,
        bias: bool,
    ) -> Attention:
        widths = dict(zip(_QKV, (heads.width, heads.kv_width, heads.kv_width), strict=True))
        qkv = self._map(widths, hidden, bias, heads=heads)
        output = self._map({"attention_output": hidden}, heads.width, bias)
        options = checked({**options, "quantize": self.quantize}, DenseForward)
        return Attention(heads, qkv, output, rope, options, head_norms)

    def _map(
        self,
        outputs: Mapping[str, int],
        inputs: int,
        bias: bool,
        activation: str = "identity",
        gated: bool = False,
        heads: Heads | None = None,
    ) -> Linear:
        """One map for the parts that take the same input, in order or as `heads` lays them out."""

        def joined(tensors: Iterable[Tensor]) -> Array:
            arrays = [self._array(tensor, bias) for tensor in tensors]
            if len(arrays) == 1:
                return arrays[0]
            return heads.join(*arrays) if heads else np.concatenate(arrays)

        def parts() -> Iterator[Array]:
            for array in linear.parameters():
                yield from heads.split(array) if heads else np.split(array, len(outputs))

        pairs = [self._weight_and_bias(part, width, inputs) for part, width in outputs.items()]
        weights, biases = zip(*pairs, strict=True)
        linear = Linear(
            joined(weights),
            joined(biases),
            activation=activation,
            gated=gated,
            quantize=self.quantize,
        )
        self.held.append(([*weights, *biases], parts))
        return linear

    def _kept(self, tensor: Tensor) -> Array:
        array = self.read(tensor)
        self.held.append(([tensor], lambda: [array]))
        return array

    def _weight_and_bias(self, part: str, *shape: int) -> list[Tensor]:
        return [
            Tensor(self.layer, part, "weight", shape),
            Tensor(self.layer, part, "bias", shape[:1]),
        ]

    def _array(self, tensor: Tensor, has_bias: bool) -> Array:
        is_absent = tensor.kind == "bias" and not has_bias
        return np.zeros(tensor.shape, FLOAT32) if is_absent else self.read(tensor)
