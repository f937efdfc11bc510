# A thread's scratch memory, which every pass of fused attention divides in the same way.

from libc.stdint cimport int64_t

from fastattn._loops.fused.problem cimport Problem, relative_terms
from fastattn._loops.fused.query_blocks cimport (
    BLOCK_ROWS, ROUNDED_BLOCK_ROWS, QueryBlock, narrowest_panel,
)
from fastattn._loops.fused.tiles cimport kKeyBlock
from fastattn._loops.core.integers cimport aligned


cdef struct Workspace:
    QueryBlock* queries
    char** row_table  # of a block of keys, then of their values
    char* for_tiles
    char* staging  # a block of keys, then their values
    char* spare_block  # as large again: the block rounded to integers, or its gradients
    char* states  # one for each panel


cdef inline int64_t padded_bytes(const Problem* p, int64_t dim) noexcept nogil:
    return aligned(dim * p.itemsize)


cdef inline int64_t staging_bytes(const Problem* p) noexcept nogil:
    return kKeyBlock * (padded_bytes(p, p.options.dim) + padded_bytes(p, p.options.value_dim))


cdef inline int64_t tile_bytes(const Problem* p) noexcept nogil:
    cdef int64_t for_tables = 2 * padded_bytes(p, p.options.dim) if relative_terms(p) else 0
    return kKeyBlock * (3 * p.tiles.panel_width * p.itemsize + for_tables)


cdef inline Workspace workspace(const Problem* p, char* scratch) noexcept nogil:
    cdef Workspace space
    space.queries = <QueryBlock*>scratch
    space.row_table = <char**>(scratch + aligned(sizeof(QueryBlock)))
    space.for_tiles = <char*>(space.row_table + 2 * kKeyBlock)
    space.staging = space.for_tiles + tile_bytes(p)
    space.spare_block = space.staging + staging_bytes(p)
    space.states = space.spare_block + staging_bytes(p)
    return space


cdef inline int64_t workspace_bytes(const Problem* p, int64_t state_bytes) noexcept nogil:
    cdef int64_t rows = ROUNDED_BLOCK_ROWS if p.integer_tiles else BLOCK_ROWS
    return (
        aligned(sizeof(QueryBlock)) + 2 * kKeyBlock * sizeof(char*) + tile_bytes(p)
        + 2 * staging_bytes(p) + rows // narrowest_panel(p) * state_bytes
    )
