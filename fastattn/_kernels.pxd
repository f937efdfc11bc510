# What _loops/core/*.pxi gives every family's .pxi files. All else that they share is in a .pxd.

cimport cython
from libc.stdint cimport int64_t

from fastattn._loops.core.tasks cimport Task
from fastattn._loops.target cimport Tiles


cdef int run(Task do, const void* job, int64_t tasks, double work, int64_t scratch_bytes) except -1
cdef const Tiles* tiles_for(dtype) except NULL


@cython.final
cdef class Split:
    cdef readonly object buffer  # of count + 1 int64
    cdef readonly int64_t count, rows
    cdef const int64_t* offsets
    cdef int64_t length_bits  # the OR of all lengths: as a bound, far cheaper than their maximum

    @staticmethod
    cdef Split adopt(offsets)
    cdef bint measure(self, int64_t* offsets, int64_t count, const int64_t* source) except -1
    cdef int64_t length(self, int64_t i) noexcept
    cdef str describe_fall(self, str name, bint are_lengths)
