# Row-shifted attention. Arrays are (time, [entry,] [head,] dim).
#
# Tap j of output time t reads input time origin + t + j * dilation. Times that are `dilation`
# apart form a chain, whose neighbours share all taps but one. Scatters are written as a gather per
# input time, which needs no atomics and fixes the order of additions.

# The rows of one tile call.
cdef struct Place:
    Patch patch
    int64_t time
    int64_t entry
    int64_t head
    int64_t inputs  # the entry's own number of input times
    int64_t outputs


# Whose times a walk's steps are.
cdef enum Times:
    OUTPUTS = 1
    INPUTS = 2
    BOTH = OUTPUTS | INPUTS


cdef struct Band

ctypedef void (*Step)(const Band* band, const Place* at, char* scratch) noexcept nogil


cdef struct Band:
    const BandTiles* tiles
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
    Times times
    int64_t chains
    int64_t head_block
    int64_t stretch  # the steps of a task


include "band_primitives.pxi"
include "band_lookahead.pxi"
include "band_walk.pxi"


# One patch of each operator

cdef void dot_products_step(const Band* band, const Place* at, char* scratch) noexcept nogil:
    dot_taps(band, at, band.scale, &band.queries, &band.keys, scratch)
    keep_logits(band, at, &band.weights, 0, False, scratch)


cdef void to_output_step(const Band* band, const Place* at, char* scratch) noexcept nogil:
    cdef Grid scales = grid(band, at, &band.weights, 0)
    sum_taps(band, at, band.scale, scales, &band.values, &band.output, scratch)


cdef void to_input_step(const Band* band, const Place* at, char* scratch) noexcept nogil:
    sum_readers(band, at, band.scale, &band.weights, &band.output, &band.value_grad, scratch)


cdef void forward_step(const Band* band, const Place* at, char* scratch) noexcept nogil:
    cdef Grid weights = scratch_logits(band, at, scratch)
    dot_taps(band, at, band.scale, &band.queries, &band.keys, scratch)
    band.tiles.softmax(at.patch, weights)
    sum_taps(band, at, 1, weights, &band.values, &band.output, scratch)
    keep_logits(band, at, &band.output, band.values.dim, False, scratch)
    keep_logits(band, at, &band.weights, 0, False, scratch)


cdef void query_backward_step(const Band* band, const Place* at, char* scratch) noexcept nogil:
    """Reverse the weighted sum, the softmax and the dot products, as far as the queries."""
    cdef Grid grad = scratch_logits(band, at, scratch)
    dot_taps(band, at, 1, &band.output, &band.values, scratch)
    band.tiles.softmax_backward(at.patch, grid(band, at, &band.weights, 0), grad)
    sum_taps(band, at, band.scale, grad, &band.keys, &band.query_grad, scratch)
    keep_logits(band, at, &band.logit_grad, 0, False, scratch)
    if band.accumulate:
        keep_logits(band, at, &band.query_grad, band.keys.dim, True, scratch)


cdef void input_backward_step(const Band* band, const Place* at, char* scratch) noexcept nogil:
    sum_readers(band, at, band.scale, &band.logit_grad, &band.queries, &band.key_grad, scratch)
    sum_readers(band, at, 1, &band.weights, &band.output, &band.value_grad, scratch)


cdef void backward_step(const Band* band, const Place* at, char* scratch) noexcept nogil:
    """Both halves at once, for a task that has done every earlier reader of these inputs."""
    cdef Place outputs = at[0]
    outputs.patch.steps = min(at.patch.steps, ceil_div(at.outputs - at.time, band.dilation))
    if outputs.patch.steps > 0:
        query_backward_step(band, &outputs, scratch)
    input_backward_step(band, at, scratch)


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
        band.tiles = &tiles_for(band.itemsize).band
        band.inputs, band.outputs = per_input.shape[0], per_output.shape[0]
        band.entries, band.heads = per_output.shape[1], per_output.shape[2]
        band.scale, band.accumulate = scale, accumulate
        return band

    def dot_products(self, double alpha, a, b, c):
        cdef Array queries = view(a), keys = view(b)
        cdef Band band = self.job(keys, queries, alpha, False)
        band.queries, band.keys, band.weights = queries, keys, view(c)
        walk(&band, dot_products_step, OUTPUTS)

    def scales_to_output(self, double alpha, b, c, a, bint accumulate):
        cdef Array values = view(b), output = view(a)
        cdef Band band = self.job(values, output, alpha, accumulate)
        band.values, band.weights, band.output = values, view(c), output
        walk(&band, to_output_step, OUTPUTS)

    def scales_to_input(self, double alpha, a, c, b, bint accumulate):
        cdef Array output = view(a), value_grad = view(b)
        cdef Band band = self.job(value_grad, output, alpha, accumulate)
        band.output, band.weights, band.value_grad = output, view(c), value_grad
        walk(&band, to_input_step, INPUTS)

    def forward(self, double scale, queries, keys, values, output, weights, bint accumulate):
        """`weights` may be None, and so may `values` and `output` together."""
        cdef Array query_view = view(queries), key_view = view(keys)
        cdef Band band = self.job(key_view, query_view, scale, accumulate)
        band.queries, band.keys, band.values = query_view, key_view, view(values)
        band.output, band.weights = view(output), view(weights)
        walk(&band, forward_step, OUTPUTS)

    def backward(self, double scale, inputs, logit_grad, gradients, bint accumulate):
        """`logit_grad` is the bias columns of the queries' gradient, or to accumulate, a spare."""
        grad, queries, keys, values, weights = inputs
        cdef Array query_view = view(queries), key_view = view(keys)
        cdef Band band = self.job(key_view, query_view, scale, accumulate)
        band.queries, band.keys, band.values = query_view, key_view, view(values)
        band.output, band.weights, band.logit_grad = view(grad), view(weights), view(logit_grad)
        band.query_grad, band.key_grad = view(gradients[0]), view(gradients[1])
        band.value_grad = view(gradients[2])
        if walks_back_once(&band):
            walk(&band, backward_step, BOTH)
        else:
            walk(&band, query_backward_step, OUTPUTS)
            walk(&band, input_backward_step, INPUTS)
