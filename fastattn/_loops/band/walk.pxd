# How a band is cut into tasks, and a task into patches.
#
# A task walks a stretch of one chain, with as many heads as keep its window of taps in cache.

from libc.stdint cimport int64_t

from fastattn._loops.band.lookahead cimport expect_patch
from fastattn._loops.band.problem cimport BOTH, INPUTS, Band, Place, Step, Times, packed_entry
from fastattn._loops.band.tiles cimport Patch, kBandSteps
from fastattn._loops.core.integers cimport ceil_div
from fastattn._loops.core.lookahead cimport Lookahead, fetch_rest, forget
from fastattn._loops.core.tasks cimport LONG_WORK, tasks_wanted
from fastattn._loops.core.threads cimport thread_count


cdef enum:
    STEPS_PER_TASK = 64  # at most
    WINDOW_BYTES = 256 << 10  # of keys and values, for the heads that walk together
    MOST_HEADS = 32
    FEWEST_CHAINS = 4  # for each thread, if tasks are whole chains


cdef inline void band_task(const void* job, int64_t task, char* scratch) noexcept nogil:
    cdef const Band* band = <const Band*>job
    cdef int64_t blocks = ceil_div(band.heads, band.head_block)
    cdef Lookahead ahead
    cdef Place at, following
    at.head = task % blocks * band.head_block
    task //= blocks
    at.entry = task % band.entries
    task //= band.entries
    at.time = task % band.chains + task // band.chains * band.stretch * band.dilation
    at.inputs = band.offsets[at.entry + 1] - band.offsets[at.entry] if band.offsets else band.inputs
    at.outputs = band.outputs - (band.inputs - at.inputs)
    at.stream = &band.streams[at.entry] if band.streams else NULL
    if at.stream:
        at.inputs, at.outputs = at.stream.seen + at.stream.count, at.stream.outputs

    cdef int64_t end = at.inputs if band.times & INPUTS else at.outputs
    cdef int64_t left = min(ceil_div(end - at.time, band.dilation), band.stretch)
    if left <= 0:
        return
    cdef Band moved
    if band.packed_outputs:
        moved = packed_entry(band, at.entry)
        band = &moved
    at.patch = Patch(
        min(left, kBandSteps), min(band.head_block, band.heads - at.head), band.taps, &ahead
    )
    forget(ahead)
    expect_patch(band, &at, True)
    following = at
    while left:
        fetch_rest(ahead)
        forget(ahead)
        left -= at.patch.steps
        if left:
            following.time += kBandSteps * band.dilation
            following.patch.steps = min(left, kBandSteps)
            expect_patch(band, &following, False)
        band.step(band, &at, scratch)
        at = following


cdef inline bint has_input_columns(const Band* band) noexcept:
    """Whether dk or dv has columns. An array with none may have too many rows to walk through."""
    return band.key_grad.dim or band.value_grad.dim


cdef inline int64_t row_width(const Band* band) noexcept:
    return max(band.keys.dim + band.values.dim, band.output.dim) + 1


cdef inline double step_work(const Band* band) noexcept:
    return 0.25 * band.heads * band.taps * (row_width(band) + 16)


cdef inline int64_t plan_walk(Band* band, Step step, Times whose) noexcept:
    """Cut the band, and return the number of tasks."""
    cdef int64_t times = band.inputs if whose & INPUTS else band.outputs
    if not (times and band.entries and band.heads):
        return 0
    if whose == INPUTS and not has_input_columns(band):
        return 0
    cdef int64_t fitting = WINDOW_BYTES // (row_width(band) * band.itemsize) // band.taps
    cdef int64_t blocks = ceil_div(band.heads, min(max(fitting, 1), MOST_HEADS))
    cdef int64_t steps = ceil_div(times, band.dilation)
    band.step, band.times = step, whose
    band.head_block = ceil_div(band.heads, blocks)
    band.chains = min(band.dilation, times)
    band.work = step_work(band) * (band.output.shape[0] if band.streams else times * band.entries)
    if band.packed_outputs:
        band.work = step_work(band) * band.offsets[band.entries]
    cdef int64_t walks = band.chains * band.entries * ceil_div(band.heads, band.head_block)
    cdef int64_t patches = ceil_div(steps * walks, kBandSteps * tasks_wanted(band.work))
    band.stretch = steps if whose == BOTH else min(patches * kBandSteps, STEPS_PER_TASK)
    return ceil_div(steps, band.stretch) * walks


cdef inline bint walks_back_once(const Band* band) noexcept:
    """Whether the backward pass can take each chain in one task, and so read its rows just once.

    The chains must be short, numerous enough for the threads, and independent. They are independent
    when no tap falls beyond the input's edges.
    """
    if band.inputs == band.outputs or not has_input_columns(band):
        return False
    if step_work(band) * band.inputs / band.dilation > LONG_WORK:
        return False
    cdef int64_t chains = min(band.dilation, band.outputs) * band.entries
    return thread_count == 1 or chains >= FEWEST_CHAINS * thread_count
