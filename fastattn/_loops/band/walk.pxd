# How a band is cut into walks, and a walk into patches.
#
# A walk is a stretch of one chain, with as many heads as keep its window of taps in cache. A task
# takes a few walks in turn, and prefetches the start of each during the one before.
#
# If a chain's rows are a multiple of 4 KB apart, they compete for one set of the L1 cache. Wide
# rows then need extra reads from L2, especially with 256-bit vectors.

from libc.stdint cimport int64_t

from fastattn._loops.band.lookahead cimport expect_steps
from fastattn._loops.band.problem cimport BOTH, INPUTS, Band, Place, Step, Times, packed_entry
from fastattn._loops.band.tiles cimport Patch, kBandHeads, kBandSteps
from fastattn._loops.core.integers cimport ceil_div
from fastattn._loops.core.lookahead cimport Lookahead, fetch_rest, forget
from fastattn._loops.core.tasks cimport LONG_WORK, tasks_wanted
from fastattn._loops.core.threads cimport thread_count


cdef enum:
    STEPS_PER_WALK = 64  # at most
    WALKS_PER_TASK = 16  # at most
    WINDOW_BYTES = 256 << 10  # of keys and values, for the heads that walk together
    FEWEST_CHAINS = 4  # for each thread, if tasks are whole chains


cdef struct Walk:
    const Band* band  # the job, or `moved`
    Band moved
    Place start
    int64_t steps


cdef inline int64_t enter(const Band* band, int64_t entry, Place* at) noexcept nogil:
    """Put `at` in an entry, and return how many of the entry's times are to be walked."""
    at.entry = entry
    at.inputs = band.offsets[entry + 1] - band.offsets[entry] if band.offsets else band.inputs
    at.outputs = band.outputs - (band.inputs - at.inputs)
    at.stream = &band.streams[entry] if band.streams else NULL
    if at.stream:
        at.inputs, at.outputs = at.stream.seen + at.stream.count, at.stream.outputs
    return at.inputs if band.times & INPUTS else max(at.outputs, 0)


cdef inline int64_t walks_through(const Band* band, int64_t times) noexcept nogil:
    """Every chain has some whole stretches. The times left over start one more each, at most."""
    cdef int64_t whole = times // band.dilation // band.stretch * band.dilation
    return whole + min(times - whole * band.stretch, band.dilation)


cdef inline int64_t entry_of(const Band* band, int64_t number) noexcept nogil:
    """The last entry whose walks start at or before `number`."""
    cdef int64_t entry = 0, count = band.entries, half
    while count > 1:
        half = count // 2
        entry += half if band.first_walks[entry + half] <= number else 0
        count -= half
    return entry


cdef inline void find_walk(
    const Band* band, int64_t number, Lookahead* ahead, Walk* walk
) noexcept nogil:
    """Entries of one length take turns, as their rows do. Others are walked one after another."""
    cdef int64_t blocks = ceil_div(band.heads, band.head_block), entry
    cdef Place* at = &walk.start
    at.head = number % blocks * band.head_block
    number //= blocks
    if band.first_walks:
        entry = entry_of(band, number)
        number -= band.first_walks[entry]
    else:
        entry = number % band.entries
        number //= band.entries
    cdef int64_t times = enter(band, entry, at)
    at.time = number % band.dilation + number // band.dilation * band.stretch * band.dilation
    at.patch = Patch(0, min(band.head_block, band.heads - at.head), band.taps, ahead)
    walk.steps = min(ceil_div(times - at.time, band.dilation), band.stretch)
    walk.band = band
    if band.packed_outputs:
        walk.moved = packed_entry(band, entry)
        walk.band = &walk.moved


cdef inline void expect_walk(const Walk* walk, int64_t begin, int64_t end) noexcept nogil:
    if walk.steps > 0 and begin < end:
        expect_steps(walk.band, &walk.start, begin, min(end, walk.steps))


