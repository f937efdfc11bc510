# Declarations of csrc/layer_tiles.h, where each is described.

from libc.stdint cimport int32_t


cdef extern from "layer_tiles.h" namespace "fastattn" nogil:
    ctypedef enum Activation:
        kIdentity
        kRelu
        kRelu6
        kLeakyRelu
        kElu
        kGeluTanh
        kGeluErf
        kFastGelu
        kSilu
        kSigmoid
        kTanh
        kHardSigmoid
        kHardSwish

    ctypedef struct LinearOperands:
        Rows x
        Rows residual
        Rows out
        int64_t depth
        int64_t columns
        const char* weights
        const float* bias
        Activation activation
        bint gated
        const float* channel_scales
        const int32_t* channel_sums
        const float* ranges

    cppclass LinearTiles:
        int64_t strip_width
        void strip(LinearOperands, int64_t, int64_t, int64_t, char*) const

    cppclass LayerTiles:
        LinearTiles linear
        LinearTiles linear_int8
        void quantize(int64_t, const float*, char*, float*) const
        void layer_norm(int64_t, int64_t, double, Rows, const float*, const float*, Rows) const
        void rotate(int64_t, int64_t, const float*, Rows) const
