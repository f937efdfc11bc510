# Declarations of csrc/sequence/tiles.h, where each is described.

from libc.stdint cimport int64_t

from fastattn._loops.core.rows cimport Rows


cdef extern from "sequence/tiles.h" namespace "fastattn" nogil:
    enum: kColumnBlock

    ctypedef struct SequenceOperands:
        Rows x
        Rows y
        Rows out
        int64_t columns

    cppclass SequenceTiles:
        void whole(SequenceOperands, const int64_t*, int64_t, int64_t) const
        void reduce(SequenceOperands, int64_t, int64_t, double*) const
        void finish(SequenceOperands, int64_t, int64_t, const double*) const
