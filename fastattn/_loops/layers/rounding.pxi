# Weights to int8 levels and back, through the rotation of csrc/layers/hadamard.h.

from libc.stdint cimport int64_t

from fastattn._loops.core.arrays cimport Array, address, view
from fastattn._loops.layers.tiles cimport LinearTiles, RowTiles


cdef struct RoundingJob:
    const LinearTiles* linear
    const RowTiles* rows
    Array weights
    Array levels
    float* scales


cdef void rounding_task(const void* given, int64_t row, char* scratch) noexcept nogil:
    cdef const RoundingJob* job = <const RoundingJob*>given
    cdef float* weights = <float*>address(&job.weights, row, 0, 0)
    job.scales[row] = job.linear.round_weights(
        job.weights.dim, weights, address(&job.levels, row, 0, 0), scratch
    )


def round_weights(weights, levels, scales):
    """`weights` are finite, and `levels` has rows of whole groups."""
    cdef RoundingJob job
    job.linear, job.weights = &tiles_for(levels.dtype).linear, view(weights)
    job.levels, job.scales = view(levels), <float*>view(scales).data
    run(rounding_task, &job, len(weights), 4.0 * weights.size, 4 * job.levels.dim)


cdef void rotating_back_task(const void* given, int64_t row, char* scratch) noexcept nogil:
    cdef const RoundingJob* job = <const RoundingJob*>given
    job.rows.rotate_back(job.weights.dim, <float*>address(&job.weights, row, 0, 0))


def rotate_back(weights):
    """In place, on levels times their scales."""
    cdef RoundingJob job
    job.rows, job.weights = &tiles_for(weights.dtype).rows, view(weights)
    run(rotating_back_task, &job, len(weights), 2.0 * weights.size, 0)
