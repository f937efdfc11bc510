# Which keys a query sees: a range, and within it perhaps a row of the mask.

from libc.stdint cimport int64_t

from fastattn._loops.fused.operands cimport Entry, Operand, row_of
from fastattn._loops.fused.tiles cimport AttentionTiles, MaskSpan, Query, kFar


cdef enum:
    MASK_ROWS_PER_TASK = 64


cdef struct Visibility:
    Operand mask
    Operand spans  # a MaskSpan for each row of the mask


cdef inline int64_t clamped_sum(int64_t offset, int64_t distance) noexcept nogil:
    """offset + distance, clamped to +-kFar."""
    if distance > 0 and offset > kFar - distance:
        return kFar
    if distance < 0 and offset < -kFar - distance:
        return -kFar
    return min(max(offset + distance, -kFar), kFar)


cdef inline int place_queries(Entry* entry, int64_t offset, left, right, chunk) except -1:
    """The first query stands at key `offset`. A side is None when open.

    `chunk` is None, or its size and how many earlier chunks are seen, which is None for all.
    """
    entry.position, entry.chunk, entry.chunk_history = clamped_sum(offset, 0), 0, kFar
    if chunk is not None:
        size, earlier = chunk
        entry.chunk = min(size, kFar)
        entry.chunk_history = kFar if earlier is None else min(size * earlier, kFar)
    entry.window_begin = -kFar if left is None else clamped_sum(offset, -left)
    entry.window_end = kFar if right is None else clamped_sum(offset, right) + 1
    return 0


cdef inline int64_t keys_in_window(const Entry* entry) noexcept nogil:
    """The most keys that one query can see."""
    return min(
        entry.keys, entry.window_end - entry.window_begin, entry.chunk + entry.chunk_history
    )


cdef inline int64_t chunk_start(const Entry* entry, int64_t query) noexcept nogil:
    cdef int64_t position = entry.position + query, into = position % entry.chunk
    return position - into - (entry.chunk if into < 0 else 0)


cdef inline (int64_t, int64_t) keys_of_queries(
    const Entry* entry, int64_t first, int64_t final
) noexcept nogil:
    """The range of keys that holds those seen by queries `first` to `final`, inclusive."""
    cdef int64_t begin = max(first + entry.window_begin, 0)
    cdef int64_t end = min(final + entry.window_end, entry.keys)
    if entry.chunk:
        begin = max(begin, chunk_start(entry, first) - entry.chunk_history)
        end = min(end, chunk_start(entry, final) + entry.chunk)
    return begin, end


cdef inline void find_visible_keys(
    const Visibility* visibility, const Entry* entry, int64_t head, int64_t query, Query* row
) noexcept nogil:
    row.begin, row.end = keys_of_queries(entry, query, query)
    row.mask = NULL
    if not visibility.spans.data:
        return
    cdef const MaskSpan* span = <const MaskSpan*>row_of(&visibility.spans, entry.index, head, query)
    row.begin, row.end = max(row.begin, span.begin), min(row.end, span.end)
    if span.has_holes:
        row.mask = row_of(&visibility.mask, entry.index, head, query)


cdef struct MaskSpanJob:
    const AttentionTiles* tiles
    Operand mask
    MaskSpan* spans
    int64_t rows


cdef inline void mask_span_task(const void* given, int64_t task, char* scratch) noexcept nogil:
    cdef const MaskSpanJob* job = <const MaskSpanJob*>given
    cdef const int64_t* shape = &job.mask.shape[0]
    cdef int64_t i, first = task * MASK_ROWS_PER_TASK
    cdef char* row
    for i in range(first, min(first + MASK_ROWS_PER_TASK, job.rows)):
        row = row_of(&job.mask, i // shape[2] // shape[1], i // shape[2] % shape[1], i % shape[2])
        job.spans[i] = job.tiles.mask_span(row, job.mask.dim)
        if job.mask.dim == 1:  # stands for every key
            job.spans[i].begin, job.spans[i].end = 0, kFar if row[0] else 0
