# The steps of a layer that take each row alone: normalisation and rotary positions.

from libc.stdint cimport int64_t

from fastattn._loops.core.arrays cimport Array, address, view
from fastattn._loops.core.integers cimport ceil_div, first_at_least
from fastattn._loops.core.rows cimport Rows, kFloat32
from fastattn._loops.layers.tiles cimport ROWS_PER_TASK, Rotation, RowTiles
from fastattn._loops.target cimport find_tiles


cdef struct NormJob:
    const RowTiles* tiles
    Array x
    Array out
    const float* gamma
    const float* beta
    double eps
    bint centers


cdef void norm_task(const void* given, int64_t task, char* scratch) noexcept nogil:
    cdef const NormJob* job = <const NormJob*>given
    cdef int64_t head, first = task * ROWS_PER_TASK
    for head in range(job.x.shape[2]):
        job.tiles.layer_norm(
            min(ROWS_PER_TASK, job.x.shape[0] - first), job.x.dim, job.eps, job.centers,
            Rows(address(&job.x, first, 0, head), job.x.strides[0]), job.gamma, job.beta,
            Rows(address(&job.out, first, 0, head), job.out.strides[0]),
        )


def layer_norm(x, gamma, beta, double eps, bint centers, out):
    """Arrays are (rows, dim) or (rows, heads, dim). `out` may be `x`, and `beta` None."""
    cdef NormJob job
    job.tiles, job.x, job.out, job.eps = &tiles_for(x.dtype).rows, view(x), view(out), eps
    job.centers = centers
    job.gamma, job.beta = <const float*>view(gamma).data, <const float*>view(beta).data
    run(norm_task, &job, ceil_div(job.x.shape[0], ROWS_PER_TASK), 2.0 * x.size, 0)


def layer_norm_at(
    size_t x, int64_t rows, int64_t dim, size_t gamma, size_t beta, double eps, bint centers,
    size_t out
):
    """`layer_norm`, on the addresses of contiguous float32 arrays. An absent beta has address 0."""
    cdef NormJob job
    job.tiles, job.eps, job.centers = &find_tiles(chosen, kFloat32).rows, eps, centers
    job.out = job.x = Array(<char*>x, [rows, 1, 1], [4 * dim, 0, 0], dim, 4)
    job.out.data, job.gamma, job.beta = <char*>out, <const float*>gamma, <const float*>beta
    run(norm_task, &job, ceil_div(rows, ROWS_PER_TASK), 2.0 * rows * dim, 0)


# A token's angles are the row of `table` for its place in its sequence or, with no table, come from
# its position and the frequencies.
cdef struct RopeJob:
    const RowTiles* tiles
    Rotation rotation
    Array x
    Array out
    Array table
    const int64_t* offsets
    int64_t count
    const int64_t* positions
    const double* frequencies


cdef void rope_task(const void* given, int64_t task, char* scratch) noexcept nogil:
    cdef const RopeJob* job = <const RopeJob*>given
    cdef int64_t token, start
    cdef char* angles = scratch
    for token in range(task * ROWS_PER_TASK, min((task + 1) * ROWS_PER_TASK, job.x.shape[0])):
        if job.offsets:
            start = job.offsets[first_at_least(job.offsets, job.count, token + 1) - 1]
            angles = address(&job.table, token - start, 0, 0)
        else:
            job.tiles.find_angles(
                job.rotation.angles, job.positions[token], job.frequencies, angles
            )
        job.tiles.rotate(
            job.x.shape[2], job.rotation, angles,
            Rows(address(&job.x, token, 0, 0), job.x.strides[2]),
            Rows(address(&job.out, token, 0, 0), job.out.strides[2]),
        )


cdef int run_rope(RopeJob* job, x, int64_t angles, bint interleaved, out) except -1:
    """Arrays are (tokens, heads, dim). `out` may be `x`."""
    job.tiles, job.x, job.out = &tiles_for(x.dtype).rows, view(x), view(out)
    job.rotation = Rotation(job.x.dim, angles, interleaved)
    return run(rope_task, job, ceil_div(len(x), ROWS_PER_TASK), x.size, 2 * angles * x.itemsize)


def rotate_by_table(Split split, table, x):
    """In place. `table` has a row of dim / 2 cosines and dim / 2 sines for each position."""
    cdef RopeJob job
    job.table, job.offsets, job.count = view(table), split.offsets, split.count
    if split.rows != len(x) or split.longest > len(table) or job.table.dim != x.shape[2]:
        raise ValueError(f"a table of shape {table.shape} does not cover tokens of shape {x.shape}")
    run_rope(&job, x, job.table.dim // 2, False, x)


def rotate(x, positions, frequencies, bint interleaved, out):
    """If `interleaved`, `frequencies` has one for each element: -f and then f, for each pair."""
    cdef RopeJob job
    job.offsets = NULL
    job.positions = <const int64_t*>view(positions).data
    job.frequencies = <const double*>view(frequencies).data
    run_rope(&job, x, len(frequencies), interleaved, out)
