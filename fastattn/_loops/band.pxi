# Row-shifted attention. Arrays are (time, [entry,] [head,] dim).
#
# Tap j of output time t reads input time origin + t + j * dilation. Times that are `dilation`
# apart form a chain whose neighbours share all taps but one, so a task walks a stretch of one
# chain with as many heads as keep that window in cache. Scatters are written as a gather per input
# time, which needs no atomics and fixes the order of additions.

cdef enum:
    STEPS_PER_TASK = 64
    WINDOW_BYTES = 256 << 10  # of keys and values, for the heads that walk together
    MOST_ROWS = 32  # in one call of a tile
    FEW_HEADS = 4  # too few to fill a call, which then takes consecutive steps of one head


# The rows of one tile call: `count` heads from `head`, or `count` steps of a chain from `time`.
cdef struct Place:
    int64_t time
    int64_t entry
    int64_t head
    int64_t count
    bint along_time
    int64_t inputs  # the entry's own number of input times
    int64_t outputs


cdef struct Band

ctypedef void (*Step)(const Band* band, const Place* at, char* scratch) noexcept nogil


cdef struct Band:
    const Tiles* tiles
    int64_t itemsize
    int64_t taps
    int64_t dilation
    int64_t origin
    int64_t inputs
    int64_t outputs
    int64_t entries
    int64_t heads
    const int64_t* offsets  # whose differences are the entries' input lengths; null if all full
    char* zero_frame  # read by taps outside the input; null to repeat the nearest frame
    double scale
    bint accumulate

    Array queries
    Array keys
    Array values
    Array weights
    Array output  # or its gradient
    Array logit_grad
    Array query_grad
    Array key_grad
    Array value_grad

    Step step
    bint walks_inputs
    int64_t chains
    int64_t head_block


# Addressing

cdef inline int64_t row_stride(const Band* band, const Place* at, const Array* array) noexcept nogil:
    return band.dilation * array.strides[0] if at.along_time else array.strides[2]


cdef inline int64_t next_step(const Band* band, const Place* at, const Array* array) noexcept nogil:
    return band.dilation * array.strides[0] * (at.count if at.along_time else 1)


cdef inline Rows band_rows(
    const Band* band, const Place* at, const Array* array, int64_t column
) noexcept nogil:
    return Rows(
        address(array, at.time, at.entry, at.head) + column * band.itemsize,
        row_stride(band, at, array), next_step(band, at, array),
    )


cdef inline Rows columns_after(
    const Band* band, const Place* at, const Array* array, int64_t column
) noexcept nogil:
    """The per-tap columns that follow the first `column`, or null rows if there are none."""
    return band_rows(band, at, array, column) if array.dim > column else Rows(NULL, 0, 0)


# Scratch is two tables of tap pointers, then a row of logits for each row of a call.

cdef inline int64_t logit_pitch(const Band* band) noexcept nogil:
    return aligned(band.taps * band.itemsize) + kAlignment


cdef inline int64_t table_bytes(const Band* band) noexcept nogil:
    return aligned(2 * band.taps * sizeof(char*))


cdef inline Rows scratch_logits(const Band* band, char* scratch) noexcept nogil:
    return Rows(scratch + table_bytes(band), logit_pitch(band), 0)


cdef inline Taps input_taps(
    const Band* band, const Place* at, const Array* array, char* scratch
) noexcept nogil:
    cdef char** table = <char**>scratch
    cdef char* first = address(array, 0, at.entry, at.head)
    cdef int64_t j, time
    for j in range(band.taps):
        time = band.origin + at.time + j * band.dilation
        if band.zero_frame and not 0 <= time < at.inputs:
            table[j] = band.zero_frame
        else:
            table[j] = first + min(max(time, 0), at.inputs - 1) * array.strides[0]
    return Taps(table, band.taps, row_stride(band, at, array), next_step(band, at, array))


# The three primitives

