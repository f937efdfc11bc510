# Kaldi's three primitives on one patch of a band: finding the rows, and calling the tiles.

from libc.stdint cimport int64_t

from fastattn._loops.band.problem cimport (
    Band, Place, chain_stride, input_row, output_row, step_time, tap_row,
)
from fastattn._loops.band.tiles cimport Grid, Patch, Scales, Window, kBandSteps, kBandTaps
from fastattn._loops.core.arrays cimport Array, address
from fastattn._loops.core.integers cimport aligned


cdef inline Grid grid(
    const Band* band, const Place* at, const Array* array, int64_t column
) noexcept nogil:
    return Grid(
        output_row(at, array) + column * band.itemsize, chain_stride(band, array), array.strides[2]
    )


# Scratch is a table of row pointers, and a row of logits per step and head.

cdef inline int64_t table_bytes(const Band* band) noexcept nogil:
    return aligned((band.taps + kBandSteps + kBandTaps) * sizeof(char*))


cdef inline int64_t logit_bytes(const Band* band) noexcept nogil:
    """The size of a row of logits, plus padding that transposed_dot_products may overwrite."""
    return aligned((band.taps + kBandSteps - 1) * band.itemsize)


cdef inline int64_t scratch_bytes(const Band* band) noexcept nogil:
    cdef int64_t heads = band.head_block + band.head_block % 2
    return table_bytes(band) + kBandSteps * heads * logit_bytes(band)


cdef inline Grid scratch_logits(const Band* band, const Place* at, char* scratch) noexcept nogil:
    cdef int64_t pitch = logit_bytes(band)
    return Grid(scratch + table_bytes(band), at.patch.heads * pitch, pitch)


cdef inline Window step_window(
    const Band* band, const Place* at, const Array* array, char** table
) noexcept nogil:
    """Each step's own row."""
    cdef int64_t step
    for step in range(at.patch.steps):
        table[step] = input_row(band, at, array, step_time(band, at, step))
    return Window(table, array.strides[2])


cdef inline Window input_window(
    const Band* band, const Place* at, const Array* array, char* scratch
) noexcept nogil:
    cdef Window rows = Window(<char**>scratch, array.strides[2])
    cdef int64_t u, positions = band.taps + at.patch.steps - 1
    for u in range(positions + kBandTaps - 1):
        rows.at[u] = tap_row(band, at, array, u) if u < positions else rows.at[u - 1]
    return rows


cdef inline void dot_taps(
    const Band* band, const Place* at, double alpha, const Array* a, const Array* b, char* scratch
) noexcept nogil:
    """Scratch logits = alpha * dot(a, taps of b)."""
    cdef char* steps[kBandSteps]
    band.tiles.dot_products(
        at.patch, b.dim, alpha, step_window(band, at, a, steps),
        input_window(band, at, b, scratch), scratch_logits(band, at, scratch),
    )


cdef inline void sum_taps(
    const Band* band, const Place* at, double alpha, Grid scales, const Array* b, const Array* out,
    char* scratch,
) noexcept nogil:
    """out = alpha * sum_j scales[j] * (tap j of b)."""
    cdef Window rows = input_window(band, at, b, scratch)
    # Step s finds position u at its tap u - s.
    cdef Scales factors = Scales(
        scales.data, scales.step - band.itemsize, scales.head, band.itemsize
    )
    band.tiles.weighted_sum(
        at.patch, b.dim, alpha, factors, rows, grid(band, at, out, 0), band.accumulate
    )


cdef inline void sum_readers(
    const Band* band, const Place* at, double alpha, const Array* scales, const Array* a,
    const Array* out, char* scratch,
) noexcept nogil:
    """out = alpha * sum of scales[t, j] * a[t] over the (t, j) that read this input time."""
    cdef Window rows = Window(<char**>scratch, a.strides[2])
    cdef int64_t u, time, earliest = at.time - band.origin - (band.taps - 1) * band.dilation
    cdef bint is_read = False
    for u in range(band.taps + at.patch.steps - 1):
        time = earliest + u * band.dilation
        rows.at[u] = address(a, time, at.entry, at.head) if 0 <= time < at.outputs else NULL
        is_read |= rows.at[u] != NULL
    # The earliest reader sees step 0 at its last tap. A later step is one tap on, and a later
    # reader one tap back.
    cdef Scales factors = Scales(
        address(scales, earliest, at.entry, at.head) + (band.taps - 1) * band.itemsize,
        band.itemsize, scales.strides[2], band.dilation * scales.strides[0] - band.itemsize,
    )
    if not is_read:
        alpha = 0  # an empty sum is 0, even times infinity
    band.tiles.weighted_sum(
        at.patch, out.dim, alpha, factors, rows, grid(band, at, out, 0), band.accumulate
    )
    if band.zero_frame or band.inputs != band.outputs:
        return
    if at.time == 0:
        add_edge_readers(band, at, False, alpha, scales, a, out, scratch)
    if at.time + (at.patch.steps - 1) * band.dilation == at.inputs - 1:
        add_edge_readers(band, at, True, alpha, scales, a, out, scratch)


cdef inline void add_edge_readers(
    const Band* band, const Place* at, bint is_last, double alpha, const Array* scales,
    const Array* a, const Array* out, char* scratch,
) noexcept nogil:
    """A repeated first or last frame is also read by every tap that falls beyond it."""
    cdef Window rows = Window(<char**>scratch, a.strides[2])
    cdef Scales factors = Scales(NULL, 0, scales.strides[2], band.itemsize)
    cdef Patch one_step = Patch(1, at.patch.heads, band.taps, at.patch.ahead)
    cdef bint is_beyond
    cdef Grid frame = grid(band, at, out, 0)
    cdef int64_t near = min((band.taps - 1) * band.dilation, at.outputs), time, tap, read
    cdef int64_t first = at.outputs - near if is_last else 0
    frame.data = address(out, at.inputs - 1 if is_last else 0, at.entry, at.head)
    for time in range(first, first + near):
        for tap in range(band.taps):
            read = band.origin + time + tap * band.dilation
            is_beyond = (read >= at.inputs) if is_last else (read < 0)
            rows.at[tap] = address(a, time, at.entry, at.head) if is_beyond else NULL
        factors.data = address(scales, time, at.entry, at.head)
        if rows.at[band.taps - 1 if is_last else 0]:
            band.tiles.weighted_sum(one_step, out.dim, alpha, factors, rows, frame, True)


cdef inline void keep_logits(
    const Band* band, const Place* at, const Array* array, int64_t column, bint accumulate,
    char* scratch,
) noexcept nogil:
    """Copy the scratch logits to the columns of `array` after `column`, if it has any."""
    if array.dim > column:
        band.tiles.copy(
            at.patch, scratch_logits(band, at, scratch), grid(band, at, array, column), accumulate
        )
