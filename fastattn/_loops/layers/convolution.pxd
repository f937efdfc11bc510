# A convolution's tasks. Each gathers a block of windows into scratch, rounds them, and passes some
# strips of one group over them, so that the matrix of all windows never exists.

from libc.stdint cimport int64_t

from fastattn._loops.core.rows cimport Rows, rows_at
from fastattn._loops.layers.tiles cimport (
    ROWS_PER_TASK, LinearOperands, LinearTiles, RowScale, RowTiles, Windows,
)


cdef enum:
    WINDOWS_PER_BLOCK = 96


cdef struct ConvolutionJob:
    const LinearTiles* tiles
    const RowTiles* floats
    LinearOperands operands  # `columns` are those of one group
    Windows windows
    bint is_depthwise
    int64_t rows
    int64_t blocks
    int64_t groups
    int64_t strips  # of one group
    int64_t slices  # into which those are cut
    int64_t dim  # the floats in a window
    int64_t float_pitch
    int64_t pitch  # of a window as the product reads it


cdef inline int64_t convolution_scratch(const ConvolutionJob* job) noexcept nogil:
    """The block, then its sums or windows that wait to be rounded, then its scales."""
    return WINDOWS_PER_BLOCK * (job.pitch + sizeof(RowScale)) + spare_room(job)


cdef inline int64_t spare_room(const ConvolutionJob* job) noexcept nogil:
    return max(WINDOWS_PER_BLOCK * job.tiles.strip_width * 4, (ROWS_PER_TASK + 1) * job.float_pitch)


cdef inline void convolution_task(const void* given, int64_t task, char* scratch) noexcept nogil:
    cdef const ConvolutionJob* job = <const ConvolutionJob*>given
    cdef int64_t part = task % job.slices, block = task // job.slices % job.blocks
    cdef int64_t group = task // job.slices // job.blocks, strip, done, count
    cdef int64_t first = block * job.rows // job.blocks
    cdef int64_t rows = (block + 1) * job.rows // job.blocks - first

    cdef LinearOperands op = job.operands
    cdef Windows windows = job.windows
    cdef int64_t column = group * op.columns
    windows.x += group * windows.channels * sizeof(float)
    op.weights += group * job.strips * job.tiles.strip_width * op.depth * 4
    op.out = Rows(rows_at(op.out, first).data + column * sizeof(float), op.out.stride)
    if op.residual.data:
        op.residual.data = rows_at(op.residual, first).data + column * sizeof(float)
    op.bias += column if op.bias else 0
    op.gains += column if op.gains else 0

    op.x = Rows(scratch, job.pitch)
    cdef Rows spare = Rows(rows_at(op.x, WINDOWS_PER_BLOCK).data, job.float_pitch)
    cdef RowScale* scales = <RowScale*>(spare.data + spare_room(job))
    if op.channel_scales:
        op.channel_scales += column
        op.row_scales, done = scales, 0
        while done < rows:
            count = min(rows - done, ROWS_PER_TASK)
            job.floats.gather_windows(windows, first + done, count, spare)
            job.tiles.quantize(
                count, job.dim, spare, rows_at(op.x, done), scales + done,
                rows_at(spare, ROWS_PER_TASK).data,
            )
            done += count
    elif not job.is_depthwise:
        job.floats.gather_windows(windows, first, rows, op.x)

    for strip in range(part * job.strips // job.slices, (part + 1) * job.strips // job.slices):
        if job.is_depthwise:
            job.floats.depthwise_strip(op, windows, strip, first, rows)
        else:
            job.tiles.strip(op, strip, 0, rows, spare.data)
