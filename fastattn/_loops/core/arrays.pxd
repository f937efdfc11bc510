# Raw views of NumPy arrays, through the buffer protocol.

from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer
from libc.stdint cimport int64_t

from fastattn._loops.core.rows cimport (
    Arithmetic, Rows, Storage, kBFloat16, kBytes, kFloat16, kFloat32, kFloat64, kInt16, kInt8,
    kNative,
)


# Up to three strided axes and a contiguous one. One of size 1 has stride 0, so it broadcasts.
# An absent array has null data and no elements.
cdef struct Array:
    char* data
    int64_t shape[3]
    int64_t strides[3]
    int64_t dim
    int64_t itemsize


cdef inline Array view(object array) except *:
    """View `array`, which the caller keeps alive, or None.

    Its first axis stays first and its last two stay last; axes of size 1 are put in between.
    """
    cdef Py_buffer buffer
    cdef Array result = Array(NULL, [1, 1, 1], [0, 0, 0], 0, 0)
    cdef int axis, slot
    if array is None:
        return result
    PyObject_GetBuffer(array, &buffer, PyBUF_STRIDES)
    result.data = <char*>buffer.buf
    result.itemsize = buffer.itemsize
    result.dim = buffer.shape[buffer.ndim - 1]
    for axis in range(min(buffer.ndim - 1, 3)):
        slot = axis + 4 - buffer.ndim if axis else 0
        result.shape[slot] = buffer.shape[axis]
        result.strides[slot] = buffer.strides[axis] if buffer.shape[axis] > 1 else 0
    PyBuffer_Release(&buffer)
    return result


cdef inline char* address(const Array* array, int64_t i, int64_t j, int64_t k) noexcept nogil:
    return array.data + i * array.strides[0] + j * array.strides[1] + k * array.strides[2]


cdef inline Rows rows_from(const Array* array, int64_t first) noexcept nogil:
    """The rows of a matrix, from row `first`."""
    return Rows(address(array, first, 0, 0), array.strides[0])


cdef inline Arithmetic arithmetic_of(dtype) except *:
    cdef Py_UCS4 code = dtype.char
    if code == "f":
        return kFloat32
    if code == "d":
        return kFloat64
    if code == "h":
        return kInt16
    if code == "b":
        return kInt8
    raise TypeError(f"no tiles compute in {dtype}")


cdef inline Storage storage_of(array) except *:
    """How an array is stored, or kNative for None. A type that is not listed here is bfloat16."""
    cdef Py_UCS4 code = "f" if array is None else array.dtype.char
    if code == "b":
        return kBytes
    return kNative if code in "fd" else kFloat16 if code == "e" else kBFloat16
