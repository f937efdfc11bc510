# What every pass of fused attention shares, and how its tasks are numbered.

from libc.stdint cimport int64_t

from fastattn._loops.fused.keys cimport KeySource
from fastattn._loops.fused.operands cimport Entry, Operand
from fastattn._loops.fused.tiles cimport AttentionOptions, AttentionTiles, ForwardTiles
from fastattn._loops.fused.visibility cimport Visibility, keys_in_window
from fastattn._loops.core.integers cimport first_at_least


cdef struct Problem:
    const AttentionTiles* tiles
    const ForwardTiles* integer_tiles  # null unless the call permits rounding, and that is faster
    AttentionOptions options
    int64_t itemsize
    int64_t key_heads
    int64_t group
    Operand q
    Operand bias
    Operand tables
    Operand relative_keys  # by head and distance
    Operand relative_queries
    Operand slopes  # by entry number
    Operand sinks
    Operand output
    Operand lse
    KeySource source
    Visibility visibility

    Entry* entries
    int64_t count
    int64_t* first_tasks  # the number of each entry's first task, in rising order


cdef inline const Entry* find_entry(const Problem* p, int64_t* task) noexcept nogil:
    """The entry that owns a task. `task` is changed to count from that entry's first task."""
    cdef int64_t i = first_at_least(p.first_tasks, p.count, task[0] + 1) - 1
    task[0] -= p.first_tasks[i]
    return &p.entries[i]


cdef inline int64_t number_tasks(Problem* p) noexcept nogil:
    cdef int64_t i, tasks = 0
    for i in range(p.count):
        p.first_tasks[i] = tasks
        tasks += p.entries[i].tasks
    return tasks


cdef inline int64_t relative_terms(const Problem* p) noexcept nogil:
    return (p.relative_keys.data != NULL) + (p.relative_queries.data != NULL)


cdef inline double head_work(const Problem* p, const Entry* entry) noexcept nogil:
    """The forward work of one key head, in the scheduler's units."""
    cdef double pairs = (entry.queries * p.group + 8.0) * (keys_in_window(entry) + 8.0)
    return pairs * (p.options.dim * (1 + relative_terms(p)) + p.options.value_dim + 16) / 12


cdef inline double total_work(const Problem* p) noexcept nogil:
    cdef double work = 0
    cdef int64_t i
    for i in range(p.count):
        work += p.key_heads * head_work(p, &p.entries[i])
    return work
