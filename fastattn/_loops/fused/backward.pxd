# The tasks of the backward pass of fused attention. backward_plan.pxd says how they are cut.

from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

from fastattn._loops.fused.backward_plan cimport (
    copy_bytes, first_block, saved_panels, saved_totals, shorter_side, slices_keys,
)
from fastattn._loops.fused.keys cimport key_rows, read_block
from fastattn._loops.fused.operands cimport Entry, Operand, row_of
from fastattn._loops.fused.problem cimport Problem, find_entry
from fastattn._loops.fused.query_blocks cimport (
    BLOCK_ROWS, QueryBlock, describe_rows, expect_queries, form_panels, keys_of_rows, panel_rows,
)
from fastattn._loops.fused.tiles cimport KeyBlock, Panel, kKeyBlock
from fastattn._loops.fused.totals cimport find_totals, totals_bytes
from fastattn._loops.fused.workspace cimport Workspace, padded_bytes, staging_bytes, workspace
from fastattn._loops.core.lookahead cimport Lookahead, forget
from fastattn._loops.core.rows cimport Rows, rows_at


cdef struct BackwardJob:
    Problem problem  # must come first, since run_backward casts a Problem* back to its job
    Operand grad
    Operand query_grad
    Operand key_grad
    Operand value_grad
    int64_t round


cdef inline int64_t backward_state_bytes(const Problem* p) noexcept nogil:
    return p.tiles.panel_width * (
        4 * p.itemsize + 3 * padded_bytes(p, p.options.dim)
        + 2 * padded_bytes(p, p.options.value_dim)
    )


# Where a task's gradients go.
cdef struct Gradients:
    Rows queries  # a slice's own copy of the head's dq, or null to write to dq itself
    Rows keys
    Rows values
    int64_t key_count


cdef inline Gradients gradients_of(
    const BackwardJob* job, const Entry* entry, int64_t head, int64_t slice
) noexcept nogil:
    cdef const Problem* p = &job.problem
    cdef Gradients to
    to.queries, to.key_count = Rows(NULL, 0), entry.stored_keys
    to.keys = key_rows(&job.key_grad, entry, head, 0)
    to.values = key_rows(&job.value_grad, entry, head, 0)
    if slice == 0:
        return to
    cdef Rows copy = Rows(
        entry.partials + (head * (entry.slices - 1) + slice - 1) * copy_bytes(p, entry),
        padded_bytes(p, p.options.dim),
    )
    if slices_keys(p, entry):
        to.queries = copy
    else:
        to.keys, to.key_count = copy, entry.keys
        to.values = Rows(copy.data + entry.keys * copy.stride, padded_bytes(p, p.options.value_dim))
    return to


cdef inline void clear_key_part(
    Rows rows, int64_t size, int64_t keys, int64_t part, int64_t parts
) noexcept nogil:
    cdef int64_t begin = part * kKeyBlock, key
    while begin < keys:
        for key in range(begin, min(begin + kKeyBlock, keys)):
            memset(rows_at(rows, key).data, 0, size)
        begin += parts * kKeyBlock


cdef inline void save_totals_task(const void* job, int64_t task, char* scratch) noexcept nogil:
    cdef const Problem* p = <const Problem*>job
    cdef const Entry* entry = find_entry(p, &task)
    cdef Workspace space = workspace(p, scratch)
    cdef int64_t width = panel_rows(p, entry), head = task % p.key_heads
    cdef int64_t first_row = task // p.key_heads * width
    cdef int64_t rows = min(width, entry.queries * p.group - first_row)
    describe_rows(p, entry, head, first_row, rows, space.queries.rows)
    form_panels(space.queries, rows, width, space.states, 0)
    if not p.tiles.backward.trusts_lse(space.queries.panels[0]):
        find_totals(p, entry, head, space.queries.panels[0], &space)
        memcpy(saved_totals(p, entry, task), space.states, totals_bytes(p))


cdef inline void restore_totals(
    const Problem* p, const Entry* entry, int64_t head, int64_t number, Panel panel,
    const Workspace* space,
) noexcept nogil:
    if saved_panels(p, entry):
        memcpy(panel.state, saved_totals(p, entry, number * p.key_heads + head), totals_bytes(p))
    else:
        find_totals(p, entry, head, panel, space)


