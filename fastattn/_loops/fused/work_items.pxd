# A work item of the forward pass: one query block against all the keys it sees, or a part of them.
#
# Where threads would be idle, an item takes only a slice of its block's panels. It still walks the
# whole block's keys, so that slicing changes no bit. A set of panels has a bit for each.

from libc.stdint cimport int64_t, uint64_t

from fastattn._loops.fused.keys cimport expect_stored, locate_block, read_block
from fastattn._loops.fused.operands cimport Entry, Operand, row_of
from fastattn._loops.fused.problem cimport Problem
from fastattn._loops.fused.query_blocks cimport (
    BLOCK_ROWS, ROUNDED_BLOCK_ROWS, QueryBlock, describe_rows, expect_queries, form_panels,
    keys_of_rows, panel_rows,
)
from fastattn._loops.fused.tiles cimport ForwardTiles, KeyBlock, Query, kKeyBlock
from fastattn._loops.fused.workspace cimport Workspace, padded_bytes
from fastattn._loops.core.integers cimport ceil_div
from fastattn._loops.core.lookahead cimport Lookahead, expect, forget
from fastattn._loops.core.rows cimport kNative


cdef inline int64_t forward_state_bytes(const Problem* p) noexcept nogil:
    return p.tiles.panel_width * (
        2 * p.itemsize + padded_bytes(p, p.options.dim) + padded_bytes(p, p.options.value_dim)
    )


cdef inline int64_t partial_bytes(const Problem* p) noexcept nogil:
    return padded_bytes(p, 2 + p.options.value_dim)


cdef inline char* partial_of(
    const Problem* p, const Entry* entry, int64_t key_head, int64_t row, int64_t part
) noexcept nogil:
    row += key_head * entry.queries * p.group
    return entry.partials + (row * entry.parts + part) * partial_bytes(p)


cdef struct WorkItem:
    const Entry* entry
    int64_t head
    int64_t first_row
    int64_t rows
    int64_t part
    int64_t slice
    int64_t begin_key
    int64_t end_key


cdef inline int64_t block_rows_of(const Entry* entry) noexcept nogil:
    return ROUNDED_BLOCK_ROWS if entry.is_rounded else BLOCK_ROWS


cdef inline int64_t count_items(const Problem* p, const Entry* entry) noexcept nogil:
    cdef int64_t query_blocks = ceil_div(entry.queries * p.group, block_rows_of(entry))
    return p.key_heads * query_blocks * entry.parts * entry.slices


cdef inline int64_t dealt(int64_t place, int64_t count, int64_t hands) noexcept nogil:
    """Which of `count` cards is at `place`, once dealt to and fro and the hands laid in a row.

    Eight to two hands lie as 0 3 4 7, 1 2 5 6. If the cards fall in value, the hands are level.
    """
    cdef int64_t turns = count // hands
    if place >= turns * hands:
        return place
    cdef int64_t hand = place // turns, turn = place % turns
    return turn * hands + (hands - 1 - hand if turn % 2 else hand)


cdef inline WorkItem find_item(const Problem* p, const Entry* entry, int64_t number) noexcept nogil:
    cdef int64_t rows = entry.queries * p.group, keys
    cdef int64_t query_blocks = ceil_div(rows, block_rows_of(entry))
    cdef WorkItem item
    item.entry = entry
    item.slice, number = number % entry.slices, number // entry.slices
    item.part, number = number % entry.parts, number // entry.parts
    item.head, number = number // query_blocks, number % query_blocks
    if entry.hands > 1:
        number = dealt(number, query_blocks, entry.hands)
    item.first_row = (query_blocks - 1 - number) * block_rows_of(entry)
    item.rows = min(block_rows_of(entry), rows - item.first_row)
    item.begin_key, item.end_key = keys_of_rows(p, entry, item.first_row, item.rows)
    if entry.parts > 1:
        keys = ceil_div(max(item.end_key - item.begin_key, 0), entry.parts * kKeyBlock)
        item.begin_key += item.part * keys * kKeyBlock
        item.end_key = min(item.begin_key + keys * kKeyBlock, item.end_key)
    return item


cdef inline uint64_t panels_of(const WorkItem* item, const QueryBlock* queries) noexcept nogil:
    cdef uint64_t panels = 0
    cdef int64_t n
    for n in range(queries.count):
        panels |= <uint64_t>(n % item.entry.slices == item.slice) << n
    return panels


cdef inline bint is_decoded(const Problem* p, const WorkItem* item) noexcept nogil:
    return item.rows <= p.tiles.decode_width and not p.options.scoring.dropout


cdef inline void expect_block(
    Lookahead* ahead, const Problem* p, const WorkItem* item, int64_t begin, int64_t end
) noexcept nogil:
    """Queue the first block of keys begin..end, and the item's biases for it.

    Decoding is bound by memory, and is slowed by fetching more than half a block ahead. So it
    queues a block's values only when it reaches their keys.
    """
    cdef const Operand* bias = &p.bias
    cdef int64_t queries = ceil_div(item.rows, p.group) if bias.strides[2] else 1, member
    cdef char* first
    expect_stored(ahead, &p.source.k, item.entry, item.head, begin, end)
    if is_decoded(p, item):
        return
    expect_stored(ahead, &p.source.v, item.entry, item.head, begin, end)
    for member in range(0 if bias.dim <= 1 else p.group if bias.strides[1] else 1):
        first = row_of(
            bias, item.entry.index, item.head * p.group + member, item.first_row // p.group
        )
        expect(
            ahead[0], first + begin * bias.itemsize, bias.strides[2], queries,
            min(end - begin, kKeyBlock) * bias.itemsize,
        )


