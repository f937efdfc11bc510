# Entries go in waves, each of as many as have room for their partial results.

cdef enum:
    PARTIAL_BYTES = 1 << 20  # held at once for each thread, unless one entry needs more

ctypedef int (*WaveRunner)(Problem* wave) except -1


cdef int run_in_waves(AttentionProblem owner, Problem* wave, WaveRunner run_wave) except -1:
    """`wave` starts with all entries, whose `partial_bytes` are set."""
    cdef Entry* end = wave.entries + wave.count
    cdef Entry* entry
    cdef int64_t i, used, most = 0, total = 0
    for i in range(wave.count):
        most = max(most, wave.entries[i].partial_bytes)
        total += wave.entries[i].partial_bytes
    cdef int64_t capacity = max(most, min(total, <int64_t>PARTIAL_BYTES * thread_count))
    cdef char* partials = <char*>owner.allocate(capacity) if capacity else NULL
    while wave.entries < end:
        entry, used = wave.entries, 0
        while entry < end and used + entry.partial_bytes <= capacity:
            entry.partials = partials + used
            entry, used = entry + 1, used + entry.partial_bytes
        wave.count = entry - wave.entries
        run_wave(wave)
        wave.entries = entry
    return 0


cdef double total_work(const Problem* p) noexcept nogil:
    cdef double work = 0
    cdef int64_t i
    for i in range(p.count):
        work += p.key_heads * head_work(p, &p.entries[i])
    return work
