# What fused attention will read or write next, queued for the products to prefetch.

cdef inline void expect_rows(
    Lookahead* ahead, const Operand* array, const Entry* entry, int64_t head, int64_t position,
    int64_t count,
) noexcept nogil:
    expect(
        ahead[0], row_of(array, entry.index, head, position), array.strides[2], count,
        array.dim * array.itemsize,
    )


cdef void expect_queries(
    Lookahead* ahead, const Problem* p, const Operand* array, const Entry* entry, int64_t key_head,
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
