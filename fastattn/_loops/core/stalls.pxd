# Noticing that the cores are shared, and leaving them to the others for a while.
#
# A parallel region cannot end until every worker has been given a core, and the others spin
# meanwhile. So the team has a credit, in nanoseconds. It rises when a region is faster than one
# thread would have been, and falls when it is much slower. When the credit runs out, calls use one
# thread for a while (a rest). Each rest is twice as long as the last, until the credit is full.

from libc.stdint cimport int64_t

from fastattn._loops.core.threads cimport kStall


cdef enum:
    FULL_CREDIT = 20_000_000  # enough for a stall or two, which even an idle machine has
    SHORTEST_REST = 20_000_000
    LONGEST_REST = 250_000_000  # for each thread, since all of them spin when the team tries again
    # Only a quarter of a gain is credited: on shared cores, it comes at another process's expense.
    GAIN_DISCOUNT = 4


cdef struct Account:
    int64_t credit
    int64_t next_rest
    int64_t rest_end


cdef inline Account new_account() noexcept nogil:
    return Account(FULL_CREDIT, SHORTEST_REST, 0)


cdef inline void settle(
    Account* account, int64_t now, int64_t gain, int64_t threads
) noexcept nogil:
    """`gain` is the time saved: the sum of the tasks' times, minus the region's wall time."""
    if gain > 0:
        account.credit += gain // GAIN_DISCOUNT
    elif gain < -kStall:
        account.credit += gain
    if account.credit >= FULL_CREDIT:
        account[0] = new_account()
    elif account.credit < 0:
        account.credit, account.rest_end = 0, now + account.next_rest
        account.next_rest = min(2 * account.next_rest, threads * LONGEST_REST)
