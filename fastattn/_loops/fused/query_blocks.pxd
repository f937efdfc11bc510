# How a task of fused attention lays out its rows.
#
# The rows of a key head are ordered by query, and within a query by the heads that share that key
# head (its group). So a group reads its keys once, and neighbouring rows see nearly the same keys.

from libc.stdint cimport int64_t, uint64_t

from fastattn._loops.fused.operands cimport Entry, Operand, expect_rows, row_of
from fastattn._loops.fused.problem cimport Problem
from fastattn._loops.fused.tiles cimport Panel, Query, kFar
from fastattn._loops.fused.visibility cimport find_visible_keys, keys_of_queries
from fastattn._loops.core.integers cimport ceil_div
from fastattn._loops.core.lookahead cimport Lookahead


cdef enum:
    BLOCK_ROWS = 128  # query rows that use a block of keys while it is in cache
    ROUNDED_BLOCK_ROWS = 256  # more with integers, to share the cost of rounding each block
    MOST_PANELS = ROUNDED_BLOCK_ROWS // 4  # at the narrowest panel of any target
    NARROW_PANEL = 16


# Consecutive rows of one key head, in panels.
cdef struct QueryBlock:
    Query rows[ROUNDED_BLOCK_ROWS]
    Panel panels[MOST_PANELS]
    int64_t count  # of panels
    int64_t begin  # the keys that some row may see
    int64_t end


cdef inline (int64_t, int64_t) keys_of_rows(
    const Problem* p, const Entry* entry, int64_t first_row, int64_t rows
) noexcept nogil:
    return keys_of_queries(entry, first_row // p.group, (first_row + rows - 1) // p.group)


cdef inline void describe_rows(
    const Problem* p, const Entry* entry, int64_t key_head, int64_t first, int64_t count,
    Query* rows,
) noexcept nogil:
    cdef int64_t group = p.group, index = entry.index, lead, i, head, query, position
    cdef Entry own = entry[0]  # so that the stores below cannot alias it
    cdef int64_t q_stride = p.q.strides[2], output_stride = p.output.strides[2]
    cdef int64_t lse_stride = p.lse.strides[2], bias_stride = p.bias.strides[2]
    cdef int64_t table_stride = p.tables.strides[2]
    cdef Query row
    for lead in range(min(group, count)):  # each head's rows, one query after another
        query, head = (first + lead) // group, key_head * group + (first + lead) % group
        position = entry.query_start + query
        row.q = row_of(&p.q, index, head, position)
        row.output = row_of(&p.output, index, head, position)
        row.lse = row_of(&p.lse, index, head, position)
        row.bias = row_of(&p.bias, index, head, query)
        row.table = row_of(&p.tables, index, head, position)
        row.relative_keys = row_of(&p.relative_keys, 0, head, 0)
        row.relative_queries = row_of(&p.relative_queries, 0, head, 0)
        row.slope, row.sink = row_of(&p.slopes, entry.number, head, 0), row_of(&p.sinks, 0, head, 0)
        row.position = entry.position + query
        row.identity = entry.identity + <uint64_t>head * p.q.shape[2] + position
        row.grad = row.q_grad = NULL
        i = lead
        while i < count:
            find_visible_keys(&p.visibility, &own, head, query, &row)
            rows[i] = row
            row.q, row.output = row.q + q_stride, row.output + output_stride
            row.lse, row.bias = row.lse + lse_stride, row.bias + bias_stride
            row.table, row.position = row.table + table_stride, row.position + 1
            i, query, row.identity = i + group, query + 1, row.identity + 1


cdef inline void move_to_next_head(const Problem* p, Query* rows, int64_t count) noexcept nogil:
    """Point the rows of one key head at the next head. Both heads must have the same mask."""
    cdef int64_t q = p.group * p.q.strides[1], output = p.group * p.output.strides[1]
    cdef int64_t lse = p.group * p.lse.strides[1], bias = p.group * p.bias.strides[1]
    cdef int64_t identity = p.group * p.q.shape[2], i
    for i in range(count):
        rows[i].q += q
        rows[i].output += output
        rows[i].lse += lse
        rows[i].bias += bias
        rows[i].identity += identity
    cdef int64_t table = p.group * p.tables.strides[1], slope = p.group * p.slopes.strides[1]
    cdef int64_t sink = p.group * p.sinks.strides[1]
    cdef int64_t keys = p.group * p.relative_keys.strides[1]
    cdef int64_t queries = p.group * p.relative_queries.strides[1]
    for i in range(count if table or slope or sink or keys or queries else 0):
        rows[i].relative_keys += keys
        rows[i].relative_queries += queries
        rows[i].table += table
        rows[i].slope += slope
        rows[i].sink += sink


cdef inline int64_t panel_rows(const Problem* p, const Entry* entry) noexcept nogil:
    """A panel computes the union of its rows' keys, so under a small window it should be narrow."""
    cdef int64_t width = p.tiles.panel_width, keys = entry.window_end - entry.window_begin
    if entry.chunk and (entry.chunk % width * p.group % width or entry.position % entry.chunk):
        keys = min(keys, entry.chunk + entry.chunk_history)  # panels straddle chunks
    return narrowest_panel(p) if keys // 8 < width // p.group else width


cdef inline int64_t narrowest_panel(const Problem* p) noexcept nogil:
    return min(p.tiles.panel_width, NARROW_PANEL)


cdef inline void form_panels(
    QueryBlock* queries, int64_t rows, int64_t width, char* states, int64_t state_bytes
) noexcept nogil:
    cdef int64_t n, i
    cdef Panel panel
    cdef const Query* row
    queries.count, queries.begin, queries.end = ceil_div(rows, width), kFar, 0
    for n in range(queries.count):
        panel = Panel(
            &queries.rows[n * width], min(width, rows - n * width), kFar, 0, 0, kFar, False, True,
            states + n * state_bytes,
        )
        for i in range(panel.count):
            row = &panel.rows[i]
            panel.shared_begin = max(panel.shared_begin, row.begin)
            panel.shared_end = min(panel.shared_end, row.end)
            if row.begin < row.end:
                panel.begin, panel.end = min(panel.begin, row.begin), max(panel.end, row.end)
                panel.has_holes |= row.mask != NULL
        queries.panels[n] = panel
        queries.begin, queries.end = min(queries.begin, panel.begin), max(queries.end, panel.end)


cdef inline void expect_queries(
    Lookahead* ahead, const Problem* p, const Operand* array, const Entry* entry, int64_t key_head,
    int64_t first_row, int64_t rows,
) noexcept nogil:
    """Queue a query block's rows of `array` for prefetching."""
    cdef int64_t head, position = entry.query_start + first_row // p.group
    for head in range(key_head * p.group, (key_head + 1) * p.group):
        expect_rows(ahead, array, entry, head, position, ceil_div(rows, p.group))
