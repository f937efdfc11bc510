# The one place where threads start and scratch memory is found.
#
# An operator is a job (a struct of its operands) and a function that does one numbered task of it.
# Tasks write disjoint memory, and no result depends on which thread ran which.

from cpython.pythread cimport (
    NOWAIT_LOCK,
    WAIT_LOCK,
    PyThread_acquire_lock,
    PyThread_allocate_lock,
    PyThread_release_lock,
    PyThread_type_lock,
)
from cython.parallel cimport parallel, threadid
from libc.stdlib cimport free, malloc


cdef extern from "platform.h" nogil:
    int thread_count "fastattn_thread_count"

cdef extern from "platform.h" namespace "fastattn" nogil:
    const bint kHasOpenmp
    const uint64_t kTileFloatMode
    uint64_t swap_float_mode(uint64_t mode)
    int64_t count_up(int64_t* counter, int64_t amount)
    void linger(const int64_t* counter, int64_t goal)
    void dismiss_workers()

ctypedef void (*Task)(const void* job, int64_t task, char* scratch) noexcept nogil

# Work is counted in elements streamed, about 0.3 ns each. Less than this is done before a sleeping
# worker would have woken.
cdef double PARALLEL_WORK = 100_000

cdef PyThread_type_lock team_lock = PyThread_allocate_lock()
cdef int latest_team_size = 1


cdef inline int64_t ceil_div(int64_t a, int64_t b) noexcept nogil:
    return (a + b - 1) // b


cdef inline int64_t aligned(int64_t size) noexcept nogil:
    return ceil_div(size, kAlignment) * kAlignment


cdef void run_alone(Task do, const void* job, int64_t tasks, char* scratch) noexcept nogil:
    cdef int64_t task
    cdef uint64_t mode = swap_float_mode(kTileFloatMode)
    for task in range(tasks):
        do(job, task, scratch)
    swap_float_mode(mode)


# Each thread owns a range of the tasks, so that it streams through memory and can prefetch from one
# task into the next. When that is done it helps with the others' ranges.
cdef struct Team:
    Task do
    const void* job
    int64_t tasks
    int64_t done
    int64_t threads
    char* memory  # for each thread, a cache line for its range's next task, and then its scratch
    int64_t pitch


cdef inline int64_t range_start(const Team* team, int64_t owner) noexcept nogil:
    return owner * team.tasks // team.threads


cdef inline int64_t* next_task(const Team* team, int64_t owner) noexcept nogil:
    return <int64_t*>(team.memory + owner * team.pitch)


cdef void take_tasks(Team* team, int64_t thread) noexcept nogil:
    cdef char* scratch = team.memory + thread * team.pitch + kAlignment
    cdef int64_t turn, owner, task, end, done = 0
    cdef uint64_t mode = swap_float_mode(kTileFloatMode)
    for turn in range(team.threads):
        owner = (thread + turn) % team.threads
        task, end = count_up(next_task(team, owner), 1), range_start(team, owner + 1)
        while task < end:
            team.do(team.job, task, scratch)
            task, done = count_up(next_task(team, owner), 1), done + 1
    swap_float_mode(mode)
    # Once a process has more OpenMP threads than cores, as it does when several Python threads have
    # called, libgomp sleeps at every barrier. Lingering lets the team arrive together.
    count_up(&team.done, done)
    linger(&team.done, team.tasks)


cdef void run_on_team(
    Task do, const void* job, int64_t tasks, char* memory, int64_t pitch, int threads
) noexcept nogil:
    cdef Team team
    cdef int64_t owner
    team.do, team.job, team.tasks, team.done = do, job, tasks, 0
    team.threads, team.memory, team.pitch = threads, memory, pitch
    for owner in range(threads):
        next_task(&team, owner)[0] = range_start(&team, owner)
    # Not prange, whose barrier on entry would keep the caller idle until the last worker had woken.
    with parallel(num_threads=threads):
        take_tasks(&team, threadid())


cdef int run(Task do, const void* job, int64_t tasks, double work, int64_t scratch_bytes) except -1:
    """Do every task, without the GIL, giving each thread aligned scratch of its own.

    The team is whole or unused, since libgomp respawns its workers when the size changes. A call
    that finds the team busy runs alone.
    """
    global latest_team_size
    cdef int threads = thread_count
    cdef int64_t pitch = kAlignment + aligned(scratch_bytes)
    cdef char* memory = NULL
    cdef char* scratch
    if not (
        kHasOpenmp and threads > 1 and tasks > 1 and work >= PARALLEL_WORK
        and PyThread_acquire_lock(team_lock, NOWAIT_LOCK)
    ):
        threads = 1
    latest_team_size = threads
    with nogil:
        memory = <char*>malloc(threads * pitch + kAlignment)
        scratch = memory + (-<size_t>memory) % kAlignment
        if memory and threads > 1:
            run_on_team(do, job, tasks, scratch, pitch, threads)
        elif memory:
            run_alone(do, job, tasks, scratch)
        if threads > 1:
            PyThread_release_lock(team_lock)
    if not memory:
        raise MemoryError(f"cannot allocate {threads * pitch} bytes of scratch memory")
    free(memory)
    return 0


def set_num_threads(int count):
    global thread_count
    thread_count = count


def get_num_threads():
    return thread_count


def last_team_size():
    return latest_team_size


def has_openmp():
    return kHasOpenmp


def before_fork():
    """Wait for the team and end its workers: a child would wait for ever on their absence."""
    with nogil:
        PyThread_acquire_lock(team_lock, WAIT_LOCK)
        dismiss_workers()


def after_fork():
    PyThread_release_lock(team_lock)
