# The operators on ragged sequences, as Python calls them.

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdint cimport int64_t
from libc.string cimport memset

from fastattn._loops.core.arrays cimport Array, rows_from, storage_of, view
from fastattn._loops.core.integers cimport ceil_div, first_at_least
from fastattn._loops.core.rows cimport Rows
from fastattn._loops.core.tasks cimport Task, tasks_wanted
from fastattn._loops.sequence.lists cimport ListsJob, attend_lists_task, finish_hubs_task
from fastattn._loops.sequence.pieces cimport (
    FLAT_BLOCK, STRIP_COLUMNS, TASK_ELEMENTS, Merge, SequenceJob, finish_task,
    merge_pieces_task, merge_softmax, merge_totals, reduce_task, store_total, whole_task,
)
from fastattn._loops.sequence.tiles cimport (
    ListProducts, NamedRows, SequenceOperands, SequenceTiles, kColumnBlock, kListSpan,
    list_batch_bytes,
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
    const SequenceTiles* tiles, Merge merge, Task finish, Split split, SequenceOperands operands
) except -1:
    cdef int64_t columns = operands.columns
    if not columns:
        return 0
    cdef SequenceJob job
    job.tiles, job.merge, job.operands = tiles, merge, operands
    job.offsets, job.count = split.offsets, split.count
    job.block_rows = FLAT_BLOCK if columns == 1 else kColumnBlock
    job.strips = max(columns // STRIP_COLUMNS, 1)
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

def sequence_softmax(Split split, x, out):
    cdef const Tiles* tiles = tiles_for(x.dtype)
    run_sequences(
        &tiles.sequence_softmax, merge_softmax, finish_task, split, sequence_operands(x, None, out)
    )


def sequence_softmax_backward(Split split, grad, y, out):
    cdef const Tiles* tiles = tiles_for(y.dtype)
    run_sequences(
        &tiles.sequence_softmax_backward, merge_totals, finish_task, split,
        sequence_operands(grad, y, out),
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
    run_sequences(&tiles.sequence_sum, store_total, NULL, split, operands)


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


cdef ListProducts products_of(Split split, q, k, numbers, double scale, bias, out) except *:
    cdef Array queries = view(q)
    cdef int64_t heads = queries.shape[2]
    return ListProducts(
        rows_from(&queries, 0), queries.strides[2], rows_of(k),
        named_rows(split, k, numbers, heads), heads, split.offsets, scale, view(bias).data,
        view(out).data,
    )


def list_products(Split split, q, k, numbers, double scale, bias, out):
    """`bias`, unless None, and `out` are contiguous, and (edges, heads)."""
    if not q.shape[1]:
        return
    cdef ProductsJob job
    job.tiles, job.lists = tiles_for(out.dtype), split.count
    job.products = products_of(split, q, k, numbers, scale, bias, out)
    cdef int64_t edge_work = job.products.heads * (job.products.keys.dim + 4)
    job.task_edges = ceil_div(4 * TASK_ELEMENTS, edge_work)
    cdef double work = <double>split.rows * edge_work
    run(products_task, &job, ceil_div(split.rows, job.task_edges), work, 0)


def list_attention(Split split, q, k, v, numbers, double scale, bias, out, lse):
    """`bias` is as above, `out` is (lists, heads * dim), and `lse` is None or (lists, heads)."""
    cdef int64_t heads = q.shape[1]
    if not heads:
        return
    cdef const Tiles* tiles = tiles_for(out.dtype)
    cdef ListsJob job
    job.tiles, job.lists = &tiles.list_attention, split.count
    job.states = NULL
    job.attention.logits = products_of(split, q, k, numbers, scale, bias, None)
    job.attention.sums = sequence_operands(v, None, out)
    job.attention.sums.terms = named_rows(split, v, numbers, heads)
    job.attention.lse = rows_of(lse)
    job.state_size = job.attention.sums.columns + 2 * heads
    cdef int64_t state_bytes = job.state_size * sizeof(double), spans = 2 * split.rows // kListSpan
    if split.length_bits > kListSpan:
        states = PyBytes_FromStringAndSize(NULL, spans * state_bytes)
        job.states = <double*>PyBytes_AS_STRING(states)
    cdef int64_t edge_work = heads * (job.attention.logits.keys.dim + 4) + job.state_size
    cdef int64_t edges = split.rows + 1  # empty lists may start at the very end
    cdef double work = <double>split.rows * edge_work
    job.task_edges = ceil_div(edges, tasks_wanted(work))
    cdef int64_t scratch = list_batch_bytes(heads, tiles.itemsize) + 2 * state_bytes
    run(attend_lists_task, &job, ceil_div(edges, job.task_edges), work, scratch)
    if job.states:
        run(finish_hubs_task, &job, 1, spans * job.state_size, 0)
