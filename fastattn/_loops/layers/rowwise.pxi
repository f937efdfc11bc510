# The steps of a layer that take each row alone: normalisation and rotary positions.

from libc.stdint cimport int64_t

from fastattn._loops.core.arrays cimport Array, address, rows_from, view
from fastattn._loops.core.integers cimport ceil_div, first_at_least
from fastattn._loops.core.rows cimport Rows
from fastattn._loops.layers.tiles cimport ROWS_PER_TASK, RowTiles


cdef struct NormJob:
    const RowTiles* tiles
    Array x
    Array out
    const float* gamma
    const float* beta
    double eps


cdef void norm_task(const void* given, int64_t task, char* scratch) noexcept nogil:
    cdef const NormJob* job = <const NormJob*>given
    cdef int64_t first = task * ROWS_PER_TASK
    job.tiles.layer_norm(
        min(ROWS_PER_TASK, job.x.shape[0] - first), job.x.dim, job.eps, rows_from(&job.x, first),
        job.gamma, job.beta, rows_from(&job.out, first),
    )


def layer_norm(x, gamma, beta, double eps, out):
    """Arrays are (rows, dim). `out` may be `x`, and `beta` None."""
    cdef NormJob job
    job.tiles, job.x, job.out, job.eps = &tiles_for(x.dtype).rows, view(x), view(out), eps
    job.gamma, job.beta = <const float*>view(gamma).data, <const float*>view(beta).data
    run(norm_task, &job, ceil_div(job.x.shape[0], ROWS_PER_TASK), 2.0 * x.size, 0)


cdef struct RopeJob:
    const RowTiles* tiles
    Array x
    Array table
    const int64_t* offsets
    int64_t count


cdef void rope_task(const void* given, int64_t task, char* scratch) noexcept nogil:
    cdef const RopeJob* job = <const RopeJob*>given
    cdef int64_t token, start
    for token in range(task * ROWS_PER_TASK, min((task + 1) * ROWS_PER_TASK, job.x.shape[0])):
        start = job.offsets[first_at_least(job.offsets, job.count, token + 1) - 1]
        job.tiles.rotate(
            job.x.shape[2], job.x.dim // 2, <const float*>address(&job.table, token - start, 0, 0),
            Rows(address(&job.x, token, 0, 0), job.x.strides[2]),
        )


def rotate(Split split, table, x):
    """Turn each token of x, (tokens, heads, dim), in place by its position in its sequence.

    The rope `table` has a row of dim / 2 cosines and dim / 2 sines for each position.
    """
    cdef RopeJob job
    job.tiles, job.x, job.table = &tiles_for(x.dtype).rows, view(x), view(table)
    job.offsets, job.count = split.offsets, split.count
    if split.rows != len(x) or split.longest > len(table) or job.table.dim != job.x.dim:
        raise ValueError(f"a table of shape {table.shape} does not cover tokens of shape {x.shape}")
    run(rope_task, &job, ceil_div(split.rows, ROWS_PER_TASK), x.size, 0)