cdef inline void start_gradients(
    const BackwardJob* job, const Entry* entry, int64_t head, int64_t first_row, int64_t rows,
    const Gradients* to, const Workspace* space,
) noexcept nogil:
    cdef const Problem* p = &job.problem
    cdef QueryBlock* queries = space.queries
    cdef int64_t position = entry.query_start + first_row // p.group, member = first_row % p.group
    cdef int64_t width = panel_rows(p, entry), i
    describe_rows(p, entry, head, first_row, rows, queries.rows)
    for i in range(rows):
        queries.rows[i].grad = row_of(&job.grad, entry.index, head * p.group + member, position)
        queries.rows[i].q_grad = row_of(
            &job.query_grad, entry.index, head * p.group + member, position
        )
        if to.queries.data:
            queries.rows[i].q_grad = rows_at(to.queries, first_row + i).data
        member += 1
        if member == p.group:
            position, member = position + 1, 0
    form_panels(queries, rows, width, space.states, backward_state_bytes(p))
    for i in range(queries.count):
        p.tiles.backward.start(p.options, queries.panels[i])
        if not p.tiles.backward.trusts_lse(queries.panels[i]):
            restore_totals(p, entry, head, first_row // width + i, queries.panels[i], space)


cdef inline void add_gradients(
    const BackwardJob* job, const Entry* entry, int64_t head, int64_t begin, int64_t end,
    const Gradients* to, Lookahead* ahead, const Workspace* space,
) noexcept nogil:
    """Add the gradients that come from the query block and keys begin..end."""
    cdef const Problem* p = &job.problem
    cdef QueryBlock* queries = space.queries
    cdef Rows dk = Rows(space.spare_block, padded_bytes(p, p.options.dim))
    cdef Rows dv = Rows(dk.data + kKeyBlock * dk.stride, padded_bytes(p, p.options.value_dim))
    cdef KeyBlock block = read_block(&p.source, entry, head, begin, end, True, space.staging)
    cdef bint finite = p.tiles.backward.are_finite(block.keys, end - begin, p.options.dim)
    cdef int64_t n
    for n in range(queries.count):
        p.tiles.backward.attend(
            p.options, queries.panels[n], block, finite, dk, dv, ahead[0], space.for_tiles
        )
    p.tiles.backward.drain(end - begin, p.options.dim, dk, rows_at(to.keys, begin))
    p.tiles.backward.drain(end - begin, p.options.value_dim, dv, rows_at(to.values, begin))


cdef inline void expect_query_block(
    Lookahead* ahead, const BackwardJob* job, const Entry* entry, int64_t head, int64_t first_row
) noexcept nogil:
    cdef const Problem* p = &job.problem
    cdef int64_t rows = min(BLOCK_ROWS, entry.queries * p.group - first_row)
    expect_queries(ahead, p, &p.q, entry, head, first_row, rows)
    expect_queries(ahead, p, &job.grad, entry, head, first_row, rows)
    expect_queries(ahead, p, &p.output, entry, head, first_row, rows)
    expect_queries(ahead, p, &job.query_grad, entry, head, first_row, rows)


cdef inline void backward_task(const void* given, int64_t task, char* scratch) noexcept nogil:
    cdef const BackwardJob* job = <const BackwardJob*>given
    cdef const Problem* p = &job.problem
    cdef const Entry* entry = find_entry(p, &task)
    cdef Workspace space = workspace(p, scratch)
    cdef QueryBlock* queries = space.queries
    cdef int64_t slice = task // entry.parts % entry.slices, part = task % entry.parts
    cdef int64_t head = task // entry.parts // entry.slices
    cdef int64_t row_part = part, key_part = (part + job.round) % entry.parts
    cdef int64_t row_parts = entry.parts, key_parts = entry.parts
    if slices_keys(p, entry):
        key_part, key_parts = key_part + slice * entry.parts, entry.slices * entry.parts
    else:
        row_part, row_parts = row_part + slice * entry.parts, entry.slices * entry.parts

    cdef Gradients to = gradients_of(job, entry, head, slice)
    cdef int64_t following = row_part * BLOCK_ROWS, first_row, rows, begin, end, block, n
    cdef Lookahead ahead
    if job.round == 0:
        clear_key_part(to.keys, p.options.dim * p.itemsize, to.key_count, key_part, key_parts)
        clear_key_part(to.values, p.output.dim * p.itemsize, to.key_count, key_part, key_parts)
    memset(space.spare_block, 0, staging_bytes(p))
    while following < entry.queries * p.group:
        first_row, following = following, following + row_parts * BLOCK_ROWS
        rows = min(BLOCK_ROWS, entry.queries * p.group - first_row)
        begin, end = keys_of_rows(p, entry, first_row, rows)
        if job.round > 0 and first_block(begin, key_part, key_parts) * kKeyBlock >= end:
            continue
        start_gradients(job, entry, head, first_row, rows, &to, &space)
        forget(ahead)
        expect_query_block(&ahead, job, entry, head, following)
        block = first_block(queries.begin, key_part, key_parts)
        while block * kKeyBlock < queries.end:
            begin = max(block * kKeyBlock, queries.begin)
            end = min((block + 1) * kKeyBlock, queries.end)
            add_gradients(job, entry, head, begin, end, &to, &ahead, &space)
            block += key_parts
        for n in range(queries.count):
            p.tiles.backward.finish(p.options, queries.panels[n], job.round > 0)


cdef inline void sum_slices_task(const void* given, int64_t task, char* scratch) noexcept nogil:
    """Add the copies of one block of the shorter side to its gradients."""
    cdef const BackwardJob* job = <const BackwardJob*>given
    cdef const Problem* p = &job.problem
    cdef const Entry* entry = find_entry(p, &task)
    cdef int64_t head = task % p.key_heads, first = task // p.key_heads * kKeyBlock, slice, i
    cdef int64_t count = min(shorter_side(p, entry) - first, kKeyBlock)
    cdef Gradients copy, total = gradients_of(job, entry, head, 0)
    cdef char* dq
    for slice in range(1, entry.slices):
        copy = gradients_of(job, entry, head, slice)
        if not copy.queries.data:
            p.tiles.backward.drain(
                count, p.options.dim, rows_at(copy.keys, first), rows_at(total.keys, first)
            )
            p.tiles.backward.drain(
                count, p.output.dim, rows_at(copy.values, first), rows_at(total.values, first)
            )
            continue
        for i in range(first, first + count):
            dq = row_of(
                &job.query_grad, entry.index, head * p.group + i % p.group,
                entry.query_start + i // p.group,
            )
            p.tiles.backward.drain(1, p.options.dim, rows_at(copy.queries, i), Rows(dq, 0))
