# The arrays of fused attention, and the entries that they are divided into.
#
# Arrays are (..., head, position, dim). An entry is one sequence of the batch: one index of the
# leading axes. A ragged batch has no leading axes, and its entries start at different positions.

from libc.stdint cimport int64_t, uint64_t

from fastattn._loops.core.lookahead cimport Lookahead, expect


# (entry, head, position, dim). An axis of size 1 has stride 0, so it broadcasts.
cdef struct Operand:
    char* data
    int64_t shape[3]
    int64_t strides[3]
    int64_t dim
    int64_t itemsize
    const int64_t* starts  # each entry's offset, if there are several leading axes


cdef struct Entry:
    int64_t number
    int64_t index  # along the arrays' first axis
    uint64_t identity  # of its first row, for dropout
    int64_t query_start
    int64_t queries
    int64_t key_start
    int64_t keys
    int64_t stored_keys  # `keys` plus the padding after them
    const int64_t* pages  # of its keys, or null if they lie side by side
    int64_t first_page  # how many earlier pages were dropped, and so are not in `pages`
    int64_t position  # of the first query, among the keys
    int64_t window_begin  # query i sees keys from i + window_begin
    int64_t window_end  # up to, but not including, i + window_end
    int64_t chunk  # its size, or 0 for none
    int64_t chunk_history  # the keys that a query sees before its own chunk

    # Set by the pass that is running.
    bint is_rounded  # to integers
    int64_t tasks
    int64_t parts
    int64_t slices
    int64_t hands  # the threads that share a key head
    int64_t items_per_task
    int64_t partial_bytes
    char* partials


cdef inline char* row_of(
    const Operand* array, int64_t entry, int64_t head, int64_t position
) noexcept nogil:
    cdef int64_t start = array.starts[entry] if array.starts else entry * array.strides[0]
    return array.data + start + head * array.strides[1] + position * array.strides[2]


cdef inline void expect_rows(
    Lookahead* ahead, const Operand* array, const Entry* entry, int64_t head, int64_t position,
    int64_t count,
) noexcept nogil:
    expect(
        ahead[0], row_of(array, entry.index, head, position), array.strides[2], count,
        array.dim * array.itemsize,
    )
