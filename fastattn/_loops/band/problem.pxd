# Row-shifted attention. Arrays are (time, [entry,] [head,] dim).
#
# Tap j of output time t reads input time origin + t + j * dilation. Times that are `dilation`
# apart form a chain, whose neighbours share all taps but one. Scatters are written as a gather per
# input time, which needs no atomics and fixes the order of additions.

from libc.stdint cimport int64_t

from fastattn._loops.band.streams cimport Stream, frame_at
from fastattn._loops.band.tiles cimport BandTiles, Patch
from fastattn._loops.core.arrays cimport Array, address


# The rows of one tile call.
cdef struct Place:
    Patch patch
    int64_t time
    int64_t entry
    int64_t head
    int64_t inputs  # the entry's own number of input times
    int64_t outputs
    const Stream* stream  # null unless the entries are streams


# Whether a walk steps through output times, input times or both.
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
    const int64_t* packed_outputs  # if the entries lie end to end: where each starts in `output`
    const Stream* streams  # one for each entry, or null. Their rows are packed, with no entry axis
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
    int64_t head_block
    int64_t stretch  # the steps of a walk
    int64_t* first_walks  # if entries differ in length: where each one's walks start, then the end
    int64_t walks
    int64_t walks_per_task
    double work


cdef inline Band packed_entry(const Band* band, int64_t entry) noexcept nogil:
    """The band with its arrays moved on to an entry's first row. They have no entry axis."""
    cdef Band moved = band[0]
    cdef Array* arrays[8]
    cdef int i
    arrays[:] = [
        &moved.queries, &moved.keys, &moved.values, &moved.weights, &moved.logit_grad,
        &moved.query_grad, &moved.key_grad, &moved.value_grad,
    ]
    for i in range(8):
        arrays[i].data = address(arrays[i], band.offsets[entry], 0, 0)
    moved.output.data = address(&band.output, band.packed_outputs[entry], 0, 0)
    return moved


cdef inline int64_t chain_stride(const Band* band, const Array* array) noexcept nogil:
    """The bytes between steps of a chain, or 0 if it has one step: the product could overflow."""
    return band.dilation * array.strides[0] if band.dilation < array.shape[0] else 0


cdef inline char* input_row(
    const Band* band, const Place* at, const Array* array, int64_t time
) noexcept nogil:
    """The patch's first head at `time`. For a stream, `array` only gives an offset in a frame."""
    cdef char* first = address(array, 0, at.entry, at.head)
    if at.stream:
        return frame_at(at.stream, time) + (first - band.keys.data)
    return first + time * array.strides[0]


cdef inline char* output_row(const Place* at, const Array* array) noexcept nogil:
    """The row of `array` for the patch's first step and first head."""
    return address(array, at.time + (at.stream.output_row if at.stream else 0), at.entry, at.head)


cdef inline int64_t step_time(const Band* band, const Place* at, int64_t step) noexcept nogil:
    """The time of a step's query."""
    return at.time + step * band.dilation + (at.stream.due if at.stream else 0)


cdef inline char* tap_row(
    const Band* band, const Place* at, const Array* array, int64_t position
) noexcept nogil:
    """The row at `position` of the window, which step s reads as its tap `position` - s."""
    cdef int64_t time = band.origin + step_time(band, at, position)
    if band.zero_frame and not 0 <= time < at.inputs:
        return band.zero_frame
    return input_row(band, at, array, min(max(time, 0), at.inputs - 1))
