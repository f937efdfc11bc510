"""The convolution over time."""

from __future__ import annotations

import math
import secrets
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from fastattn._core import checks
from fastattn._core.checks import FLOAT32, Array
from fastattn._core.output import Output
from fastattn._core.quantize import Quantize, checked_quantize
from fastattn.layers import expect_shape
from fastattn.layers.convolution import Axis, Convolution, as_rows, from_rows
from fastattn.nn._module import Leaf, Shapes, Source, parameter
from fastattn.nn._rowwise import activations

_LARGEST = 2**31 - 1


class Conv1d(Leaf):
    """PyTorch's `Conv1d` with channels last, which is also Kaldi's TDNN layer.

    The weight is (out_channels, in_channels / groups, kernel_size). `padding` is the number of zero
    frames at each end, or a pair for the start and the end. `quantize` is as in `Linear`.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        *,
        stride: int = 1,
        padding: int | tuple[int, int] = 0,
        dilation: int = 1,
        groups: int = 1,
        bias: bool = True,
        quantize: Quantize = None,
    ) -> None:
        self.in_channels = checks.integer("in_channels", in_channels, 1)
        self.out_channels = checks.integer("out_channels", out_channels, 1)
        self.groups, self.quantize = checks.integer("groups", groups, 1), checked_quantize(quantize)
        if self.in_channels % self.groups or self.out_channels % self.groups:
            sizes = f"{in_channels} inputs and {out_channels} outputs"
            raise ValueError(f"groups must divide the {sizes}, got {groups}")
        ends = padding if isinstance(padding, tuple | list) and len(padding) == 2 else [padding] * 2
        self._axis = Axis(
            checks.integer("kernel_size", kernel_size, 1, _LARGEST),
            checks.integer("stride", stride, 1, _LARGEST),
            checks.integer("dilation", dilation, 1, _LARGEST),
            *(checks.integer("padding", end, 0, _LARGEST) for end in ends),
        )
        self._shape = self.out_channels, self.in_channels // self.groups, self._axis.taps
        self._bias = np.zeros(self.out_channels, FLOAT32) if checks.flag("bias", bias) else None
        self._seed = secrets.randbits(64)

    @staticmethod
    def from_weights(
        weight: ArrayLike,
        bias: ArrayLike | None = None,
        *,
        stride: int = 1,
        padding: int | tuple[int, int] = 0,
        dilation: int = 1,
        groups: int = 1,
        quantize: Quantize = None,
    ) -> Conv1d:
        """The layer with PyTorch's `weight` and `bias`, which may be arrays or tensors."""
        array = parameter("weight", weight)
        if array.ndim != 3 or not array.size:
            raise checks.wrong_shape("weight", array, "(out, in / groups, taps), none of them 0")
        biases = [] if bias is None else [parameter("bias", bias, array.shape[:1])]
        outputs, inputs, taps = array.shape
        layer = Conv1d(
            inputs * checks.integer("groups", groups, 1),
            outputs,
            taps,
            stride=stride,
            padding=padding,
            dilation=dilation,
            groups=groups,
            bias=bias is not None,
            quantize=quantize,
        )
        layer._load("fastattn", array, *biases)
        return layer

    def __call__(self, x: ArrayLike, *, out: Array | None = None) -> Array:
        """Map ([batch,] frames, in_channels) to ([batch,] frames, out_channels)."""
        array = activations("x", x, self.in_channels)
        if array.ndim not in (2, 3):
            raise checks.wrong_shape("x", array, "(batch, frames, in_channels)")
        if (frames := self._axis.windows(array.shape[-2])) < 1:
            reach = (self._axis.taps - 1) * self._axis.dilation + 1
            raise checks.wrong_shape("x", array, f"at least {reach} frames long, with its padding")
        shape = (*array.shape[:-2], frames, self.out_channels)
        result = Output(out, shape, FLOAT32, [array], dense=True)
        batch = array if array.ndim == 3 else array[None]
        self._block.convolve(batch, [self._axis], self._bias, out=result.buffer)
        return result.finish()

    @cached_property
    def _block(self) -> Convolution:
        """The initial weights, which are drawn only if they are used before others are loaded."""
        weight = np.random.default_rng(self._seed).standard_normal(self._shape, FLOAT32)
        return self._packed(as_rows(weight) / math.sqrt(weight[0].size))

    def _packed(self, rows: Array) -> Convolution:
        return Convolution(rows, self._shape[2:], self.groups, self.quantize)

    def _shapes(self, source: Source) -> Shapes:
        return {"weight": self._shape} | ({} if self._bias is None else {"bias": self._shape[:1]})

    def _load(self, source: Source, *arrays: Array) -> None:
        self._block = self._packed(as_rows(arrays[0]))
        self._bias = arrays[1].astype(FLOAT32) if arrays[1:] else None

    def _parameters(self) -> list[Array]:
        weight = from_rows(self._block.parameters()[0], self._shape[2:])
        return [weight] if self._bias is None else [weight, self._bias.copy()]

    def _pickled_params(self) -> dict[str, Array]:
        rows = {"rows": self._block.parameters(as_stored=True)[0]}
        return rows if self._bias is None else rows | {"bias": self._bias}

    def _unpickle_params(self, params: dict[str, Array]) -> None:
        expect_shape("weight", params["rows"], (self.out_channels, math.prod(self._shape[1:])))
        self._block = self._packed(params["rows"])
        if self._bias is not None:
            self._bias = parameter("bias", params["bias"], self._shape[:1]).astype(FLOAT32)
