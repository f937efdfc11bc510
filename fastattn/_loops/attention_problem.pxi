# What every pass of fused attention shares: the operands, and which keys each query sees.
#
# Arrays are (..., head, position, dim), with an entry for each index of the leading axes. A ragged
# batch has one entry's worth of axes, and its entries start at different positions.

cdef int64_t FAR = <int64_t>1 << 61  # beyond any key, and safe to add a position to
cdef uint64_t SEED_STEP = 0xD1B54A32D192ED03  # any large odd number: sets nearby seeds far apart


cdef struct Entry:
    int64_t index
    uint64_t identity  # of its first row, for dropout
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
    int64_t slices
    int64_t shares_per_task
    int64_t partial_bytes
    char* partials


cdef struct Problem:
    const AttentionTiles* tiles
    AttentionOptions options
    int64_t itemsize
    int64_t key_heads
    int64_t group
    Operand q
    Operand k
    Operand v
    Operand mask
    Operand bias
    Operand output
    Operand lse
    Storage key_storage
    Storage value_storage
    Operand spans  # a MaskSpan for each row of the mask

    Entry* entries
    int64_t count
    int64_t* first_tasks  # each entry's, rising


cdef inline int64_t within_reach(int64_t offset, int64_t distance) noexcept nogil:
    """offset + distance, clamped to +-FAR."""
    if distance > 0 and offset > FAR - distance:
        return FAR
    if distance < 0 and offset < -FAR - distance:
        return -FAR
    return min(max(offset + distance, -FAR), FAR)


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


cdef inline int64_t keys_in_reach(const Entry* entry) noexcept nogil:
    """The most that one query sees."""
    return min(entry.keys, entry.reach_last - entry.reach_first)


cdef inline double head_work(const Problem* p, const Entry* entry) noexcept nogil:
    """The forward work of one key head, in the scheduler's units."""
    cdef double pairs = (entry.queries * p.group + 8.0) * (keys_in_reach(entry) + 8.0)
    return pairs * (p.k.dim + p.v.dim + 16) / 12


cdef enum:
    MASK_ROWS_PER_TASK = 64


cdef struct MaskSpanJob:
    const AttentionTiles* tiles
    Operand mask
    MaskSpan* spans
    int64_t rows


cdef void mask_span_task(const void* given, int64_t task, char* scratch) noexcept nogil:
    cdef const MaskSpanJob* job = <const MaskSpanJob*>given
    cdef const int64_t* shape = &job.mask.shape[0]
    cdef int64_t i, first = task * MASK_ROWS_PER_TASK
    cdef char* row
    for i in range(first, min(first + MASK_ROWS_PER_TASK, job.rows)):
        row = row_of(&job.mask, i // shape[2] // shape[1], i // shape[2] % shape[1], i % shape[2])
        job.spans[i] = job.tiles.mask_span(row, job.mask.dim)
        if job.mask.dim == 1:  # stands for every key
            job.spans[i].first, job.spans[i].last = 0, FAR if row[0] else 0


cdef Storage storage_of(array) except *:
    if array is None or array.itemsize > 2:
        return kNative
    return kFloat16 if array.dtype.char == "e" else kBFloat16


cpdef enum Arithmetic:
    FLOAT32
    FLOAT64


@cython.final
cdef class AttentionProblem:
    """One call's operands and options, for `attention_forward` or `attention_backward`."""

    cdef Problem problem
    cdef list owners
    cdef tuple batch  # the leading axes
    cdef uint64_t seed

    def __cinit__(self, Arithmetic arithmetic, q, k, v):
        cdef int64_t itemsize = 8 if arithmetic == FLOAT64 else 4
        cdef Problem* p = &self.problem
        self.owners, self.batch = [], q.shape[:q.ndim - 3]
        p.itemsize, p.tiles = itemsize, &tiles_for(itemsize).attention
        p.q, p.k, p.v = self.operand(q), self.operand(k), self.operand(v)
        p.key_heads = p.k.shape[1]
        p.group = p.q.shape[1] // p.key_heads if p.key_heads else 0
        p.key_storage, p.value_storage = storage_of(k), storage_of(v)
        p.options.dim, p.options.value_dim = p.q.dim, p.v.dim
        p.options.headroom = 1
        p.options.query_storage = storage_of(q)

    cdef void* allocate(self, int64_t size) except NULL:
        self.owners.append(PyBytes_FromStringAndSize(NULL, size + kAlignment))
        return PyBytes_AS_STRING(self.owners[len(self.owners) - 1])

    cdef Operand operand(self, array) except *:
        return view_operand(array, self.batch, self.owners)

    def set_visibility(self, *, Split queries, Split keys, offsets, left, right, mask):
        """Divide a ragged batch by both splits, or a dense one by at most its valid `keys`.

        `offsets` is the position of the first query: one, one per entry, or None to align the last
        query with the last key. A window's side is -1 when open.
        """
        cdef Problem* p = &self.problem
        cdef Array given = view(offsets)
        cdef int64_t i, offset, last_axis = self.batch[len(self.batch) - 1] if self.batch else 1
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
            entry.identity = (
                (self.seed * SEED_STEP + entry.index // last_axis) * SEED_STEP
                + <uint64_t>(entry.index % last_axis) * p.q.shape[1] * p.q.shape[2]
            )
            offset = entry.keys - entry.queries
            if given.data:
                offset = (<const int64_t*>given.data)[min(i, given.dim - 1)]
            entry.reach_first = -FAR if left is None else within_reach(offset, -left)
            entry.reach_last = FAR if right is None else within_reach(offset, right) + 1
        if mask is not None:
            self.set_mask(mask)

    def set_scoring(self, *, double scale, double softcap, bias, double dropout, uint64_t seed):
        cdef Problem* p = &self.problem
        p.options.query_scale = 1 if abs(scale) > 1 else scale
        p.options.score_scale = scale if abs(scale) > 1 else 1
        p.options.softcap, p.options.dropout, self.seed = softcap, dropout, seed
        self.problem.bias = self.operand(bias)
        self.problem.options.bias_storage = storage_of(bias)
        self.problem.options.bias_per_key = self.problem.bias.dim > 1

    def set_mask(self, mask):
        cdef Problem* p = &self.problem
        cdef MaskSpanJob job
        rows = mask.shape[:mask.ndim - 1]
        spans = numpy.empty((*rows, sizeof(MaskSpan)), "B")
        p.mask, p.spans = self.operand(mask), self.operand(spans)
        job.tiles, job.mask = p.tiles, view_operand(mask, rows[:mask.ndim - 3], self.owners)
        job.spans, job.rows = <MaskSpan*>p.spans.data, spans.size // sizeof(MaskSpan)
        cdef double work = job.rows * (32 + p.mask.dim / 8.0)
        run(mask_span_task, &job, ceil_div(job.rows, MASK_ROWS_PER_TASK), work, 0)
