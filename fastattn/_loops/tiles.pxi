# Declarations of csrc/tiles.h, where each is described.

from libc.stdint cimport int64_t, uint64_t


cdef extern from "tiles.h" namespace "fastattn" nogil:
    const int64_t kAlignment

    ctypedef struct Rows:
        char* data
        int64_t stride
        int64_t ahead

    ctypedef struct Taps:
        char** at
        int64_t count
        int64_t stride
        int64_t ahead

    cppclass RowTiles:
        void copy(int64_t, int64_t, Rows, Rows, bint) const
        void mask(int64_t, int64_t, int64_t, double, Rows, Rows) const

    cppclass BandTiles:
        void dot_products(int64_t, int64_t, double, Rows, Taps, Rows, Rows) const
        void weighted_sum(int64_t, int64_t, double, Taps, Taps, Rows, bint) const
        void softmax(int64_t, int64_t, Rows) const
        void softmax_backward(int64_t, int64_t, Rows, Rows) const

    ctypedef struct SequenceOperands:
        Rows x
        Rows y
        Rows out
        int64_t columns

    cppclass SequenceTiles:
        void whole(SequenceOperands, const int64_t*, int64_t, int64_t) const
        void reduce(SequenceOperands, int64_t, int64_t, double*) const
        void finish(SequenceOperands, int64_t, int64_t, const double*) const

    cppclass Tiles:
        RowTiles row
        BandTiles band
        SequenceTiles sequence_softmax
        SequenceTiles sequence_softmax_backward
        SequenceTiles sequence_sum

    cppclass Target:
        Tiles f32
        Tiles f64
        double fma_burst(int64_t) const
