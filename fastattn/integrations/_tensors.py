"""Checks on tensors, and views between them and arrays."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from fastattn._core.checks import Array


def expect_tensor(name: str, tensor: object) -> None:
    """Refuse anything but a strided CPU tensor."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if not tensor.is_cpu:
        raise ValueError(f"{name} must be on the CPU, got a tensor on {tensor.device}")
    if tensor.is_nested or tensor.layout != torch.strided:
        raise TypeError(f"{name} must not be nested or sparse; see ragged_attention")


def as_array(name: str, tensor: Tensor) -> Array:
    """View a CPU tensor."""
    expect_tensor(name, tensor)
    if forward_ad.unpack_dual(tensor).tangent is not None:
        raise NotImplementedError(f"fastattn has no forward-mode derivative, but {name} is dual")
    if torch.jit.is_tracing():
        raise NotImplementedError("fastattn cannot be traced: its result would become a constant")
    array: Array
    if tensor.dtype == torch.bfloat16:
        import ml_dtypes

        array = tensor.detach().view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    else:
        array = tensor.numpy(force=True)
    return array


def as_arrays(**tensors: Tensor | None) -> dict[str, Any]:
    """View each tensor that is given."""
    return {name: as_array(name, x) for name, x in tensors.items() if x is not None}


def as_tensor(array: Array) -> Tensor:
    """View a result."""
    if array.itemsize == 2 and array.dtype != np.float16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def with_rank(tensor: Tensor, rank: int) -> Tensor:
    """Add leading axes of size 1 until there are at least `rank`."""
    return tensor if tensor.ndim >= rank else tensor[(None,) * (rank - tensor.ndim)]


def autocast(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Cast as CPU autocast does for PyTorch's attention, which leaves float64 alone."""
    if not torch.is_autocast_enabled("cpu"):
        return tensors
    dtype = torch.get_autocast_dtype("cpu")
    return tuple(
        x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x for x in tensors
    )
