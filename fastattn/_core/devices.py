"""Telling GPU arrays from the host's. CuPy is imported only for the first of them."""

import weakref
from typing import Any

_DLPACK_CUDA = 2, 13  # device memory and managed memory
_viewed: dict[int, Any] = {}  # the tensor behind each live view, by the view's id


def is_on_gpu(value: Any) -> bool:
    """Whether this is an array in CUDA memory."""
    try:
        return value.__dlpack_device__()[0] in _DLPACK_CUDA
    except (AttributeError, TypeError, ValueError, RuntimeError, BufferError):
        return False


def as_gpu_array(name: str, value: Any) -> Any:
    """View a CUDA tensor. DLPack makes the current stream wait for the producer's."""
    cupy = import_cupy()
    if isinstance(value, cupy.ndarray):
        return value
    try:
        with cupy.cuda.Device(value.__dlpack_device__()[1]):
            view = cupy.from_dlpack(value)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        if "bfloat16" in str(error):
            raise TypeError(
                f"{name} is bfloat16, which on a GPU needs CuPy 14 or later, NumPy 2.1.2 or later "
                "and ml_dtypes; install them, or pass float32"
            ) from error
        raise TypeError(f"{name} cannot be read as an array: {error}") from error
    _viewed[id(view)] = value
    weakref.finalize(view, _viewed.pop, id(view))
    return view


def as_given(array: Any) -> Any:
    """The caller's tensor if `as_gpu_array` made this view of one, and otherwise `array`."""
    return _viewed.get(id(array), array)


def import_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise ImportError(
            "GPU arrays need CuPy; run `pip install '.[cuda]'` in fastattn's checkout"
        ) from error
    return cupy
