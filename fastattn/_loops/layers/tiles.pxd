# Declarations of csrc/layers/tiles.h, where each is described.

from libc.stdint cimport int64_t, uint32_t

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

    ctypedef enum Join:
        kAdd
        kAddFirst
        kMultiply

    const int64_t kInt8Group

    ctypedef struct RowScale:
        pass

    ctypedef struct LinearOperands:
        Rows x
        Rows residual
        Rows out
        int64_t depth
        int64_t columns
        const char* weights
        const float* gains
        const float* bias
        Join join
        Activation activation
        bint gated
        const float* channel_scales
        const RowScale* row_scales

    cppclass LinearTiles:
        int64_t strip_width, group_bytes
        uint32_t flipped_bits
        void strip(LinearOperands, int64_t, int64_t, int64_t, char*) const
        void quantize(int64_t, int64_t, Rows, Rows, RowScale*, char*) const
        float round_weights(int64_t, const float*, char*, char*) const

    ctypedef struct Axis:
        int64_t count, taps, step, dilation, padding, size, stride

    ctypedef struct Windows:
        const char* x
        int64_t image_stride, channels
        Axis axes[2]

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
        void rotate_back(int64_t, float*) const
        void gather_windows(Windows, int64_t, int64_t, Rows) const
        void depthwise_strip(LinearOperands, Windows, int64_t, int64_t, int64_t) const
        void transpose(int64_t, int64_t, Rows, Rows) const
        void column_moments(int64_t, int64_t, Rows, float*, float*) const
        void scale_columns(
            int64_t, int64_t, Rows, const float*, const float*, Activation, float*
        ) const


cdef enum:
    ROWS_PER_TASK = 16  # for row-by-row steps; 1,024 tokens then make MANY_TASKS tasks
