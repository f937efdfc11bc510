# Rows that name their sequences by an index: a stable counting sort, and the moves there and back.

import numpy

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy, memset

from fastattn._loops.core.arrays cimport Array, rows_from, view
from fastattn._loops.core.integers cimport ceil_div
from fastattn._loops.core.rows cimport Rows
from fastattn._loops.core.tasks cimport Task, tasks_wanted


cdef extern from *:
    void prefetch "__builtin_prefetch"(const void*) nogil


cdef enum:
    RANDOM_WORK = 8  # the cost of reaching a row out of order, in the scheduler's units
    ROWS_AHEAD = 16
    SPAN_SEQUENCES = 512  # sequences per task, in the passes over the table of cursors
    ROUND_ROWS = 1 << 20  # the most in a task, since a signal waits for it


cdef struct LargestJob:
    const uint64_t* values
    int64_t count
    int64_t task_values
    uint64_t* found  # by each task


cdef void largest_task(const void* given, int64_t task, char* scratch) noexcept nogil:
    cdef const LargestJob* job = <const LargestJob*>given
    cdef int64_t i = task * job.task_values, end = min(i + job.task_values, job.count)
    cdef const uint64_t* values = job.values
    cdef uint64_t a = 0, b = 0, c = 0, d = 0  # so that no comparison waits for the one before
    while i + 4 <= end:
        a, b = max(a, values[i]), max(b, values[i + 1])
        c, d = max(c, values[i + 2]), max(d, values[i + 3])
        i += 4
    while i < end:
        a, i = max(a, values[i]), i + 1
    job.found[task] = max(a, b, c, d)


