# Declarations of csrc/sequence/tiles.h, where each is described.

from libc.stdint cimport int64_t

from fastattn._loops.core.rows cimport Rows, Storage


cdef extern from "sequence/tiles.h" namespace "fastattn" nogil:
    enum: kColumnBlock
    const int64_t kListSpan
    int64_t list_batch_bytes(int64_t, int64_t)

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
        NamedRows terms
        bint weights_by_column
        Rows hidden

    cppclass SequenceTiles:
        void whole(SequenceOperands, const int64_t*, int64_t, int64_t) const
        void reduce(SequenceOperands, int64_t, int64_t, double*) const
        void finish(SequenceOperands, int64_t, int64_t, const double*) const

    ctypedef struct ListAttention:
        ListProducts logits
        SequenceOperands sums
        Rows lse

    cppclass ListAttentionTiles:
        void whole(ListAttention, int64_t, int64_t, char*) const
        void reduce(ListAttention, int64_t, int64_t, int64_t, double*, char*) const
        void finish(ListAttention, int64_t, double*, int64_t) const
