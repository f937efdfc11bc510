# Joining results over disjoint keys: the parts of a forward pass, or those that a caller brings.
#
# A task's scratch has a Partial for each part.

from libc.math cimport INFINITY
from libc.stdint cimport int64_t

from fastattn._loops.fused.operands cimport Entry
from fastattn._loops.fused.problem cimport Problem, find_entry
from fastattn._loops.fused.query_blocks cimport describe_rows
from fastattn._loops.fused.tiles cimport AttentionOptions, AttentionTiles, Partial, Query
from fastattn._loops.fused.work_items cimport partial_of
from fastattn._loops.core.rows cimport Rows, rows_at


cdef enum:
    MERGED_ROWS = 8  # in a task of the forward pass


cdef inline double number_at(const char* data, int64_t itemsize) noexcept nogil:
    return (<const float*>data)[0] if itemsize == sizeof(float) else (<const double*>data)[0]


cdef inline void merge_parts_task(const void* job, int64_t task, char* scratch) noexcept nogil:
    cdef const Problem* p = <const Problem*>job
    cdef const Entry* entry = find_entry(p, &task)
    cdef int64_t rows = entry.queries * p.group, size = p.itemsize, i, part
    cdef Partial* parts = <Partial*>scratch
    cdef Query query
    cdef char* kept  # [peak, total, output...]
    for i in range(task * MERGED_ROWS, min((task + 1) * MERGED_ROWS, p.key_heads * rows)):
        describe_rows(p, entry, i // rows, i % rows, 1, &query)
        for part in range(entry.parts):
            kept = partial_of(p, entry, i // rows, i % rows, part)
            parts[part] = Partial(
                kept + 2 * size, number_at(kept, size), number_at(kept + size, size)
            )
        p.tiles.merge(p.options, query, parts, entry.parts)


cdef struct Result:
    Rows output
    Rows lse


cdef struct MergeJob:
    const AttentionTiles* tiles
    AttentionOptions options
    int64_t itemsize
    const Result* results  # one for each part, followed by the merged result
    int64_t parts
    int64_t rows
    int64_t task_rows


cdef inline void merge_results_task(const void* given, int64_t task, char* scratch) noexcept nogil:
    cdef const MergeJob* job = <const MergeJob*>given
    cdef const Result* merged = &job.results[job.parts]
    cdef Partial* parts = <Partial*>scratch
    cdef Query query
    cdef int64_t i, part
    cdef double lse
    for i in range(task * job.task_rows, min((task + 1) * job.task_rows, job.rows)):
        for part in range(job.parts):
            lse = number_at(rows_at(job.results[part].lse, i).data, job.itemsize)
            parts[part] = Partial(rows_at(job.results[part].output, i).data, lse, lse != -INFINITY)
        query.output, query.lse = rows_at(merged.output, i).data, rows_at(merged.lse, i).data
        job.tiles.merge(job.options, query, parts, job.parts)
