# One patch of each band operator.

from fastattn._loops.band.primitives cimport (
    dot_taps, grid, keep_logits, scratch_logits, step_window, sum_readers, sum_taps,
)
from fastattn._loops.band.problem cimport Band, Place
from fastattn._loops.band.tiles cimport Grid, kBandSteps
from fastattn._loops.core.integers cimport ceil_div


cdef inline void dot_products_step(const Band* band, const Place* at, char* scratch) noexcept nogil:
    dot_taps(band, at, band.scale, &band.queries, &band.keys, scratch)
    keep_logits(band, at, &band.weights, 0, False, scratch)


cdef inline void to_output_step(const Band* band, const Place* at, char* scratch) noexcept nogil:
    cdef Grid scales = grid(band, at, &band.weights, 0)
    sum_taps(band, at, band.scale, scales, &band.values, &band.output, scratch)


cdef inline void to_input_step(const Band* band, const Place* at, char* scratch) noexcept nogil:
    sum_readers(band, at, band.scale, &band.weights, &band.output, &band.value_grad, scratch)


cdef inline void forward_step(const Band* band, const Place* at, char* scratch) noexcept nogil:
    cdef Grid weights = scratch_logits(band, at, scratch)
    cdef char* steps[kBandSteps]
    dot_taps(band, at, band.scale, &band.queries, &band.keys, scratch)
    band.tiles.softmax(
        at.patch, weights, step_window(band, at, &band.queries, steps), band.keys.dim,
        grid(band, at, &band.weights, 0),
    )
    sum_taps(band, at, 1, weights, &band.values, &band.output, scratch)
    keep_logits(band, at, &band.output, band.values.dim, False, scratch)


cdef inline void query_backward_step(
    const Band* band, const Place* at, char* scratch
) noexcept nogil:
    """Reverse the weighted sum, the softmax and the dot products, as far as the queries."""
    cdef Grid grad = scratch_logits(band, at, scratch)
    dot_taps(band, at, 1, &band.output, &band.values, scratch)
    if band.output.dim > band.values.dim:  # the weights were an output too
        band.tiles.copy(at.patch, grid(band, at, &band.output, band.values.dim), grad, True)
    band.tiles.softmax_backward(at.patch, grid(band, at, &band.weights, 0), grad)
    sum_taps(band, at, band.scale, grad, &band.keys, &band.query_grad, scratch)
    keep_logits(band, at, &band.logit_grad, 0, False, scratch)
    if band.accumulate:
        keep_logits(band, at, &band.query_grad, band.keys.dim, True, scratch)


cdef inline void input_backward_step(
    const Band* band, const Place* at, char* scratch
) noexcept nogil:
    sum_readers(band, at, band.scale, &band.logit_grad, &band.queries, &band.key_grad, scratch)
    sum_readers(band, at, 1, &band.weights, &band.output, &band.value_grad, scratch)


cdef inline void backward_step(const Band* band, const Place* at, char* scratch) noexcept nogil:
    """Both backward steps. The task must have done all earlier outputs that read these inputs."""
    cdef Place outputs = at[0]
    outputs.patch.steps = min(at.patch.steps, ceil_div(at.outputs - at.time, band.dilation))
    if outputs.patch.steps > 0:
        query_backward_step(band, &outputs, scratch)
    input_backward_step(band, at, scratch)
