# Declarations of csrc/target.h and dispatch.h, where each is described.

from libc.stdint cimport int64_t

from fastattn._loops.fused.tiles cimport AttentionTiles
from fastattn._loops.band.tiles cimport BandTiles
from fastattn._loops.core.rows cimport Arithmetic, Rows
from fastattn._loops.layers.tiles cimport LinearTiles, RowTiles
from fastattn._loops.sequence.tiles cimport ListProducts, SequenceTiles


cdef extern from "dispatch.h" namespace "fastattn" nogil:
    cppclass Tiles:
        int64_t itemsize
        AttentionTiles attention
        BandTiles band
        SequenceTiles sequence_softmax
        SequenceTiles sequence_softmax_backward
        SequenceTiles sequence_sum
        void list_products(ListProducts, int64_t, int64_t, int64_t) const
        void mask(int64_t, int64_t, int64_t, double, Rows, Rows) const
        LinearTiles linear
        RowTiles rows

    cppclass Target:
        double fma_burst(int64_t) const

    ctypedef struct Candidate:
        const char* name
        const Target* target
        bint runs_floats

    const Candidate* candidates()
    const Tiles* find_tiles(const Candidate*, Arithmetic)
