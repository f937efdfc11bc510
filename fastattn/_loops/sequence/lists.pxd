# Attention over key lists. A task owns the lists, and the spans of hubs, that start in its edges.

from libc.stdint cimport int64_t

from fastattn._loops.core.integers cimport ceil_div, first_at_least
from fastattn._loops.sequence.tiles cimport ListAttention, ListAttentionTiles, kListSpan


cdef struct ListsJob:
    const ListAttentionTiles* tiles
    ListAttention attention
    int64_t lists
    int64_t task_edges
    int64_t state_size
    double* states  # two for every kListSpan edges, which leaves each hub enough; null without hubs


cdef inline int64_t spans_of(const ListsJob* job, int64_t i) noexcept nogil:
    cdef const int64_t* offsets = job.attention.logits.offsets
    return ceil_div(offsets[i + 1] - offsets[i], kListSpan)


cdef inline double* state_of(const ListsJob* job, int64_t hub, int64_t span) noexcept nogil:
    return job.states + (2 * job.attention.logits.offsets[hub] // kListSpan + span) * job.state_size


cdef inline void attend_lists_task(const void* given, int64_t task, char* scratch) noexcept nogil:
    cdef const ListsJob* job = <const ListsJob*>given
    cdef const int64_t* offsets = job.attention.logits.offsets
    cdef int64_t begin = task * job.task_edges, end = begin + job.task_edges, i, span, start
    cdef int64_t first = first_at_least(offsets, job.lists, begin)
    cdef int64_t last = first_at_least(offsets, job.lists, end)
    job.tiles.whole(job.attention, first, last, scratch)
    for i in range(max(first - 1, 0), last if job.states else 0):
        if spans_of(job, i) < 2:
            continue
        for span in range(
            ceil_div(max(begin - offsets[i], 0), kListSpan),
            ceil_div(min(end, offsets[i + 1]) - offsets[i], kListSpan),
        ):
            start = offsets[i] + span * kListSpan
            job.tiles.reduce(
                job.attention, i, start, min(start + kListSpan, offsets[i + 1]),
                state_of(job, i, span), scratch,
            )


cdef inline void finish_hubs_task(const void* given, int64_t task, char* scratch) noexcept nogil:
    cdef const ListsJob* job = <const ListsJob*>given
    cdef int64_t i
    for i in range(job.lists):
        if spans_of(job, i) > 1:
            job.tiles.finish(job.attention, i, state_of(job, i, 0), spans_of(job, i))
