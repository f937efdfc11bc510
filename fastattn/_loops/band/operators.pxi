# The band's operators, as Python calls them.

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdint cimport int64_t

from fastattn._loops.band.primitives cimport scratch_bytes
from fastattn._loops.band.problem cimport BOTH, INPUTS, OUTPUTS, Band, Step, Times
from fastattn._loops.band.steps cimport (
    backward_step, dot_products_step, forward_step, input_backward_step, query_backward_step,
    to_input_step, to_output_step,
)
from fastattn._loops.band.streams cimport KeepJob, Stream, keep_task
from fastattn._loops.band.walk cimport band_task, is_uneven, plan_walk, walks_back_once
from fastattn._loops.core.arrays cimport Array, rows_from, view
from fastattn._loops.target cimport Tiles


cdef int walk(Band* band, Step step, Times whose) except -1:
    if is_uneven(band):
        memory = PyBytes_FromStringAndSize(NULL, (band.entries + 1) * sizeof(int64_t))
        band.first_walks = <int64_t*>PyBytes_AS_STRING(memory)
    cdef int64_t tasks = plan_walk(band, step, whose)
    if not tasks:
        return 0
    return run(band_task, band, tasks, band.work, scratch_bytes(band))


@cython.final
cdef class BandLayout:
    """Which input times each output reads. Its methods are the operators.

    `lengths` are those of a padded batch's entries. With `packed_outputs`, which divides the
    output, the entries lie end to end, and `lengths` divides every other array.
    """

    cdef Band band
    cdef object owners

    def __cinit__(
        self, int64_t taps, int64_t dilation, int64_t origin=0, Split lengths=None, zero_frame=None,
        Split packed_outputs=None,
    ):
        self.band.taps, self.band.dilation, self.band.origin = taps, dilation, origin
        self.band.offsets = lengths.offsets if lengths is not None else NULL
        self.band.zero_frame = view(zero_frame).data
        self.owners = lengths, zero_frame, packed_outputs
        if packed_outputs is not None:
            self.band.packed_outputs, self.band.entries = packed_outputs.offsets, lengths.count
            self.band.inputs, self.band.outputs = lengths.longest, packed_outputs.longest

    cdef Band job(self, dtype, Array per_input, Array per_output, double scale, bint accumulate):
        cdef const Tiles* tiles = tiles_for(dtype)
        cdef Band band = self.band
        band.tiles, band.itemsize = &tiles.band, tiles.itemsize
        if not band.packed_outputs:
            band.inputs, band.outputs = per_input.shape[0], per_output.shape[0]
            band.entries = per_output.shape[1]
        band.heads = per_output.shape[2]
        band.scale, band.accumulate = scale, accumulate
        return band

    def dot_products(self, double alpha, a, b, c):
        cdef Array queries = view(a), keys = view(b)
        cdef Band band = self.job(a.dtype, keys, queries, alpha, False)
        band.queries, band.keys, band.weights = queries, keys, view(c)
        walk(&band, dot_products_step, OUTPUTS)

    def scales_to_output(self, double alpha, b, c, a, bint accumulate):
        cdef Array values = view(b), output = view(a)
        cdef Band band = self.job(a.dtype, values, output, alpha, accumulate)
        band.values, band.weights, band.output = values, view(c), output
        walk(&band, to_output_step, OUTPUTS)

    def scales_to_input(self, double alpha, a, c, b, bint accumulate):
        cdef Array output = view(a), value_grad = view(b)
        cdef Band band = self.job(a.dtype, value_grad, output, alpha, accumulate)
        band.output, band.weights, band.value_grad = output, view(c), value_grad
        walk(&band, to_input_step, INPUTS)

    def forward(self, double scale, queries, keys, values, output, weights, bint accumulate):
        """`weights` may be None, and so may `values` and `output` together."""
        cdef Array query_view = view(queries), key_view = view(keys)
        cdef Band band = self.job(queries.dtype, key_view, query_view, scale, accumulate)
        band.queries, band.keys, band.values = query_view, key_view, view(values)
        band.output, band.weights = view(output), view(weights)
        walk(&band, forward_step, OUTPUTS)

    def advance(self, double scale, list pushes, frames, queries, keys, values, output):
        """The forward pass for streams, whose new frames and outputs are packed in their order.

        A push is (ring, frames seen, new frames, first output's time, outputs). The rings take the
        new frames once every output is done. `queries`, `keys` and `values` are of any one frame,
        and only show where they lie in each.
        """
        cdef Array packed = view(frames), ring, key_view = view(keys), output_view = view(output)
        cdef Band band = self.job(frames.dtype, key_view, output_view, scale, False)
        memory = PyBytes_FromStringAndSize(NULL, len(pushes) * sizeof(Stream))
        cdef Stream* streams = <Stream*>PyBytes_AS_STRING(memory)
        cdef Stream* stream = streams
        cdef int64_t input_row = 0, output_row = 0
        band.streams, band.entries, band.outputs = streams, len(pushes), 0
        for kept, stream.seen, stream.count, stream.due, stream.outputs in pushes:
            ring = view(kept)
            stream.ring = rows_from(&ring, 0)
            stream.frames = rows_from(&packed, input_row)
            stream.capacity, stream.output_row = ring.shape[0], output_row
            input_row += stream.count
            output_row += stream.outputs
            band.outputs = max(band.outputs, stream.outputs)
            stream += 1
        band.queries, band.keys, band.values = view(queries), key_view, view(values)
        band.output = output_view
        walk(&band, forward_step, OUTPUTS)
        cdef KeepJob job = KeepJob(streams, packed.dim * packed.itemsize)
        run(keep_task, &job, band.entries, <double>input_row * packed.dim, 0)

    def backward(self, double scale, inputs, logit_grad, gradients, bint accumulate):
        """`logit_grad` is the bias columns of the queries' gradient, or scratch if `accumulate`."""
        grad, queries, keys, values, weights = inputs
        cdef Array query_view = view(queries), key_view = view(keys)
        cdef Band band = self.job(queries.dtype, key_view, query_view, scale, accumulate)
        band.queries, band.keys, band.values = query_view, key_view, view(values)
        band.output, band.weights, band.logit_grad = view(grad), view(weights), view(logit_grad)
        band.query_grad, band.key_grad = view(gradients[0]), view(gradients[1])
        band.value_grad = view(gradients[2])
        if walks_back_once(&band):
            walk(&band, backward_step, BOTH)
        else:
            walk(&band, query_backward_step, OUTPUTS)
            walk(&band, input_backward_step, INPUTS)
