# Noticing that the cores are shared, and leaving them to the others for a while.
#
# A region ends only when every worker has had a core, and the rest spin meanwhile. So the team has
# credit, in nanoseconds, earned by beating the caller alone and spent by stalling. When it runs
# out the team rests, for twice as long each time, until it has earned its credit back.

from libc.stdint cimport int64_t

from fastattn._loops.core.threads cimport kStall


cdef enum:
    FULL_CREDIT = 20_000_000  # a hiccup or two on an idle machine
    SHORTEST_REST = 20_000_000
    LONGEST_REST = 250_000_000  # for each thread, since all of them spin when the team tries again
    GAIN_DISCOUNT = 4  # a gain among stalls is mostly taken from another process


cdef struct Account:
    int64_t credit
    int64_t next_rest
    int64_t rest_end


cdef inline Account new_account() noexcept nogil:
    return Account(FULL_CREDIT, SHORTEST_REST, 0)


cdef inline void settle(
    Account* account, int64_t now, int64_t gain, int64_t threads
) noexcept nogil:
    """`gain` is the time that a region's tasks took, less the time that the region did."""
    if gain > 0:
        account.credit += gain // GAIN_DISCOUNT
    elif gain < -kStall:
        account.credit += gain
    if account.credit >= FULL_CREDIT:
        account[0] = new_account()
    elif account.credit < 0:
        account.credit, account.rest_end = 0, now + account.next_rest
        account.next_rest = min(2 * account.next_rest, threads * LONGEST_REST)
