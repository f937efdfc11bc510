"""Linear layers, on weights that are packed once."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fastattn import _kernels
from fastattn._core import checks
from fastattn._core.checks import FLOAT32, Array, DType
from fastattn._core.quantize import INT8, INT16, Quantize, arithmetic_for

WIDEST_STRIP = 64  # of packed columns, on any target
LARGEST_ROUNDED = 1e36  # of weights, so that the sums of a rotation cannot overflow

_DEEPEST_INT8 = 2**31 // 127**2  # whose dot products still fit int32
_INT8_GROUP = 32  # kInt8Group, in csrc/layers/tiles.h
_INT16_SPAN = 512  # kInt16Span, in csrc/core/rows.h
_LARGEST_NORM = 32767  # of a span, after rounding
_SMALLEST_INT16 = 128  # side of a weight whose product repays rounding x, as measured with AVX2


class Linear:
    """activation(x weight^T + bias) + residual, where `activation` is one of the kernels'.

    If `gated`, the activation of the first half of the channels is multiplied by the second half.
    `weight` holds floats, or is `rounded`.
    """

    def __init__(
        self,
        weight: Array,
        bias: Array | None,
        *,
        activation: str = "identity",
        gated: bool = False,
        groups: int = 1,
        quantize: Quantize = None,
    ) -> None:
        self.shape = channels, depth = shape_of(weight)
        self._width = channels // (1 + gated)
        self._activation = _kernels.ACTIVATIONS[activation]
        self._bias = None if bias is None else bias.astype(FLOAT32)
        self._type = _arithmetic(quantize, channels, depth)
        matrix, self._scales = _in_arithmetic(weight, self._type, bool(quantize))
        self._matrix = _kernels.PackedMatrix(matrix, gated, self._scales, groups)

    def __call__(
        self, x: Array, residual: Array | None = None, out: Array | None = None, first: int = 0
    ) -> Array:
        """`out` may take only some columns, from a `first` that is a multiple of WIDEST_STRIP."""
        if out is None:
            out = _kernels.new_rows(len(x), self._width)
        self._matrix.apply(x, self._bias, self._activation, residual, out, first)
        return out

    @property
    def apply_at(self) -> Callable[..., None]:
        """The kernel itself, for a caller that has only the addresses of its tensors."""
        return self._matrix.apply_at

    @property
    def arithmetic(self) -> str:
        return self._type.name

    def parameters(self, as_stored: bool = False) -> list[Array]:
        """Copies of the weight and, if there is one, the bias. They make the same layer again.

        If `as_stored`, a weight of integers is `rounded`, and is not turned back into floats.
        """
        self._matrix.unpack(weight := _padded(self.shape, self._type))
        if self._scales is not None:
            weight = rounded(weight[:, : self.shape[1]], self._scales)
        weight = weight if as_stored else as_floats(weight)
        return [weight] if self._bias is None else [weight, self._bias.copy()]


@dataclass
class Mlp:
    """down(up(x)) + residual. The activation, and any gate, is part of `up`."""

    up: Linear
    down: Linear

    def __call__(self, x: Array, residual: Array | None = None, out: Array | None = None) -> Array:
        return self.down(self.up(x), residual, out)


def rounded(levels: Array, scales: Array) -> Array:
    """A weight as it is stored on any CPU: a record for each row, which is `levels * scale`.

    int8 levels are those of the rotated row (csrc/layers/hadamard.h). Records are cut and joined
    as the rows of a float weight are.
    """
    records = np.empty(
        len(scales), [("scale", FLOAT32), ("levels", levels.dtype, levels.shape[1:])]
    )
    records["scale"], records["levels"] = scales, levels
    return records


def shape_of(weight: Array) -> tuple[int, ...]:
    return weight["levels"].shape if weight.dtype.names else weight.shape


def expect_shape(name: str, stored: Array, shape: tuple[int, ...]) -> None:
    """For a parameter from a pickle, which may be `rounded`."""
    array = stored["levels"] if stored.dtype.names else stored
    checks.expect_shape(name, array, shape, "by the pickle's config")


def as_floats(weight: Array) -> Array:
    if not weight.dtype.names:
        return checks.readable(weight, FLOAT32)
    floats: Array = weight["levels"] * weight["scale"][:, None]
    if weight["levels"].dtype == INT8:
        _kernels.rotate_back(floats)
    return floats


def _arithmetic(quantize: Quantize, channels: int, depth: int) -> DType:
    dtype = arithmetic_for("int16" if quantize and depth > _DEEPEST_INT8 else quantize)
    return FLOAT32 if dtype is INT16 and min(channels, depth) < _SMALLEST_INT16 else dtype


def _padded(shape: tuple[int, ...], dtype: DType) -> Array:
    """Zeros, in rows of the length that `PackedMatrix` takes."""
    unit = _INT8_GROUP if dtype is INT8 else 4 // dtype.itemsize
    return np.zeros((shape[0], -(-shape[1] // unit) * unit), dtype)


def _in_arithmetic(weight: Array, dtype: DType, must_be_finite: bool) -> tuple[Array, Array | None]:
    """The padded levels and their scales, or the floats and None."""
    if weight.dtype.names and weight["levels"].dtype == dtype:
        levels = _padded(shape := shape_of(weight), dtype)
        levels[:, : shape[1]] = weight["levels"]
        return levels, weight["scale"].copy()
    weight = as_floats(weight)
    if must_be_finite and not (weight.min() > -LARGEST_ROUNDED and weight.max() < LARGEST_ROUNDED):
        raise ValueError("weight must be finite, and under 1e36, to be quantised")
    if dtype is INT8:
        levels, scales = _padded(weight.shape, INT8), np.empty(len(weight), FLOAT32)
        _kernels.round_weights(weight, levels, scales)
        return levels, scales
    return _as_int16(weight) if dtype is INT16 else (weight, None)


def _as_int16(weight: Array) -> tuple[Array, Array]:
    """int16 levels, and the scale for each row that keeps the norm of every span under 2**15.

    Scales are powers of two. Then level * scale is exact, and rounding that again, as loading a
    state dict does, finds the same levels or a power of two times them, which give the same bits.
    """
    norms = _largest_norms(weight)
    scales = np.ldexp(np.float32(1), np.frexp(np.maximum(norms, 2.0**-111) / _LARGEST_NORM)[1])
    # Rounding adds at most sqrt(span) / 2 to a norm, so it can take only these rows over the limit.
    near = np.flatnonzero(norms / scales >= _LARGEST_NORM - _INT16_SPAN**0.5)
    scales[near[_largest_norms(np.rint(weight[near] / scales[near, None])) >= _LARGEST_NORM]] *= 2
    levels = _padded(weight.shape, INT16)
    np.rint(weight / scales[:, None], out=levels[:, : weight.shape[1]], casting="unsafe")
    return levels, scales


def _largest_norms(rows: Array) -> Array:
    spans = np.split(rows, range(_INT16_SPAN, rows.shape[1], _INT16_SPAN), axis=1)
    squares = [np.einsum("ij,ij->i", span, span, dtype=np.float64) for span in spans]
    norms: Array = np.sqrt(np.max(squares, axis=0))
    return norms
