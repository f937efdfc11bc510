# Operators that work down the rows of each sequence.
#
# Block k owns the sequences that start in rows k * block_rows to (k + 1) * block_rows, so work is
# level however lengths are skewed. A longer sequence is cut into pieces of that many rows, counted
# from its own start, and each piece belongs to the block that it starts in. At most two pieces
# start in a block: a later piece of one sequence (slot 0) and the first of another (slot 1).
# Columns are independent, so a wide array is also cut into strips.

from libc.math cimport INFINITY, exp

cdef enum:
    FLAT_BLOCK = 4096  # x and out stay in L1 between passes
    COLUMN_BLOCK = 256  # also the longest chain of additions
    TASK_ELEMENTS = 32768  # so that a thread streams through memory
    STRIP_COLUMNS = 1024


cdef struct SequenceJob

ctypedef void (*Merge)(const SequenceJob* job, int64_t sequence) noexcept nogil


cdef struct SequenceJob:
    const SequenceTiles* tiles
    Merge merge
    SequenceOperands operands
    const int64_t* offsets
    int64_t count
    int64_t block_rows
    int64_t blocks
    int64_t task_rows  # whole blocks, if any sequence is long
    int64_t strips
    int64_t itemsize
    double* stats  # [strip][block][slot][total, peak][column]


cdef inline SequenceJob strip_of(const void* given, int64_t* task) noexcept nogil:
    """The job for a task's strip alone, within which the task is renumbered."""
    cdef SequenceJob job = (<const SequenceJob*>given)[0]
    cdef int64_t strip = task[0] % job.strips, first = strip * STRIP_COLUMNS
    task[0] //= job.strips
    job.operands.x.data += first * job.itemsize
    job.operands.y.data += first * job.itemsize if job.operands.y.data else 0
    job.operands.out.data += first * job.itemsize
    job.stats += 4 * job.blocks * first if job.stats else 0
    # The last takes the remainder, since the tiles treat a lone column as contiguous.
    job.operands.columns = STRIP_COLUMNS if strip < job.strips - 1 else job.operands.columns - first
    return job


