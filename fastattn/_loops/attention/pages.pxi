# Writing new keys or values into their pages.

from libc.stdint cimport int64_t

from fastattn._loops.attention.keys cimport Stored
from fastattn._loops.attention.operands cimport Operand, row_of
from fastattn._loops.attention.tiles cimport AttentionTiles
from fastattn._loops.core.arrays cimport storage_of, view
from fastattn._loops.core.integers cimport ceil_div, first_at_least
from fastattn._loops.core.rows cimport Rows


cdef enum:
    STORED_TOKENS = 16  # in a task


cdef struct StoreJob:
    const AttentionTiles* tiles
    Operand rows  # (token, head, dim)
    Stored pages
    const int64_t* offsets
    int64_t count
    const int64_t* table
    const int64_t* starts


cdef void store_task(const void* given, int64_t task, char* scratch) noexcept nogil:
    cdef const StoreJob* job = <const StoreJob*>given
    cdef const Operand* pages = &job.pages.array
    cdef int64_t token, i, slot
    cdef char* to
    for token in range(task * STORED_TOKENS, min((task + 1) * STORED_TOKENS, job.rows.shape[1])):
        i = first_at_least(job.offsets, job.count, token + 1) - 1
        slot = job.starts[i] + token - job.offsets[i]
        to = row_of(pages, job.table[slot // pages.shape[2]], 0, slot % pages.shape[2])
        job.tiles.store(
            pages.shape[1], pages.dim, job.pages.storage,
            Rows(row_of(&job.rows, 0, token, 0), job.rows.strides[2]), Rows(to, pages.strides[1]),
        )


def store_in_pages(rows, Split split, table, starts, pages):
    """Round packed `rows` into `pages`. Sequence i's go from slot starts[i] of those in `table`."""
    cdef StoreJob job
    cdef list owners = []
    job.tiles, job.offsets, job.count = &tiles_for(rows.dtype).attention, split.offsets, split.count
    job.rows = view_operand(rows, (), owners)
    job.pages.array = view_operand(pages, (len(pages),), owners)
    job.pages.storage = storage_of(pages)
    job.table, job.starts = <const int64_t*>view(table).data, <const int64_t*>view(starts).data
    run(store_task, &job, ceil_div(split.rows, STORED_TOKENS), 2.0 * rows.size, 0)
