# Row-shifted attention. Arrays are (time, [entry,] [head,] dim).
#
# Tap j of output time t reads input time origin + t + j * dilation. Times that are `dilation`
# apart form a chain, whose neighbours share all taps but one. Scatters are written as a gather per
# input time, which needs no atomics and fixes the order of additions.

from libc.stdint cimport int64_t

from fastattn._loops.band.tiles cimport BandTiles, Patch
from fastattn._loops.core.arrays cimport Array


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
    double work


cdef inline int64_t chain_stride(const Band* band, const Array* array) noexcept nogil:
    """From one step of a chain to the next. Where there is no next, the product could overflow."""
    return band.dilation * array.strides[0] if band.dilation < array.shape[0] else 0
