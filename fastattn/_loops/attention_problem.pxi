# What every pass of fused attention shares: the operands, which keys each query sees, and how a
# task lays out its rows and reads its keys. Arrays are (entry, head, position, dim); a ragged batch
# has one entry's worth of axes, and its entries start at different positions.
#
# The rows of a key head are its queries in order, each with every head of its group, so that a
# group reads its keys once and neighbouring rows see nearly the same keys.

cdef enum:
    BUNDLE_ROWS = 128  # that meet a block of keys while it is in cache
    MOST_PANELS = BUNDLE_ROWS // 4  # at the narrowest panel of any target
    NARROW_PANEL = 16

cdef int64_t FAR = <int64_t>1 << 61  # beyond any key, and safe to add a position to


cdef struct Entry:
    int64_t index
    int64_t query_start
    int64_t queries
    int64_t key_start
    int64_t keys
    int64_t stored_keys  # the padding too
    int64_t reach_first  # query i sees keys from i + reach_first
    int64_t reach_last  # up to, but not including, i + reach_last

    # Set by the pass that is running.
    int64_t tasks
    int64_t parts
    int64_t shares_per_task
    char* partials


cdef struct Problem:
    const AttentionTiles* tiles
    AttentionOptions options
    int64_t itemsize
    int64_t key_heads
    int64_t group
    Array q
    Array k
    Array v
    Array mask
    Array bias
    Array output
    Array lse
    Storage key_storage
    Storage value_storage
    MaskSpan* spans  # one per distinct row of the mask
    uint64_t seed

    Entry* entries
    int64_t count
    int64_t* first_tasks  # each entry's, rising


# Consecutive rows of one key head, in panels.
cdef struct Bundle:
    Query rows[BUNDLE_ROWS]
    Panel panels[MOST_PANELS]
    int64_t count  # of panels
    int64_t first  # the keys that some row may see
    int64_t last


cdef inline int64_t within_reach(int64_t offset, int64_t distance) noexcept nogil:
    """offset + distance, clamped to +-FAR."""
    if distance > 0 and offset > FAR - distance:
        return FAR
    if distance < 0 and offset < -FAR - distance:
        return -FAR
    return min(max(offset + distance, -FAR), FAR)


cdef inline const MaskSpan* span_of(
    const Problem* p, int64_t entry, int64_t head, int64_t query
) noexcept nogil:
    cdef const int64_t* shape = &p.mask.shape[0]
    return p.spans + min(query, shape[2] - 1) + shape[2] * (
        min(head, shape[1] - 1) + shape[1] * min(entry, shape[0] - 1)
    )


cdef void describe_rows(
    const Problem* p, const Entry* entry, int64_t key_head, int64_t first, int64_t count,
    Query* rows,
) noexcept nogil:
    cdef int64_t group = p.group, index = entry.index, lead, i, head, query
    cdef const MaskSpan* span
    cdef Query* row
    cdef Query base
    for lead in range(min(group, count)):  # each head's rows, one query after another
        query, head = (first + lead) // group, key_head * group + (first + lead) % group
        base.q = address(&p.q, index, head, entry.query_start)
        base.output = address(&p.output, index, head, entry.query_start)
        base.lse = address(&p.lse, index, head, entry.query_start)
        base.bias = address(&p.bias, index, head, 0)
        base.identity = (<uint64_t>index * p.q.shape[1] + head) * p.q.shape[2] + entry.query_start
        i = lead
        while i < count:
            row = &rows[i]
            row.q = base.q + query * p.q.strides[2]
            row.output = base.output + query * p.output.strides[2]
            row.lse = base.lse + query * p.lse.strides[2]
            row.bias = base.bias + query * p.bias.strides[2]
            row.identity = base.identity + query + p.seed
            row.first = max(query + entry.reach_first, 0)
            row.last = min(query + entry.reach_last, entry.keys)
            row.mask = NULL
            if p.spans:
                span = span_of(p, index, head, query)
                row.first, row.last = max(row.first, span.first), min(row.last, span.last)
                if span.has_holes:
                    row.mask = address(&p.mask, index, head, query)
            i, query = i + group, query + 1


cdef inline int64_t panel_rows(const Problem* p, const Entry* entry) noexcept nogil:
    """A panel computes the union of its rows' keys, so under a small window it should be narrow."""
    if (entry.reach_last - entry.reach_first) // 8 < p.tiles.panel_width // p.group:
        return narrowest_panel(p)
    return p.tiles.panel_width


cdef inline int64_t narrowest_panel(const Problem* p) noexcept nogil:
    return min(p.tiles.panel_width, NARROW_PANEL)


