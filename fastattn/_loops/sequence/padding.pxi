# The attention padding mask.

from libc.stdint cimport int32_t, int64_t

from fastattn._loops.core.arrays cimport Array, rows_from, view
from fastattn._loops.core.integers cimport ceil_div
from fastattn._loops.target cimport Tiles


cdef enum:
    BYTES_PER_TASK = 1 << 17


cdef struct MaskJob:
    const Tiles* tiles
    Array scores
    Array out
    const int32_t* pad_begin
    int64_t sources
    int64_t group_rows
    int64_t task_rows
    double value


cdef void mask_task(const void* given, int64_t task, char* scratch) noexcept nogil:
    cdef const MaskJob* job = <const MaskJob*>given
    cdef int64_t row = task * job.task_rows, group, count
    cdef int64_t end = min(row + job.task_rows, job.scores.shape[0])
    while row < end:
        group = row // job.group_rows
        count = min((group + 1) * job.group_rows, end) - row
        job.tiles.mask(
            count, job.scores.dim, job.pad_begin[group % job.sources], job.value,
            rows_from(&job.scores, row), rows_from(&job.out, row),
        )
        row += count


def attention_padding_mask(scores, int64_t group_rows, pad_begin, double value, out):
    """Group g of `group_rows` rows keeps its first pad_begin[g % sources] columns."""
    cdef MaskJob job
    cdef Array begins = view(pad_begin)
    job.scores, job.out = view(scores), view(out)
    if not job.scores.dim:
        return
    job.tiles = tiles_for(scores.dtype)
    job.pad_begin, job.sources = <const int32_t*>begins.data, begins.dim
    job.group_rows, job.value = group_rows, value
    job.task_rows = ceil_div(BYTES_PER_TASK, job.scores.dim * job.scores.itemsize)
    cdef int64_t rows = job.scores.shape[0]
    run(mask_task, &job, ceil_div(rows, job.task_rows), <double>rows * job.scores.dim, 0)


def clipped_lengths(Split split, int64_t limit, out):
    """out[i] = min(length of sequence i, limit), as int32."""
    cdef int32_t* lengths = <int32_t*>view(out).data
    cdef int64_t i
    for i in range(split.count):
        lengths[i] = min(split.length(i), limit)