cdef inline void take_walk(const Walk* walk, const Walk* following, char* scratch) noexcept nogil:
    """Each patch prefetches the next, and its share of the following walk's first window."""
    cdef const Band* band = walk.band
    cdef Place at = walk.start
    cdef int64_t window = band.taps - 1, begin = 0, end
    while begin < walk.steps:
        end = min(begin + kBandSteps, walk.steps)
        fetch_rest(at.patch.ahead[0])
        forget(at.patch.ahead[0])
        if end < walk.steps:
            expect_walk(walk, end, end + kBandSteps)
        else:
            expect_walk(following, 0, kBandSteps)
        expect_walk(
            following, window * begin // walk.steps - window, window * end // walk.steps - window
        )
        at.time, at.patch.steps = walk.start.time + begin * band.dilation, end - begin
        band.step(band, &at, scratch)
        begin = end


cdef inline void band_task(const void* job, int64_t task, char* scratch) noexcept nogil:
    cdef const Band* band = <const Band*>job
    cdef int64_t first = task * band.walks_per_task, number
    cdef int64_t end = min(first + band.walks_per_task, band.walks)
    cdef Lookahead ahead
    cdef Walk[2] pair
    cdef Walk* walk = &pair[0]
    cdef Walk* following = &pair[1]
    forget(ahead)
    find_walk(band, first, &ahead, walk)
    expect_walk(walk, 1 - band.taps, kBandSteps)
    for number in range(first + 1, end + 1):
        following.steps = 0
        if number < end:
            find_walk(band, number, &ahead, following)
        take_walk(walk, following, scratch)
        walk, following = following, walk


cdef inline bint has_input_columns(const Band* band) noexcept:
    """Whether dk or dv has columns. An array with none may have too many rows to walk through."""
    return band.key_grad.dim or band.value_grad.dim


cdef inline int64_t row_width(const Band* band) noexcept:
    return max(band.keys.dim + band.values.dim, band.output.dim) + 1


cdef inline double step_work(const Band* band) noexcept:
    return 0.25 * band.heads * band.taps * (row_width(band) + 16)


cdef inline bint is_uneven(const Band* band) noexcept:
    return band.offsets or band.streams


cdef inline int64_t total_times(const Band* band, int64_t longest) noexcept:
    cdef int64_t total = 0, entry
    cdef Place at
    if not is_uneven(band):
        return longest * band.entries
    for entry in range(band.entries):
        total += enter(band, entry, &at)
    return total


cdef inline int64_t number_walks(Band* band, int64_t longest) noexcept:
    """Fill `first_walks`, if there is one, and return how many walks a block of heads has."""
    cdef int64_t* first = band.first_walks
    cdef int64_t entry
    cdef Place at
    if not first:
        return walks_through(band, longest) * band.entries
    first[0] = 0
    for entry in range(band.entries):
        first[entry + 1] = first[entry] + walks_through(band, enter(band, entry, &at))
    return first[band.entries]


cdef inline int64_t plan_walk(Band* band, Step step, Times whose) noexcept:
    """Cut the band into walks, none of them empty, and return the number of tasks."""
    band.step, band.times = step, whose
    if not band.heads or whose == INPUTS and not has_input_columns(band):
        return 0
    cdef int64_t longest = band.inputs if whose & INPUTS else band.outputs
    cdef int64_t times = total_times(band, longest)
    if not times:
        return 0
    cdef int64_t fitting = WINDOW_BYTES // (row_width(band) * band.itemsize) // band.taps
    cdef int64_t blocks = ceil_div(band.heads, min(max(fitting, 1), kBandHeads))
    band.head_block = ceil_div(band.heads, blocks)
    band.work = step_work(band) * times
    cdef int64_t wanted = tasks_wanted(band.work)
    cdef int64_t patches = ceil_div(times * blocks, kBandSteps * wanted)
    band.stretch = min(patches * kBandSteps, STEPS_PER_WALK)
    if whose == BOTH:
        band.stretch = ceil_div(longest, band.dilation)
    band.walks = number_walks(band, longest) * blocks
    band.walks_per_task = min(max(band.walks // wanted, 1), WALKS_PER_TASK)
    return ceil_div(band.walks, band.walks_per_task)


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
