# Declarations of csrc/core/lookahead.h, where each is described.

from libc.stdint cimport int64_t


cdef extern from "core/lookahead.h" namespace "fastattn" nogil:
    cppclass Lookahead:
        pass

    void forget(Lookahead&)
    void expect(Lookahead&, const char*, int64_t, int64_t, int64_t)
    void fetch_rest(Lookahead&)
