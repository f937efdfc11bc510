# The weights of attention, written out for inspection.

from libc.stdint cimport int64_t
from libc.string cimport memset

from fastattn._loops.fused.keys cimport read_block
from fastattn._loops.fused.operands cimport Entry
from fastattn._loops.fused.problem cimport Problem, find_entry
from fastattn._loops.fused.query_blocks cimport QueryBlock, describe_rows, form_panels
from fastattn._loops.fused.tiles cimport KeyBlock, kKeyBlock
from fastattn._loops.fused.totals cimport find_totals
from fastattn._loops.fused.work_items cimport forward_state_bytes
from fastattn._loops.fused.workspace cimport Workspace, workspace
from fastattn._loops.core.integers cimport ceil_div


cdef inline void weights_task(const void* job, int64_t task, char* scratch) noexcept nogil:
    cdef const Problem* p = <const Problem*>job
    cdef const Entry* entry = find_entry(p, &task)
    cdef int64_t width = p.tiles.panel_width, panels = ceil_div(entry.queries * p.group, width)
    cdef int64_t head = task // panels, first_row = task % panels * width
    cdef int64_t rows = min(width, entry.queries * p.group - first_row), i, begin, end
    cdef Workspace space = workspace(p, scratch)
    cdef QueryBlock* queries = space.queries
    cdef KeyBlock block
    describe_rows(p, entry, head, first_row, rows, queries.rows)
    form_panels(queries, rows, width, space.states, forward_state_bytes(p))
    for i in range(rows):
        memset(queries.rows[i].output, 0, p.output.dim * p.itemsize)
    find_totals(p, entry, head, queries.panels[0], &space)
    begin = queries.begin
    while begin < queries.end:
        end = min(begin + kKeyBlock, queries.end)
        block = read_block(&p.source, entry, head, begin, end, False, space.staging)
        p.tiles.write_weights(p.options, queries.panels[0], block, space.for_tiles)
        begin = block.end
