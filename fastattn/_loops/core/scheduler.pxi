# Running an operator: on which threads, with what scratch memory, and for how long at a time.

import numpy

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.exc cimport PyErr_CheckSignals
from cpython.pythread cimport (
    NOWAIT_LOCK, WAIT_LOCK, PyThread_acquire_lock, PyThread_allocate_lock, PyThread_release_lock,
    PyThread_type_lock,
)
from libc.stdint cimport int64_t
from libc.stdlib cimport free, malloc

from fastattn._loops.core.integers cimport aligned
from fastattn._loops.core.rows cimport kAlignment
from fastattn._loops.core.stalls cimport Account, new_account, settle
from fastattn._loops.core.tasks cimport LONG_WORK, Task
from fastattn._loops.core.team cimport (
    Team, deal_tasks, work_alone, work_together, work_with_new_threads,
)
from fastattn._loops.core.threads cimport (
    dismiss_workers, is_main_thread, kHasOpenmp, openmp_came_first, openmp_threads, start_stopwatch,
    thread_count, time_on_core, wall_time,
)


cdef enum:
    # What a region costs, as work: a fixed part, and a part for each thread that must join it.
    REGION_WORK = 10_000
    MEMBER_WORK = 1_250
    WAKING = 4  # how many times more it costs if the workers are asleep
    AWAKE = 100_000  # nanoseconds after a region for which they are taken to be spinning still
    NEW_THREAD_WORK = 300_000  # the least work, per thread, that is worth starting threads for
    SLICE = 100_000_000  # nanoseconds of work between checks for signals
    PREFETCH_GAP = 128  # bytes between threads' memory, since CPUs fetch lines in pairs

cdef PyThread_type_lock team_lock = PyThread_allocate_lock()
# Changed only while team_lock is held, except that set_num_threads replaces it with a new one.
cdef Account account = new_account()
cdef bint pool_is_stale = False  # OpenMP may believe in workers that a fork has left behind
# These two, like thread_count, are single words that any thread may write at any time. Each read is
# only a hint: no result and no size of memory depends on two reads being equal.
cdef int64_t awake_until = 0
cdef int latest_team_size = 1
cdef list task_log = None  # of time_tasks, during which no other thread may call
cdef int64_t logged_time, lap_start


cdef void run_slice(Team* team, bint is_long) noexcept nogil:
    """Run tasks for one slice: with the team, or alone if the team is in use or is resting."""
    global latest_team_size
    cdef int64_t start = wall_time() if is_long or team.threads > 1 else 0, end
    team.deadline, team.busy = start + SLICE if is_long else 0, 0
    if (
        team.threads == 1 or start < account.rest_end
        or not PyThread_acquire_lock(team_lock, NOWAIT_LOCK)
    ):
        latest_team_size = 1
        work_alone(team)
        return
    latest_team_size = team.threads
    if pool_is_stale:
        work_with_new_threads(team)
    else:
        work_together(team)
    end = wall_time()
    settle(&account, end, team.busy - (end - start), team.threads)
    PyThread_release_lock(team_lock)


cdef struct TimedJob:
    Task do
    const void* job
    int64_t* times  # when the first task began, and then when each one ended


cdef int64_t lap() noexcept nogil:
    """The time that the logged call has taken so far, less any long wait for a core."""
    global logged_time, lap_start
    logged_time += time_on_core(lap_start)
    lap_start = start_stopwatch()
    return logged_time


cdef void timed_task(const void* given, int64_t task, char* scratch) noexcept nogil:
    cdef const TimedJob* timed = <const TimedJob*>given
    if task == 0:
        timed.times[0] = lap()
    timed.do(timed.job, task, scratch)
    timed.times[task + 1] = lap()


cdef bytes log_tasks(Team* team, TimedJob* timed):
    """Note the team's size, and have the caller do its tasks alone, in order, against the clock."""
    times = PyBytes_FromStringAndSize(NULL, (team.tasks + 1) * sizeof(int64_t))
    task_log.append((team.threads, times))
    timed[0] = TimedJob(team.do, team.job, <int64_t*>PyBytes_AS_STRING(times))
    timed.times[0] = logged_time  # in case there are no tasks
    team.do, team.job, team.threads = timed_task, timed, 1
    return times


