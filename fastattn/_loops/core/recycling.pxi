# Memory for temporaries, such as the activations between layers.
#
# malloc gives large freed blocks back to the system, and faulting them in again for every layer
# costs a tenth of a small model's time. So the latest few are kept.

import math

import numpy

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from libc.stdint cimport int64_t

from fastattn._loops.core.arrays cimport view
from fastattn._loops.core.integers cimport aligned
from fastattn._loops.core.rows cimport kAlignment


cdef enum:
    MOST_KEPT_BLOCKS = 32
    MOST_KEPT_BYTES = 64 << 20

cdef object spares_lock = object()  # whose critical section guards the next two, if no GIL does
cdef list spare_blocks = []
cdef int64_t spare_bytes = 0


cdef object aligned_bytes(size):
    memory = numpy.empty(size + kAlignment, "B")  # NumPy asks for huge pages
    cdef int64_t skip = (-<size_t>view(memory).data) % kAlignment
    return memory[skip:skip + size]


@cython.final
@cython.no_gc
cdef class Loan:
    """A buffer that goes back to the spares when its last view is gone."""

    cdef object block

    def __cinit__(self, int64_t size):
        global spare_bytes
        cdef Py_ssize_t i
        with cython.critical_section(spares_lock):
            for i in range(len(spare_blocks) - 1, -1, -1):  # the latest is likeliest to be in cache
                if size <= len(spare_blocks[i]) <= size + size // 2:
                    self.block = spare_blocks.pop(i)
                    spare_bytes -= len(self.block)
                    return
        self.block = aligned_bytes(size + size // 8)  # an eighth more, in case the next is larger

    def __getbuffer__(self, Py_buffer* buffer, int flags):
        PyBuffer_FillInfo(buffer, self, view(self.block).data, len(self.block), False, flags)

    def __dealloc__(self):
        global spare_bytes
        if self.block is None or spare_blocks is None or spares_lock is None:
            return
        with cython.critical_section(spares_lock):
            spare_blocks.append(self.block)
            spare_bytes += len(self.block)
            while spare_bytes > MOST_KEPT_BYTES or len(spare_blocks) > MOST_KEPT_BLOCKS:
                oldest = spare_blocks.pop(0)
                spare_bytes -= len(oldest)


cdef object temporary_bytes(size):
    return Loan(size) if size <= MOST_KEPT_BYTES // 2 else aligned_bytes(size)


def temporary(tuple shape, dtype):
    """An empty contiguous array."""
    return numpy.ndarray(shape, dtype, temporary_bytes(math.prod(shape) * dtype.itemsize))


cdef int64_t spread(int64_t size) noexcept:
    """A pitch that aligns rows of that many bytes, and spreads them over the sets of a cache."""
    return aligned(size) + (0 if aligned(size) % 1024 else kAlignment)


def new_rows(int64_t rows, int64_t columns):
    """An empty float32 matrix whose rows are `spread`."""
    cdef int64_t pitch = spread(4 * columns)
    return numpy.ndarray((rows, columns), "f", temporary_bytes(<object>rows * pitch), 0, (pitch, 4))