def largest_unsigned(values):
    """Of a contiguous int64 vector, in which a negative number counts as 2**63 or more."""
    cdef int64_t count = len(values), tasks = min(tasks_wanted(count), count // 4096 + 1), task
    found = PyBytes_FromStringAndSize(NULL, tasks * sizeof(uint64_t))
    cdef LargestJob job = LargestJob(
        <const uint64_t*>view(values).data, count, ceil_div(count, tasks),
        <uint64_t*>PyBytes_AS_STRING(found),
    )
    run(largest_task, &job, tasks, count, 0)
    cdef uint64_t largest = 0
    for task in range(tasks):
        largest = max(largest, job.found[task])
    return largest


# The rows are cut into parts. Each part has a cursor for every sequence: the place where its next
# row of that sequence goes. The result does not depend on the cuts. A part's rows must be taken in
# order, so a long part is done in rounds.
cdef struct SortJob:
    const int64_t* index
    int64_t* places
    int64_t rows
    int64_t parts
    int64_t part_rows
    int64_t* cursors  # [part][sequence]
    int64_t* offsets
    int64_t count
    bint parts_clear  # their own cursors, which brings those into the cache of the right core
    int64_t done  # rows of each part, in earlier rounds


cdef inline (int64_t, int64_t) round_of(const SortJob* job, int64_t part) noexcept nogil:
    cdef int64_t begin = part * job.part_rows + job.done
    return begin, min(begin + ROUND_ROWS, (part + 1) * job.part_rows, job.rows)


cdef int run_rounds(Task do, SortJob* job, int64_t parts) except -1:
    job.done = 0
    while job.done < job.part_rows:
        run(do, job, parts, <double>RANDOM_WORK * min(job.rows, parts * ROUND_ROWS), 0)
        job.done += ROUND_ROWS
    return 0


cdef void count_task(const void* given, int64_t part, char* scratch) noexcept nogil:
    """Count rows by sequence. `places` gets the index, clamped as other threads may write it."""
    cdef SortJob job = (<const SortJob*>given)[0]
    cdef int64_t* cursors = job.cursors + part * job.count
    cdef int64_t row, begin, end
    begin, end = round_of(&job, part)
    if job.parts_clear and not job.done:
        memset(cursors, 0, job.count * sizeof(int64_t))
    for row in range(begin, end):
        job.places[row] = min(<uint64_t>job.index[row], <uint64_t>job.count - 1)
        cursors[job.places[row]] += 1


cdef void place_task(const void* given, int64_t part, char* scratch) noexcept nogil:
    cdef SortJob job = (<const SortJob*>given)[0]
    cdef int64_t* cursors = job.cursors + part * job.count
    cdef int64_t row, sequence, begin, end
    begin, end = round_of(&job, part)
    for row in range(begin, end):
        sequence = job.places[row]
        job.places[row] = cursors[sequence]
        cursors[sequence] += 1


cdef inline (int64_t, int64_t) span_of(const SortJob* job, int64_t span) noexcept nogil:
    return span * SPAN_SEQUENCES, min((span + 1) * SPAN_SEQUENCES, job.count)


cdef void clear_task(const void* given, int64_t span, char* scratch) noexcept nogil:
    cdef const SortJob* job = <const SortJob*>given
    cdef int64_t part, begin, end
    begin, end = span_of(job, span)
    for part in range(job.parts):
        memset(job.cursors + part * job.count + begin, 0, (end - begin) * sizeof(int64_t))


cdef void total_task(const void* given, int64_t span, char* scratch) noexcept nogil:
    """Count the rows of a span of sequences, into the offset that ends it."""
    cdef SortJob job = (<const SortJob*>given)[0]
    cdef int64_t part, sequence, begin, end, total = 0
    begin, end = span_of(&job, span)
    for part in range(job.parts):
        for sequence in range(begin, end):
            total += job.cursors[part * job.count + sequence]
    job.offsets[end] = total


cdef void start_task(const void* given, int64_t span, char* scratch) noexcept nogil:
    """Turn a span's counts into first places, going on from the offset that starts it."""
    cdef SortJob job = (<const SortJob*>given)[0]
    cdef int64_t part, sequence, begin, end
    begin, end = span_of(&job, span)
    cdef int64_t place = job.offsets[begin]
    cdef int64_t* cursor
    for sequence in range(begin, end):
        job.offsets[sequence] = place
        for part in range(job.parts):
            cursor = job.cursors + part * job.count + sequence
            cursor[0], place = place, place + cursor[0]


def sort_by_index(index, int64_t count, int64_t parts, places):
    """Find each row's place, and return the Split of the sorted rows."""
    cdef int64_t rows = len(index), spans = ceil_div(count, SPAN_SEQUENCES), span, begin, end
    cdef double table_work = 2.0 * parts * count
    cursors, offsets = temporary((parts, count), index.dtype), numpy.empty(count + 1, index.dtype)
    cdef SortJob job
    job.index, job.places = <const int64_t*>view(index).data, <int64_t*>view(places).data
    job.cursors, job.offsets = <int64_t*>view(cursors).data, <int64_t*>view(offsets).data
    job.rows, job.count, job.parts, job.part_rows = rows, count, parts, ceil_div(rows, parts)
    job.parts_clear = rows and count <= ROUND_ROWS
    if not job.parts_clear:
        run(clear_task, &job, spans, table_work, 0)
    run_rounds(count_task, &job, parts)
    run(total_task, &job, spans, table_work, 0)
    job.offsets[0] = 0
    for span in range(spans):
        begin, end = span_of(&job, span)
        job.offsets[end] += job.offsets[begin]
    run(start_task, &job, spans, table_work, 0)
    run_rounds(place_task, &job, parts)
    return Split.adopt(offsets)


cdef struct MoveJob:
    const int64_t* places
    Rows in_order
    Rows sorted
    int64_t rows
    int64_t task_rows
    int64_t row_bytes
    bint sorting


cdef inline void move_range(MoveJob job, int64_t task, int64_t row_bytes) noexcept nogil:
    cdef int64_t row, later
    cdef char* own
    cdef char* place
    for row in range(task * job.task_rows, min((task + 1) * job.task_rows, job.rows)):
        own = job.in_order.data + row * job.in_order.stride
        place = job.sorted.data + job.places[row] * job.sorted.stride
        later = job.places[min(row + ROWS_AHEAD, job.rows - 1)]
        prefetch(job.sorted.data + later * job.sorted.stride)
        if job.sorting:
            memcpy(place, own, row_bytes)
        else:
            memcpy(own, place, row_bytes)


cdef void move_task(const void* given, int64_t task, char* scratch) noexcept nogil:
    cdef const MoveJob* job = <const MoveJob*>given
    if job.row_bytes == 4:  # a constant makes the copy one instruction
        move_range(job[0], task, 4)
    else:
        move_range(job[0], task, job.row_bytes)


def move_rows(places, in_order, sorted_rows, bint sorting):
    """Copy row i of `in_order` to row places[i] of `sorted_rows` or, if not `sorting`, back."""
    cdef Array own = view(in_order), other = view(sorted_rows)
    cdef int64_t rows = own.shape[0]
    cdef double work = <double>rows * (RANDOM_WORK + own.dim)
    cdef int64_t tasks = max(tasks_wanted(work), rows // ROUND_ROWS)
    cdef MoveJob job
    job.in_order = rows_from(&own, 0)
    job.sorted = rows_from(&other, 0)
    job.places, job.rows, job.sorting = <const int64_t*>view(places).data, rows, sorting
    job.task_rows, job.row_bytes = ceil_div(rows, tasks), own.dim * own.itemsize
    run(move_task, &job, tasks, work, 0)
