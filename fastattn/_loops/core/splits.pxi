# The division of rows into sequences.

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy

from fastattn._loops.core.arrays cimport Array, view
from fastattn._loops.core.integers cimport ceil_div


cdef extern from *:
    void atomic_or "__sync_fetch_and_or"(uint64_t*, uint64_t) nogil


cdef enum:
    MEASURED_LENGTHS = 2048  # in a task, whose offsets stay in L1 from the copy to the check


cdef struct MeasureJob:
    const int64_t* source  # null, or where to copy the offsets between a task's first and last from
    int64_t* offsets
    int64_t count
    uint64_t length_bits  # with the sign set if an offset is negative too


cdef void measure_task(const void* given, int64_t task, char* scratch) noexcept nogil:
    cdef MeasureJob* job = <MeasureJob*>given
    cdef int64_t first = task * MEASURED_LENGTHS, i
    cdef int64_t count = min(MEASURED_LENGTHS, job.count - first)
    cdef uint64_t* ends = <uint64_t*>job.offsets + first
    cdef uint64_t end_bits = 0, length_bits = 0
    if job.source:
        memcpy(ends + 1, job.source + first + 1, (count - 1) * sizeof(int64_t))
    for i in range(count):
        end_bits |= ends[i + 1]
        length_bits |= ends[i + 1] - ends[i]
    atomic_or(&job.length_bits, length_bits | end_bits >> 63 << 63)


@cython.final
cdef class Split:
    """Offsets that are known to run from 0 to `rows` without falling.

    They are a private copy, so no other thread can spoil them while a kernel runs.
    """

    def __init__(self, str name, values, bint are_lengths):
        """`values` is a contiguous int64 vector, and `name` the argument that it came from."""
        cdef Array given = view(values)
        cdef int64_t i, count = given.dim if are_lengths else given.dim - 1
        self.buffer = PyBytes_FromStringAndSize(NULL, (count + 1) * sizeof(int64_t))
        cdef uint64_t* ends = <uint64_t*>PyBytes_AS_STRING(self.buffer)
        cdef uint64_t end = 0
        cdef const int64_t* source = NULL
        if are_lengths:
            ends[0] = 0
            for i in range(count):
                end += (<const uint64_t*>given.data)[i]
                ends[i + 1] = end
        elif count >= 0:
            source = <const int64_t*>given.data
            for i in range(0, count, MEASURED_LENGTHS):
                ends[i] = source[i]
            ends[count] = source[count]
        if count < 0 or ends[0] != 0:
            raise ValueError(f"{name} must start at 0, got {values[:4].tolist()}")
        if not self.measure(<int64_t*>ends, count, source):
            raise ValueError(self.describe_fall(name, are_lengths))

    @staticmethod
    cdef Split adopt(offsets):
        """Take offsets that a kernel made, and that nothing else refers to."""
        cdef Split split = Split.__new__(Split)
        split.buffer = offsets
        split.measure(<int64_t*>view(offsets).data, len(offsets) - 1, NULL)
        return split

    cdef bint measure(self, int64_t* offsets, int64_t count, const int64_t* source) except -1:
        """Fill in the fields, and return whether no offset or length is negative."""
        cdef MeasureJob job = MeasureJob(source, offsets, count, 0)
        if count > MEASURED_LENGTHS:
            run(measure_task, &job, ceil_div(count, MEASURED_LENGTHS), 3.0 * count, 0)
        elif count:
            measure_task(&job, 0, NULL)
        self.offsets, self.count, self.rows = offsets, count, offsets[count]
        self.length_bits = job.length_bits
        return self.length_bits >= 0

    @property
    def shortest(self):
        cdef int64_t i, shortest = self.rows
        for i in range(self.count):
            shortest = min(shortest, self.length(i))
        return shortest

    @property
    def longest(self):
        cdef int64_t i, longest = 0
        for i in range(self.count):
            longest = max(longest, self.length(i))
        return longest

    cdef int64_t length(self, int64_t i) noexcept:
        return self.offsets[i + 1] - self.offsets[i]

    cdef str describe_fall(self, str name, bint are_lengths):
        """The error for the first offset that falls, as after a negative length or an overflow."""
        cdef int64_t i = 0
        while self.offsets[i] <= self.offsets[i + 1]:
            i += 1
        cdef int64_t start = self.offsets[i], end = self.offsets[i + 1]
        cdef int64_t length = <int64_t>(<uint64_t>end - <uint64_t>start)
        if not are_lengths:
            return f"{name} must never fall, got {end} after {start} at index {i + 1}"
        if length < 0:
            return f"{name} must not be negative, got {length} at index {i}"
        return f"{name} must have a sum below 2**63, got {length} at index {i} on top of {start}"
