# Declarations of csrc/core/threads.h and float_mode.h, where each is described.

from libc.stdint cimport int64_t, uint64_t


cdef extern from "core/threads.h" nogil:
    int thread_count "fastattn_thread_count"

cdef extern from "core/float_mode.h" namespace "fastattn" nogil:
    const uint64_t kTileFloatMode
    uint64_t swap_float_mode(uint64_t mode)

cdef extern from "core/threads.h" namespace "fastattn" nogil:
    const bint kHasOpenmp
    const bint kUsesPool
    const int64_t kStall
    void count_up(int64_t* counter, int64_t amount)
    bint claim(int64_t* counter, int64_t end, int64_t* claimed)
    void spin_wait(const int64_t* counter, int64_t goal)
    bint is_main_thread()
    int64_t wall_time()
    int64_t start_stopwatch()
    int64_t time_on_core(int64_t start)
    void work_in_pool(void (*work)(void*, int64_t) noexcept nogil, void* team, int64_t threads)
    int openmp_threads()
    bint openmp_came_first()
    void dismiss_workers()
