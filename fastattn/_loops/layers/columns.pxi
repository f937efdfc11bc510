# The steps around a convolution, on arrays of (batch, rows, channels). A task is a block of rows.

from libc.stdint cimport int64_t

from fastattn._loops.core.arrays cimport Array, address, view
from fastattn._loops.core.integers cimport aligned, ceil_div
from fastattn._loops.core.rows cimport Rows
from fastattn._loops.layers.tiles cimport Activation, RowTiles


cdef enum:
    COLUMN_BLOCK = 32  # rows, which stay in cache for a second pass

BLOCK_OF_MOMENTS = COLUMN_BLOCK

cdef enum ColumnStep:
    TRANSPOSE, MOMENTS, SCALE


cdef struct ColumnJob:
    const RowTiles* tiles
    ColumnStep step
    Array x
    Array other
    Activation activation


cdef void column_task(const void* given, int64_t task, char* scratch) noexcept nogil:
    cdef const ColumnJob* job = <const ColumnJob*>given
    cdef int64_t blocks = ceil_div(job.x.shape[2], COLUMN_BLOCK)
    cdef int64_t entry = task // blocks, block = task % blocks, first = block * COLUMN_BLOCK
    cdef int64_t rows = min(COLUMN_BLOCK, job.x.shape[2] - first), dim = job.x.dim
    cdef Rows x = Rows(address(&job.x, entry, 0, first), job.x.strides[2])
    cdef const Array* other = &job.other
    if job.step == TRANSPOSE:
        job.tiles.transpose(
            rows, dim, x, Rows(address(other, entry, 0, 0) + 4 * first, other.strides[2])
        )
    elif job.step == MOMENTS:
        job.tiles.column_moments(
            rows, dim, x, <float*>address(other, entry, 0, block),
            <float*>address(other, entry, 1, block),
        )
    else:
        job.tiles.scale_columns(
            rows, dim, x, <float*>address(other, entry, 0, 0), <float*>address(other, entry, 0, 1),
            job.activation, <float*>scratch,
        )


cdef int run_columns(ColumnStep step, x, other, int activation) except -1:
    cdef ColumnJob job
    job.tiles, job.x, job.other = &tiles_for(x.dtype).rows, view(x), view(other)
    job.step, job.activation = step, <Activation>activation
    cdef int64_t tasks = len(x) * ceil_div(job.x.shape[2], COLUMN_BLOCK)
    return run(column_task, &job, tasks, 2.0 * x.size, aligned(4 * job.x.dim))


def transpose(x, out):
    """`out` is (batch, channels, rows)."""
    run_columns(TRANSPOSE, x, out, 0)


def column_moments(x, out):
    """`out` is (batch, 2, blocks, channels): the means and the variances in each block of rows."""
    run_columns(MOMENTS, x, out, 0)


def scale_columns(x, gains_and_shifts, int activation):
    """x = activation(x * gains + shifts), where those are (batch, 2, channels)."""
    run_columns(SCALE, x, gains_and_shifts, activation)