cdef bint repays_team(int64_t tasks, double work, bint is_awake) noexcept:
    """Whether the work that the others take from the caller exceeds the cost of the region."""
    if pool_is_stale:
        return tasks > 1 and work >= <double>NEW_THREAD_WORK * thread_count
    cdef double cost = (REGION_WORK + MEMBER_WORK * thread_count) * (1 if is_awake else WAKING)
    return tasks > 1 and work - work / min(tasks, thread_count) >= cost


cdef int run(Task do, const void* job, int64_t tasks, double work, int64_t scratch_bytes) except -1:
    """Do every task, without the GIL, giving each thread aligned scratch of its own.

    A call uses all threads or just one, since libgomp restarts its workers when their number
    changes. Signal handlers run between slices, outside the parallel region and the lock, so they
    may raise, call or fork.
    """
    global awake_until
    cdef Team team
    cdef TimedJob timed
    # Only a large run prolongs `awake_until`, so that small ones cannot keep waking workers that
    # have been told never to spin.
    cdef bint has_team = kHasOpenmp and thread_count > 1
    cdef bint is_large = has_team and repays_team(tasks, work, False)
    cdef bint is_shared = is_large or (
        has_team and repays_team(tasks, work, True) and wall_time() < awake_until
    )
    team.do, team.job, team.tasks = do, job, tasks
    team.pitch = kAlignment + aligned(scratch_bytes + PREFETCH_GAP)
    team.threads = thread_count if is_shared else 1
    if task_log is not None:
        _times = log_tasks(&team, &timed)  # held to the end
    cdef int64_t size = team.threads * team.pitch
    cdef char* memory = <char*>malloc(size + kAlignment)
    if not memory:
        raise MemoryError(f"cannot allocate {size} bytes of scratch memory")
    team.memory = memory + (-<size_t>memory) % kAlignment
    deal_tasks(&team)
    try:
        while team.done < tasks:
            with nogil:
                run_slice(&team, work >= LONG_WORK)
                while team.done < tasks and not is_main_thread():
                    run_slice(&team, True)
            PyErr_CheckSignals()
    finally:
        free(memory)
    if is_large:
        awake_until = wall_time() + AWAKE
    return 0


def set_num_threads(int count):
    global thread_count, account
    thread_count, account = count, new_account()


def get_num_threads():
    return thread_count


def usable_threads():
    """The smaller of OpenMP's core count and its thread limit, or 0 without OpenMP."""
    return openmp_threads()


def last_team_size():
    return latest_team_size


def time_tasks(call):
    """Make a call on one thread, but cut up as for all, and return a (threads, times) for each run.

    `threads` would have shared it. `times` are when its first task began and when each one ended,
    in nanoseconds from the start of the call. A last run, with no tasks, marks the call's end.
    """
    global task_log, logged_time, lap_start
    task_log = log = []
    logged_time, lap_start = 0, start_stopwatch()
    try:
        call()
        lap()
    finally:
        task_log = None
    runs = [(threads, numpy.frombuffer(times, numpy.int64)) for threads, times in log]
    return [*runs, (1, numpy.array([logged_time]))]


def count_tasks(call):
    """For tests: the number of tasks in each of a call's runs."""
    runs = time_tasks(call)
    return [len(times) - 1 for _, times in runs[:len(runs) - 1]]


def rests_after(gains, int64_t threads):
    """For tests: how long a new team rests after each of some regions."""
    cdef Account account = new_account()
    rests = []
    for gain in gains:
        account.rest_end = 0
        settle(&account, 0, gain, threads)
        rests.append(account.rest_end)
    return rests


def has_openmp():
    return kHasOpenmp


def before_fork():
    """Wait for the team and end its workers. A child has none, and would wait for them for ever."""
    with nogil:
        PyThread_acquire_lock(team_lock, WAIT_LOCK)
        if not pool_is_stale:
            dismiss_workers()


def after_fork_in_parent():
    PyThread_release_lock(team_lock)


def after_fork_in_child():
    global account
    account = new_account()
    PyThread_release_lock(team_lock)


def after_unseen_fork():
    """The process was forked before the import, so `before_fork` did not run."""
    global pool_is_stale
    pool_is_stale = openmp_came_first()
