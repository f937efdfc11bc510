# Operators that work down the rows of each sequence.
#
# Block k owns the sequences that start in rows k * block_rows to (k + 1) * block_rows, so work is
# level however lengths are skewed. A longer sequence is cut into pieces of that many rows, counted
# from its own start, and each piece belongs to the block that it starts in. At most two pieces
# start in a block: a later piece of one sequence (slot 0) and the first of another (slot 1).
# Columns are independent, so a wide array is also cut into strips.

from libc.math cimport INFINITY, exp, log
from libc.stdint cimport int64_t

from fastattn._loops.core.integers cimport ceil_div, first_at_least
from fastattn._loops.core.rows cimport rows_at
from fastattn._loops.sequence.tiles cimport SequenceOperands, SequenceTiles


cdef enum:
    FLAT_BLOCK = 4096  # rows in a block of one column: x and out then stay in L1 between passes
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
    """The job narrowed to a task's strip of columns. `task` becomes its number in that strip."""
    cdef SequenceJob job = (<const SequenceJob*>given)[0]
    cdef int64_t strip = task[0] % job.strips, first = strip * STRIP_COLUMNS
    task[0] //= job.strips
    job.operands.first_column = first
    job.stats += 4 * job.blocks * first if job.stats else 0
    # The last strip takes the remainder. A strip of one column would be read as contiguous.
    job.operands.columns = STRIP_COLUMNS if strip < job.strips - 1 else job.operands.columns - first
    return job


cdef inline double* piece_stats(
    const SequenceJob* job, int64_t sequence, int64_t begin
) noexcept nogil:
    cdef int64_t slot = 2 * (begin // job.block_rows) + (begin == job.offsets[sequence])
    return job.stats + slot * 2 * job.operands.columns


cdef inline bint is_long(const SequenceJob* job, int64_t sequence) noexcept nogil:
    return job.offsets[sequence + 1] - job.offsets[sequence] > job.block_rows


cdef inline void do_piece(
    const SequenceJob* job, int64_t sequence, int64_t block, bint finishing
) noexcept nogil:
    """Reduce or finish the piece of a long sequence that starts in this block, if one does."""
    cdef int64_t begin = block * job.block_rows + job.offsets[sequence] % job.block_rows
    cdef int64_t end = min(begin + job.block_rows, job.offsets[sequence + 1])
    if begin < end and finishing:
        job.tiles.finish(job.operands, begin, end, piece_stats(job, sequence, begin))
    elif begin < end:
        job.tiles.reduce(job.operands, begin, end, piece_stats(job, sequence, begin))


cdef inline void do_block(const SequenceJob* job, int64_t block, bint finishing) noexcept nogil:
    cdef int64_t first = first_at_least(job.offsets, job.count, block * job.block_rows)
    cdef int64_t end = first_at_least(job.offsets, job.count, (block + 1) * job.block_rows)
    if first > 0 and is_long(job, first - 1):
        do_piece(job, first - 1, block, finishing)
    if first < end and is_long(job, end - 1):
        end -= 1
        do_piece(job, end, block, finishing)
    if not finishing:
        job.tiles.whole(job.operands, job.offsets, first, end)


cdef inline void whole_task(const void* given, int64_t task, char* scratch) noexcept nogil:
    """When no sequence is long, a task's blocks need not be told apart."""
    cdef SequenceJob job = strip_of(given, &task)
    job.tiles.whole(
        job.operands, job.offsets, first_at_least(job.offsets, job.count, task * job.task_rows),
        first_at_least(job.offsets, job.count, (task + 1) * job.task_rows),
    )


cdef inline void reduce_task(const void* job, int64_t task, char* scratch) noexcept nogil:
    do_blocks(job, task, False)


cdef inline void finish_task(const void* job, int64_t task, char* scratch) noexcept nogil:
    do_blocks(job, task, True)


cdef inline void do_blocks(const void* given, int64_t task, bint finishing) noexcept nogil:
    cdef SequenceJob job = strip_of(given, &task)
    cdef int64_t blocks = job.task_rows // job.block_rows, block
    for block in range(task * blocks, min((task + 1) * blocks, job.blocks)):
        do_block(&job, block, finishing)


cdef inline void merge_totals(const SequenceJob* job, int64_t sequence) noexcept nogil:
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


cdef inline void merge_softmax(const SequenceJob* job, int64_t sequence) noexcept nogil:
    """Give every piece the factor that turns its exp(x - its peak) into the sequence's softmax."""
    cdef int64_t start = job.offsets[sequence], columns = job.operands.columns, column, piece
    cdef int64_t pieces = ceil_div(job.offsets[sequence + 1] - start, job.block_rows)
    cdef double total, peak
    cdef double* stats
    cdef char* lse = rows_at(job.operands.lse, sequence).data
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
        if lse and job.itemsize == 4:
            (<float*>lse)[job.operands.first_column + column] = peak + log(total)
        elif lse:
            (<double*>lse)[job.operands.first_column + column] = peak + log(total)


cdef inline void store_total(const SequenceJob* job, int64_t sequence) noexcept nogil:
    merge_totals(job, sequence)
    cdef const double* total = piece_stats(job, sequence, job.offsets[sequence])
    job.tiles.finish(job.operands, sequence, sequence + 1, total)


cdef inline void merge_pieces_task(const void* given, int64_t task, char* scratch) noexcept nogil:
    cdef SequenceJob job = strip_of(given, &task)
    cdef int64_t sequence
    for sequence in range(job.count):
        if is_long(&job, sequence):
            job.merge(&job, sequence)
