# Declarations of csrc/tiles.h, where each is described.

from libc.stdint cimport int64_t, uint64_t


cdef extern from "rows.h" namespace "fastattn" nogil:
    const int64_t kAlignment

    ctypedef struct Rows:
        char* data
        int64_t stride


cdef extern from "lookahead.h" namespace "fastattn" nogil:
    cppclass Lookahead:
        pass

    void forget(Lookahead&)
    void expect(Lookahead&, const char*, int64_t, int64_t, int64_t)
    void fetch_rest(Lookahead&)


include "attention_tiles.pxi"
include "layer_tiles.pxi"


cdef extern from "tiles.h" namespace "fastattn" nogil:
    const int64_t kBandSteps

    ctypedef struct Patch:
        int64_t steps
        int64_t heads
        int64_t taps
        Lookahead* ahead

    ctypedef struct Grid:
        char* data
        int64_t step
        int64_t head

    ctypedef struct Window:
        char** at
        int64_t first
        int64_t last
        int64_t head

    ctypedef struct Scales:
        char* data
        int64_t step
        int64_t head
        int64_t position

    cppclass BandTiles:
        void dot_products(Patch, int64_t, double, Grid, Window, Grid) const
        void weighted_sum(Patch, int64_t, double, Scales, Window, Grid, bint) const
        void softmax(Patch, Grid) const
        void softmax_backward(Patch, Grid, Grid) const
        void copy(Patch, Grid, Grid, bint) const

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
        void mask(int64_t, int64_t, int64_t, double, Rows, Rows) const
        BandTiles band
        SequenceTiles sequence_softmax
        SequenceTiles sequence_softmax_backward
        SequenceTiles sequence_sum
        AttentionTiles attention

    cppclass Target:
        Tiles f32
        Tiles f64
        LayerTiles layers
        double fma_burst(int64_t) const
