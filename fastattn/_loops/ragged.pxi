# The division of rows into sequences.

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdint cimport INT64_MAX


@cython.final
cdef class Split:
    """Offsets that are known to run from 0 to `rows` without falling.

    They are a private copy, so no other thread can spoil them while a kernel runs.
    """

    cdef readonly bytes buffer  # of count + 1 int64
    cdef readonly int64_t count, rows, shortest, longest
    cdef int64_t* offsets

    def __cinit__(self, str name, values, bint are_lengths):
        """`values` is a contiguous int64 vector, and `name` the argument that it came from."""
        cdef Array given = view(values)
        cdef const int64_t* numbers = <const int64_t*>given.data
        cdef int64_t i, end = 0, shortest = INT64_MAX, longest = 0, previous
        cdef int64_t count = given.dim if are_lengths else given.dim - 1
        if not are_lengths:
            if count < 0 or numbers[0] != 0:
                raise ValueError(f"{name} must start at 0, got {values[:4].tolist()}")
            numbers += 1
        self.buffer = PyBytes_FromStringAndSize(NULL, (count + 1) * sizeof(int64_t))
        cdef int64_t* offsets = <int64_t*>PyBytes_AS_STRING(self.buffer)
        offsets[0] = 0
        for i in range(count):
            previous = end
            # A negative length, a falling offset and an overflow all show as a fall.
            end = <int64_t>(<uint64_t>numbers[i] + <uint64_t>(previous if are_lengths else 0))
            if end < previous:
                raise ValueError(describe_fall(name, are_lengths, i, numbers[i], previous))
            offsets[i + 1] = end
            longest = max(longest, end - previous)
            shortest = min(shortest, end - previous)
        self.offsets, self.count, self.rows = offsets, count, end
        self.shortest, self.longest = min(shortest, longest), longest

    cdef inline int64_t length(self, int64_t i) noexcept:
        return self.offsets[i + 1] - self.offsets[i]


cdef str describe_fall(str name, bint are_lengths, int64_t i, int64_t value, int64_t previous):
    if not are_lengths:
        return f"{name} must never fall, got {value} after {previous} at index {i + 1}"
    if value < 0:
        return f"{name} must not be negative, got {value} at index {i}"
    return f"{name} must have a sum below 2**63, got {value} at index {i} on top of {previous}"


cdef inline int64_t first_at_least(
    const int64_t* rising, int64_t count, int64_t value
) noexcept nogil:
    """The first i with rising[i] >= value, or `count`."""
    cdef int64_t low = 0, high = count, middle
    while low < high:
        middle = (low + high) // 2
        if rising[middle] < value:
            low = middle + 1
        else:
            high = middle
    return low