cdef void form_panels(
    Bundle* bundle, int64_t rows, int64_t width, char* states, int64_t state_bytes
) noexcept nogil:
    cdef int64_t n, i
    cdef Panel panel
    cdef const Query* row
    bundle.count, bundle.first, bundle.last = ceil_div(rows, width), FAR, 0
    for n in range(bundle.count):
        panel = Panel(
            &bundle.rows[n * width], min(width, rows - n * width), FAR, 0, 0, FAR, False, True,
            states + n * state_bytes,
        )
        for i in range(panel.count):
            row = &panel.rows[i]
            panel.shared_first = max(panel.shared_first, row.first)
            panel.shared_last = min(panel.shared_last, row.last)
            if row.first < row.last:
                panel.first, panel.last = min(panel.first, row.first), max(panel.last, row.last)
                panel.has_holes |= row.mask != NULL
        bundle.panels[n] = panel
        bundle.first, bundle.last = min(bundle.first, panel.first), max(bundle.last, panel.last)


cdef inline int64_t padded_bytes(const Problem* p, int64_t dim) noexcept nogil:
    return aligned(dim * p.itemsize)


cdef inline int64_t staging_bytes(const Problem* p) noexcept nogil:
    return kKeyBlock * (padded_bytes(p, p.k.dim) + padded_bytes(p, p.v.dim))


cdef inline Rows block_rows(
    const Problem* p, const Array* array, Storage storage, const Entry* entry, int64_t key_head,
    const KeyBlock* block, bint must_stage, char* staging,
) noexcept nogil:
    cdef Rows rows = Rows(
        address(array, entry.index, key_head, entry.key_start + block.begin), array.strides[2]
    )
    cdef Rows staged = Rows(staging, padded_bytes(p, array.dim))
    if storage == kNative and not must_stage:
        return rows
    p.tiles.stage(block.end - block.begin, array.dim, storage, rows, staged)
    return staged


cdef inline bint crowds_cache(const Array* array) noexcept nogil:
    """Whether rows this far apart fall in so few sets of L1 that they evict each other."""
    return array.strides[2] % 1024 == 0 and array.strides[2] > array.dim * array.itemsize


cdef KeyBlock read_block(
    const Problem* p, const Entry* entry, int64_t key_head, int64_t begin, int64_t end,
    bint is_reused, char* staging,
) noexcept nogil:
    """Keys begin..end where they lie, or copied to `staging` if the tiles need or prefer that."""
    cdef KeyBlock block
    block.begin, block.end = begin, end
    block.keys = block_rows(
        p, &p.k, p.key_storage, entry, key_head, &block, is_reused and crowds_cache(&p.k), staging
    )
    block.values = block_rows(
        p, &p.v, p.value_storage, entry, key_head, &block,
        is_reused and crowds_cache(&p.v),
        staging + kKeyBlock * padded_bytes(p, p.k.dim),
    )
    return block


cdef inline void expect_rows(
    Lookahead* ahead, const Array* array, const Entry* entry, int64_t head, int64_t position,
    int64_t count,
) noexcept nogil:
    if count > 0:
        look_ahead(
            ahead, Rows(address(array, entry.index, head, position), array.strides[2]), count,
            array.dim * array.itemsize,
        )


cdef void expect_queries(
    Lookahead* ahead, const Problem* p, const Array* array, const Entry* entry, int64_t key_head,
    int64_t first_row, int64_t rows,
) noexcept nogil:
    """Queue a bundle's rows of `array` for prefetching."""
    cdef int64_t head, position = entry.query_start + first_row // p.group
    for head in range(key_head * p.group, (key_head + 1) * p.group):
        expect_rows(ahead, array, entry, head, position, ceil_div(rows, p.group))


cdef void expect_keys(
    Lookahead* ahead, const Problem* p, const Entry* entry, int64_t key_head, int64_t begin,
    int64_t end,
) noexcept nogil:
    """Queue the first block of keys begin..end for prefetching."""
    cdef int64_t position = entry.key_start + begin, count = min(end - begin, kKeyBlock)
    expect_rows(ahead, &p.k, entry, key_head, position, count)
    expect_rows(ahead, &p.v, entry, key_head, position, count)


cdef inline const Entry* find_entry(const Problem* p, int64_t* task) noexcept nogil:
    """The entry that owns a task, which is renumbered from that entry's first."""
    cdef int64_t i = first_at_least(p.first_tasks, p.count, task[0] + 1) - 1
    task[0] -= p.first_tasks[i]
    return &p.entries[i]


cdef int64_t number_tasks(Problem* p) noexcept nogil:
    cdef int64_t i, tasks = 0
    for i in range(p.count):
        p.first_tasks[i] = tasks
        tasks += p.entries[i].tasks
    return tasks


