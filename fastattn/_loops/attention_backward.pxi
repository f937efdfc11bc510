# The backward pass of fused attention.
#
# A task is one key head of one entry, and owns all of its dq, dk and dv. A long head has its
# bundles of rows dealt out into parts, and likewise its blocks of keys. In round r, one task takes
# the rows of part i with the keys of part i + r: no two tasks of a round write the same row, sums
# are added in a fixed order, and no partial result is stored.
#
# That gives no more tasks than the shorter side has parts. So a much longer side is first dealt
# into slices. Each slice after the first adds to its own copy of the shorter side's gradients, and
# the copies are summed at the end.

from libc.math cimport ceil, sqrt
from libc.string cimport memset

cdef enum:
    PART_LENGTH = 512  # keys, at least: a bundle starts afresh on each part
    SLICE_LENGTH = 1024  # at least, to repay a copy


cdef struct BackwardJob:
    Problem problem  # first, so that a wave leads back to its job
    Operand grad
    Operand query_grad
    Operand key_grad
    Operand value_grad
    int64_t round


cdef inline int64_t backward_state_bytes(const Problem* p) noexcept nogil:
    return p.tiles.panel_width * (
        4 * p.itemsize + 3 * padded_bytes(p, p.k.dim) + 2 * padded_bytes(p, p.v.dim)
    )


cdef inline bint slices_keys(const Problem* p, const Entry* entry) noexcept nogil:
    return entry.keys > entry.queries * p.group


cdef inline int64_t shorter_side(const Problem* p, const Entry* entry) noexcept nogil:
    return min(entry.keys, entry.queries * p.group)


cdef inline int64_t first_block(int64_t key, int64_t part, int64_t parts) noexcept nogil:
    """The first block of a part that does not end before `key`."""
    return key // kKeyBlock + (part + parts - key // kKeyBlock % parts) % parts


cdef inline int64_t copy_bytes(const Problem* p, const Entry* entry) noexcept nogil:
    """Of one slice's gradients, for one key head."""
    if slices_keys(p, entry):
        return entry.queries * p.group * padded_bytes(p, p.k.dim)
    return entry.keys * (padded_bytes(p, p.k.dim) + padded_bytes(p, p.v.dim))


# Where a task's gradients go.
cdef struct Gradients:
    Rows queries  # a row for each of the head's, or null for dq itself
    Rows keys
    Rows values
    int64_t key_count


cdef Gradients gradients_of(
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
        padded_bytes(p, p.k.dim),
    )
    if slices_keys(p, entry):
        to.queries = copy
    else:
        to.keys, to.key_count = copy, entry.keys
        to.values = Rows(copy.data + entry.keys * copy.stride, padded_bytes(p, p.v.dim))
    return to


cdef inline Rows rows_at(Rows rows, int64_t first) noexcept nogil:
    return Rows(rows.data + first * rows.stride, rows.stride)


cdef void clear_key_part(
    Rows rows, int64_t size, int64_t keys, int64_t part, int64_t parts
) noexcept nogil:
    cdef int64_t first = part * kKeyBlock, key
    while first < keys:
        for key in range(first, min(first + kKeyBlock, keys)):
            memset(rows_at(rows, key).data, 0, size)
        first += parts * kKeyBlock


cdef void start_gradients(
    const BackwardJob* job, const Entry* entry, int64_t head, int64_t first_row, int64_t rows,
    const Gradients* to, const Workspace* space,
) noexcept nogil:
    cdef const Problem* p = &job.problem
    cdef Bundle* bundle = space.bundle
    cdef int64_t position = entry.query_start + first_row // p.group, member = first_row % p.group
    cdef int64_t i
    describe_rows(p, entry, head, first_row, rows, bundle.rows)
    for i in range(rows):
        bundle.rows[i].grad = row_of(&job.grad, entry.index, head * p.group + member, position)
        bundle.rows[i].q_grad = row_of(
            &job.query_grad, entry.index, head * p.group + member, position
        )
        if to.queries.data:
            bundle.rows[i].q_grad = rows_at(to.queries, first_row + i).data
        member += 1
        if member == p.group:
            position, member = position + 1, 0
    form_panels(bundle, rows, panel_rows(p, entry), space.states, backward_state_bytes(p))
    for i in range(bundle.count):
        if not p.tiles.backward.start(p.options, bundle.panels[i]):
            find_totals(p, entry, head, bundle.panels[i], space)