cdef inline void dot_taps(
    const Band* band, const Place* at, double alpha, const Array* a, const Array* b, char* scratch
) noexcept nogil:
    """Scratch logits = alpha * dot(a, taps of b), plus the per-tap columns of `a` if it has any."""
    band.tiles.band.dot_products(
        at.count, b.dim, alpha, band_rows(band, at, a, 0), input_taps(band, at, b, scratch),
        columns_after(band, at, a, b.dim), scratch_logits(band, scratch),
    )


cdef inline void sum_taps(
    const Band* band, const Place* at, double alpha, Rows scales, const Array* b, const Array* out,
    char* scratch,
) noexcept nogil:
    """out = alpha * sum_j scales[j] * (tap j of b)."""
    cdef char** table = <char**>scratch + band.taps
    cdef int64_t j
    for j in range(band.taps):
        table[j] = scales.data + j * band.itemsize
    band.tiles.band.weighted_sum(
        at.count, b.dim, alpha, Taps(table, band.taps, scales.stride, 0),
        input_taps(band, at, b, scratch), band_rows(band, at, out, 0), band.accumulate,
    )


cdef void sum_readers(
    const Band* band, const Place* at, double alpha, const Array* scales, const Array* a,
    const Array* out, char* scratch,
) noexcept nogil:
    """out = alpha * sum of scales[t, j] * a[t] over the (t, j) that read this input time."""
    cdef Taps terms = Taps(<char**>scratch, 0, row_stride(band, at, a), next_step(band, at, a))
    cdef Taps factors = Taps(terms.at + band.taps, 0, row_stride(band, at, scales), 0)
    cdef Rows rows = band_rows(band, at, out, 0)
    cdef int64_t j, time, read
    for j in range(band.taps - 1, -1, -1):
        time = at.time - band.origin - j * band.dilation
        if 0 <= time < at.outputs:
            add_term(band, at, time, j, scales, a, &factors, &terms)
    band.tiles.band.weighted_sum(at.count, out.dim, alpha, factors, terms, rows, band.accumulate)
    if band.zero_frame or band.inputs != band.outputs or 0 < at.time < at.inputs - 1:
        return

    # A repeated edge frame is also read by every tap that falls beyond it.
    cdef int64_t span = (band.taps - 1) * band.dilation
    for time in range(
        0 if at.time == 0 else max(at.outputs - span, 0),
        at.outputs if at.time == at.inputs - 1 else min(span, at.outputs),
    ):
        terms.count = 0
        for j in range(band.taps):
            read = band.origin + time + j * band.dilation
            if read != at.time and min(max(read, 0), at.inputs - 1) == at.time:
                add_term(band, at, time, j, scales, a, &factors, &terms)
        band.tiles.band.weighted_sum(at.count, out.dim, alpha, factors, terms, rows, True)


cdef inline void add_term(
    const Band* band, const Place* at, int64_t time, int64_t tap, const Array* scales,
    const Array* a, Taps* factors, Taps* terms,
) noexcept nogil:
    factors.at[terms.count] = address(scales, time, at.entry, at.head) + tap * band.itemsize
    terms.at[terms.count] = address(a, time, at.entry, at.head)
    terms.count += 1


cdef inline void keep_logits(
    const Band* band, const Place* at, const Array* array, int64_t column, bint accumulate,
    char* scratch,
) noexcept nogil:
    """Copy the scratch logits to the columns of `array` after `column`, if it has any."""
    if array.dim > column:
        band.tiles.row.copy(
            at.count, band.taps, scratch_logits(band, scratch), band_rows(band, at, array, column),
            accumulate,
        )


# One step of each operator

cdef void dot_products_step(const Band* band, const Place* at, char* scratch) noexcept nogil:
    dot_taps(band, at, band.scale, &band.queries, &band.keys, scratch)
    keep_logits(band, at, &band.weights, 0, False, scratch)


