"""Linear maps, on weights that are packed once."""

from __future__ import annotations

import secrets
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastattn import _kernels
from fastattn._core import checks
from fastattn._core.checks import FLOAT32, Array
from fastattn.nn._module import Module, Shapes, Source
from fastattn.nn._rows import activations, as_rows, is_plain, write_rows

_INITIAL_DEVIATION = 0.01
_DEEPEST_INT8 = 2**31 // 127**2  # whose dot products still fit int32

_PLAIN = {name: name for name in _kernels.ACTIVATIONS} | {"gelu": "gelu_tanh", "swish": "silu"}
_GATED = {
    "glu": "sigmoid",
    "reglu": "relu",
    "geglu": "gelu_tanh",
    "geglu_erf": "gelu_erf",
    "swiglu": "silu",
}


class Linear(Module):
    """activation(x W^T + bias), with W of shape (out_features, in_features).

    "gelu" is the tanh form and "gelu_erf" the exact one. A gated activation ("glu", "reglu",
    "geglu", "geglu_erf", "swiglu") has twice as many rows of W and of the bias: the activation of
    the first half is multiplied by the second. A row's result does not depend on the other rows.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        activation: str | None = None,
    ) -> None:
        self.in_features = checks.integer("in_features", in_features, 1)
        self.out_features = checks.integer("out_features", out_features, 1)
        self.activation = activation
        self._function, self._gated = activation_function("activation", activation)
        self._shape = (self.out_features * (1 + self._gated), self.in_features)
        bias = checks.flag("bias", bias)
        self._bias: Array | None = np.zeros(self._shape[0], FLOAT32) if bias else None
        self._scales: Array | None = None
        self._seed = secrets.randbits(64)

    def __call__(
        self, x: ArrayLike, *, residual: ArrayLike | None = None, out: Array | None = None
    ) -> Array:
        """Map x, of shape (..., in_features), and add `residual` after the activation."""
        # One row takes microseconds, so a call with nothing to convert or refuse goes straight in.
        if residual is None and is_plain(x) and x.shape[1:] == self._shape[1:]:
            size = (len(x), self.out_features)
            if out is None:
                return self._forward(x, None, np.empty(size, FLOAT32))
            if is_plain(out) and out.shape == size and not np.may_share_memory(x, out):
                return self._forward(x, None, out)
        array = activations("x", x, self.in_features)
        shape = (*array.shape[:-1], self.out_features)
        inputs, added = [array], None
        if residual is not None:
            inputs.append(activations("residual", residual, self.out_features))
            checks.expect_shape("residual", inputs[1], shape, "the result's")
            added = as_rows(inputs[1])
        rows = as_rows(array)
        return write_rows(lambda result: self._forward(rows, added, result), out, shape, inputs)

    def _forward(
        self, x: Array, residual: Array | None = None, out: Array | None = None, first: int = 0
    ) -> Array:
        """Columns from `first`, a multiple of the widest strip: as many as `out` has, or all."""
        if out is None:
            out = _kernels.new_rows(len(x), self.out_features - first)
        self._matrix.apply(x, self._bias, self._function, residual, out, first)
        return out

    @cached_property
    def _matrix(self) -> _kernels.PackedMatrix:
        """The initial weights, which are drawn only if they are used before others are loaded."""
        weight = np.random.default_rng(self._seed).standard_normal(self._shape, FLOAT32)
        weight *= _INITIAL_DEVIATION
        return _kernels.PackedMatrix(weight, self._gated)

    def _set(self, weight: Array, bias: Array | None) -> None:
        weight = checks.readable(weight, FLOAT32)
        if self._quantizes and self.in_features <= _DEEPEST_INT8:
            levels, self._scales = _quantized(weight)
            sums = levels.sum(axis=1, dtype=np.int32)
            self._matrix = _kernels.PackedMatrix(levels, self._gated, self._scales, sums)
        else:
            self._matrix = _kernels.PackedMatrix(weight, self._gated)
        self._bias = None if bias is None else bias.astype(FLOAT32)

    def _weight(self) -> Array:
        if self._scales is None:
            weight = np.empty(self._shape, FLOAT32)
            self._matrix.unpack(weight)
            return weight
        levels = _levels_for(self._shape)
        self._matrix.unpack(levels)
        restored: Array = levels[:, : self.in_features] * self._scales[:, None]
        return restored

    def _is_transposed(self, source: Source) -> bool:
        return False

    def _shapes(self, prefix: str, source: Source, given: Mapping[str, Any]) -> Shapes:
        shapes: Shapes = {
            prefix + "weight": self._shape[:: -1 if self._is_transposed(source) else 1]
        }
        if self._bias is not None:
            shapes[prefix + "bias"] = self._shape[:1]
        return shapes

    def _load(self, prefix: str, source: Source, params: Mapping[str, Array]) -> None:
        weight = params[prefix + "weight"]
        self._set(weight.T if self._is_transposed(source) else weight, params.get(prefix + "bias"))

    def _state(self, prefix: str) -> Iterator[tuple[str, Array]]:
        yield prefix + "weight", self._weight()
        if self._bias is not None:
            yield prefix + "bias", self._bias.copy()


class Projection(Linear):
    """A linear map whose weight MindSpore stores as (in, out)."""

    def _is_transposed(self, source: Source) -> bool:
        return source == "mindspore"


def activation_function(name: str, activation: str | None) -> tuple[int, bool]:
    """The kernels' number for an activation, and whether it is gated."""
    functions = _PLAIN | _GATED
    if activation is not None and not (isinstance(activation, str) and activation in functions):
        raise ValueError(f"{name} must be one of {sorted(functions)}, got {activation!r}")
    return _kernels.ACTIVATIONS[functions[activation or "identity"]], activation in _GATED


def _levels_for(shape: tuple[int, ...]) -> Array:
    return np.zeros((shape[0], -(-shape[1] // 4) * 4), np.int8)  # rows of whole words


def _quantized(weight: Array) -> tuple[Array, Array]:
    """int8 levels, and a scale for each row, of finite weights.

    Scales keep 16 significant bits. Then level * scale is exact, and quantising that again, as
    unpickling does, finds the same levels and scales.
    """
    scales = np.maximum(weight.max(axis=1), -weight.min(axis=1)) / np.float32(127)
    scales = (np.maximum(scales, np.float32(2**-100)).view(np.uint32) & 0xFFFFFF00).view(FLOAT32)
    levels = _levels_for(weight.shape)
    np.rint(weight / scales[:, None], out=levels[:, : weight.shape[1]], casting="unsafe")
    return levels, scales
