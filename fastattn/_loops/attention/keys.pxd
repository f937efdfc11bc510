# Where a block of keys lies, and how it is stored. No other file reads k or v.

from libc.stdint cimport int64_t

from fastattn._loops.attention.operands cimport Entry, Operand, expect_rows, row_of
from fastattn._loops.attention.tiles cimport AttentionTiles, KeyBlock, kKeyBlock
from fastattn._loops.core.integers cimport aligned
from fastattn._loops.core.lookahead cimport Lookahead
from fastattn._loops.core.rows cimport Rows, Storage, kNative


cdef struct KeySource:
    const AttentionTiles* tiles
    int64_t itemsize  # of staged rows
    Operand k
    Operand v
    Storage key_storage
    Storage value_storage


cdef inline Rows key_rows(
    const Operand* array, const Entry* entry, int64_t key_head, int64_t begin
) noexcept nogil:
    return Rows(row_of(array, entry.index, key_head, entry.key_start + begin), array.strides[2])


cdef inline bint crowds_cache(const Operand* array) noexcept nogil:
    """Whether rows this far apart fall in so few sets of L1 that they evict each other."""
    return array.strides[2] % 1024 == 0 and array.strides[2] > array.dim * array.itemsize


cdef inline Rows block_rows(
    const KeySource* source, const Operand* array, Storage storage, Rows rows, int64_t count,
    bint is_reused, char* staging,
) noexcept nogil:
    if storage == kNative and not (is_reused and crowds_cache(array)):
        return rows
    cdef Rows staged = Rows(staging, aligned(array.dim * source.itemsize))
    source.tiles.stage(count, array.dim, storage, rows, staged)
    return staged


cdef inline KeyBlock read_block(
    const KeySource* source, const Entry* entry, int64_t key_head, int64_t begin, int64_t end,
    bint is_reused, char* staging,
) noexcept nogil:
    """Keys begin..end where they lie, or copied to `staging` if the tiles need or prefer that."""
    cdef KeyBlock block
    block.begin, block.end = begin, end
    block.scales = NULL
    block.keys = block_rows(
        source, &source.k, source.key_storage, key_rows(&source.k, entry, key_head, begin),
        end - begin, is_reused, staging,
    )
    block.values = block_rows(
        source, &source.v, source.value_storage, key_rows(&source.v, entry, key_head, begin),
        end - begin, is_reused, staging + kKeyBlock * aligned(source.k.dim * source.itemsize),
    )
    return block


cdef inline void expect_keys(
    Lookahead* ahead, const KeySource* source, const Entry* entry, int64_t key_head,
    int64_t begin, int64_t end,
) noexcept nogil:
    """Queue the first block of keys begin..end for prefetching."""
    cdef int64_t position = entry.key_start + begin, count = min(end - begin, kKeyBlock)
    expect_rows(ahead, &source.k, entry, key_head, position, count)
    expect_rows(ahead, &source.v, entry, key_head, position, count)
