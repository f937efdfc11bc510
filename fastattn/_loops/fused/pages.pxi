# Writing new keys and values into their pages.

from libc.stdint cimport int64_t

from fastattn._loops.fused.keys cimport Stored, key_storage_of
from fastattn._loops.fused.operands cimport Operand, row_of
from fastattn._loops.fused.tiles cimport AttentionTiles
from fastattn._loops.core.arrays cimport storage_of, view
from fastattn._loops.core.integers cimport ceil_div, first_at_least
from fastattn._loops.core.rows cimport Rows


cdef enum:
    STORED_TOKENS = 16  # in a task, on average


cdef struct StoreJob:
    const AttentionTiles* tiles
    Operand rows[2]  # keys, then values: (token, head, dim)
    Stored pages[2]
    const int64_t* offsets
    int64_t count
    const int64_t* table
    const int64_t* starts


cdef int64_t page_boundary(const StoreJob* job, int64_t token) noexcept nogil:
    """The first token from this one that starts a page or a sequence, or else the end."""
    if token >= job.offsets[job.count]:
        return job.offsets[job.count]
    cdef int64_t i = first_at_least(job.offsets, job.count, token + 1) - 1
    cdef int64_t size = job.pages[0].array.shape[2], slot = job.starts[i] + token - job.offsets[i]
    if token == job.offsets[i]:
        return token
    return min(token + ceil_div(slot, size) * size - slot, job.offsets[i + 1])


cdef void store_task(const void* given, int64_t task, char* scratch) noexcept nogil:
    """A page is filled in order by one task, since int8 keys are relative to its first key."""
    cdef const StoreJob* job = <const StoreJob*>given
    cdef const Operand* pages
    cdef int64_t token, i, slot, kind, size = job.pages[0].array.shape[2]
    cdef int64_t end = page_boundary(job, (task + 1) * STORED_TOKENS)
    for token in range(page_boundary(job, task * STORED_TOKENS), end):
        i = first_at_least(job.offsets, job.count, token + 1) - 1
        slot = job.starts[i] + token - job.offsets[i]
        for kind in range(2):
            pages = &job.pages[kind].array
            job.tiles.store(
                pages.shape[1], pages.dim, job.pages[kind].storage, slot % size,
                Rows(row_of(&job.rows[kind], 0, token, 0), job.rows[kind].strides[2]),
                Rows(row_of(pages, job.table[slot // size], 0, slot % size), pages.strides[1]),
            )


def store_in_pages(k, v, Split split, table, starts, key_pages, value_pages):
    """Store packed rows. Sequence i starts at slot starts[i], counted along `table`'s pages."""
    cdef StoreJob job
    cdef list owners = []
    job.tiles, job.offsets, job.count = &tiles_for(k.dtype).attention, split.offsets, split.count
    job.rows[0], job.rows[1] = view_operand(k, (), owners), view_operand(v, (), owners)
    job.pages[0].array = view_operand(key_pages, (len(key_pages),), owners)
    job.pages[1].array = view_operand(value_pages, (len(value_pages),), owners)
    job.pages[0].storage, job.pages[1].storage = key_storage_of(key_pages), storage_of(value_pages)
    job.table, job.starts = <const int64_t*>view(table).data, <const int64_t*>view(starts).data
    run(store_task, &job, ceil_div(split.rows, STORED_TOKENS), 2.0 * (k.size + v.size), 0)
