"""The calls of the kernels on a packed weight: directly, and as operators that a graph can hold."""

import secrets
import weakref
from typing import Any

import torch
from torch import Tensor

from fastattn import _kernels
from fastattn.integrations.torch._accelerate import layouts
from fastattn.integrations.torch._operators import tensors
from fastattn.layers.convolution import Axis, Convolution, from_rows
from fastattn.layers.linear import WIDEST_STRIP, Linear

# A graph can hold only tensors, so it names a matrix by a key. Keys are random, so that a graph
# which was saved cannot find another model's matrix in another process.
_LINEARS: weakref.WeakValueDictionary[int, Linear] = weakref.WeakValueDictionary()


def key_for(linear: Linear) -> Tensor:
    _LINEARS[key := secrets.randbits(63)] = linear
    return torch.tensor(key, device="cpu")


def multiply(
    linear: Linear,
    x: Tensor,
    shape: list[int],
    bias: Tensor | None = None,
    activation: str = "identity",
    first: int = 0,
    residual: Tensor | None = None,
    join: str = "add",
) -> Tensor:
    x, skipped = _dense_float32(x), first % WIDEST_STRIP
    shape[-1] += skipped
    out, depth = layouts.new_floats(shape), linear.shape[1]
    linear.apply_at(
        x.data_ptr(),
        x.numel() // depth,
        depth,
        0 if bias is None else (bias := _dense_float32(bias)).data_ptr(),
        _kernels.ACTIVATIONS[activation],
        0 if residual is None else (residual := _dense_float32(residual)).data_ptr(),
        _kernels.JOINS[join],
        out.data_ptr(),
        shape[-1],
        first - skipped,
    )
    return out[..., skipped:].contiguous() if skipped else out


def _dense_float32(x: Tensor) -> Tensor:
    """Asking costs less than a conversion that has nothing to do."""
    return x if x.dtype is torch.float32 and x.is_contiguous() else x.float().contiguous()


def values(linear: Linear) -> Tensor:
    return torch.from_numpy(from_rows(linear.parameters()[0], getattr(linear, "taps", ())))


def _linear_for(key: Tensor) -> Linear:
    if (linear := _LINEARS.get(int(key))) is None:
        raise RuntimeError("a graph of an accelerated model runs only while that model is loaded")
    return linear


@torch.library.custom_op("fastattn::unpack", mutates_args=())  # type: ignore[untyped-decorator]
def unpack(key: Tensor, shape: list[int]) -> Tensor:
    return values(_linear_for(key)).clone()


@torch.library.custom_op("fastattn::linear", mutates_args=())  # type: ignore[untyped-decorator]
def traced_multiply(key: Tensor, x: Tensor, outputs: int) -> Tensor:
    if (linear := _linear_for(key)).shape != (outputs, x.shape[-1]):
        raise ValueError(f"x must have {linear.shape[1]} features, got shape {tuple(x.shape)}")
    return multiply(linear, x, [*x.shape[:-1], outputs])


@torch.library.custom_op("fastattn::convolution", mutates_args=())  # type: ignore[untyped-decorator]
def traced_convolve(
    key: Tensor,
    x: Tensor,
    bias: Tensor | None,
    shape: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
) -> Tensor:
    layer, axes = _linear_for(key), _axes(shape, stride, padding, dilation)
    fits = isinstance(layer, Convolution) and (layer.inputs, *layer.taps) == (
        x.shape[1],
        *shape[2:],
    )
    if not fits or min(map(Axis.windows, axes, x.shape[2:])) < 1:
        raise RuntimeError(f"x of shape {tuple(x.shape)} does not fit a weight of shape {shape}")
    biases = (
        bias if bias is None else tensors.as_array("bias", _dense_float32(bias.expand(shape[0])))
    )
    y = layer.convolve(layouts.channels_last(x), axes, biases)  # type: ignore[attr-defined]
    return layouts.as_pytorch_would(layouts.channels_first(y))


def _axes(shape: list[int], *steps: list[int]) -> list[Axis]:
    """PyTorch lets one stride, padding or dilation stand for those of both axes."""
    by_axis = zip(shape[2:], *(2 * x for x in steps), strict=False)
    return [Axis(taps, stride, dilation, pad, pad) for taps, stride, pad, dilation in by_axis]


@traced_convolve.register_fake  # type: ignore[untyped-decorator]
def _(key: Tensor, x: Tensor, bias: Any, shape: list[int], *steps: list[int]) -> Tensor:
    sizes = map(Axis.windows, _axes(shape, *steps), x.shape[2:])
    return x.new_empty(x.shape[0], shape[0], *sizes, dtype=torch.float32)


unpack.register_fake(lambda key, shape: key.new_empty(shape, dtype=torch.float32))
traced_multiply.register_fake(lambda key, x, n: x.new_empty(*x.shape[:-1], n, dtype=torch.float32))
