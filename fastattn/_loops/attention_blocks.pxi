# Blocks of keys and values, as the tiles of fused attention read them.

cdef inline Rows key_rows(
    const Operand* array, const Entry* entry, int64_t key_head, int64_t first
) noexcept nogil:
    return Rows(row_of(array, entry.index, key_head, entry.key_start + first), array.strides[2])


cdef inline Rows block_rows(
    const Problem* p, const Operand* array, Storage storage, const Entry* entry, int64_t key_head,
    const KeyBlock* block, bint must_stage, char* staging,
) noexcept nogil:
    cdef Rows rows = key_rows(array, entry, key_head, block.begin)
    cdef Rows staged = Rows(staging, padded_bytes(p, array.dim))
    if storage == kNative and not must_stage:
        return rows
    p.tiles.stage(block.end - block.begin, array.dim, storage, rows, staged)
    return staged


cdef inline bint crowds_cache(const Operand* array) noexcept nogil:
    """Whether rows this far apart fall in so few sets of L1 that they evict each other."""
    return array.strides[2] % 1024 == 0 and array.strides[2] > array.dim * array.itemsize


cdef KeyBlock read_block(
    const Problem* p, const Entry* entry, int64_t key_head, int64_t begin, int64_t end,
    bint is_reused, char* staging,
) noexcept nogil:
    """Keys begin..end where they lie, or copied to `staging` if the tiles need or prefer that."""
    cdef KeyBlock block
    block.begin, block.end = begin, end
    block.keys = block_rows(
        p, &p.k, p.key_storage, entry, key_head, &block, is_reused and crowds_cache(&p.k), staging
    )
    block.values = block_rows(
        p, &p.v, p.value_storage, entry, key_head, &block,
        is_reused and crowds_cache(&p.v),
        staging + kKeyBlock * padded_bytes(p, p.k.dim),
    )
    return block
