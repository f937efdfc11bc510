# How the backward pass is cut into tasks.
#
# A task is one key head of one entry, and owns all of its dq, dk and dv. A long head has its query
# blocks dealt out into parts, and likewise its blocks of keys. In round r, one task takes the rows
# of part i with the keys of part i + r: no two tasks of a round write the same row, sums are added
# in a fixed order, and no partial result is stored.
#
# That gives no more tasks than the shorter side has parts. So a much longer side is first dealt
# into slices. Each slice after the first adds to its own copy of the shorter side's gradients, and
# the copies are summed at the end.

from libc.math cimport ceil, sqrt
from libc.stdint cimport int64_t

from fastattn._loops.fused.operands cimport Entry
from fastattn._loops.fused.problem cimport Problem, head_work
from fastattn._loops.fused.query_blocks cimport BLOCK_ROWS, panel_rows
from fastattn._loops.fused.tiles cimport kKeyBlock
from fastattn._loops.fused.totals cimport totals_bytes
from fastattn._loops.fused.visibility cimport keys_in_window
from fastattn._loops.fused.workspace cimport padded_bytes
from fastattn._loops.core.integers cimport aligned, ceil_div
from fastattn._loops.core.tasks cimport LONG_WORK, MANY_TASKS


cdef enum:
    PART_LENGTH = 512  # the fewest keys in a part, since each part sets up the query blocks again
    SLICE_LENGTH = 1024  # the fewest rows or keys in a slice that are worth a copy of the gradients


cdef inline bint slices_keys(const Problem* p, const Entry* entry) noexcept nogil:
    return entry.keys > entry.queries * p.group


cdef inline int64_t shorter_side(const Problem* p, const Entry* entry) noexcept nogil:
    return min(entry.keys, entry.queries * p.group)


cdef inline int64_t first_block(int64_t key, int64_t part, int64_t parts) noexcept nogil:
    """The first block of a part that does not end before `key`."""
    return key // kKeyBlock + (part + parts - key // kKeyBlock % parts) % parts


cdef inline int64_t copy_bytes(const Problem* p, const Entry* entry) noexcept nogil:
    """The size of one slice's copy of the gradients, for one key head."""
    if slices_keys(p, entry):
        return entry.queries * p.group * padded_bytes(p, p.options.dim)
    return entry.keys * (padded_bytes(p, p.options.dim) + padded_bytes(p, p.options.value_dim))


cdef inline int64_t copies_bytes(const Problem* p, const Entry* entry) noexcept nogil:
    return p.key_heads * (entry.slices - 1) * copy_bytes(p, entry)


cdef inline int64_t saved_panels(const Problem* p, const Entry* entry) noexcept nogil:
    """How many panels have their softmax totals saved, so that a cut head finds them only once."""
    if entry.parts * entry.slices == 1:
        return 0
    return p.key_heads * ceil_div(entry.queries * p.group, panel_rows(p, entry))


cdef inline char* saved_totals(const Problem* p, const Entry* entry, int64_t panel) noexcept nogil:
    return entry.partials + copies_bytes(p, entry) + panel * totals_bytes(p)


cdef inline void plan_backward(const Problem* p, Entry* entry) noexcept nogil:
    """Cut each head into enough tasks for the cores, and finely enough that none is long."""
    cdef int64_t rows = entry.queries * p.group, shorter = shorter_side(p, entry)
    cdef int64_t row_cuts = rows // BLOCK_ROWS, key_cuts = entry.keys // PART_LENGTH
    cdef int64_t wanted = ceil_div(MANY_TASKS, p.key_heads)  # tasks for each head, in one round
    cdef double pieces = 2.5 * head_work(p, entry) / LONG_WORK  # tasks for each head, in all
    entry.parts = max(min(row_cuts, key_cuts, max(wanted, <int64_t>ceil(sqrt(pieces)))), 1)
    wanted = max(ceil_div(wanted, entry.parts), <int64_t>ceil(pieces / entry.parts / entry.parts))
    cdef int64_t cuts = key_cuts if slices_keys(p, entry) else row_cuts
    cdef double longer = <double>rows * keys_in_window(entry) / (shorter or 1)
    entry.slices = max(min(wanted, cuts // entry.parts, <int64_t>(longer / SLICE_LENGTH)), 1)
    entry.partial_bytes = copies_bytes(p, entry) + aligned(saved_panels(p, entry) * totals_bytes(p))
