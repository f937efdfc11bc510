# The forward pass of fused attention.
#
# A share is one bundle of rows against every key that it sees. Tasks of a few shares are taken in
# turn, the last queries first, which keeps threads level on skewed lengths and causal triangles. An
# entry with few rows and many keys is cut along the keys instead, into parts that are then merged.
# Where rows and keys are cut follows from the entry's own shape alone.

cdef enum:
    FEW_ROWS = 32
    PART_KEYS = 512  # at least
    PARTS_PER_ENTRY = 64  # over all its heads, at most
    PARTIAL_BYTES = 1 << 20  # held at once, unless one entry needs more
    TASK_WORK = 600_000  # enough that a task can prefetch most of its shares
    FEWEST_TASKS = 8  # for each thread, if there are that many shares


cdef inline int64_t forward_state_bytes(const Problem* p) noexcept nogil:
    return p.tiles.panel_width * (
        2 * p.itemsize + padded_bytes(p, p.k.dim) + padded_bytes(p, p.v.dim)
    )


cdef inline int64_t partial_bytes(const Problem* p) noexcept nogil:
    return padded_bytes(p, 2 + p.v.dim)


cdef inline char* partial_of(
    const Problem* p, const Entry* entry, int64_t key_head, int64_t row, int64_t part
) noexcept nogil:
    row += key_head * entry.queries * p.group
    return entry.partials + (row * entry.parts + part) * partial_bytes(p)


cdef struct Share:
    int64_t head
    int64_t first_row
    int64_t rows
    int64_t part
    int64_t first_key
    int64_t last_key


cdef inline int64_t count_shares(const Problem* p, const Entry* entry) noexcept nogil:
    return p.key_heads * ceil_div(entry.queries * p.group, BUNDLE_ROWS) * entry.parts


