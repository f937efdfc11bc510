# The rows that a band's next patch will bring from memory, queued for the tiles to prefetch.
#
# A chain jumps `dilation` rows at each step, which the hardware does not foresee.

from libc.stdint cimport int64_t

from fastattn._loops.band.problem cimport (
    INPUTS, OUTPUTS, Band, Place, chain_stride, output_row, tap_row,
)
from fastattn._loops.core.arrays cimport Array, address
from fastattn._loops.core.lookahead cimport Lookahead, expect


cdef inline void expect_steps(
    const Band* band, const Place* at, const Array* array, int64_t offset, int64_t earlier
) noexcept nogil:
    """Queue the patch's rows of `array` and those of `earlier` steps, shifted by `offset` times."""
    cdef Lookahead* ahead = at.patch.ahead
    cdef char* first = output_row(at, array) + (offset - earlier * band.dilation) * array.strides[0]
    cdef int64_t size = array.dim * band.itemsize, stride = chain_stride(band, array), step
    cdef int64_t steps = earlier + at.patch.steps, heads = at.patch.heads
    if heads == 1 or array.strides[2] == size:
        expect(ahead[0], first, stride, steps, heads * size)
    else:
        for step in range(steps):
            expect(ahead[0], first + step * stride, array.strides[2], heads, size)


cdef inline void expect_frames(const Band* band, const Place* at, int64_t earlier) noexcept nogil:
    """A stream's frames lie apart, each with its keys, values and queries in one run."""
    cdef int64_t size = (band.keys.dim + band.values.dim + band.queries.dim) * band.itemsize, u
    for u in range(band.taps - 1 - earlier, band.taps - 1 + at.patch.steps):
        expect(at.patch.ahead[0], tap_row(band, at, &band.keys, u), 0, 1, at.patch.heads * size)


cdef inline void expect_patch(const Band* band, const Place* at, bint is_first) noexcept nogil:
    """The first patch of a task needs its whole window, and a later one just the newest rows."""
    cdef int64_t window = band.taps - 1 if is_first else 0
    cdef int64_t last_tap = band.origin + (band.taps - 1) * band.dilation
    cdef int64_t reader = -band.origin if band.times == INPUTS else 0
    cdef int64_t readers = window if band.times == INPUTS else 0
    if at.stream:
        expect_frames(band, at, window)
        expect_steps(band, at, &band.output, 0, 0)
        return
    if band.times & INPUTS or not band.query_grad.dim:  # dq alone does not need the queries
        expect_steps(band, at, &band.queries, reader, readers)
    if band.times & OUTPUTS:
        expect_steps(band, at, &band.keys, last_tap, window)
        expect_steps(band, at, &band.values, last_tap, window)
        expect_steps(band, at, &band.query_grad, 0, 0)
    else:
        expect_steps(band, at, &band.logit_grad, reader, readers)
    expect_steps(band, at, &band.output, reader, readers)
    expect_steps(band, at, &band.weights, reader, readers)
    if band.times & INPUTS:
        expect_steps(band, at, &band.key_grad, 0, 0)
        expect_steps(band, at, &band.value_grad, 0, 0)
