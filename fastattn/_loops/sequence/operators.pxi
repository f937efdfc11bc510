# The operators on ragged sequences, as Python calls them.

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdint cimport int64_t

from fastattn._loops.core.arrays cimport Array, rows_from, view
from fastattn._loops.core.integers cimport ceil_div
from fastattn._loops.core.tasks cimport Task, tasks_wanted
from fastattn._loops.sequence.pieces cimport (
    FLAT_BLOCK, STRIP_COLUMNS, TASK_ELEMENTS, Merge, SequenceJob, finish_task,
    merge_pieces_task, merge_softmax, merge_totals, reduce_task, store_total, whole_task,
)
from fastattn._loops.sequence.tiles cimport SequenceTiles, kColumnBlock
from fastattn._loops.target cimport Tiles


cdef int run_sequences(
    const SequenceTiles* tiles, Merge merge, Task finish, Split split, x, y, out
) except -1:
    cdef Array x_view = view(x), y_view = view(y), out_view = view(out)
    if not x_view.dim:
        return 0
    cdef SequenceJob job
    job.tiles, job.merge = tiles, merge
    job.operands.x, job.operands.y = rows_from(&x_view, 0), rows_from(&y_view, 0)
    job.operands.out, job.operands.columns = rows_from(&out_view, 0), x_view.dim
    job.offsets, job.count = split.offsets, split.count
    job.block_rows = FLAT_BLOCK if x_view.dim == 1 else kColumnBlock
    job.strips, job.itemsize = max(x_view.dim // STRIP_COLUMNS, 1), x_view.itemsize
    job.stats = NULL
    job.task_rows = TASK_ELEMENTS // (x_view.dim // job.strips)
    cdef int64_t rows = split.rows + 1  # empty sequences may start at the very end
    cdef double work = 2.0 * split.rows * x_view.dim
    job.task_rows = min(job.task_rows, max(rows // tasks_wanted(work), job.task_rows // 8))
    if split.length_bits <= job.block_rows:
        return run(whole_task, &job, ceil_div(rows, job.task_rows) * job.strips, work, 0)

    job.blocks = ceil_div(rows, job.block_rows)
    job.task_rows = max(job.task_rows // job.block_rows, 1) * job.block_rows
    cdef int64_t tasks = ceil_div(rows, job.task_rows) * job.strips
    stats = PyBytes_FromStringAndSize(NULL, job.blocks * 4 * x_view.dim * sizeof(double))
    job.stats = <double*>PyBytes_AS_STRING(stats)
    run(reduce_task, &job, tasks, work, 0)
    run(merge_pieces_task, &job, job.strips, 8.0 * job.blocks * x_view.dim, 0)
    return run(finish, &job, tasks, work, 0) if finish else 0


# Arrays are (rows, columns), and contiguous if there is one column.

def sequence_softmax(Split split, x, out):
    cdef const Tiles* tiles = tiles_for(x.dtype)
    run_sequences(&tiles.sequence_softmax, merge_softmax, finish_task, split, x, None, out)


def sequence_softmax_backward(Split split, grad, y, out):
    cdef const Tiles* tiles = tiles_for(y.dtype)
    run_sequences(
        &tiles.sequence_softmax_backward, merge_totals, finish_task, split, grad, y, out
    )


def sequence_sum(Split split, x, out):
    run_sequences(&tiles_for(x.dtype).sequence_sum, store_total, NULL, split, x, None, out)
