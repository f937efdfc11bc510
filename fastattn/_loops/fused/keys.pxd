# Where a block of keys lies, and how it is stored. No other file reads k or v.
#
# Keys lie in runs of evenly spaced rows: one run for an entry, or one for each page. A block holds
# the same keys in both cases, so paging does not change the result.

from libc.stdint cimport int64_t
from libc.string cimport memset

from fastattn._loops.fused.operands cimport Entry, Operand, row_of
from fastattn._loops.fused.tiles cimport AttentionTiles, KeyBlock, kKeyBlock
from fastattn._loops.core.arrays cimport storage_of
from fastattn._loops.core.integers cimport aligned, ceil_div
from fastattn._loops.core.lookahead cimport Lookahead, expect
from fastattn._loops.core.rows cimport (
    Rows, Storage, kByteGroup, kByteGroupSize, kBytes, kCentredBytes, kNative, rows_at,
)


# The keys or the values. If they are paged, the first axis is the page number.
cdef struct Stored:
    Operand array
    Storage storage


cdef struct KeySource:
    const AttentionTiles* tiles
    int64_t itemsize  # of staged rows
    Stored k
    Stored v


cdef struct Run:
    Rows rows
    int64_t count


cdef inline Storage key_storage_of(k) except *:
    cdef Storage storage = storage_of(k)
    return kCentredBytes if storage == kBytes else storage


cdef inline Rows key_rows(
    const Operand* array, const Entry* entry, int64_t key_head, int64_t begin
) noexcept nogil:
    return Rows(row_of(array, entry.index, key_head, entry.key_start + begin), array.strides[2])


cdef inline bint crowds_cache(const Operand* array) noexcept nogil:
    """Whether rows this far apart fall in so few sets of L1 that they evict each other."""
    return array.strides[2] % 1024 == 0 and array.strides[2] > array.dim * array.itemsize


cdef inline Run first_run(
    const Operand* array, const Entry* entry, int64_t key_head, int64_t begin, int64_t end
) noexcept nogil:
    cdef int64_t size = array.shape[2], page
    cdef Run run
    if entry.pages:
        page = entry.pages[begin // size - entry.first_page]
        run.rows = Rows(row_of(array, page, key_head, begin % size), array.strides[2])
        run.count = min(end - begin, size - begin % size)
    else:
        run.rows = key_rows(array, entry, key_head, begin)
        run.count = end - begin
    return run


cdef inline Rows block_rows(
    const KeySource* source, const Stored* x, const Entry* entry, int64_t key_head, int64_t begin,
    int64_t end, bint is_reused, char* staging,
) noexcept nogil:
    cdef Run run = first_run(&x.array, entry, key_head, begin, end)
    cdef bint in_place = x.storage == kNative and run.count == end - begin
    if in_place and not (is_reused and crowds_cache(&x.array)):
        return run.rows
    cdef Rows staged = Rows(staging, aligned(x.array.dim * source.itemsize))
    cdef int64_t key = begin
    while key < end:
        run = first_run(&x.array, entry, key_head, key, end)
        source.tiles.stage(
            run.count, x.array.dim, x.storage, run.rows, rows_at(staged, key - begin)
        )
        key += run.count
    return staged


cdef inline KeyBlock empty_block(int64_t begin, int64_t end) noexcept nogil:
    cdef KeyBlock block
    memset(&block, 0, sizeof(block))
    block.begin, block.end = begin, end
    return block


cdef inline KeyBlock read_block(
    const KeySource* source, const Entry* entry, int64_t key_head, int64_t begin, int64_t end,
    bint is_reused, char* staging,
) noexcept nogil:
    """Keys begin..end where they lie, or copied to `staging` if the tiles need or prefer that."""
    cdef char* for_values = staging + kKeyBlock * aligned(source.k.array.dim * source.itemsize)
    cdef KeyBlock block = empty_block(begin, end)
    block.keys = block_rows(source, &source.k, entry, key_head, begin, end, is_reused, staging)
    block.values = block_rows(source, &source.v, entry, key_head, begin, end, is_reused, for_values)
    return block


cdef inline void list_rows(
    const Operand* array, const Entry* entry, int64_t key_head, int64_t begin, int64_t end,
    char** table,
) noexcept nogil:
    cdef Run run
    cdef int64_t i
    while begin < end:
        run = first_run(array, entry, key_head, begin, end)
        for i in range(run.count):
            table[i] = rows_at(run.rows, i).data
        table, begin = table + run.count, begin + run.count


cdef inline KeyBlock locate_block(
    const KeySource* source, const Entry* entry, int64_t key_head, int64_t begin, int64_t end,
    char** table,
) noexcept nogil:
    """Keys begin..end as they are stored, for the tiles that decode."""
    list_rows(&source.k.array, entry, key_head, begin, end, table)
    list_rows(&source.v.array, entry, key_head, begin, end, table + kKeyBlock)
    cdef KeyBlock block = empty_block(begin, end)
    block.stored = table
    return block


cdef inline void expect_stored(
    Lookahead* ahead, const Stored* x, const Entry* entry, int64_t key_head, int64_t begin,
    int64_t end,
) noexcept nogil:
    """Queue the first block of rows begin..end for prefetching."""
    cdef int64_t size = x.array.dim * x.array.itemsize
    cdef Run run
    if x.storage == kBytes:
        size = ceil_div(x.array.dim, kByteGroup) * kByteGroupSize
    end = min(end, begin + kKeyBlock)
    while begin < end:
        run = first_run(&x.array, entry, key_head, begin, end)
        if x.storage == kCentredBytes:  # whole rows, and the one before, which may be their centre
            size = run.rows.stride
            expect(ahead[0], run.rows.data - size, size, run.count + 1, size)
        else:
            expect(ahead[0], run.rows.data, run.rows.stride, run.count, size)
        begin += run.count
