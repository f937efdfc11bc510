# Declarations of csrc/layers/tiles.h, where each is described.

from libc.stdint cimport int32_t, int64_t

from fastattn._loops.core.rows cimport Rows


cdef extern from "layers/tiles.h" namespace "fastattn" nogil:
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
        float* ranges
        Rows fine
        int64_t* fine_before

    cppclass LinearTiles:
        int64_t strip_width, factor_bytes
        void strip(LinearOperands, int64_t, int64_t, int64_t, char*) const
        void quantize(LinearOperands, int64_t, Rows, int64_t, int64_t) const

    ctypedef struct Rotation:
        int64_t dim
        int64_t angles
        bint interleaved

    cppclass RowTiles:
        void layer_norm(
            int64_t, int64_t, double, bint, Rows, const float*, const float*, Rows
        ) const
        void find_angles(int64_t, double, const double*, char*) const
        void rotate(int64_t, Rotation, const char*, Rows, Rows) const


cdef enum:
    ROWS_PER_TASK = 16  # for row-by-row steps; 1,024 tokens then make MANY_TASKS tasks