cdef inline void expect_after(
    Lookahead* ahead, const Problem* p, const WorkItem* item, const WorkItem* following
) noexcept nogil:
    """Queue what comes after a work item's last block: its output, and the start of the next."""
    expect_queries(ahead, p, &p.output, item.entry, item.head, item.first_row, item.rows)
    if following:
        item = following
        expect_queries(ahead, p, &p.q, item.entry, item.head, item.first_row, item.rows)
        expect_block(ahead, p, item, item.begin_key, item.end_key)


cdef inline uint64_t attend_item(
    const Problem* p, const WorkItem* item, uint64_t panels, const WorkItem* following,
    bint skip_hidden, const Workspace* space,
) noexcept nogil:
    """Attend a set of the query block's panels, and return those whose output is not finite."""
    cdef QueryBlock* queries = space.queries
    cdef const ForwardTiles* tiles = &p.tiles.decode if is_decoded(p, item) else &p.tiles.panel
    cdef bint rounds = item.entry.is_rounded and not is_decoded(p, item)
    if rounds:
        tiles = p.integer_tiles
    cdef Lookahead ahead
    cdef KeyBlock block
    cdef int64_t n, stop
    for n in range(queries.count):
        if panels >> n & 1:
            queries.panels[n].is_fresh = True
            tiles.start(p.options, queries.panels[n])
    cdef int64_t begin = max(item.begin_key, queries.begin), end = min(item.end_key, queries.end)
    while begin < end:
        forget(ahead)
        stop = min(begin + kKeyBlock, end)
        if is_decoded(p, item):
            block = locate_block(&p.source, item.entry, item.head, begin, stop, space.row_table)
            expect_stored(&ahead, &p.source.v, item.entry, item.head, begin, stop)
        else:
            block = read_block(
                &p.source, item.entry, item.head, begin, stop, queries.count > 1 and not rounds,
                space.staging,
            )
        if rounds:
            block = tiles.round(p.options, block, space.spare_block)
        begin = stop
        if begin < end:
            expect_block(&ahead, p, item, begin, end)
        else:
            expect_after(&ahead, p, item, following)
        for n in range(queries.count):
            if panels >> n & 1:
                tiles.attend(
                    p.options, queries.panels[n], block, skip_hidden, ahead, space.for_tiles
                )
    for n in range(queries.count):
        if panels >> n & 1 and tiles.finish(p.options, queries.panels[n], item.entry.parts > 1):
            panels ^= <uint64_t>1 << n
    return panels


cdef inline bint is_single_block(
    const Problem* p, const WorkItem* item, const QueryBlock* queries
) noexcept nogil:
    """Whether the single-block tile can take an item. With wider values it would gain nothing."""
    cdef int64_t lanes = p.tiles.panel_width // 2
    return (
        0 < queries.end - queries.begin <= kKeyBlock and item.entry.parts == 1
        and not is_decoded(p, item) and not item.entry.is_rounded
        and p.options.output_storage == kNative
        and p.options.value_dim <= 4 * lanes and p.options.value_dim & (lanes - 1) == 0
    )


cdef inline uint64_t attend_single_block(
    const Problem* p, const WorkItem* item, uint64_t panels, const WorkItem* following,
    const Workspace* space,
) noexcept nogil:
    cdef QueryBlock* queries = space.queries
    cdef Lookahead ahead
    cdef int64_t n
    cdef KeyBlock block = read_block(
        &p.source, item.entry, item.head, queries.begin, queries.end, queries.count > 1,
        space.staging,
    )
    forget(ahead)
    expect_after(&ahead, p, item, following)
    for n in range(queries.count):
        if panels >> n & 1 and p.tiles.attend_single_block(
            p.options, queries.panels[n], block, ahead, space.for_tiles
        ):
            panels ^= <uint64_t>1 << n
    return panels


cdef inline void repair_item(
    const Problem* p, const WorkItem* item, uint64_t panels, const Workspace* space
) noexcept nogil:
    """Recompute the panels whose output was not finite, in case that was avoidable.

    First skip hidden keys, whose values may be NaN. Then scale the weights down, in case a sum
    overflowed before it was divided by the total.
    """
    panels = attend_item(p, item, panels, NULL, True, space)
    if not panels:
        return
    cdef Problem shrunk = p[0]
    while shrunk.options.headroom * item.entry.keys > 0.5:
        shrunk.options.headroom /= 2
    attend_item(&shrunk, item, panels, NULL, True, space)


cdef inline void form_item(
    const Problem* p, const WorkItem* item, const Workspace* space
) noexcept nogil:
    cdef Query* queries = space.queries.rows
    cdef int64_t i
    describe_rows(p, item.entry, item.head, item.first_row, item.rows, queries)
    for i in range(item.rows if item.entry.parts > 1 else 0):
        queries[i].lse = partial_of(p, item.entry, item.head, item.first_row + i, item.part)
        queries[i].output = queries[i].lse + 2 * p.itemsize
        if item.part:
            queries[i].sink = NULL  # only part 0 adds the sink to its total
    form_panels(
        space.queries, item.rows, panel_rows(p, item.entry), space.states, forward_state_bytes(p)
    )
