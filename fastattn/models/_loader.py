"""Making blocks from named tensors, which come from a checkpoint or a pickle."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from fastattn._blocks import Attention, Heads, Linear, Mlp, Norm, Rope
from fastattn._core import checks
from fastattn._core.checks import FLOAT32, Array
from fastattn._core.options import checked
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
        norm = Norm(*(self._array(tensor, bias) for tensor in tensors), eps=eps)
        self.held.append((tensors, norm.parameters))
        return norm

    def rms_norm(self, part: str, size: int, eps: float, *, offset: int = 0) -> Norm:
        """Its weight is `offset` plus the tensor."""
        return Norm(offset + self._kept(Tensor(self.layer, part, "weight", (size,))), eps=eps)

    def linear(
        self,
        part: str,
        inputs: int,
        outputs: int,
        activation: str = "identity",
        *,
        gated: bool = False,
        bias: bool = True,
        quantize: Quantize = None,
    ) -> Linear:
        tensors = self._weight_and_bias(part, outputs * (1 + gated), inputs)
        arrays = (self._array(tensor, bias) for tensor in tensors)
        linear = Linear(*arrays, activation=activation, gated=gated, quantize=quantize)
        self.held.append((tensors, linear.parameters))
        return linear

    def mlp(
        self, hidden: int, inner: int, activation: str, *, gated: bool = False, bias: bool = True
    ) -> Mlp:
        """Of the parts "up" and "down"."""
        quantize = self.quantize
        return Mlp(
            self.linear("up", hidden, inner, activation, gated=gated, bias=bias, quantize=quantize),
            self.linear("down", inner, hidden, bias=bias, quantize=quantize),
        )

    def gate_up_mlp(self, hidden: int, inner: int, activation: str, *, bias: bool) -> Mlp:
        """down(activation(gate(x)) * up(x)), of three parts with those names."""
        gate_up = self._joined(
            {"gate": inner, "up": inner},
            hidden,
            lambda *halves: np.concatenate(halves),
            lambda joined: np.split(joined, 2),
            bias=bias,
            gate=activation,
        )
        return Mlp(gate_up, self.linear("down", inner, hidden, bias=bias, quantize=self.quantize))

    def attention(
        self,
        hidden: int,
        heads: Heads,
        *,
        rope: Rope | None = None,
        bias: bool = True,
        scale: float | None = None,
        relative_bias: Array | None = None,
        head_norms: tuple[Norm, Norm] | None = None,
    ) -> Attention:
        """Of the parts "query", "key", "value" and "attention_output"."""
        widths = dict(zip(_QKV, (heads.width, heads.kv_width, heads.kv_width), strict=True))
        qkv = self._joined(widths, hidden, heads.join, heads.split, bias=bias)
        output = self.linear(
            "attention_output", heads.width, hidden, bias=bias, quantize=self.quantize
        )
        options = {"scale": scale, "relative_bias": relative_bias, "quantize": self.quantize}
        return Attention(heads, qkv, output, rope, checked(options, DenseForward), head_norms)

    def _joined(
        self,
        outputs: Mapping[str, int],
        inputs: int,
        join: Callable[..., Array],
        split: Callable[[Array], Iterable[Array]],
        *,
        bias: bool,
        gate: str | None = None,
    ) -> Linear:
        """One map for several parts that take the same input."""
        parts = [self._weight_and_bias(part, width, inputs) for part, width in outputs.items()]
        weights, biases = zip(*parts, strict=True)
        linear = Linear(
            join(*(self._array(tensor, bias) for tensor in weights)),
            join(*(self._array(tensor, bias) for tensor in biases)),
            activation=gate or "identity",
            gated=gate is not None,
            quantize=self.quantize,
        )
        self.held.append(
            ([*weights, *biases], lambda: [x for y in linear.parameters() for x in split(y)])
        )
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
