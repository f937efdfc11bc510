"""Checks on tensors, and views between them and arrays."""

import ctypes
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from fastattn._core.checks import Array, DType

_PLAIN = Tensor, torch.nn.Parameter
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch
# A buffer type long enough for any tensor, so that NumPy can view memory from a bare address.
_Memory = ctypes.c_char * (sys.maxsize // 2)
_DTYPES: dict[torch.dtype, DType] = {  # bfloat16 joins them once it is needed
    getattr(torch, dtype.name): dtype
    for dtype in map(np.dtype, ("?", "u1", "i1", "i2", "i4", "i8", "f2", "f4", "f8"))
}


def expect_tensors(tensors: Mapping[str, object]) -> None:
    """Refuse anything but strided CPU tensors."""
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
        if not tensor.is_cpu:
            raise ValueError(f"{name} must be on the CPU, got a tensor on {tensor.device}")
        if tensor.is_nested or tensor.layout is not torch.strided:
            raise TypeError(f"{name} must not be nested or sparse; see ragged_attention")


def autocast(**tensors: Tensor) -> Iterable[Tensor]:
    """Check tensors, and cast them as CPU autocast does for attention: all floats but float64."""
    expect_tensors(tensors)
    if not torch.is_autocast_enabled("cpu"):
        return tensors.values()
    dtype = torch.get_autocast_dtype("cpu")
    return [
        x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x
        for x in tensors.values()
    ]


def needs_grad(x: object) -> bool:
    """Whether autograd would record an operation on this."""
    return isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled()


def expect_constants(**tensors: object) -> None:
    for name, x in tensors.items():
        if needs_grad(x):
            raise no_gradient(name)


def no_gradient(what: str) -> NotImplementedError:
    advice = "detach or freeze it, or run under torch.no_grad()"
    return NotImplementedError(f"fastattn has no gradient for {what}, which requires one; {advice}")


def is_traced() -> bool:
    """Whether a compiler, a tracer or a transform must see each operation."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
        or torch._C._is_tracing()
    )


def is_in_forward_mode() -> bool:
    return bool(forward_ad._current_level >= 0)


def is_plain(*tensors: Tensor | None) -> bool:
    """Whether a kernel may read these from memory, with nothing in PyTorch that must see it."""
    if is_traced() or is_in_forward_mode():
        return False
    for x in tensors:
        if x is not None and not (
            type(x) in _PLAIN
            and x.is_cpu
            and x.layout is torch.strided
            and not (x.is_nested or x.is_neg() or (x.requires_grad and torch.is_grad_enabled()))
            and x.data_ptr()
        ):
            return False
    return True


def plain_arrays(arguments: dict[str, Any]) -> dict[str, Any] | None:
    """`arguments` with their tensors viewed, or None if autograd or a subclass must see one."""
    arrays, may_have_tangents = dict(arguments), is_in_forward_mode()
    for name, x in arguments.items():
        if type(x) in _PLAIN and x.is_cpu and not (x.requires_grad and torch.is_grad_enabled()):
            if may_have_tangents and forward_ad.unpack_dual(x).tangent is not None:
                return None
            arrays[name] = as_array(name, x)
        elif x is None:
            del arrays[name]
        elif isinstance(x, Tensor):
            return None
    return arrays


def as_array(name: str, tensor: Tensor) -> Array:
    """View a strided CPU tensor. `numpy()` would forbid resizing its storage ever after."""
    if (dtype := _DTYPES.get(tensor.dtype)) is None:
        dtype = _rare_dtype(name, tensor.dtype)
    if tensor.is_neg():
        tensor = tensor.resolve_neg()
    if not (address := tensor.data_ptr()):
        if tensor.numel():
            raise ValueError(f"{name} must have memory, but its storage has been freed")
        return np.empty(tensor.shape, dtype)
    memory: Any = _Memory.from_address(address)
    memory.owner = tensor
    if tensor.is_contiguous():
        return np.ndarray(tensor.shape, dtype, memory)
    strides = [stride * dtype.itemsize for stride in tensor.stride()]
    return np.ndarray(tensor.shape, dtype, memory, 0, strides)


def _rare_dtype(name: str, dtype: torch.dtype) -> DType:
    if dtype == torch.bfloat16:
        import ml_dtypes

        return _DTYPES.setdefault(dtype, np.dtype(ml_dtypes.bfloat16))
    if dtype.is_floating_point or dtype.is_complex:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {dtype}")
    return np.dtype(str(dtype).removeprefix("torch."))


def as_tensor(array: Array) -> Tensor:
    """View a result. Its storage cannot be resized, so users get only copies of it."""
    if array.itemsize == 2 and array.dtype != np.float16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def result_type(dtypes: list[torch.dtype]) -> torch.dtype:
    """The widest floating type. `torch.promote_types` would be recorded in an exported graph."""
    if torch.float64 in dtypes:
        return torch.float64
    return dtypes[0] if all(dtype == dtypes[0] for dtype in dtypes) else torch.float32


def with_rank(tensor: Tensor, rank: int) -> Tensor:
    """Add leading axes of size 1 until there are at least `rank`."""
    return tensor if tensor.ndim >= rank else tensor[(None,) * (rank - tensor.ndim)]


def mask_or_bias(mask: Tensor, rank: int) -> dict[str, Tensor]:
    """PyTorch has one argument for both kinds of mask, and the kernel has one for each."""
    return {"bias" if mask.is_floating_point() else "mask": with_rank(mask, rank)}
