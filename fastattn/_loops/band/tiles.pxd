# Declarations of csrc/band/tiles.h, where each is described.

from libc.stdint cimport int64_t

from fastattn._loops.core.lookahead cimport Lookahead


cdef extern from "band/tiles.h" namespace "fastattn" nogil:
    enum:
        kBandSteps
        kBandHeads
        kBandTaps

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
        int64_t head

    ctypedef struct Scales:
        char* data
        int64_t step
        int64_t head
        int64_t position

    cppclass BandTiles:
        void dot_products(Patch, int64_t, double, Window, Window, Grid) const
        void weighted_sum(Patch, int64_t, double, Scales, Window, Grid, bint) const
        void softmax(Patch, Grid, Window, int64_t, Grid) const
        void softmax_backward(Patch, Grid, Grid) const
        void copy(Patch, Grid, Grid, bint) const
