# The only parallel region: a team of threads working through one job's tasks.
#
# Each thread owns a range of the tasks, so that it streams through memory and can prefetch from one
# task into the next. When that is done it helps with the others' ranges.

from cython.parallel cimport parallel, prange, threadid
from libc.stdint cimport int64_t, uint64_t

from fastattn._loops.core.rows cimport kAlignment
from fastattn._loops.core.tasks cimport Task
from fastattn._loops.core.threads cimport (
    claim, count_up, kTileFloatMode, kUsesPool, spin_wait, start_stopwatch, swap_float_mode,
    time_on_core, wall_time, work_in_pool,
)


cdef struct Team:
    Task do
    const void* job
    int64_t tasks
    int64_t threads
    char* memory  # for each thread, a cache line that holds its next task's number, then scratch
    int64_t pitch
    int64_t deadline  # the time after which no task starts, or 0 for no limit
    int64_t done
    int64_t busy  # nanoseconds that the threads spent on tasks


cdef inline int64_t range_start(const Team* team, int64_t owner) noexcept nogil:
    return owner * team.tasks // team.threads


cdef inline int64_t* next_task(const Team* team, int64_t owner) noexcept nogil:
    return <int64_t*>(team.memory + owner * team.pitch)


cdef inline void deal_tasks(Team* team) noexcept nogil:
    cdef int64_t owner
    team.done = 0
    for owner in range(team.threads):
        next_task(team, owner)[0] = range_start(team, owner)


cdef inline int64_t take_tasks(const Team* team, int64_t thread) noexcept nogil:
    """Do tasks until none is left or time is up, and return how many."""
    cdef char* scratch = team.memory + thread * team.pitch + kAlignment
    cdef int64_t turn, owner, task, end, done = 0
    for turn in range(team.threads):
        owner = (thread + turn) % team.threads
        end = range_start(team, owner + 1)
        while claim(next_task(team, owner), end, &task):
            team.do(team.job, task, scratch)
            done += 1
            if team.deadline and wall_time() > team.deadline:
                return done
    return done


cdef inline void work_alone(Team* team) noexcept nogil:
    cdef uint64_t mode = swap_float_mode(kTileFloatMode)
    team.done += take_tasks(team, 0)
    swap_float_mode(mode)


cdef inline void work_as_member(Team* team, int64_t thread) noexcept nogil:
    cdef uint64_t mode = swap_float_mode(kTileFloatMode)
    cdef int64_t start = start_stopwatch(), done = take_tasks(team, thread)
    swap_float_mode(mode)
    count_up(&team.busy, time_on_core(start))
    # Once a process has more OpenMP threads than cores, as it does when several Python threads have
    # called, libgomp sleeps at every barrier. Spinning here lets the team arrive together.
    count_up(&team.done, done)
    spin_wait(&team.done, team.tasks)


cdef inline void work_as_guest(void* team, int64_t thread) noexcept nogil:
    work_as_member(<Team*>team, thread)


cdef inline void work_together(Team* team) noexcept nogil:
    cdef int threads = team.threads, thread
    if kUsesPool:
        work_in_pool(work_as_guest, team, threads)
        return
    if team.deadline:
        for thread in prange(threads, num_threads=threads, schedule="static"):
            work_as_member(team, thread)
        return
    # prange has a barrier on entry, which keeps the caller idle until the last worker has woken.
    # Even with the workers spinning, that costs a 70 us linear layer 3.2%.
    with parallel(num_threads=threads):
        work_as_member(team, threadid())


cdef inline void work_with_new_threads(Team* team) noexcept nogil:
    """libgomp starts threads afresh for a nested region, and never looks at its pool."""
    with parallel(num_threads=1):
        work_together(team)
