# The arithmetic limit that benchmarks compare with.

cdef void burst_task(const void* rounds, int64_t task, char* scratch) noexcept nogil:
    target.fma_burst((<const int64_t*>rounds)[0])


def fma_burst(int64_t rounds):
    """Keep every thread's multiply-add units full, and return the flops done."""
    run(burst_task, &rounds, thread_count, PARALLEL_WORK, 0)
    return target.fma_burst(1) * rounds * thread_count
