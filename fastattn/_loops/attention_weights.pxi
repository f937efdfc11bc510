# The weights of attention, written out for inspection.

from libc.string cimport memset


cdef void find_totals(
    const Problem* p, const Entry* entry, int64_t key_head, Panel panel, const Workspace* space
) noexcept nogil:
    """Leave each row's maximum and total in the panel's state: a forward pass without values."""
    cdef AttentionOptions options = p.options
    cdef int64_t first = panel.first
    cdef KeyBlock block
    cdef Lookahead nothing
    forget(nothing)
    options.value_dim = 0
    p.tiles.panel.start(options, panel)
    while first < panel.last:
        block = read_block(
            p, entry, key_head, first, min(first + kKeyBlock, panel.last), False, space.staging
        )
        p.tiles.panel.attend(options, panel, block, False, nothing, space.for_tiles)
        first = block.end


cdef void weights_task(const void* job, int64_t task, char* scratch) noexcept nogil:
    cdef const Problem* p = <const Problem*>job
    cdef const Entry* entry = find_entry(p, &task)
    cdef int64_t width = p.tiles.panel_width, panels = ceil_div(entry.queries * p.group, width)
    cdef int64_t head = task // panels, first_row = task % panels * width
    cdef int64_t rows = min(width, entry.queries * p.group - first_row), i, first, last
    cdef Workspace space = workspace(p, scratch)
    cdef Bundle* bundle = space.bundle
    cdef KeyBlock block
    describe_rows(p, entry, head, first_row, rows, bundle.rows)
    form_panels(bundle, rows, width, space.states, forward_state_bytes(p))
    for i in range(rows):
        memset(bundle.rows[i].output, 0, p.output.dim * p.itemsize)
    find_totals(p, entry, head, bundle.panels[0], &space)
    first = bundle.first
    while first < bundle.last:
        last = min(first + kKeyBlock, bundle.last)
        block = read_block(p, entry, head, first, last, False, space.staging)
        p.tiles.write_weights(p.options, bundle.panels[0], block, space.for_tiles)
        first = block.end


def attention_weights(AttentionProblem problem, weights):
    """The problem's values have no columns."""
    cdef Problem p = problem.problem
    cdef int64_t i
    p.output = problem.operand(weights)
    for i in range(p.count):
        p.entries[i].tasks = p.key_heads * ceil_div(p.q.shape[2] * p.group, p.tiles.panel_width)
    cdef int64_t scratch_bytes = workspace_bytes(&p, forward_state_bytes(&p))
    run(weights_task, &p, number_tasks(&p), 4.0 * weights.size, scratch_bytes)