cdef Share find_share(const Problem* p, const Entry* entry, int64_t number) noexcept nogil:
    cdef int64_t rows = entry.queries * p.group, bundles = ceil_div(rows, BUNDLE_ROWS), keys
    cdef Share share
    share.part, number = number % entry.parts, number // entry.parts
    share.head, share.first_row = number // bundles, (bundles - 1 - number % bundles) * BUNDLE_ROWS
    share.rows = min(BUNDLE_ROWS, rows - share.first_row)
    share.first_key = max(share.first_row // p.group + entry.reach_first, 0)
    share.last_key = entry.keys
    if entry.parts > 1:
        keys = ceil_div(entry.keys - share.first_key, entry.parts * kKeyBlock) * kKeyBlock
        share.first_key += share.part * keys
        share.last_key = min(share.first_key + keys, entry.keys)
    return share


cdef void expect_after(
    Lookahead* ahead, const Problem* p, const Entry* entry, const Share* share,
    const Share* following,
) noexcept nogil:
    """Queue what comes after a share's last block: its output, and the start of the next."""
    expect_queries(ahead, p, &p.output, entry, share.head, share.first_row, share.rows)
    if following:
        expect_queries(ahead, p, &p.q, entry, following.head, following.first_row, following.rows)
        expect_keys(ahead, p, entry, following.head, following.first_key, following.last_key)


cdef inline bint is_decoded(const Problem* p, const Share* share) noexcept nogil:
    return share.rows <= p.tiles.decode_width and not p.options.dropout


cdef bint attend_share(
    const Problem* p, const Entry* entry, const Share* share, const Share* following, bint careful,
    const Workspace* space,
) noexcept nogil:
    """Attend the bundle's panels, and return whether their outputs are finite."""
    cdef Bundle* bundle = space.bundle
    cdef const ForwardTiles* tiles = &p.tiles.decode if is_decoded(p, share) else &p.tiles.panel
    cdef Lookahead ahead
    cdef KeyBlock block
    cdef bint finite = True
    cdef int64_t n
    for n in range(bundle.count):
        bundle.panels[n].is_fresh = True
        tiles.start(p.options, bundle.panels[n])
    cdef int64_t first = max(share.first_key, bundle.first), last = min(share.last_key, bundle.last)
    while first < last:
        block = read_block(
            p, entry, share.head, first, min(first + kKeyBlock, last), bundle.count > 1,
            space.staging,
        )
        first = block.end
        forget(ahead)
        if first < last:
            expect_keys(&ahead, p, entry, share.head, first, last)
        else:
            expect_after(&ahead, p, entry, share, following)
        for n in range(bundle.count):
            tiles.attend(p.options, bundle.panels[n], block, careful, ahead, space.for_tiles)
    for n in range(bundle.count):
        finite &= tiles.finish(p.options, bundle.panels[n], entry.parts > 1)
    return finite


cdef inline bint is_brief(
    const Problem* p, const Entry* entry, const Share* share, const Bundle* bundle
) noexcept nogil:
    """Whether the brief tile can take a share. With wider values it would gain nothing."""
    cdef int64_t lanes = p.tiles.panel_width // 2
    return (
        0 < bundle.last - bundle.first <= kKeyBlock and entry.parts == 1
        and not is_decoded(p, share) and p.options.output_storage == kNative
        and p.v.dim <= 4 * lanes and p.v.dim & (lanes - 1) == 0
    )


cdef bint attend_brief_share(
    const Problem* p, const Entry* entry, const Share* share, const Share* following,
    const Workspace* space,
) noexcept nogil:
    cdef Bundle* bundle = space.bundle
    cdef Lookahead ahead
    cdef bint finite = True
    cdef int64_t n
    cdef KeyBlock block = read_block(
        p, entry, share.head, bundle.first, bundle.last, bundle.count > 1, space.staging
    )
    forget(ahead)
    expect_after(&ahead, p, entry, share, following)
    for n in range(bundle.count):
        finite &= p.tiles.attend_briefly(p.options, bundle.panels[n], block, ahead, space.for_tiles)
    return finite


cdef void repair_share(
    const Problem* p, const Entry* entry, const Share* share, const Workspace* space
) noexcept nogil:
    """Rule out the two needless causes of an output that is not finite.

    One is a hidden NaN. The other is a sum that overflows before it is divided by the total.
    """
    if attend_share(p, entry, share, NULL, True, space):
        return
    cdef Problem shrunk = p[0]
    while shrunk.options.headroom * entry.keys > 0.5:
        shrunk.options.headroom /= 2
    attend_share(&shrunk, entry, share, NULL, True, space)


cdef void form_share(
    const Problem* p, const Entry* entry, const Share* share, const Workspace* space
) noexcept nogil:
    cdef Query* queries = space.bundle.rows
    cdef int64_t i
    describe_rows(p, entry, share.head, share.first_row, share.rows, queries)
    for i in range(share.rows if entry.parts > 1 else 0):
        queries[i].lse = partial_of(p, entry, share.head, i, share.part)
        queries[i].output = queries[i].lse + 2 * p.itemsize
    form_panels(
        space.bundle, share.rows, panel_rows(p, entry), space.states, forward_state_bytes(p)
    )


cdef void forward_task(const void* job, int64_t task, char* scratch) noexcept nogil:
    cdef const Problem* p = <const Problem*>job
    cdef const Entry* entry = find_entry(p, &task)
    cdef Workspace space = workspace(p, scratch)
    cdef int64_t first = task * entry.shares_per_task, number
    cdef int64_t last = min(first + entry.shares_per_task, count_shares(p, entry))
    cdef bint heads_match = count_shares(p, entry) == p.key_heads and p.mask.shape[1] <= 1, finite
    cdef Share share, following = find_share(p, entry, first)
    cdef const Share* upcoming
    for number in range(first, last):
        share, following = following, find_share(p, entry, number + 1)
        upcoming = &following if number + 1 < last else NULL
        if heads_match and number > first:
            move_to_next_head(p, space.bundle.rows, share.rows)
        else:
            form_share(p, entry, &share, &space)
        if is_brief(p, entry, &share, space.bundle):
            finite = attend_brief_share(p, entry, &share, upcoming, &space)
        else:
            finite = attend_share(p, entry, &share, upcoming, False, &space)
        if not finite:
            repair_share(p, entry, &share, &space)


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
