# The forward pass of fused attention.
#
# A task is a few work items. A head's last queries come first, so that under a causal mask its
# smallest items are left for the end. An entry with few query blocks and many keys is cut along the
# keys too, into parts that are then merged. The cuts follow from the entry's shape alone.

from libc.stdint cimport int64_t

from fastattn._loops.attention.operands cimport Entry
from fastattn._loops.attention.problem cimport Problem, find_entry, head_work
from fastattn._loops.attention.query_blocks cimport keys_of_rows, move_to_next_head
from fastattn._loops.attention.visibility cimport keys_in_window
from fastattn._loops.attention.work_items cimport (
    WorkItem, attend_item, attend_single_block, block_rows_of, count_items, find_item, form_item,
    is_single_block, partial_bytes, repair_item,
)
from fastattn._loops.attention.workspace cimport Workspace, workspace
from fastattn._loops.core.integers cimport ceil_div
from fastattn._loops.core.tasks cimport MANY_TASKS


cdef enum:
    # An entry with at most this many rows is bound by memory, so merging its parts costs it little.
    FEW_ROWS = 32
    PART_KEYS = 512  # the fewest keys in a part; twice this above FEW_ROWS rows
    TASK_WORK = 600_000  # enough that a task can prefetch most of its work items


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
    cdef bint finite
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
        if is_single_block(p, &item, space.queries):
            finite = attend_single_block(p, &item, upcoming, &space)
        else:
            finite = attend_item(p, &item, upcoming, False, &space)
        if not finite:
            repair_item(p, &item, &space)


cdef inline void plan_forward(const Problem* p, Entry* entry, double task_work) noexcept nogil:
    cdef int64_t rows = entry.queries * p.group, begin, end
    begin, end = keys_of_rows(p, entry, 0, rows)
    cdef int64_t keys = min(end - begin, keys_in_window(entry))
    entry.is_rounded = p.integer_tiles and p.integer_tiles.repays_rounding(p.options, rows, keys)
    cdef int64_t query_blocks = p.key_heads * ceil_div(rows, block_rows_of(entry))
    entry.parts = keys // (PART_KEYS if rows <= FEW_ROWS else 2 * PART_KEYS)
    entry.parts = max(min(entry.parts, ceil_div(MANY_TASKS, query_blocks or 1)), 1)
    cdef int64_t items = count_items(p, entry)
    entry.tasks = <int64_t>min(p.key_heads * head_work(p, entry) / task_work + 1, items)
    entry.items_per_task = items // (entry.tasks or 1) or 1
    entry.tasks = ceil_div(items, entry.items_per_task)
    entry.partial_bytes = 0
    if entry.parts > 1:
        entry.partial_bytes = p.key_heads * rows * entry.parts * partial_bytes(p)
