# What fused attention will read or write next, queued for the products to prefetch.

cdef inline void look_ahead(
    Lookahead* ahead, Rows rows, int64_t count, int64_t size
) noexcept nogil:
    """Queue `count` rows of `size` bytes for prefetching, as far as there is room."""
    cdef size_t line = <size_t>rows.data - <size_t>rows.data % 64
    cdef size_t end = <size_t>rows.data + size
    if rows.stride == size:  # one run of lines, rather than a run down each column of lines
        rows.stride, count, end = 64, ceil_div(count * size, 64), line + 1
    while line < end and ahead.size < kLookaheadCapacity:
        ahead.queue[ahead.size] = Lines(line, rows.stride, count)
        ahead.size += 1
        line += 64


cdef inline void expect_rows(
    Lookahead* ahead, const Array* array, const Entry* entry, int64_t head, int64_t position,
    int64_t count,
) noexcept nogil:
    if count > 0:
        look_ahead(
            ahead, Rows(address(array, entry.index, head, position), array.strides[2]), count,
            array.dim * array.itemsize,
        )


cdef void expect_queries(
    Lookahead* ahead, const Problem* p, const Array* array, const Entry* entry, int64_t key_head,
    int64_t first_row, int64_t rows,
) noexcept nogil:
    """Queue a bundle's rows of `array` for prefetching."""
    cdef int64_t head, position = entry.query_start + first_row // p.group
    for head in range(key_head * p.group, (key_head + 1) * p.group):
        expect_rows(ahead, array, entry, head, position, ceil_div(rows, p.group))


cdef void expect_keys(
    Lookahead* ahead, const Problem* p, const Entry* entry, int64_t key_head, int64_t begin,
    int64_t end,
) noexcept nogil:
    """Queue the first block of keys begin..end for prefetching."""
    cdef int64_t position = entry.key_start + begin, count = min(end - begin, kKeyBlock)
    expect_rows(ahead, &p.k, entry, key_head, position, count)
    expect_rows(ahead, &p.v, entry, key_head, position, count)
