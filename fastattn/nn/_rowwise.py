"""The layers that act on each token alone: Linear, the feed-forward block and the norms."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal, TypeGuard

import numpy as np
from numpy.typing import ArrayLike

from fastattn import _kernels, layers
from fastattn._core import checks
from fastattn._core.checks import FLOAT32, Array
from fastattn._core.output import Output, narrowed
from fastattn._core.quantize import Quantize, checked_quantize
from fastattn.nn._module import Leaf, Module, Shapes, Source, differs_from_torch, parameter

_INITIAL_DEVIATION = 0.01

_PLAIN = {name: name for name in _kernels.ACTIVATIONS} | {"gelu": "gelu_tanh", "swish": "silu"}
_GATED = {
    "glu": "sigmoid",
    "reglu": "relu",
    "geglu": "gelu_tanh",
    "geglu_erf": "gelu_erf",
    "swiglu": "silu",
}


def is_plain(value: object) -> TypeGuard[Array]:
    """Whether this is a dense, aligned, writeable float32 array, which kernels take as it is."""
    return type(value) is np.ndarray and value.dtype is FLOAT32 and value.flags.carray


def activations(name: str, value: ArrayLike, width: int) -> Array:
    """An argument of shape (..., width), in float32."""
    array = checks.floats(name, value)
    if array.shape[-1:] != (width,):
        raise ValueError(f"{name} must have a last axis of {width}, got shape {array.shape}")
    return checks.readable(narrowed(array, FLOAT32) if array.itemsize > 4 else array, FLOAT32)


def as_rows(array: Array) -> Array:
    """Merge the leading axes."""
    return array.reshape(-1, array.shape[-1])


class Linear(Leaf):
    """activation(x W^T + bias), with W of shape (out_features, in_features).

    "gelu" is the tanh form and "gelu_erf" the exact one. A gated activation ("glu", "reglu",
    "geglu", "geglu_erf", "swiglu") has twice as many rows of W and of the bias: the activation of
    the first half is multiplied by the second. A row's result does not depend on the other rows.

    `quantize`, "int16" or "int8", permits rounding W when it is loaded and x in each call.
    """

    _TRANSPOSED_IN: tuple[Source, ...] = ()  # the sources that store W as (in, out)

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
        self._function, self._gated = _activation_function("activation", activation)
        self._shape = (self.out_features * (1 + self._gated), self.in_features)
        self._has_bias = checks.flag("bias", bias)
        self._seed = secrets.randbits(64)

    @staticmethod
    def from_weights(
        weight: ArrayLike, bias: ArrayLike | None = None, *, quantize: Quantize = None
    ) -> Linear:
        """The layer x W^T + bias, for a `weight` of shape (out_features, in_features).

        Both may be arrays or PyTorch tensors. They are copied, and the weight is packed once.
        """
        matrix = parameter("weight", weight)
        if matrix.ndim != 2 or not matrix.size:
            raise checks.wrong_shape("weight", matrix, "(out_features, in_features), neither 0")
        vector = None if bias is None else parameter("bias", bias, matrix.shape[:1])
        linear = Linear(matrix.shape[1], len(matrix), bias=bias is not None, quantize=quantize)
        linear._block = linear._packed(matrix, vector)
        return linear

    def __call__(
        self, x: ArrayLike, *, residual: ArrayLike | None = None, out: Array | None = None
    ) -> Array:
        """Apply it to x, of shape (..., in_features), and add `residual` after the activation."""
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
        result = Output(out, shape, FLOAT32, inputs, dense=len(shape) > 2)
        self._block(as_rows(array), added, as_rows(result.buffer))
        return result.finish()

    @cached_property
    def _block(self) -> layers.Linear:
        """The initial weights, which are drawn only if they are used before others are loaded."""
        weight = np.random.default_rng(self._seed).standard_normal(self._shape, FLOAT32)
        weight *= _INITIAL_DEVIATION
        return self._packed(weight, np.zeros(len(weight), FLOAT32) if self._has_bias else None)

    def _packed(self, weight: Array, bias: Array | None = None) -> layers.Linear:
        return layers.Linear(
            weight, bias, activation=self._function, gated=self._gated, quantize=self.quantize
        )

    def _shapes(self, source: Source) -> Shapes:
        weight = self._shape[::-1] if source in self._TRANSPOSED_IN else self._shape
        return {"weight": weight, "bias": self._shape[:1]} if self._has_bias else {"weight": weight}

    def _load(self, source: Source, *arrays: Array) -> None:
        weight, *bias = arrays
        self._block = self._packed(weight.T if source in self._TRANSPOSED_IN else weight, *bias)

    def _parameters(self) -> list[Array]:
        return self._block.parameters()

    def _pickled_params(self) -> dict[str, Array]:
        return dict(zip(("weight", "bias"), self._block.parameters(as_stored=True), strict=False))

    def _unpickle_params(self, params: dict[str, Array]) -> None:
        for name, shape in self._shapes("fastattn").items():
            layers.expect_shape(name, params[name], shape)
        self._block = self._packed(params["weight"], params.get("bias"))


class Projection(Linear):
    _TRANSPOSED_IN = ("mindspore",)


@differs_from_torch("hidden_act")
class FeedForward(Module):
    """projection(hidden_act(mapping(x))). `hidden_act` is any activation of `Linear`."""

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        dropout_rate: float = 0.1,
        hidden_act: str = "gelu",
        parallel_config: object = None,
    ) -> None:
        self.hidden_size = checks.integer("hidden_size", hidden_size, 1)
        inner = checks.integer("ffn_hidden_size", ffn_hidden_size, 1)
        checks.rate("dropout_rate", dropout_rate)
        _activation_function("hidden_act", hidden_act)
        self._mapping = Projection(self.hidden_size, inner, activation=hidden_act)
        self._projection = Projection(inner, self.hidden_size)

    def __call__(self, x: ArrayLike) -> Array:
        """Apply it to x, of shape (..., hidden_size)."""
        array = activations("x", x, self.hidden_size)
        rows = as_rows(array)
        return self._forward(rows, None, np.empty(rows.shape, FLOAT32)).reshape(array.shape)

    def _forward(self, x: Array, residual: Array | None, out: Array | None = None) -> Array:
        return self._projection._block(self._mapping._block(x), residual, out)

    def _parts(self, source: Source) -> Mapping[str, Module]:
        names = ("linear1.", "linear2.") if source == "torch" else ("mapping.", "projection.")
        return dict(zip(names, (self._mapping, self._projection), strict=True))


def _activation_function(name: str, activation: str | None) -> tuple[str, bool]:
    """The kernels' name for an activation, and whether it is gated."""
    functions = _PLAIN | _GATED
    if activation is not None and not (isinstance(activation, str) and activation in functions):
        raise ValueError(f"{name} must be one of {sorted(functions)}, got {activation!r}")
    return functions[activation or "identity"], activation in _GATED


