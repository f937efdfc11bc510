# The arrays of fused attention, which may have any number of leading axes.

import numpy


# (entry, head, position, dim). An axis of size 1 has stride 0, so it broadcasts.
cdef struct Operand:
    char* data
    int64_t shape[3]
    int64_t strides[3]
    int64_t dim
    int64_t itemsize
    const int64_t* starts  # each entry's offset, if there are several leading axes


cdef Operand view_operand(array, tuple batch, list owners) except *:
    """View `array`, or None, broadcast over `batch`. `owners` gets what must be kept alive."""
    cdef Py_buffer buffer
    cdef Operand result = Operand(NULL, [1, 1, 1], [0, 0, 0], 0, 0, NULL)
    cdef int axis, leading = len(batch)
    if array is None:
        return result
    owners.append(array)
    PyObject_GetBuffer(array, &buffer, PyBUF_STRIDES)
    result.data, result.itemsize = <char*>buffer.buf, buffer.itemsize
    result.dim = buffer.shape[leading + 2]
    for axis in range(max(leading - 1, 0), leading + 2):
        result.shape[axis + 1 - leading] = buffer.shape[axis]
        result.strides[axis + 1 - leading] = buffer.strides[axis] if buffer.shape[axis] > 1 else 0
    PyBuffer_Release(&buffer)
    if leading > 1:
        strides = numpy.broadcast_to(array, batch + array.shape[leading:]).strides
        starts = numpy.zeros((), numpy.int64)
        for size, stride in zip(batch, strides):
            starts = starts[..., None] + numpy.arange(size) * stride
        owners.append(starts)
        result.starts, result.shape[0] = <const int64_t*>view(starts.ravel()).data, starts.size
    return result


cdef inline char* row_of(
    const Operand* array, int64_t entry, int64_t head, int64_t position
) noexcept nogil:
    cdef int64_t start = array.starts[entry] if array.starts else entry * array.strides[0]
    return array.data + start + head * array.strides[1] + position * array.strides[2]