cdef inline double* piece_stats(
    const SequenceJob* job, int64_t sequence, int64_t begin
) noexcept nogil:
    cdef int64_t slot = 2 * (begin // job.block_rows) + (begin == job.offsets[sequence])
    return job.stats + slot * 2 * job.operands.columns


cdef inline bint is_long(const SequenceJob* job, int64_t sequence) noexcept nogil:
    return job.offsets[sequence + 1] - job.offsets[sequence] > job.block_rows


cdef void do_piece(
    const SequenceJob* job, int64_t sequence, int64_t block, bint finishing
) noexcept nogil:
    """Reduce or finish the piece of a long sequence that starts in this block, if one does."""
    cdef int64_t begin = block * job.block_rows + job.offsets[sequence] % job.block_rows
    cdef int64_t end = min(begin + job.block_rows, job.offsets[sequence + 1])
    if begin < end and finishing:
        job.tiles.finish(job.operands, begin, end, piece_stats(job, sequence, begin))
    elif begin < end:
        job.tiles.reduce(job.operands, begin, end, piece_stats(job, sequence, begin))


cdef void do_block(const SequenceJob* job, int64_t block, bint finishing) noexcept nogil:
    cdef int64_t first = first_at_least(job.offsets, job.count, block * job.block_rows)
    cdef int64_t last = first_at_least(job.offsets, job.count, (block + 1) * job.block_rows)
    if first > 0 and is_long(job, first - 1):
        do_piece(job, first - 1, block, finishing)
    if first < last and is_long(job, last - 1):
        last -= 1
        do_piece(job, last, block, finishing)
    if not finishing:
        job.tiles.whole(job.operands, job.offsets, first, last)


cdef void whole_task(const void* given, int64_t task, char* scratch) noexcept nogil:
    """When no sequence is long, a task's blocks need not be told apart."""
    cdef SequenceJob job = strip_of(given, &task)
    job.tiles.whole(
        job.operands, job.offsets, first_at_least(job.offsets, job.count, task * job.task_rows),
        first_at_least(job.offsets, job.count, (task + 1) * job.task_rows),
    )


cdef void reduce_task(const void* job, int64_t task, char* scratch) noexcept nogil:
    do_blocks(job, task, False)


cdef void finish_task(const void* job, int64_t task, char* scratch) noexcept nogil:
    do_blocks(job, task, True)


cdef void do_blocks(const void* given, int64_t task, bint finishing) noexcept nogil:
    cdef SequenceJob job = strip_of(given, &task)
    cdef int64_t blocks = job.task_rows // job.block_rows, block
    for block in range(task * blocks, min((task + 1) * blocks, job.blocks)):
        do_block(&job, block, finishing)


cdef void merge_totals(const SequenceJob* job, int64_t sequence) noexcept nogil:
    """Give every piece the total of all."""
    cdef int64_t start = job.offsets[sequence], column, piece
    cdef int64_t pieces = ceil_div(job.offsets[sequence + 1] - start, job.block_rows)
    cdef double total
    for column in range(job.operands.columns):
        total = 0
        for piece in range(pieces):
            total += piece_stats(job, sequence, start + piece * job.block_rows)[column]
        for piece in range(pieces):
            piece_stats(job, sequence, start + piece * job.block_rows)[column] = total


cdef void merge_softmax(const SequenceJob* job, int64_t sequence) noexcept nogil:
    """Give every piece the factor that turns its exp(x - its peak) into the sequence's softmax."""
    cdef int64_t start = job.offsets[sequence], columns = job.operands.columns, column, piece
    cdef int64_t pieces = ceil_div(job.offsets[sequence + 1] - start, job.block_rows)
    cdef double total, peak
    cdef double* stats
    for column in range(columns):
        total, peak = 0, -INFINITY
        for piece in range(pieces):
            stats = piece_stats(job, sequence, start + piece * job.block_rows) + column
            peak = max(peak, stats[columns])
        for piece in range(pieces):
            stats = piece_stats(job, sequence, start + piece * job.block_rows) + column
            stats[columns] = exp(stats[columns] - peak)
            total += stats[0] * stats[columns]
        for piece in range(pieces):
            stats = piece_stats(job, sequence, start + piece * job.block_rows) + column
            stats[0] = stats[columns] / total if total != 0 else 0


cdef void store_total(const SequenceJob* job, int64_t sequence) noexcept nogil:
    merge_totals(job, sequence)
    cdef const double* total = piece_stats(job, sequence, job.offsets[sequence])
    job.tiles.finish(job.operands, sequence, sequence + 1, total)


cdef void merge_pieces_task(const void* given, int64_t task, char* scratch) noexcept nogil:
    cdef SequenceJob job = strip_of(given, &task)
    cdef int64_t sequence
    for sequence in range(job.count):
        if is_long(&job, sequence):
            job.merge(&job, sequence)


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
    job.block_rows = FLAT_BLOCK if x_view.dim == 1 else COLUMN_BLOCK
    job.strips, job.itemsize = max(x_view.dim // STRIP_COLUMNS, 1), x_view.itemsize
    job.stats = NULL
    job.task_rows = TASK_ELEMENTS // (x_view.dim // job.strips)
    job.task_rows = min(job.task_rows, max(split.rows // MANY_TASKS, job.task_rows // 8))
    cdef int64_t rows = split.rows + 1  # empty sequences may start at the very end
    cdef double work = 2.0 * split.rows * x_view.dim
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
    cdef const Tiles* tiles = tiles_for(x.itemsize)
    run_sequences(&tiles.sequence_softmax, merge_softmax, finish_task, split, x, None, out)


def sequence_softmax_backward(Split split, grad, y, out):
    cdef const Tiles* tiles = tiles_for(y.itemsize)
    run_sequences(
        &tiles.sequence_softmax_backward, merge_totals, finish_task, split, grad, y, out
    )


def sequence_sum(Split split, x, out):
    run_sequences(&tiles_for(x.itemsize).sequence_sum, store_total, NULL, split, x, None, out)
