# The steps of a layer that take each row alone: normalisation and rotary positions.

cdef enum:
    ROWS_PER_TASK = 16  # a model's batch of 1,024 tokens is then MANY_TASKS


cdef struct NormJob:
    const LayerTiles* tiles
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
    job.tiles, job.x, job.out, job.eps = &target.layers, view(x), view(out), eps
    job.gamma, job.beta = <const float*>view(gamma).data, <const float*>view(beta).data
    run(norm_task, &job, ceil_div(job.x.shape[0], ROWS_PER_TASK), 2.0 * x.size, 0)


cdef struct RotaryJob:
    const LayerTiles* tiles
    Array x
    Array turns
    const int64_t* offsets
    int64_t count


cdef void rotary_task(const void* given, int64_t task, char* scratch) noexcept nogil:
    cdef const RotaryJob* job = <const RotaryJob*>given
    cdef int64_t token, start
    for token in range(task * ROWS_PER_TASK, min((task + 1) * ROWS_PER_TASK, job.x.shape[0])):
        start = job.offsets[first_at_least(job.offsets, job.count, token + 1) - 1]
        job.tiles.rotate(
            job.x.shape[2], job.x.dim // 2, <const float*>address(&job.turns, token - start, 0, 0),
            Rows(address(&job.x, token, 0, 0), job.x.strides[2]),
        )


def rotate(Split split, turns, x):
    """Turn each token of x, (tokens, heads, dim), in place by its position in its sequence.

    `turns` has a row of dim / 2 cosines and dim / 2 sines for each position.
    """
    cdef RotaryJob job
    job.tiles, job.x, job.turns = &target.layers, view(x), view(turns)
    job.offsets, job.count = split.offsets, split.count
    if split.rows != len(x) or split.longest > len(turns) or job.turns.dim != job.x.dim:
        raise ValueError(f"turns of shape {turns.shape} do not cover tokens of shape {x.shape}")
    run(rotary_task, &job, ceil_div(split.rows, ROWS_PER_TASK), x.size, 0)
