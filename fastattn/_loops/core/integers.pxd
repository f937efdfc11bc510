# Rounding and searching.

from libc.stdint cimport int64_t

from fastattn._loops.core.rows cimport kAlignment


cdef inline int64_t ceil_div(int64_t a, int64_t b) noexcept nogil:
    return (a + b - 1) // b


cdef inline int64_t aligned(int64_t size) noexcept nogil:
    return ceil_div(size, kAlignment) * kAlignment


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
