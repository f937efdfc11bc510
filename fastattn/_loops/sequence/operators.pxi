# The operators on ragged sequences, as Python calls them.

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdint cimport int64_t
from libc.string cimport memset

from fastattn._loops.core.arrays cimport Array, rows_from, storage_of, view
from fastattn._loops.core.integers cimport ceil_div, first_at_least
from fastattn._loops.core.rows cimport Rows
from fastattn._loops.core.tasks cimport Task, tasks_wanted
from fastattn._loops.sequence.pieces cimport (
    FLAT_BLOCK, STRIP_COLUMNS, TASK_ELEMENTS, Merge, SequenceJob, finish_task,
    merge_pieces_task, merge_softmax, merge_totals, reduce_task, store_total, whole_task,
)
from fastattn._loops.sequence.tiles cimport (
    ListProducts, NamedRows, SequenceOperands, SequenceTiles, kColumnBlock,
)
from fastattn._loops.target cimport Tiles


cdef inline Rows rows_of(array) except *:
    cdef Array matrix = view(array)
    return rows_from(&matrix, 0)


cdef SequenceOperands sequence_operands(x, y, out) except *:
    cdef SequenceOperands operands
    memset(&operands, 0, sizeof(operands))
    operands.x = rows_of(x)
    operands.y = rows_of(y)
    operands.out = rows_of(out)
    operands.columns = view(out).dim
    return operands


cdef NamedRows named_rows(Split split, x, numbers, int64_t heads) except *:
    cdef Array rows = view(x)
    return NamedRows(
        <const int64_t*>view(numbers).data, split.rows, storage_of(x), rows.dim,
        heads // rows.shape[2], rows.strides[2],
    )


cdef int run_sequences(
    const SequenceTiles* tiles, Merge merge, Task finish, Split split, SequenceOperands operands,
    int64_t itemsize,
) except -1:
    cdef int64_t columns = operands.columns
    if not columns:
        return 0
    cdef SequenceJob job
    job.tiles, job.merge, job.operands = tiles, merge, operands
    job.offsets, job.count = split.offsets, split.count
    job.block_rows = FLAT_BLOCK if columns == 1 else kColumnBlock
    job.strips, job.itemsize = max(columns // STRIP_COLUMNS, 1), itemsize
    job.stats = NULL
    job.task_rows = TASK_ELEMENTS // (columns // job.strips)
    cdef int64_t rows = split.rows + 1  # empty sequences may start at the very end
    cdef double work = 2.0 * split.rows * columns
    job.task_rows = min(job.task_rows, max(rows // tasks_wanted(work), job.task_rows // 8))
    if split.length_bits <= job.block_rows:
        return run(whole_task, &job, ceil_div(rows, job.task_rows) * job.strips, work, 0)

    job.blocks = ceil_div(rows, job.block_rows)
    job.task_rows = max(job.task_rows // job.block_rows, 1) * job.block_rows
    cdef int64_t tasks = ceil_div(rows, job.task_rows) * job.strips
    stats = PyBytes_FromStringAndSize(NULL, job.blocks * 4 * columns * sizeof(double))
    job.stats = <double*>PyBytes_AS_STRING(stats)
    run(reduce_task, &job, tasks, work, 0)
    run(merge_pieces_task, &job, job.strips, 8.0 * job.blocks * columns, 0)
    return run(finish, &job, tasks, work, 0) if finish else 0


# Arrays are (rows, columns), and contiguous if there is one column.

def sequence_softmax(Split split, x, out, lse=None):
    cdef const Tiles* tiles = tiles_for(x.dtype)
    cdef SequenceOperands operands = sequence_operands(x, None, out)
    operands.lse = rows_of(lse)
    run_sequences(
        &tiles.sequence_softmax, merge_softmax, finish_task, split, operands, tiles.itemsize
    )


def sequence_softmax_backward(Split split, grad, y, out):
    cdef const Tiles* tiles = tiles_for(y.dtype)
    run_sequences(
        &tiles.sequence_softmax_backward, merge_totals, finish_task, split,
        sequence_operands(grad, y, out), tiles.itemsize,
    )


# Here x, q and k are (rows, heads, dim). `numbers` are private, and name rows that exist.

def sequence_sum(Split split, x, numbers, weights, bint by_column, hidden, out):
    """`weights` and `hidden` are None or (edges, heads), and `out` is (sequences, heads * dim)."""
    cdef const Tiles* tiles = tiles_for(out.dtype)
    cdef SequenceOperands operands = sequence_operands(x, weights, out)
    if not operands.columns:
        return
    operands.terms = named_rows(split, x, numbers, operands.columns // x.shape[2])
    operands.weights_by_column = by_column
    operands.hidden = rows_of(hidden)
    run_sequences(&tiles.sequence_sum, store_total, NULL, split, operands, tiles.itemsize)


cdef struct ProductsJob:
    const Tiles* tiles
    ListProducts products
    int64_t lists
    int64_t task_edges


cdef void products_task(const void* given, int64_t task, char* scratch) noexcept nogil:
    cdef const ProductsJob* job = <const ProductsJob*>given
    cdef int64_t begin = task * job.task_edges
    cdef int64_t owner = first_at_least(job.products.offsets, job.lists, begin + 1) - 1
    job.tiles.list_products(
        job.products, owner, begin, min(begin + job.task_edges, job.products.keys.edges)
    )


def list_products(Split split, q, k, numbers, double scale, bias, out):
    """`bias`, unless None, and `out` are contiguous, and (edges, heads)."""
    cdef Array queries = view(q)
    cdef int64_t heads = queries.shape[2]
    if not heads:
        return
    cdef ProductsJob job
    job.tiles, job.lists = tiles_for(out.dtype), split.count
    job.products.q = rows_from(&queries, 0)
    job.products.q_head_stride = queries.strides[2]
    job.products.k = rows_of(k)
    job.products.keys = named_rows(split, k, numbers, heads)
    job.products.heads, job.products.offsets, job.products.scale = heads, split.offsets, scale
    job.products.bias, job.products.out = view(bias).data, view(out).data
    cdef int64_t edge_work = heads * (queries.dim + 4)
    job.task_edges = ceil_div(4 * TASK_ELEMENTS, edge_work)
    cdef double work = <double>split.rows * edge_work
    run(products_task, &job, ceil_div(split.rows, job.task_edges), work, 0)
