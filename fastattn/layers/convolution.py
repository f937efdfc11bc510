"""Convolutions with channels last, and the group norm that may follow one."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastattn import _kernels
from fastattn._core.checks import FLOAT32, Array
from fastattn._core.quantize import Quantize
from fastattn.layers.linear import Linear, shape_of


class Axis(NamedTuple):
    """How a window moves along one axis. There are `before` and `after` zeros of padding."""

    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    def windows(self, size: int) -> int:
        """How many fit, which is 0 or less if the input is too short."""
        reach = (self.taps - 1) * self.dilation + 1
        return (size + self.before + self.after - reach) // self.stride + 1


class Convolution(Linear):
    """A linear layer over windows. A row of its weight is (*taps, inputs / groups), flattened."""

    def __init__(
        self, weight: Array, taps: Sequence[int], groups: int = 1, quantize: Quantize = None
    ) -> None:
        outputs, depth = shape_of(weight)
        self.taps, self.inputs = tuple(taps), depth // math.prod(taps) * groups
        # A depthwise weight is packed as one group, and multiplied lane by lane in float32.
        self._is_depthwise = groups > 1 and outputs == self.inputs == groups
        if self._is_depthwise:
            groups, quantize = 1, None
        super().__init__(weight, None, groups=groups, quantize=quantize)

    def convolve(
        self,
        x: Array,
        axes: Sequence[Axis],
        bias: Array | None,
        gains: Array | None = None,
        activation: str = "identity",
        residual: Array | None = None,
        join: str = "add",
        out: Array | None = None,
    ) -> Array:
        """activation(gains * sums + bias), joined with `residual`, as (batch, *windows, outputs).

        `x` is (batch, *sizes, inputs), with one or two sizes. `residual` and `out` are contiguous.
        """
        counts = [axis.windows(size) for axis, size in zip(axes, x.shape[1:], strict=False)]
        if out is None:
            out = _kernels.temporary((len(x), *counts, self.shape[0]), FLOAT32)
        geometry = [(count, *axis[:4]) for count, axis in zip(counts, axes, strict=True)]
        self._matrix.convolve(
            x,
            [(1, *Axis()[:4]), *geometry][-2:],
            self._is_depthwise,
            gains,
            bias,
            _kernels.ACTIVATIONS[activation],
            None if residual is None else residual.reshape(-1, self.shape[0]),
            _kernels.JOINS[join],
            out.reshape(-1, self.shape[0]),
        )
        return out


def as_rows(weight: Array) -> Array:
    """From PyTorch's (outputs, inputs / groups, *taps) to the rows that `Convolution` takes."""
    return np.moveaxis(weight, 1, -1).reshape(len(weight), -1)


def from_rows(rows: Array, taps: Sequence[int]) -> Array:
    return np.ascontiguousarray(np.moveaxis(rows.reshape(len(rows), *taps, -1), -1, 1))


def group_norm(
    x: Array, groups: int, weight: Array | float, bias: Array | float, eps: float, activation: str
) -> None:
    """Normalise x, of shape (batch, rows, channels), and apply an activation, all in place."""
    batch, rows, channels = x.shape
    sizes = np.diff([*range(0, rows, _kernels.BLOCK_OF_MOMENTS), rows])
    _kernels.column_moments(x, moments := np.empty((batch, 2, len(sizes), channels), FLOAT32))

    def over_groups(blocks: Array) -> Array:
        means = (sizes / rows @ blocks).reshape(batch, groups, -1).mean(2)
        return means.repeat(channels // groups, 1)  # type: ignore[no-any-return]

    with np.errstate(all="ignore"):  # a NaN passes, as it does in every kernel
        mean = over_groups(moments[:, 0])
        variance = over_groups(moments[:, 1] + (moments[:, 0] - mean[:, None]) ** 2)
        gains = weight / np.sqrt(variance + eps)
        affine = np.stack([gains, bias - mean * gains], 1, dtype=FLOAT32)
    _kernels.scale_columns(x, affine, _kernels.ACTIVATIONS[activation])