cdef void to_output_step(const Band* band, const Place* at, char* scratch) noexcept nogil:
    cdef Rows scales = band_rows(band, at, &band.weights, 0)
    sum_taps(band, at, band.scale, scales, &band.values, &band.output, scratch)


cdef void to_input_step(const Band* band, const Place* at, char* scratch) noexcept nogil:
    sum_readers(band, at, band.scale, &band.weights, &band.output, &band.value_grad, scratch)


cdef void forward_step(const Band* band, const Place* at, char* scratch) noexcept nogil:
    cdef Rows weights = scratch_logits(band, scratch)
    dot_taps(band, at, band.scale, &band.queries, &band.keys, scratch)
    band.tiles.band.softmax(at.count, band.taps, weights)
    sum_taps(band, at, 1, weights, &band.values, &band.output, scratch)
    keep_logits(band, at, &band.output, band.values.dim, False, scratch)
    keep_logits(band, at, &band.weights, 0, False, scratch)


cdef void query_backward_step(const Band* band, const Place* at, char* scratch) noexcept nogil:
    """Reverse the weighted sum, the softmax and the dot products, as far as the queries."""
    cdef Rows grad = scratch_logits(band, scratch)
    dot_taps(band, at, 1, &band.output, &band.values, scratch)
    band.tiles.band.softmax_backward(
        at.count, band.taps, band_rows(band, at, &band.weights, 0), grad
    )
    sum_taps(band, at, band.scale, grad, &band.keys, &band.query_grad, scratch)
    keep_logits(band, at, &band.logit_grad, 0, False, scratch)
    if band.accumulate:
        keep_logits(band, at, &band.query_grad, band.keys.dim, True, scratch)


cdef void input_backward_step(const Band* band, const Place* at, char* scratch) noexcept nogil:
    sum_readers(band, at, band.scale, &band.logit_grad, &band.queries, &band.key_grad, scratch)
    sum_readers(band, at, 1, &band.weights, &band.output, &band.value_grad, scratch)


# The walk

cdef inline bint clear_of_edges(const Band* band, const Place* at, int64_t last) noexcept nogil:
    """Whether every step from at.time to `last` has all its taps, or all its readers."""
    cdef int64_t span = (band.taps - 1) * band.dilation
    if band.walks_inputs:
        return at.time - band.origin - span > 0 and last - band.origin < at.outputs - 1
    return band.origin + at.time >= 0 and band.origin + last + span < at.inputs


