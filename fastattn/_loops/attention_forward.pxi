# The forward pass of fused attention.
#
# A task is one bundle of rows against every key that it sees. Tasks are small and taken in turn,
# the last queries first, which keeps threads level on skewed lengths and causal triangles. An entry
# with few rows and many keys is cut along the keys instead, into parts that are then merged. How an
# entry is cut follows from its own shape alone.

cdef enum:
    FEW_ROWS = 32
    PART_KEYS = 512  # at least
    PARTS_PER_ENTRY = 64  # over all its heads, at most
    PARTIAL_BYTES = 1 << 20  # held at once, unless one entry needs more
    TASK_WORK = 200_000  # below which a task takes several heads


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


# Scratch is a Bundle, the tiles' own, a staged block of keys, and the panels' states.

cdef inline int64_t forward_tile_bytes(const Problem* p) noexcept nogil:
    return 2 * kKeyBlock * p.tiles.panel_width * p.itemsize


cdef inline int64_t forward_scratch_bytes(const Problem* p) noexcept nogil:
    return (
        aligned(sizeof(Bundle)) + forward_tile_bytes(p) + staging_bytes(p)
        + BUNDLE_ROWS // p.tiles.panel_width * forward_state_bytes(p)
    )


cdef bint attend_bundle(
    const Problem* p, const Entry* entry, int64_t key_head, int64_t rows, int64_t first_key,
    int64_t last_key, bint careful, char* scratch,
) noexcept nogil:
    """Attend the rows described in scratch, and return whether their outputs are finite."""
    cdef Bundle* bundle = <Bundle*>scratch
    cdef char* tile_scratch = scratch + aligned(sizeof(Bundle))
    cdef char* staging = tile_scratch + forward_tile_bytes(p)
    cdef bint decoding = rows <= p.tiles.decode_width and not p.options.dropout, finite = True
    cdef const ForwardTiles* tiles = &p.tiles.decode if decoding else &p.tiles.panel
    cdef bint pad_values = decoding and padded_bytes(p, p.v.dim) != p.v.dim * p.itemsize
    cdef KeyBlock block
    cdef int64_t n
    form_panels(p, bundle, rows, staging + staging_bytes(p), forward_state_bytes(p))
    for n in range(bundle.count):
        tiles.start(p.options, bundle.panels[n])
    first_key, last_key = max(first_key, bundle.first), min(last_key, bundle.last)
    while first_key < last_key:
        block = read_block(
            p, entry, key_head, first_key, min(first_key + kKeyBlock, last_key), bundle.count > 1,
            pad_values, staging,
        )
        for n in range(bundle.count):
            tiles.attend(p.options, bundle.panels[n], block, careful, tile_scratch)
        first_key = block.end
    for n in range(bundle.count):
        finite &= tiles.finish(p.options, bundle.panels[n], entry.parts > 1)
    return finite


cdef void forward_task(const void* job, int64_t task, char* scratch) noexcept nogil:
    cdef const Problem* p = <const Problem*>job
    cdef const Entry* entry = find_entry(p, &task)
    cdef Query* queries = (<Bundle*>scratch).rows
    cdef int64_t bundles = ceil_div(entry.queries * p.group, BUNDLE_ROWS)
    cdef int64_t part = task % entry.parts
    task //= entry.parts
    cdef int64_t first_row = (bundles - 1 - task % bundles) * BUNDLE_ROWS
    cdef int64_t rows = min(BUNDLE_ROWS, entry.queries * p.group - first_row)
    cdef int64_t first_head = task // bundles * entry.heads_per_task, head, i
    cdef int64_t origin = first_reachable(entry)
    cdef int64_t keys = ceil_div(entry.keys - origin, entry.parts * kKeyBlock) * kKeyBlock
    cdef int64_t first_key = origin + part * keys
    for head in range(first_head, min(first_head + entry.heads_per_task, p.key_heads)):
        describe_rows(p, entry, head, first_row, rows, queries)
        for i in range(rows if entry.parts > 1 else 0):
            queries[i].lse = partial_of(p, entry, head, i, part)
            queries[i].output = queries[i].lse + 2 * p.itemsize
        if not attend_bundle(p, entry, head, rows, first_key, first_key + keys, False, scratch):
            attend_bundle(p, entry, head, rows, first_key, first_key + keys, True, scratch)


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


cdef inline int64_t first_reachable(const Entry* entry) noexcept nogil:
    return min(max(entry.reach_first, 0), entry.keys)


cdef int64_t plan_forward(const Problem* p, Entry* entry) noexcept nogil:
    """Cut an entry into tasks, and return the bytes of partial outputs that they will write."""
    cdef int64_t rows = entry.queries * p.group
    entry.parts = 1
    if rows <= FEW_ROWS:
        entry.parts = (entry.keys - first_reachable(entry)) // PART_KEYS
        entry.parts = max(min(entry.parts, PARTS_PER_ENTRY // p.key_heads), 1)
    entry.heads_per_task = <int64_t>min(TASK_WORK / head_work(p, entry), p.key_heads / 2.0) or 1
    entry.tasks = (
        ceil_div(p.key_heads, entry.heads_per_task) * ceil_div(rows, BUNDLE_ROWS) * entry.parts
    )
    return p.key_heads * rows * entry.parts * partial_bytes(p) if entry.parts > 1 else 0


def attention_forward(AttentionProblem problem, output, lse):
    """`lse` is None, or has a last axis of 1."""
    cdef Problem wave = problem.problem
    cdef Entry* end = wave.entries + wave.count
    cdef int64_t i, needed, used, most = 0, total = 0
    cdef double work
    if not wave.group:
        return
    wave.output, wave.lse = view(output), view(lse)
    wave.options.output_storage = storage_of(output)
    for i in range(wave.count):
        needed = plan_forward(&wave, &wave.entries[i])
        most, total = max(most, needed), total + needed
    cdef int64_t capacity = max(most, min(total, PARTIAL_BYTES))
    cdef char* partials = <char*>problem.allocate(capacity)

    # Entries go in waves, each of as many as have room for their partial outputs.
    while wave.entries < end:
        wave.count, used, work = 0, 0, 0
        while wave.entries + wave.count < end:
            needed = plan_forward(&wave, &wave.entries[wave.count])
            if used + needed > capacity:
                break
            wave.entries[wave.count].partials = partials + used
            work += wave.key_heads * head_work(&wave, &wave.entries[wave.count])
            wave.count, used = wave.count + 1, used + needed
        run(forward_task, &wave, number_tasks(&wave), work, forward_scratch_bytes(&wave))
        if used:
            run(merge_task, &wave, wave.count * wave.key_heads, used / 4.0, PARTS_PER_ENTRY * 8)
        wave.entries += wave.count
