"""A linear map, on weights that are packed once."""

from __future__ import annotations

import numpy as np

from fastattn import _kernels
from fastattn._core import checks
from fastattn._core.checks import FLOAT32, Array

WIDEST_STRIP = 64  # of packed columns, on any target

_DEEPEST_INT8 = 2**31 // 127**2  # whose dot products still fit int32


class Linear:
    """activation(x weight^T + bias) + residual, where `activation` is one of the kernels'.

    If `gated`, the activation of the first half of the channels is multiplied by the second half.
    """

    def __init__(
        self,
        weight: Array,
        bias: Array | None,
        *,
        activation: str = "identity",
        gated: bool = False,
        quantize: str | None = None,
    ) -> None:
        self._shape = channels, depth = weight.shape
        self._width = channels // (1 + gated)
        self._activation = _kernels.ACTIVATIONS[activation]
        self._bias = None if bias is None else bias.astype(FLOAT32)
        self._scales: Array | None = None
        weight = checks.readable(weight, FLOAT32)
        if quantize == "int8" and depth <= _DEEPEST_INT8:
            levels, self._scales = _quantized(weight)
            sums = levels.sum(axis=1, dtype=np.int32)
            self._matrix = _kernels.PackedMatrix(levels, gated, self._scales, sums)
        else:
            self._matrix = _kernels.PackedMatrix(weight, gated)

    def __call__(
        self, x: Array, residual: Array | None = None, out: Array | None = None, first: int = 0
    ) -> Array:
        """`out` may take only some columns, from a `first` that is a multiple of WIDEST_STRIP."""
        if out is None:
            out = _kernels.new_rows(len(x), self._width)
        self._matrix.apply(x, self._bias, self._activation, residual, out, first)
        return out

    def parameters(self) -> list[Array]:
        """Copies of the weight and, if there is one, the bias. They make the same map again."""
        return [self._weight()] if self._bias is None else [self._weight(), self._bias.copy()]

    def _weight(self) -> Array:
        if self._scales is None:
            weight = np.empty(self._shape, FLOAT32)
            self._matrix.unpack(weight)
            return weight
        levels = _levels_for(self._shape)
        self._matrix.unpack(levels)
        restored: Array = levels[:, : self._shape[1]] * self._scales[:, None]
        return restored


def _levels_for(shape: tuple[int, ...]) -> Array:
    return np.zeros((shape[0], -(-shape[1] // 4) * 4), np.int8)  # rows of whole words


def _quantized(weight: Array) -> tuple[Array, Array]:
    """int8 levels, and a scale for each row.

    Scales keep 16 significant bits. Then level * scale is exact, and quantising that again, as
    unpickling does, finds the same levels and scales.
    """
    scales = np.maximum(weight.max(axis=1), -weight.min(axis=1)) / np.float32(127)
    if not np.isfinite(scales).all():
        raise ValueError("weight must be finite to be quantised, got NaN or infinity")
    scales = (np.maximum(scales, np.float32(2**-100)).view(np.uint32) & 0xFFFFFF00).view(FLOAT32)
    levels = _levels_for(weight.shape)
    np.rint(weight / scales[:, None], out=levels[:, : weight.shape[1]], casting="unsafe")
    return levels, scales
