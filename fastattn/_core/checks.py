"""Argument checks, and the one place where input is converted to what kernels can read."""

import math
import numbers
import operator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fastattn._core.devices import as_gpu_array, is_on_gpu

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = "np.dtype[Any]"

FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
INT64: DType = np.dtype(np.int64)
_INT64_MAX = 2**63 - 1
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def as_array(name: str, value: object, gpu: bool = False) -> Array:
    """View anything that NumPy or DLPack can. With `gpu`, CUDA memory gives a CuPy array."""
    if type(value) is np.ndarray:
        return value
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array, whose mask would be ignored; fill it first")
    if hasattr(value, "__dlpack_device__") and is_on_gpu(value):
        if not gpu:
            raise TypeError(f"{name} is on a GPU, but must be on the host: it has no GPU path here")
        array: Array = as_gpu_array(name, value)
        return array
    if hasattr(value, "__cuda_array_interface__"):
        raise TypeError(f"{name} is on a GPU but has no DLPack; pass cupy.asarray({name})")
    try:
        if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
            return np.from_dlpack(value)
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} cannot be read as an array: {error}") from error
    except (TypeError, RuntimeError, BufferError) as error:
        raise TypeError(f"{name} cannot be read as an array: {error}") from error


def is_float(dtype: DType) -> bool:
    """Whether this is float16, float32, float64 or bfloat16, in either byte order."""
    return dtype.char in "efd" or dtype.name == "bfloat16"


def floats(name: str, value: object, gpu: bool = False) -> Array:
    """View a data operand."""
    array = value if type(value) is np.ndarray else as_array(name, value, gpu)  # saves a call
    if array.dtype is not FLOAT32 and not is_float(array.dtype):
        raise TypeError(
            f"{name} must be float16, bfloat16, float32 or float64, got {array.dtype.name}"
        )
    return array


def finite_floats(name: str, value: object) -> Array:
    array = floats(name, value)
    if not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite, got {array[~np.isfinite(array)][0]}")
    return array


def packed(name: str, value: object) -> Array:
    array = floats(name, value)
    if array.ndim != 3:
        raise wrong_shape(name, array, "(tokens, heads, dim)")
    return array


def result_type(first: Array, *others: Array) -> DType:
    """The widest type of the data operands; float16 with bfloat16 gives float32."""
    dtype = first.dtype
    for other in others:
        if other.dtype is not dtype and other.dtype.char != dtype.char:
            dtype = FLOAT64 if 8 in (dtype.itemsize, other.itemsize) else FLOAT32
    return dtype if dtype.isnative else dtype.newbyteorder()


def compute_type(dtype: DType) -> DType:
    """The type that kernels work in, for results of this type."""
    return FLOAT64 if dtype.itemsize == 8 else FLOAT32


def is_readable(array: Array, dtype: DType) -> bool:
    """Whether a kernel for `dtype` can use the array where it lies."""
    return (
        array.dtype == dtype
        and (array.strides[-1] == array.itemsize or array.shape[-1] <= 1)
        and array.flags.aligned
    )


def readable(array: Array, dtype: DType) -> Array:
    """The array itself if a kernel can read it, or else a copy whose broadcast axes stay so."""
    if (array.dtype is dtype and array.flags.carray) or is_readable(array, dtype):  # quickest first
        return array
    distinct = tuple(slice(None) if stride else slice(1) for stride in array.strides[:-1])
    copy = array[distinct].astype(dtype, order="C")
    return copy if copy.shape == array.shape else np.broadcast_to(copy, array.shape)


def computable(*arrays: Array) -> tuple[DType, list[Array]]:
    """The result's type, and the data operands made `readable` in its compute type."""
    compute = compute_type(dtype := result_type(*arrays))
    return dtype, [readable(array, compute) for array in arrays]


def stored(array: Array, compute: DType) -> Array:
    """`readable`, for kernels that widen 16 bits themselves when they compute in float32."""
    is_narrow = compute is FLOAT32 and array.itemsize == 2
    return readable(array, result_type(array) if is_narrow else compute)


