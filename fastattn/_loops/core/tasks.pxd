# What an operator gives the scheduler.
#
# An operator is a job (a struct of its operands) and a function that does one numbered task of it.
# Tasks write disjoint memory, and no result depends on which thread ran which.

from libc.stdint cimport int64_t

from fastattn._loops.core.integers cimport ceil_div
from fastattn._loops.core.threads cimport thread_count


ctypedef void (*Task)(const void* job, int64_t task, char* scratch) noexcept nogil

# Work is counted in elements streamed, about 0.3 ns each.
cdef enum:
    PARALLEL_WORK = 20_000_000  # enough to be shared by a team of any size
    LONG_WORK = 50_000_000  # the most that a task should be, since a signal waits for it
    TASKS_PER_THREAD = 8  # enough for the threads to finish at about the same time
    MANY_TASKS = 64  # a fixed target, for operators whose rounding depends on how they are cut


cdef inline int64_t tasks_wanted(double work) noexcept nogil:
    """How many tasks to make, for an operator whose result does not depend on how it is cut."""
    cdef int64_t level = thread_count * TASKS_PER_THREAD if thread_count > 1 else 1
    return max(level, <int64_t>(work / LONG_WORK))


cdef inline int64_t level_slices(
    int64_t pieces, int64_t fewest, int64_t most, double overhead
) noexcept nogil:
    """Into how many slices to cut each of some equal pieces, so that the team finishes soonest.

    18 pieces take 16 threads as long as 32 would. Each slice adds `overhead`, a share of a piece.
    """
    cdef int64_t threads = thread_count, best = fewest, slices
    cdef double soonest = 0, time
    for slices in range(fewest, min(most + 1, fewest + threads)):
        time = ceil_div(pieces * slices, threads) * (1.0 / slices + overhead)
        if slices == fewest or time < soonest:
            best, soonest = slices, time
    return best
