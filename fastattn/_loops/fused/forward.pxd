# The forward pass of fused attention.
#
# A task is a few work items. A head's last queries come first, so that under a causal mask its
# smallest items are left for the end. If threads share a head, each gets large and small ones. An
# entry with few query blocks and many keys is cut along the keys too, into parts that are then
# merged. Parts change the rounding, so they follow from the entry's shape alone.

from libc.stdint cimport int64_t, uint64_t

from fastattn._loops.fused.operands cimport Entry
from fastattn._loops.fused.problem cimport Problem, find_entry, head_work
from fastattn._loops.fused.query_blocks cimport keys_of_rows, move_to_next_head
from fastattn._loops.fused.visibility cimport keys_in_window
from fastattn._loops.fused.work_items cimport (
    WorkItem, attend_item, attend_single_block, block_rows_of, count_items, find_item, form_item,
    is_single_block, panels_of, partial_bytes, repair_item,
)
from fastattn._loops.fused.workspace cimport Workspace, workspace
from fastattn._loops.core.integers cimport ceil_div
from fastattn._loops.core.tasks cimport MANY_TASKS, level_slices
from fastattn._loops.core.threads cimport thread_count


cdef enum:
    # An entry with at most this many rows is bound by memory, so merging its parts costs it little.
    FEW_ROWS = 32
    PART_KEYS = 512  # the fewest keys in a part; twice this above FEW_ROWS rows
    TASK_WORK = 600_000  # enough that a task can prefetch most of its work items
    SLICE_WORK = 50_000  # the least in a slice


cdef inline bint find_first_item(const Problem* p, int64_t task, WorkItem* item) noexcept nogil:
    """Set `item` to a task's first work item. Return False if there is no such task."""
    cdef const Entry* entry = find_entry(p, &task)
    if task < entry.tasks:
        item[0] = find_item(p, entry, task * entry.items_per_task)
    return task < entry.tasks


cdef inline void forward_task(const void* job, int64_t task, char* scratch) noexcept nogil:
    cdef const Problem* p = <const Problem*>job
    cdef int64_t following_task = task + 1  # which this thread is likely to take
    cdef const Entry* entry = find_entry(p, &task)
    cdef Workspace space = workspace(p, scratch)
    cdef int64_t first = task * entry.items_per_task, number
    cdef int64_t end = min(first + entry.items_per_task, count_items(p, entry))
    # With an item for each head and one mask for all, items differ only in their addresses.
    cdef bint heads_match = count_items(p, entry) == p.key_heads and p.visibility.mask.shape[1] <= 1
    cdef uint64_t panels = 0, spoilt
    cdef WorkItem item, following = find_item(p, entry, first)
    cdef const WorkItem* upcoming = &following
    for number in range(first, end):
        item = following
        if number + 1 < end:
            following = find_item(p, entry, number + 1)
        elif not find_first_item(p, following_task, &following):
            upcoming = NULL
        if heads_match and number > first:
            move_to_next_head(p, space.queries.rows, item.rows)
        else:
            form_item(p, &item, &space)
            panels = panels_of(&item, space.queries)
        if not panels:
            continue
        if is_single_block(p, &item, space.queries):
            spoilt = attend_single_block(p, &item, panels, upcoming, &space)
        else:
            spoilt = attend_item(p, &item, panels, upcoming, False, &space)
        if spoilt:
            repair_item(p, &item, spoilt, &space)


cdef inline int64_t count_slices(
    const Problem* p, const Entry* entry, int64_t items
) noexcept nogil:
    """As if all entries were like this one. Each slice reads the keys, and rounds them, again."""
    cdef int64_t panels = min(entry.queries * p.group, block_rows_of(entry)) // p.tiles.panel_width
    if panels < 2:
        return 1
    cdef double item_work = p.key_heads * head_work(p, entry) / items
    cdef int64_t most = <int64_t>min(item_work / SLICE_WORK, panels)
    cdef int64_t slices = level_slices(p.count * items, 1, most, 0.2 if entry.is_rounded else 0.05)
    while panels % slices:
        slices -= 1
    return slices


cdef inline void plan_forward(const Problem* p, Entry* entry, double task_work) noexcept nogil:
    cdef int64_t rows = entry.queries * p.group, begin, end
    begin, end = keys_of_rows(p, entry, 0, rows)
    cdef int64_t keys = min(end - begin, keys_in_window(entry))
    entry.is_rounded = p.integer_tiles and p.integer_tiles.repays_rounding(p.options, rows, keys)
    cdef int64_t query_blocks = p.key_heads * ceil_div(rows, block_rows_of(entry))
    entry.parts = keys // (PART_KEYS if rows <= FEW_ROWS else 2 * PART_KEYS)
    entry.parts = max(min(entry.parts, ceil_div(MANY_TASKS, query_blocks or 1)), 1)
    entry.slices = count_slices(p, entry, query_blocks * entry.parts)
    entry.hands = ceil_div(thread_count, p.count * p.key_heads)
    cdef int64_t items = count_items(p, entry)
    entry.tasks = <int64_t>min(p.key_heads * head_work(p, entry) / task_work + 1, items)
    entry.items_per_task = items // (entry.tasks or 1) or 1
    entry.tasks = ceil_div(items, entry.items_per_task)
    entry.partial_bytes = 0
    if entry.parts > 1:
        entry.partial_bytes = p.key_heads * rows * entry.parts * partial_bytes(p)
