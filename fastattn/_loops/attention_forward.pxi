# The forward pass of fused attention.
#
# A task is a few shares. A head's last queries come first, so that under a causal mask its smallest
# shares are left for the end. An entry with few rows and many keys is cut along the keys instead,
# into parts that are then merged. Where rows and keys are cut follows from the entry's shape alone.

cdef enum:
    FEW_ROWS = 32
    PART_KEYS = 512  # at least
    PARTS_PER_ENTRY = 64  # over all its heads, at most
    PARTIAL_BYTES = 1 << 20  # held at once, unless one entry needs more
    TASK_WORK = 600_000  # enough that a task can prefetch most of its shares
    FEWEST_TASKS = 8  # for each thread, if there are that many shares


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
    cdef const Entry* entry = &p.entries[task // p.key_heads]
    cdef int64_t head = task % p.key_heads, i
    cdef Query query
    for i in range(entry.queries * p.group if entry.parts > 1 else 0):
        describe_rows(p, entry, head, i, 1, &query)
        p.tiles.merge(
            p.options, query, Rows(partial_of(p, entry, head, i, 0), partial_bytes(p)), entry.parts,
            scratch,
        )


cdef int64_t plan_forward(const Problem* p, Entry* entry, double task_work) noexcept nogil:
    """Cut an entry into tasks, and return the bytes of partial outputs that they will write."""
    cdef int64_t rows = entry.queries * p.group
    entry.parts = 1
    if rows <= FEW_ROWS:
        entry.parts = (entry.keys - max(entry.reach_first, 0)) // PART_KEYS
        entry.parts = max(min(entry.parts, PARTS_PER_ENTRY // p.key_heads), 1)
    cdef int64_t shares = count_shares(p, entry)
    entry.tasks = <int64_t>min(p.key_heads * head_work(p, entry) / task_work + 1, shares)
    entry.shares_per_task = ceil_div(shares, entry.tasks or 1) or 1
    entry.tasks = ceil_div(shares, entry.shares_per_task)
    return p.key_heads * rows * entry.parts * partial_bytes(p) if entry.parts > 1 else 0


def attention_forward(AttentionProblem problem, output, lse):
    """`lse` is None, or has a last axis of 1."""
    cdef Problem wave = problem.problem
    cdef Entry* end = wave.entries + wave.count
    cdef int64_t i, needed, used, most = 0, total = 0
    cdef double work = 0
    if not wave.group:
        return
    wave.output, wave.lse = view(output), view(lse)
    wave.options.output_storage = storage_of(output)
    for i in range(wave.count):
        work += wave.key_heads * head_work(&wave, &wave.entries[i])
    cdef double task_work = min(TASK_WORK, work / (FEWEST_TASKS * thread_count))
    for i in range(wave.count):
        needed = plan_forward(&wave, &wave.entries[i], task_work)
        most, total = max(most, needed), total + needed
    cdef int64_t capacity = max(most, min(total, PARTIAL_BYTES))
    cdef char* partials = <char*>problem.allocate(capacity)
    cdef int64_t scratch_bytes = workspace_bytes(&wave, forward_state_bytes(&wave))

    # Entries go in waves, each of as many as have room for their partial outputs.
    while wave.entries < end:
        wave.count, used, work = 0, 0, 0
        while wave.entries + wave.count < end:
            needed = plan_forward(&wave, &wave.entries[wave.count], task_work)
            if used + needed > capacity:
                break
            wave.entries[wave.count].partials = partials + used
            work += wave.key_heads * head_work(&wave, &wave.entries[wave.count])
            wave.count, used = wave.count + 1, used + needed
        run(forward_task, &wave, number_tasks(&wave), work, scratch_bytes)
        if used:
            run(merge_task, &wave, wave.count * wave.key_heads, used / 4.0, PARTS_PER_ENTRY * 8)
        wave.entries += wave.count
