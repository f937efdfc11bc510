# The backward pass of fused attention.
#
# A task is one key head of one entry, and owns all of its dq, dk and dv. A long head has its
# bundles of rows dealt out into parts, and likewise its blocks of keys. In round r, one task takes
# the rows of part i with the keys of part i + r: no two tasks of a round write the same row, sums
# are added in a fixed order, and no partial result is stored.

from libc.string cimport memset

cdef enum:
    PART_LENGTH = 512  # rows and keys, at least
    TASKS_PER_ENTRY = 32  # beyond which an entry is not cut


cdef struct BackwardJob:
    Problem problem
    Array grad
    Array query_grad
    Array key_grad
    Array value_grad
    int64_t round


cdef inline int64_t backward_state_bytes(const Problem* p) noexcept nogil:
    return p.tiles.panel_width * (
        4 * p.itemsize + 3 * padded_bytes(p, p.k.dim) + 2 * padded_bytes(p, p.v.dim)
    )


cdef void clear_key_part(
    const Array* array, const Entry* entry, int64_t head, int64_t part
) noexcept nogil:
    cdef int64_t first = part * kKeyBlock, size = array.dim * array.itemsize, key
    while first < entry.stored_keys:
        for key in range(first, min(first + kKeyBlock, entry.stored_keys)):
            memset(key_rows(array, entry, head, key).data, 0, size)
        first += entry.parts * kKeyBlock


cdef void start_gradients(
    const BackwardJob* job, const Entry* entry, int64_t head, int64_t first_row,
    const Workspace* space,
) noexcept nogil:
    cdef const Problem* p = &job.problem
    cdef Bundle* bundle = space.bundle
    cdef int64_t rows = min(BUNDLE_ROWS, entry.queries * p.group - first_row), i
    cdef int64_t position = entry.query_start + first_row // p.group, member = first_row % p.group
    describe_rows(p, entry, head, first_row, rows, bundle.rows)
    for i in range(rows):
        bundle.rows[i].grad = address(&job.grad, entry.index, head * p.group + member, position)
        bundle.rows[i].q_grad = address(
            &job.query_grad, entry.index, head * p.group + member, position
        )
        member += 1
        if member == p.group:
            position, member = position + 1, 0
    form_panels(bundle, rows, panel_rows(p, entry), space.states, backward_state_bytes(p))
    for i in range(bundle.count):
        if not p.tiles.backward.start(p.options, bundle.panels[i]):
            find_totals(p, entry, head, bundle.panels[i], space)


cdef void add_gradients(
    const BackwardJob* job, const Entry* entry, int64_t head, int64_t first, int64_t last,
    Lookahead* ahead, const Workspace* space,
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
    p.tiles.backward.drain(last - first, p.k.dim, dk, key_rows(&job.key_grad, entry, head, first))
    p.tiles.backward.drain(last - first, p.v.dim, dv, key_rows(&job.value_grad, entry, head, first))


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
    cdef int64_t head = task // entry.parts, part = task % entry.parts
    cdef int64_t key_part = (part + job.round) % entry.parts, first_row = part * BUNDLE_ROWS
    cdef int64_t block, first, last, n
    cdef Lookahead ahead
    if job.round == 0:
        clear_key_part(&job.key_grad, entry, head, key_part)
        clear_key_part(&job.value_grad, entry, head, key_part)
    memset(space.block_grads, 0, staging_bytes(p))
    while first_row < entry.queries * p.group:
        start_gradients(job, entry, head, first_row, &space)
        first_row += entry.parts * BUNDLE_ROWS
        forget(ahead)
        expect_bundle(&ahead, job, entry, head, first_row)
        for block in range(bundle.first // kKeyBlock, ceil_div(bundle.last, kKeyBlock)):
            first = max(block * kKeyBlock, bundle.first)
            last = min((block + 1) * kKeyBlock, bundle.last)
            if block % entry.parts == key_part:
                add_gradients(job, entry, head, first, last, &ahead, &space)
        for n in range(bundle.count):
            p.tiles.backward.finish(p.options, bundle.panels[n], job.round > 0)


def attention_backward(AttentionProblem problem, grad, output, lse, dq, dk, dv):
    """`lse` has a last axis of 1, and it and the three results are in the compute type."""
    cdef BackwardJob job
    cdef Problem* p = &job.problem
    cdef Entry* entry
    cdef int64_t i, rounds = 1
    cdef double work = 0
    job.problem = problem.problem
    if not p.key_heads:
        return
    p.output, p.lse, job.grad = view(output), view(lse), view(grad)
    p.options.output_storage, p.options.grad_storage = storage_of(output), storage_of(grad)
    job.query_grad, job.key_grad, job.value_grad = view(dq), view(dk), view(dv)
    for i in range(p.count):
        entry = &p.entries[i]
        entry.parts = min(entry.queries * p.group, entry.keys) // PART_LENGTH
        entry.parts = max(min(entry.parts, TASKS_PER_ENTRY // p.key_heads), 1)
        rounds = max(rounds, entry.parts)
        work += 2.5 * p.key_heads * head_work(p, entry)
    cdef int64_t scratch_bytes = workspace_bytes(p, backward_state_bytes(p))
    job.round = 0
    while job.round < rounds:
        for i in range(p.count):
            entry = &p.entries[i]
            entry.tasks = p.key_heads * entry.parts if job.round < entry.parts else 0
        run(backward_task, &job, number_tasks(p), work / rounds, scratch_bytes)
        job.round += 1
