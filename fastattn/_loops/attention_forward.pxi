# The forward pass of fused attention.
#
# A task is a few shares. A head's last queries come first, so that under a causal mask its smallest
# shares are left for the end. An entry with few bundles and many keys is cut along the keys too,
# into parts that are then merged. Where rows and keys are cut follows from the entry's shape alone.

cdef enum:
    FEW_ROWS = 32  # which wait for memory, and so hardly notice the merge
    PART_KEYS = 512  # at least, or twice that for more rows
    MERGED_ROWS = 8  # in a task
    TASK_WORK = 600_000  # enough that a task can prefetch most of its shares


cdef bint find_first_share(const Problem* p, int64_t task, Share* share) noexcept nogil:
    """False if there is no such task."""
    cdef const Entry* entry = find_entry(p, &task)
    if task < entry.tasks:
        share[0] = find_share(p, entry, task * entry.shares_per_task)
    return task < entry.tasks


cdef void forward_task(const void* job, int64_t task, char* scratch) noexcept nogil:
    cdef const Problem* p = <const Problem*>job
    cdef int64_t following_task = task + 1  # which this thread is likely to take
    cdef const Entry* entry = find_entry(p, &task)
    cdef Workspace space = workspace(p, scratch)
    cdef int64_t first = task * entry.shares_per_task, number
    cdef int64_t last = min(first + entry.shares_per_task, count_shares(p, entry))
    # With a share for each head and one mask for all, shares differ only in their addresses.
    cdef bint heads_match = count_shares(p, entry) == p.key_heads and p.mask.shape[1] <= 1
    cdef bint finite
    cdef Share share, following = find_share(p, entry, first)
    cdef const Share* upcoming = &following
    for number in range(first, last):
        share = following
        if number + 1 < last:
            following = find_share(p, entry, number + 1)
        elif not find_first_share(p, following_task, &following):
            upcoming = NULL
        if heads_match and number > first:
            move_to_next_head(p, space.bundle.rows, share.rows)
        else:
            form_share(p, &share, &space)
        if is_brief(p, &share, space.bundle):
            finite = attend_brief_share(p, &share, upcoming, &space)
        else:
            finite = attend_share(p, &share, upcoming, False, &space)
        if not finite:
            repair_share(p, &share, &space)


cdef void merge_task(const void* job, int64_t task, char* scratch) noexcept nogil:
    cdef const Problem* p = <const Problem*>job
    cdef const Entry* entry = find_entry(p, &task)
    cdef int64_t rows = entry.queries * p.group, i
    cdef Query query
    cdef Rows partials
    for i in range(task * MERGED_ROWS, min((task + 1) * MERGED_ROWS, p.key_heads * rows)):
        describe_rows(p, entry, i // rows, i % rows, 1, &query)
        partials = Rows(partial_of(p, entry, i // rows, i % rows, 0), partial_bytes(p))
        p.tiles.merge(p.options, query, partials, entry.parts, scratch)


cdef void plan_forward(const Problem* p, Entry* entry, double task_work) noexcept nogil:
    cdef int64_t rows = entry.queries * p.group, first, last
    first, last = keys_of_rows(p, entry, 0, rows)
    cdef int64_t keys = min(last - first, keys_in_reach(entry))
    cdef int64_t bundles = p.key_heads * ceil_div(rows, BUNDLE_ROWS)
    entry.parts = keys // (PART_KEYS if rows <= FEW_ROWS else 2 * PART_KEYS)
    entry.parts = max(min(entry.parts, ceil_div(MANY_TASKS, bundles or 1)), 1)
    cdef int64_t shares = count_shares(p, entry)
    entry.tasks = <int64_t>min(p.key_heads * head_work(p, entry) / task_work + 1, shares)
    entry.shares_per_task = shares // (entry.tasks or 1) or 1
    entry.tasks = ceil_div(shares, entry.shares_per_task)
    entry.partial_bytes = 0
    if entry.parts > 1:
        entry.partial_bytes = p.key_heads * rows * entry.parts * partial_bytes(p)


cdef int run_forward(Problem* p) except -1:
    cdef int64_t i, merged = 0
    cdef Entry* entry
    run(forward_task, p, number_tasks(p), total_work(p), workspace_bytes(p, forward_state_bytes(p)))
    for i in range(p.count):
        entry = &p.entries[i]
        entry.tasks = ceil_div(entry.partial_bytes, MERGED_ROWS * entry.parts * partial_bytes(p))
        merged += entry.partial_bytes
    return run(merge_task, p, number_tasks(p), merged / 4.0, MANY_TASKS * 8) if merged else 0


def attention_forward(AttentionProblem problem, output, lse):
    """`lse` is None, or has a last axis of 1."""
    cdef Problem p = problem.problem
    cdef int64_t i
    if not p.group:
        return
    p.output, p.lse = problem.operand(output), problem.operand(lse)
    p.options.output_storage = storage_of(output)
    cdef double task_work = min(TASK_WORK, total_work(&p) / (TASKS_PER_THREAD * thread_count))
    for i in range(p.count):
        plan_forward(&p, &p.entries[i], task_work)
    run_in_waves(problem, &p, run_forward)
