# Rows that name their sequences by an index: a stable counting sort, and the moves there and back.

from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy

from fastattn._loops.core.arrays cimport Array, rows_from, view
from fastattn._loops.core.integers cimport ceil_div
from fastattn._loops.core.rows cimport Rows
from fastattn._loops.core.tasks cimport tasks_wanted


cdef extern from *:
    void prefetch "__builtin_prefetch"(const void*) nogil


cdef enum:
    RANDOM_WORK = 8  # of reaching a row out of order
    ROWS_AHEAD = 16


# Each part of the rows has a cursor for every sequence. How they are cut changes no place.
cdef struct SortJob:
    const int64_t* index
    int64_t* places
    int64_t rows
    int64_t part_rows
    int64_t* cursors  # [part][sequence]
    int64_t count


cdef void count_task(const void* given, int64_t part, char* scratch) noexcept nogil:
    """Leaves a copy of the index in `places`, within bounds even if another thread changes it."""
    cdef SortJob job = (<const SortJob*>given)[0]
    cdef int64_t* cursors = job.cursors + part * job.count
    cdef int64_t row
    for row in range(part * job.part_rows, min((part + 1) * job.part_rows, job.rows)):
        job.places[row] = min(<uint64_t>job.index[row], <uint64_t>job.count - 1)
        cursors[job.places[row]] += 1


cdef void place_task(const void* given, int64_t part, char* scratch) noexcept nogil:
    cdef SortJob job = (<const SortJob*>given)[0]
    cdef int64_t* cursors = job.cursors + part * job.count
    cdef int64_t row, sequence
    for row in range(part * job.part_rows, min((part + 1) * job.part_rows, job.rows)):
        sequence = job.places[row]
        job.places[row] = cursors[sequence]
        cursors[sequence] += 1


def sort_by_index(index, cursors, lengths, places):
    """Find each sequence's length and each row's place. `cursors` is zeros, (parts, sequences)."""
    cdef Array table = view(cursors), rows = view(index)
    cdef int64_t parts = table.shape[0], part, sequence, start, end = 0
    cdef SortJob job = SortJob(
        <const int64_t*>rows.data, <int64_t*>view(places).data, rows.dim, ceil_div(rows.dim, parts),
        <int64_t*>table.data, table.dim,
    )
    cdef int64_t* totals = <int64_t*>view(lengths).data
    cdef int64_t* cursor
    run(count_task, &job, parts, <double>RANDOM_WORK * job.rows, 0)
    with nogil:
        for sequence in range(job.count):
            start = end
            for part in range(parts):
                cursor = job.cursors + part * job.count + sequence
                cursor[0], end = end, end + cursor[0]
            totals[sequence] = end - start
    run(place_task, &job, parts, <double>RANDOM_WORK * job.rows, 0)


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
    cdef int64_t tasks = tasks_wanted(work)
    cdef MoveJob job
    job.in_order = rows_from(&own, 0)
    job.sorted = rows_from(&other, 0)
    job.places, job.rows, job.sorting = <const int64_t*>view(places).data, rows, sorting
    job.task_rows, job.row_bytes = ceil_div(rows, tasks), own.dim * own.itemsize
    run(move_task, &job, tasks, work, 0)