cdef void add_gradients(
    const BackwardJob* job, const Entry* entry, int64_t head, int64_t first, int64_t last,
    const Gradients* to, Lookahead* ahead, const Workspace* space,
) noexcept nogil:
    """Meet the bundle with keys first..last."""
    cdef const Problem* p = &job.problem
    cdef Bundle* bundle = space.bundle
    cdef Rows dk = Rows(space.block_grads, padded_bytes(p, p.k.dim))
    cdef Rows dv = Rows(dk.data + kKeyBlock * dk.stride, padded_bytes(p, p.v.dim))
    cdef KeyBlock block = read_block(p, entry, head, first, last, True, space.staging)
    cdef bint finite = p.tiles.backward.are_finite(block.keys, last - first, p.k.dim)
    cdef int64_t n
    for n in range(bundle.count):
        p.tiles.backward.attend(
            p.options, bundle.panels[n], block, finite, dk, dv, ahead[0], space.for_tiles
        )
    p.tiles.backward.drain(last - first, p.k.dim, dk, rows_at(to.keys, first))
    p.tiles.backward.drain(last - first, p.v.dim, dv, rows_at(to.values, first))


cdef void expect_bundle(
    Lookahead* ahead, const BackwardJob* job, const Entry* entry, int64_t head, int64_t first_row
) noexcept nogil:
    cdef const Problem* p = &job.problem
    cdef int64_t rows = min(BUNDLE_ROWS, entry.queries * p.group - first_row)
    expect_queries(ahead, p, &p.q, entry, head, first_row, rows)
    expect_queries(ahead, p, &job.grad, entry, head, first_row, rows)
    expect_queries(ahead, p, &p.output, entry, head, first_row, rows)
    expect_queries(ahead, p, &job.query_grad, entry, head, first_row, rows)


cdef void backward_task(const void* given, int64_t task, char* scratch) noexcept nogil:
    cdef const BackwardJob* job = <const BackwardJob*>given
    cdef const Problem* p = &job.problem
    cdef const Entry* entry = find_entry(p, &task)
    cdef Workspace space = workspace(p, scratch)
    cdef Bundle* bundle = space.bundle
    cdef int64_t slice = task // entry.parts % entry.slices, part = task % entry.parts
    cdef int64_t head = task // entry.parts // entry.slices
    cdef int64_t row_part = part, key_part = (part + job.round) % entry.parts
    cdef int64_t row_parts = entry.parts, key_parts = entry.parts
    if slices_keys(p, entry):
        key_part, key_parts = key_part + slice * entry.parts, entry.slices * entry.parts
    else:
        row_part, row_parts = row_part + slice * entry.parts, entry.slices * entry.parts

    cdef Gradients to = gradients_of(job, entry, head, slice)
    cdef int64_t following = row_part * BUNDLE_ROWS, first_row, rows, first, last, block, n
    cdef Lookahead ahead
    if job.round == 0:
        clear_key_part(to.keys, p.k.dim * p.itemsize, to.key_count, key_part, key_parts)
        clear_key_part(to.values, p.v.dim * p.itemsize, to.key_count, key_part, key_parts)
    memset(space.block_grads, 0, staging_bytes(p))
    while following < entry.queries * p.group:
        first_row, following = following, following + row_parts * BUNDLE_ROWS
        rows = min(BUNDLE_ROWS, entry.queries * p.group - first_row)
        first, last = keys_of_rows(p, entry, first_row, rows)
        if job.round > 0 and first_block(first, key_part, key_parts) * kKeyBlock >= last:
            continue
        start_gradients(job, entry, head, first_row, rows, &to, &space)
        forget(ahead)
        expect_bundle(&ahead, job, entry, head, following)
        block = first_block(bundle.first, key_part, key_parts)
        while block * kKeyBlock < bundle.last:
            first = max(block * kKeyBlock, bundle.first)
            last = min((block + 1) * kKeyBlock, bundle.last)
            add_gradients(job, entry, head, first, last, &to, &ahead, &space)
            block += key_parts
        for n in range(bundle.count):
            p.tiles.backward.finish(p.options, bundle.panels[n], job.round > 0)


