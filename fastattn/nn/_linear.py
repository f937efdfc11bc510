"""A linear map with its activation."""

from __future__ import annotations

import secrets
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastattn import _blocks, _kernels
from fastattn._core import checks
from fastattn._core.checks import FLOAT32, Array
from fastattn._core.quantize import Quantize, checked_quantize
from fastattn.nn._module import Module, Shapes, Source
from fastattn.nn._rows import activations, as_rows, is_plain, write_rows

_INITIAL_DEVIATION = 0.01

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

    `quantize`, "int16" or "int8", permits rounding W when it is loaded and x in each call.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        activation: str | None = None,
        quantize: Quantize = None,
    ) -> None:
        self.in_features = checks.integer("in_features", in_features, 1)
        self.out_features = checks.integer("out_features", out_features, 1)
        self.activation, self.quantize = activation, checked_quantize(quantize)
        self._function, self._gated = activation_function("activation", activation)
        self._shape = (self.out_features * (1 + self._gated), self.in_features)
        self._has_bias = checks.flag("bias", bias)
        self._seed = secrets.randbits(64)

    def __call__(
        self, x: ArrayLike, *, residual: ArrayLike | None = None, out: Array | None = None
    ) -> Array:
        """Map x, of shape (..., in_features), and add `residual` after the activation."""
        # One row takes microseconds, so a call with nothing to convert or refuse goes straight in.
        if residual is None and is_plain(x) and x.shape[1:] == self._shape[1:]:
            size = (len(x), self.out_features)
            if out is None:
                return self._block(x, None, np.empty(size, FLOAT32))
            if is_plain(out) and out.shape == size and not np.may_share_memory(x, out):
                return self._block(x, None, out)
        array = activations("x", x, self.in_features)
        shape = (*array.shape[:-1], self.out_features)
        inputs, added = [array], None
        if residual is not None:
            inputs.append(activations("residual", residual, self.out_features))
            checks.expect_shape("residual", inputs[1], shape, "the result's")
            added = as_rows(inputs[1])
        rows = as_rows(array)
        return write_rows(lambda result: self._block(rows, added, result), out, shape, inputs)

    @cached_property
    def _block(self) -> _blocks.Linear:
        """The initial weights, which are drawn only if they are used before others are loaded."""
        weight = np.random.default_rng(self._seed).standard_normal(self._shape, FLOAT32)
        weight *= _INITIAL_DEVIATION
        return self._packed(weight, np.zeros(len(weight), FLOAT32) if self._has_bias else None)

    def _packed(self, weight: Array, bias: Array | None) -> _blocks.Linear:
        return _blocks.Linear(
            weight, bias, activation=self._function, gated=self._gated, quantize=self.quantize
        )

    def _is_transposed(self, source: Source) -> bool:
        return False

    def _shapes(self, prefix: str, source: Source, given: Mapping[str, Any]) -> Shapes:
        shapes: Shapes = {
            prefix + "weight": self._shape[:: -1 if self._is_transposed(source) else 1]
        }
        if self._has_bias:
            shapes[prefix + "bias"] = self._shape[:1]
        return shapes

    def _load(self, prefix: str, source: Source, params: Mapping[str, Array]) -> None:
        weight = params[prefix + "weight"]
        weight = weight.T if self._is_transposed(source) else weight
        self._block = self._packed(weight, params.get(prefix + "bias"))

    def _state(self, prefix: str) -> Iterator[tuple[str, Array]]:
        return zip((prefix + "weight", prefix + "bias"), self._block.parameters(), strict=False)


class Projection(Linear):
    """A linear map whose weight MindSpore stores as (in, out)."""

    def _is_transposed(self, source: Source) -> bool:
        return source == "mindspore"


def activation_function(name: str, activation: str | None) -> tuple[str, bool]:
    """The kernels' name for an activation, and whether it is gated."""
    functions = _PLAIN | _GATED
    if activation is not None and not (isinstance(activation, str) and activation in functions):
        raise ValueError(f"{name} must be one of {sorted(functions)}, got {activation!r}")
    return functions[activation or "identity"], activation in _GATED
