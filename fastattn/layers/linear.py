"""Linear maps, on weights that are packed once."""

from dataclasses import dataclass

import numpy as np

from fastattn import _kernels
from fastattn._core import checks
from fastattn._core.checks import FLOAT32, Array, DType
from fastattn._core.quantize import INT8, INT16, Quantize, arithmetic_for

WIDEST_STRIP = 64  # of packed columns, on any target

_DEEPEST_INT8 = 2**31 // 127**2  # whose dot products still fit int32
_OUTLIER = 80  # times its row's mean magnitude, as kOutlier in csrc/layers/int8.h
_INT16_SPAN = 512  # kInt16Span, in csrc/core/rows.h
_LARGEST_NORM = 32767  # of a span, after rounding
_SMALLEST_INT16 = 128  # side of a weight whose product repays rounding x, as measured with AVX2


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
        quantize: Quantize = None,
    ) -> None:
        self.shape = channels, depth = weight.shape
        self._width = channels // (1 + gated)
        self._activation = _kernels.ACTIVATIONS[activation]
        self._bias = None if bias is None else bias.astype(FLOAT32)
        self._scales: Array | None = None
        weight = checks.readable(weight, FLOAT32)
        if quantize and not np.isfinite(weight).all():
            raise ValueError("weight must be finite to be quantised, got NaN or infinity")
        self._type = _arithmetic(quantize, channels, depth)
        if self._type is INT8:
            levels, self._scales = _as_int8(weight)
            sums = levels.sum(axis=1, dtype=np.int32)
            self._matrix = _kernels.PackedMatrix(levels, gated, self._scales, sums)
        elif self._type is INT16:
            levels, self._scales = _as_int16(weight)
            self._matrix = _kernels.PackedMatrix(levels, gated, self._scales)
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

    def at(
        self, x: int, rows: int, bias: int, activation: str, out: int, first: int, end: int
    ) -> None:
        """Columns `first` to `end`, for a caller that holds the bias and the activation itself.

        `x`, `bias` and `out` are addresses of contiguous float32 data. No bias is address 0.
        """
        code = _kernels.ACTIVATIONS[activation]
        self._matrix.apply_at(x, rows, self.shape[1], bias, code, out, end - first, first)

    @property
    def arithmetic(self) -> str:
        return self._type.name

    def parameters(self) -> list[Array]:
        """Copies of the weight and, if there is one, the bias. They make the same map again."""
        return [self._weight()] if self._bias is None else [self._weight(), self._bias.copy()]

    def _weight(self) -> Array:
        if self._scales is None:
            weight = np.empty(self.shape, FLOAT32)
            self._matrix.unpack(weight)
            return weight
        levels = _levels_for(self.shape, self._type)
        self._matrix.unpack(levels)
        restored: Array = levels[:, : self.shape[1]] * self._scales[:, None]
        return restored


@dataclass
class Mlp:
    """down(up(x)) + residual. The activation, and any gate, is part of `up`."""

    up: Linear
    down: Linear

    def __call__(self, x: Array, residual: Array | None = None, out: Array | None = None) -> Array:
        return self.down(self.up(x), residual, out)


def _arithmetic(quantize: Quantize, channels: int, depth: int) -> DType:
    dtype = arithmetic_for("int16" if quantize and depth > _DEEPEST_INT8 else quantize)
    return FLOAT32 if dtype is INT16 and min(channels, depth) < _SMALLEST_INT16 else dtype


def _levels_for(shape: tuple[int, ...], dtype: DType) -> Array:
    word = 4 // dtype.itemsize
    return np.zeros((shape[0], -(-shape[1] // word) * word), dtype)  # rows of whole words


def _as_int8(weight: Array) -> tuple[Array, Array]:
    """int8 levels, and a scale for each row.

    Scales keep 16 significant bits. Then level * scale is exact, and quantising that again, as
    unpickling does, finds the same levels and scales.
    """
    scales = np.maximum(weight.max(axis=1), -weight.min(axis=1)) / np.float32(127)
    scales = (np.maximum(scales, np.float32(2**-126)).view(np.uint32) & 0xFFFFFF00).view(FLOAT32)
    levels = _levels_for(weight.shape, INT8)
    steps = weight / scales[:, None]
    # One huge weight rounds the rest of its row to zero, and their sum is lost. There the running
    # sums are rounded instead, so that each weight takes on the error of those before it.
    coarse = np.abs(steps).mean(axis=1) < 127 / _OUTLIER
    sums = np.rint(steps[coarse].cumsum(axis=1, dtype=np.float64))
    steps[coarse] = np.diff(sums, axis=1, prepend=0).clip(-127, 127)
    np.rint(steps, out=levels[:, : weight.shape[1]], casting="unsafe")
    return levels, scales


def _as_int16(weight: Array) -> tuple[Array, Array]:
    """int16 levels, and the scale for each row that keeps the norm of every span under 2**15.

    Scales are powers of two. Then level * scale is exact, and quantising that again, as unpickling
    does, finds the same levels or a power of two times them, which give the same bits.
    """
    norms = _largest_norms(weight)
    scales = np.ldexp(np.float32(1), np.frexp(np.maximum(norms, 2.0**-111) / _LARGEST_NORM)[1])
    # Rounding adds at most sqrt(span) / 2 to a norm, so it can take only these rows over the limit.
    near = np.flatnonzero(norms / scales >= _LARGEST_NORM - _INT16_SPAN**0.5)
    scales[near[_largest_norms(np.rint(weight[near] / scales[near, None])) >= _LARGEST_NORM]] *= 2
    levels = _levels_for(weight.shape, INT16)
    np.rint(weight / scales[:, None], out=levels[:, : weight.shape[1]], casting="unsafe")
    return levels, scales


def _largest_norms(rows: Array) -> Array:
    spans = np.split(rows, range(_INT16_SPAN, rows.shape[1], _INT16_SPAN), axis=1)
    squares = [np.einsum("ij,ij->i", span, span, dtype=np.float64) for span in spans]
    norms: Array = np.sqrt(np.max(squares, axis=0))
    return norms