class _Norm(Leaf):
    _KIND: Literal["layer", "rms"]

    def __init__(self, size: int, *, eps: float = 1e-5) -> None:
        self.size = checks.integer("size", size, 1)
        beta = np.zeros(self.size) if self._KIND == "layer" else None
        eps = checked_eps("eps", eps)
        self._block = layers.Norm(self._KIND, np.ones(self.size), beta, eps=eps)

    @property
    def eps(self) -> float:
        return self._block.eps

    def __call__(self, x: ArrayLike, *, out: Array | None = None) -> Array:
        """Normalise x, of shape (..., size). `out` may be `x`."""
        if out is None and is_plain(x) and x.shape[1:] == (self.size,):  # as in a decoding step
            return self._block(x, np.empty_like(x))
        array = activations("x", x, self.size)
        result = Output(out, array.shape, FLOAT32, [array], in_place=True, dense=array.ndim > 2)
        self._block(as_rows(array), as_rows(result.buffer))
        return result.finish()

    def _shapes(self, source: Source) -> Shapes:
        names = ("weight", "bias") if source == "torch" else ("gamma", "beta")
        return dict.fromkeys(names if self._KIND == "layer" else names[:1], (self.size,))

    def _load(self, source: Source, *arrays: Array) -> None:
        self._block = layers.Norm(self._KIND, *arrays, eps=self.eps)

    def _parameters(self) -> list[Array]:
        return self._block.parameters()


class LayerNorm(_Norm):
    """(x - mean) / sqrt(variance + eps) * gamma + beta, over the last axis."""

    _KIND = "layer"


class OptionalNorm(LayerNorm):
    """A norm that exists only if the parameters last loaded had any of its own."""

    loaded: layers.Norm | None = None

    def _needs(self, prefix: str, source: Source, given: Mapping[str, Any]) -> Shapes:
        shapes = super()._needs(prefix, source, given)
        return shapes if shapes.keys() & given.keys() else {}

    def _load(self, source: Source, *arrays: Array) -> None:
        self.loaded = layers.Norm(self._KIND, *arrays, eps=self.eps) if arrays else None

    def _parameters(self) -> list[Array]:
        return self.loaded.parameters() if self.loaded else []


@differs_from_torch("eps")
class RMSNorm(_Norm):
    """x / sqrt(mean(x ** 2) + eps) * gamma, over the last axis."""

    _KIND = "rms"

    def __init__(self, size: int, *, eps: float = 1e-6) -> None:
        super().__init__(size, eps=eps)


def checked_eps(name: str, value: object) -> float:
    eps = checks.finite(name, value)
    if eps < 0:
        raise ValueError(f"{name} must not be negative, got {value}")
    return eps
