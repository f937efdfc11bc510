"""Tensors of (batch, channels, *sizes), and the arrays with channels last that the kernels take."""

import math
from typing import Any

import torch
from torch import Tensor

from fastattn import _kernels
from fastattn._core.checks import FLOAT32, Array
from fastattn.integrations.torch._operators import tensors

_POOLED = 2**18  # elements, from which faulting in fresh memory costs more than the pool does


def new_floats(shape: list[int]) -> Tensor:
    """An empty float32 tensor. A large one comes from the pool, and so cannot be resized."""
    if math.prod(shape) < _POOLED:
        return torch.empty(shape, dtype=torch.float32, device="cpu")
    return torch.from_numpy(_kernels.temporary(tuple(shape), FLOAT32))


def channels_last(x: Tensor) -> Array:
    """A contiguous float32 array of (batch, *sizes, channels). It is a view if it can be."""
    if (moved := x.movedim(1, -1)).is_contiguous() or moved.stride(-1) == 1:
        return tensors.as_array("x", moved.float().contiguous())
    out, (batch, channels) = _kernels.temporary(tuple(moved.shape), FLOAT32), x.shape[:2]
    rows = tensors.as_array("x", x.float().contiguous()).reshape(batch, channels, -1)
    _kernels.transpose(rows, out.reshape(batch, -1, channels))
    return out


def channels_first(array: Array) -> Tensor:
    """The view that undoes `channels_last`."""
    return torch.from_numpy(array).movedim(-1, 1)


def as_pytorch_would(y: Any, x: object = None) -> Any:
    """`y` in the layout that PyTorch's convolutions make of `x`, since its user may `view` it."""
    if type(y) is tuple:
        return tuple(as_pytorch_would(part, x) for part in y)
    if not isinstance(y, Tensor) or y.is_contiguous() or _is_channels_last(x):
        return y
    is_transposed = y.ndim > 2 and y.movedim(1, -1).is_contiguous()
    if not (is_transposed and y.dtype is torch.float32 and tensors.is_plain(y)):
        return y.contiguous()
    out, (batch, channels) = new_floats([*y.shape]), y.shape[:2]
    columns = tensors.as_array("out", out).reshape(batch, channels, -1)
    _kernels.transpose(channels_last(y).reshape(batch, -1, channels), columns)
    return out


def _is_channels_last(x: object) -> bool:
    """As PyTorch judges it: by the order of the strides, so that a crop counts too."""
    if not isinstance(x, Tensor) or x.ndim != 4 or x.is_contiguous():
        return False
    batch, channel, line, pixel = x.stride()
    return bool(0 < channel < pixel <= line <= batch)
