# The rows that a band's next patch will bring from memory, queued for the tiles to prefetch.
#
# A chain jumps `dilation` rows at each step, which the hardware does not foresee.

from libc.stdint cimport int64_t

from fastattn._loops.band.problem cimport (
    INPUTS, OUTPUTS, Band, Place, chain_stride, output_row, tap_row,
)
from fastattn._loops.core.arrays cimport Array, address
from fastattn._loops.core.lookahead cimport Lookahead, expect


cdef inline void expect_rows(
    const Band* band, const Place* at, const Array* array, int64_t offset, int64_t begin,
    int64_t end,
) noexcept nogil:
    """Queue the rows of `array` for some steps of the chain, shifted by `offset` times."""
    cdef Lookahead* ahead = at.patch.ahead
    cdef char* first = output_row(at, array) + (offset + begin * band.dilation) * array.strides[0]
    cdef int64_t size = array.dim * band.itemsize, stride = chain_stride(band, array), step
    cdef int64_t heads = at.patch.heads
    if heads == 1 or array.strides[2] == size:
        expect(ahead[0], first, stride, end - begin, heads * size)
    else:
        for step in range(end - begin):
            expect(ahead[0], first + step * stride, array.strides[2], heads, size)


cdef inline void expect_frames(
    const Band* band, const Place* at, int64_t begin, int64_t end
) noexcept nogil:
    """A stream's frames lie apart, each with its keys, values and queries in one run."""
    cdef int64_t size = (band.keys.dim + band.values.dim + band.queries.dim) * band.itemsize, u
    for u in range(band.taps - 1 + begin, band.taps - 1 + end):
        expect(at.patch.ahead[0], tap_row(band, at, &band.keys, u), 0, 1, at.patch.heads * size)


cdef inline void expect_steps(
    const Band* band, const Place* at, int64_t begin, int64_t end
) noexcept nogil:
    """Queue what is new at some steps after `at`. Steps below 0 only fill the window of taps."""
    cdef int64_t own = max(begin, 0)
    cdef int64_t last_tap = band.origin + (band.taps - 1) * band.dilation
    cdef int64_t reader = -band.origin if band.times == INPUTS else 0
    cdef int64_t first_reader = begin if band.times == INPUTS else own
    if at.stream:
        expect_frames(band, at, begin, end)
        expect_rows(band, at, &band.output, 0, own, end)
        return
    if band.times & INPUTS or not band.query_grad.dim:  # dq alone does not need the queries
        expect_rows(band, at, &band.queries, reader, first_reader, end)
    if band.times & OUTPUTS:
        expect_rows(band, at, &band.keys, last_tap, begin, end)
        expect_rows(band, at, &band.values, last_tap, begin, end)
        expect_rows(band, at, &band.query_grad, 0, own, end)
    else:
        expect_rows(band, at, &band.logit_grad, reader, first_reader, end)
    expect_rows(band, at, &band.output, reader, first_reader, end)
    expect_rows(band, at, &band.weights, reader, first_reader, end)
    if band.times & INPUTS:
        expect_rows(band, at, &band.key_grad, 0, own, end)
        expect_rows(band, at, &band.value_grad, 0, own, end)