cdef void band_task(const void* job, int64_t task, char* scratch) noexcept nogil:
    cdef const Band* band = <const Band*>job
    cdef int64_t blocks = ceil_div(band.heads, band.head_block)
    cdef int64_t first_head = task % blocks * band.head_block
    cdef int64_t heads = min(band.head_block, band.heads - first_head), steps, head
    cdef Place at
    task //= blocks
    at.entry = task % band.entries
    task //= band.entries
    at.time = task % band.chains + task // band.chains * STEPS_PER_TASK * band.dilation
    at.inputs = band.offsets[at.entry + 1] - band.offsets[at.entry] if band.offsets else band.inputs
    at.outputs = band.outputs - (band.inputs - at.inputs)

    cdef int64_t end = at.inputs if band.walks_inputs else at.outputs
    cdef int64_t left = min(ceil_div(end - at.time, band.dilation), STEPS_PER_TASK)
    while left > 0:
        steps = min(left, MOST_ROWS // 2)
        at.along_time = heads < FEW_HEADS and clear_of_edges(
            band, &at, at.time + (steps - 1) * band.dilation
        )
        if at.along_time:
            for head in range(heads):
                at.head, at.count = first_head + head, steps
                band.step(band, &at, scratch)
        else:
            at.head, at.count, steps = first_head, heads, 1
            band.step(band, &at, scratch)
        at.time += steps * band.dilation
        left -= steps


cdef int walk(Band* band, Step step, bint walks_inputs) except -1:
    cdef int64_t times = band.inputs if walks_inputs else band.outputs
    cdef int64_t width = max(band.keys.dim + band.values.dim, band.output.dim) + 1
    if not (times and band.entries and band.heads):
        return 0
    cdef int64_t fitting = WINDOW_BYTES // (width * band.itemsize) // band.taps
    cdef int64_t blocks = ceil_div(band.heads, min(max(fitting, 1), MOST_ROWS))
    band.step, band.walks_inputs = step, walks_inputs
    band.head_block = ceil_div(band.heads, blocks)
    band.chains = min(band.dilation, times)
    cdef int64_t stretches = ceil_div(ceil_div(times, band.dilation), STEPS_PER_TASK)
    return run(
        band_task, band,
        stretches * band.chains * band.entries * ceil_div(band.heads, band.head_block),
        0.25 * times * band.entries * band.heads * band.taps * (width + 16),
        table_bytes(band) + MOST_ROWS * logit_pitch(band),
    )


@cython.final
cdef class BandLayout:
    """Which input times each output reads. Its methods are the operators."""

    cdef Band band
    cdef object owners

    def __cinit__(
        self, int64_t taps, int64_t dilation, int64_t origin=0, Split lengths=None, zero_frame=None
    ):
        self.band.taps, self.band.dilation, self.band.origin = taps, dilation, origin
        self.band.offsets = lengths.offsets if lengths is not None else NULL
        self.band.zero_frame = view(zero_frame).data
        self.owners = lengths, zero_frame

    cdef Band job(self, Array per_input, Array per_output, double scale, bint accumulate):
        cdef Band band = self.band
        band.itemsize = per_output.itemsize
        band.tiles = tiles_for(band.itemsize)
        band.inputs, band.outputs = per_input.shape[0], per_output.shape[0]
        band.entries, band.heads = per_output.shape[1], per_output.shape[2]
        band.scale, band.accumulate = scale, accumulate
        return band

    def dot_products(self, double alpha, a, b, c):
        cdef Array queries = view(a), keys = view(b)
        cdef Band band = self.job(keys, queries, alpha, False)
        band.queries, band.keys, band.weights = queries, keys, view(c)
        walk(&band, dot_products_step, False)

    def scales_to_output(self, double alpha, b, c, a, bint accumulate):
        cdef Array values = view(b), output = view(a)
        cdef Band band = self.job(values, output, alpha, accumulate)
        band.values, band.weights, band.output = values, view(c), output
        walk(&band, to_output_step, False)

    def scales_to_input(self, double alpha, a, c, b, bint accumulate):
        cdef Array output = view(a), value_grad = view(b)
        cdef Band band = self.job(value_grad, output, alpha, accumulate)
        band.output, band.weights, band.value_grad = output, view(c), value_grad
        walk(&band, to_input_step, True)

    def forward(self, double scale, queries, keys, values, output, weights, bint accumulate):
        """`weights` may be None, and so may `values` and `output` together."""
        cdef Array query_view = view(queries), key_view = view(keys)
        cdef Band band = self.job(key_view, query_view, scale, accumulate)
        band.queries, band.keys, band.values = query_view, key_view, view(values)
        band.output, band.weights = view(output), view(weights)
        walk(&band, forward_step, False)

    def backward(self, double scale, inputs, logit_grad, gradients, bint accumulate):
        """`logit_grad` is the bias columns of the queries' gradient, or to accumulate, a spare."""
        grad, queries, keys, values, weights = inputs
        cdef Array query_view = view(queries), key_view = view(keys)
        cdef Band band = self.job(key_view, query_view, scale, accumulate)
        band.queries, band.keys, band.values = query_view, key_view, view(values)
        band.output, band.weights, band.logit_grad = view(grad), view(weights), view(logit_grad)
        band.query_grad, band.key_grad = view(gradients[0]), view(gradients[1])
        band.value_grad = view(gradients[2])
        walk(&band, query_backward_step, False)
        walk(&band, input_backward_step, True)
