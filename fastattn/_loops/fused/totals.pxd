# Each row's maximum and total, for the passes that compute weights again.

from libc.stdint cimport int64_t

from fastattn._loops.fused.keys cimport read_block
from fastattn._loops.fused.operands cimport Entry
from fastattn._loops.fused.problem cimport Problem
from fastattn._loops.fused.tiles cimport AttentionOptions, KeyBlock, Panel, kKeyBlock
from fastattn._loops.fused.workspace cimport Workspace
from fastattn._loops.core.lookahead cimport Lookahead, forget


cdef inline int64_t totals_bytes(const Problem* p) noexcept nogil:
    """The size of a panel's maxima and totals, which are at the start of its state."""
    return 2 * p.tiles.panel_width * p.itemsize


cdef inline void find_totals(
    const Problem* p, const Entry* entry, int64_t key_head, Panel panel, const Workspace* space
) noexcept nogil:
    """Leave each row's maximum and total in the panel's state: a forward pass without values."""
    cdef AttentionOptions options = p.options
    cdef int64_t begin = panel.begin
    cdef KeyBlock block
    cdef Lookahead nothing
    forget(nothing)
    options.value_dim = 0
    p.tiles.panel.start(options, panel)
    while begin < panel.end:
        block = read_block(
            &p.source, entry, key_head, begin, min(begin + kKeyBlock, panel.end), False,
            space.staging,
        )
        p.tiles.panel.attend(options, panel, block, False, nothing, space.for_tiles)
        begin = block.end
