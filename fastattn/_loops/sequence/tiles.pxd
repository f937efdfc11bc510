# Declarations of csrc/sequence/tiles.h, where each is described.

from libc.stdint cimport int64_t

from fastattn._loops.core.rows cimport Rows, Storage


cdef extern from "sequence/tiles.h" namespace "fastattn" nogil:
    enum: kColumnBlock

    ctypedef struct NamedRows:
        const int64_t* numbers
        int64_t edges
        Storage storage
        int64_t dim
        int64_t group
        int64_t head_stride

    ctypedef struct ListProducts:
        Rows q
        int64_t q_head_stride
        Rows k
        NamedRows keys
        int64_t heads
        const int64_t* offsets
        double scale
        const char* bias
        char* out

    ctypedef struct SequenceOperands:
        Rows x
        Rows y
        Rows out
        int64_t first_column
        int64_t columns
        Rows lse
        NamedRows terms
        bint weights_by_column
        Rows hidden

    cppclass SequenceTiles:
        void whole(SequenceOperands, const int64_t*, int64_t, int64_t) const
        void reduce(SequenceOperands, int64_t, int64_t, double*) const
        void finish(SequenceOperands, int64_t, int64_t, const double*) const