cdef void sum_slices_task(const void* given, int64_t task, char* scratch) noexcept nogil:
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
                count, p.k.dim, rows_at(copy.keys, first), rows_at(total.keys, first)
            )
            p.tiles.backward.drain(
                count, p.v.dim, rows_at(copy.values, first), rows_at(total.values, first)
            )
            continue
        for i in range(first, first + count):
            dq = row_of(
                &job.query_grad, entry.index, head * p.group + i % p.group,
                entry.query_start + i // p.group,
            )
            p.tiles.backward.drain(1, p.k.dim, rows_at(copy.queries, i), Rows(dq, 0))


cdef void plan_backward(const Problem* p, Entry* entry) noexcept nogil:
    """Cut each head into enough tasks for the cores, and finely enough that none is long."""
    cdef int64_t rows = entry.queries * p.group, shorter = shorter_side(p, entry)
    cdef int64_t row_cuts = rows // BUNDLE_ROWS, key_cuts = entry.keys // PART_LENGTH
    cdef int64_t wanted = ceil_div(MANY_TASKS, p.key_heads)  # in a round
    cdef double pieces = 2.5 * head_work(p, entry) / LONG_WORK  # in all rounds
    entry.parts = max(min(row_cuts, key_cuts, max(wanted, <int64_t>ceil(sqrt(pieces)))), 1)
    wanted = max(ceil_div(wanted, entry.parts), <int64_t>ceil(pieces / entry.parts / entry.parts))
    cdef int64_t cuts = key_cuts if slices_keys(p, entry) else row_cuts
    cdef double longer = <double>rows * keys_in_reach(entry) / (shorter or 1)
    entry.slices = max(min(wanted, cuts // entry.parts, <int64_t>(longer / SLICE_LENGTH)), 1)
    entry.partial_bytes = p.key_heads * (entry.slices - 1) * copy_bytes(p, entry)


cdef int run_backward(Problem* p) except -1:
    cdef BackwardJob* job = <BackwardJob*>p
    cdef Entry* entry
    cdef int64_t i, copied = 0, tasks = 1
    cdef double work
    job.round = 0
    while tasks:
        work = 0
        for i in range(p.count):
            entry = &p.entries[i]
            entry.tasks = p.key_heads * entry.slices * entry.parts * (job.round < entry.parts)
            work += 2.5 * p.key_heads * head_work(p, entry) / entry.parts if entry.tasks else 0
        tasks = number_tasks(p)
        if tasks:
            run(backward_task, job, tasks, work, workspace_bytes(p, backward_state_bytes(p)))
        job.round += 1
    for i in range(p.count):
        entry = &p.entries[i]
        entry.tasks = p.key_heads * ceil_div(shorter_side(p, entry), kKeyBlock) * (entry.slices > 1)
        copied += entry.partial_bytes
    return run(sum_slices_task, job, number_tasks(p), copied / 2.0, 0) if copied else 0


def attention_backward(AttentionProblem problem, grad, output, lse, dq, dk, dv):
    """`lse` has a last axis of 1, and it and the three results are in the compute type."""
    cdef BackwardJob job
    cdef Problem* p = &job.problem
    cdef int64_t i
    job.problem = problem.problem
    if not p.key_heads:
        return
    p.output, p.lse, job.grad = problem.operand(output), problem.operand(lse), problem.operand(grad)
    p.options.output_storage, p.options.grad_storage = storage_of(output), storage_of(grad)
    job.query_grad = problem.operand(dq)
    job.key_grad, job.value_grad = problem.operand(dk), problem.operand(dv)
    for i in range(p.count):
        plan_backward(p, &p.entries[i])
    run_in_waves(problem, p, run_backward)