def without_repeats(array: Array) -> Array:
    """A view with each broadcast axis cut to size 1."""
    return array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]


def as_matrix(array: Array) -> Array:
    """With the axes after the first joined, which `reshape(len(array), -1)` refuses for no rows."""
    return array.reshape(len(array), math.prod(array.shape[1:]))


def expect_shape(name: str, array: Array, shape: tuple[int, ...], reason: str) -> None:
    """Refuse any other shape. `reason` says where the expected one comes from."""
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape} ({reason}), got {array.shape}")


def wrong_shape(name: str, array: Array, form: str, hint: str = "") -> ValueError:
    """The error for an array that lacks the axes in `form`, such as "(rows, dim)"."""
    advice = f"; {hint}" if hint else ""
    return ValueError(f"{name} must be {form}, got shape {array.shape}{advice}")


def flag(name: str, value: object) -> bool:
    """Any value that `bool` accepts, as True or False."""
    try:
        return bool(value)
    except (ValueError, RuntimeError):  # from an array, or a tensor, of several elements
        raise TypeError(f"{name} must be True or False, got {value!r}") from None


def integer(name: str, value: Any, minimum: int = -_INT64_MAX, maximum: int = _INT64_MAX) -> int:
    """A Python or NumPy integer, by default any that fits 64 bits."""
    try:
        if isinstance(value, (bool, np.bool_)):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {number}")
    if number > maximum:
        raise ValueError(f"{name} must be at most {maximum}, got {number}")
    return number


def real(name: str, value: Any) -> float:
    """A real number, infinities and NaN included."""
    if type(value) is float:
        return value
    if not isinstance(value, numbers.Real):
        array = as_array(name, value)
        if array.ndim or not (array.dtype.kind in "iu" or is_float(array.dtype)):
            raise TypeError(f"{name} must be a real number, got {value!r}")
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{name} must fit in a float, got {value}") from None


def finite(name: str, value: object) -> float:
    """A finite real number."""
    number = real(name, value)
    if not math.isfinite(number):
        raise ValueError(f"{name} must be finite, got {number}")
    return number


def rate(name: str, value: object) -> float:
    """A dropout rate."""
    number = real(name, value)
    if not 0 <= number < 1:
        raise ValueError(f"{name} must be at least 0 and below 1, got {number}")
    return number


def seed(name: str, value: object) -> int:
    """A seed, which has 64 bits and no sign."""
    return integer(name, value, 0, 2**64 - 1)


def expect_forward_seed(dropout: object, seed: object) -> None:
    """Refuse a backward pass that could not drop the weights that the forward pass did."""
    if seed is None and rate("dropout", dropout):
        raise ValueError("seed must be that of the forward call when dropout is on, got None")


def key_scale(scale: object, key_dim: int) -> float:
    """The `scale` argument, where None means 1 / sqrt(key_dim)."""
    return 1 / math.sqrt(key_dim or 1) if scale is None else finite("scale", scale)


def expect_scale_to_fit(scale: float, compute: DType) -> None:
    if abs(scale) > _FLOAT32_MAX and compute is FLOAT32:
        raise ValueError(f"scale must fit float32, which this call computes in, got {scale}")


def expect_groups(heads: int, key_heads: int) -> None:
    if heads % key_heads if key_heads else heads:
        raise ValueError(f"q must have a multiple of the {key_heads} heads of k, got {heads}")


def integers(name: str, value: object) -> Array:
    """Integers of any type and shape, as contiguous int64."""
    array = as_array(name, value)
    if array.dtype == INT64 and array.flags.c_contiguous and array.flags.aligned:
        return array
    if array.dtype.kind not in "iu" and array.size:
        raise TypeError(f"{name} must hold integers of at most 64 bits, got {array.dtype.name}")
    if array.dtype.kind == "u" and array.size and int(array.max()) > _INT64_MAX:
        raise ValueError(f"{name} must be below 2**63, got {array.max()}")
    return array.astype(INT64, order="C")