cdef inline double head_work(const Problem* p, const Entry* entry) noexcept nogil:
    """The forward work of one key head, in the scheduler's units."""
    cdef int64_t keys = min(entry.keys, entry.reach_last - entry.reach_first)
    return (entry.queries * p.group + 8.0) * (keys + 8.0) * (p.k.dim + p.v.dim + 16) / 12


cdef enum:
    MASK_ROWS_PER_TASK = 64


cdef void mask_span_task(const void* job, int64_t task, char* scratch) noexcept nogil:
    cdef const Problem* p = <const Problem*>job
    cdef const int64_t* shape = &p.mask.shape[0]
    cdef int64_t i, first = task * MASK_ROWS_PER_TASK
    cdef char* row
    for i in range(first, min(first + MASK_ROWS_PER_TASK, shape[0] * shape[1] * shape[2])):
        row = address(&p.mask, i // shape[2] // shape[1], i // shape[2] % shape[1], i % shape[2])
        p.spans[i] = p.tiles.mask_span(row, p.mask.dim)
        if p.mask.dim == 1:  # stands for every key
            p.spans[i].first, p.spans[i].last = 0, FAR if row[0] else 0


cdef Storage storage_of(array) except *:
    if array is None or array.itemsize > 2:
        return kNative
    return kFloat16 if array.dtype.char == "e" else kBFloat16


@cython.final
cdef class AttentionProblem:
    """One call's operands and options, for `attention_forward` or `attention_backward`."""

    cdef Problem problem
    cdef list owners

    def __cinit__(
        self, int64_t itemsize, q, k, v, double scale, double softcap, double dropout, uint64_t seed
    ):
        cdef Problem* p = &self.problem
        self.owners = [q, k, v]
        p.itemsize, p.tiles, p.seed = itemsize, &tiles_for(itemsize).attention, seed
        p.q, p.k, p.v = view(q), view(k), view(v)
        p.key_heads = p.k.shape[1]
        p.group = p.q.shape[1] // p.key_heads if p.key_heads else 0
        p.key_storage, p.value_storage = storage_of(k), storage_of(v)
        p.options.dim, p.options.value_dim = p.q.dim, p.v.dim
        p.options.query_scale = 1 if abs(scale) > 1 else scale
        p.options.score_scale = scale if abs(scale) > 1 else 1
        p.options.softcap, p.options.dropout, p.options.headroom = softcap, dropout, 1
        p.options.query_storage = storage_of(q)

    cdef void* allocate(self, int64_t size) except NULL:
        self.owners.append(PyBytes_FromStringAndSize(NULL, size + kAlignment))
        return PyBytes_AS_STRING(self.owners[len(self.owners) - 1])

    def set_entries(self, Split queries, Split keys, offsets, int64_t left, int64_t right):
        """Divide a ragged batch by both splits, or a dense one by at most its valid `keys`.

        `offsets` is the position of the first query: one, one per entry, or None to align the last
        query with the last key. A window's side is -1 when open.
        """
        cdef Problem* p = &self.problem
        cdef Array given = view(offsets)
        cdef int64_t i, offset
        cdef Entry* entry
        p.count = p.q.shape[0] if queries is None else queries.count
        p.entries = <Entry*>self.allocate(p.count * sizeof(Entry))
        p.first_tasks = <int64_t*>self.allocate(p.count * sizeof(int64_t))
        for i in range(p.count):
            entry = &p.entries[i]
            entry.index, entry.query_start, entry.key_start = i, 0, 0
            entry.queries = p.q.shape[2] if queries is None else queries.length(i)
            entry.keys = p.k.shape[2] if keys is None else keys.length(i)
            entry.stored_keys = p.k.shape[2]
            if queries is not None:
                entry.index, entry.stored_keys = 0, entry.keys
                entry.query_start, entry.key_start = queries.offsets[i], keys.offsets[i]
            offset = entry.keys - entry.queries
            if given.data:
                offset = (<const int64_t*>given.data)[min(i, given.dim - 1)]
            entry.reach_first = -FAR if left < 0 else within_reach(offset, -left)
            entry.reach_last = FAR if right < 0 else within_reach(offset, right) + 1

    def set_bias(self, bias):
        self.owners.append(bias)
        self.problem.bias = view(bias)
        self.problem.options.bias_storage = storage_of(bias)
        self.problem.options.bias_per_key = self.problem.bias.dim > 1

    def set_mask(self, mask):
        cdef Problem* p = &self.problem
        self.owners.append(mask)
        p.mask = view(mask)
        cdef int64_t rows = p.mask.shape[0] * p.mask.shape[1] * p.mask.shape[2]
        p.spans = <MaskSpan*>self.allocate(rows * sizeof(MaskSpan))
        cdef double work = rows * (32 + p.mask.dim / 8.0)
        run(mask_span_task, p, ceil_div(rows, MASK_ROWS_PER_TASK), work, 0)
