# Declarations of csrc/fused/tiles.h, where each is described.

from libc.stdint cimport int64_t, uint64_t

from fastattn._loops.core.lookahead cimport Lookahead
from fastattn._loops.core.rows cimport Rows, Storage


cdef extern from "fused/tiles.h" namespace "fastattn" nogil:
    const int64_t kKeyBlock
    const int64_t kFar
    enum:
        kMostParameters

    ctypedef struct RelativeTable:
        int64_t radius
        int64_t stride

    ctypedef struct Scoring:
        double query_scale
        double parameters[kMostParameters]
        Storage bias_storage
        bint bias_per_key
        Storage table_storage
        int64_t radius
        RelativeTable relative_keys
        RelativeTable relative_queries
        double dropout

    ctypedef struct AttentionOptions:
        int64_t dim
        int64_t value_dim
        int64_t group
        Scoring scoring
        double headroom
        Storage query_storage
        Storage key_storage
        Storage value_storage
        Storage output_storage
        Storage grad_storage

    ctypedef struct Query:
        char* q
        char* output
        char* lse
        char* bias
        char* table
        char* relative_keys
        char* relative_queries
        char* slope
        char* sink
        int64_t position
        char* mask
        int64_t begin
        int64_t end
        char* grad
        char* q_grad
        uint64_t identity

    ctypedef struct Panel:
        Query* rows
        int64_t count
        int64_t begin
        int64_t end
        int64_t shared_begin
        int64_t shared_end
        bint has_holes
        bint is_fresh
        char* state

    ctypedef struct KeyBlock:
        Rows keys
        Rows values
        int64_t begin
        int64_t end
        const float* scales
        char** stored

    ctypedef struct Partial:
        const char* output
        double peak
        double total

    ctypedef struct MaskSpan:
        int64_t begin
        int64_t end
        bint has_holes

    cppclass ForwardTiles:
        void start(AttentionOptions, Panel) const
        void attend(AttentionOptions, Panel, KeyBlock, bint, Lookahead, char*) const
        bint finish(AttentionOptions, Panel, bint) const
        KeyBlock round(AttentionOptions, KeyBlock, char*) const
        bint repays_rounding(AttentionOptions, int64_t, int64_t) const

    cppclass BackwardTiles:
        bint trusts_lse(Panel) const
        void start(AttentionOptions, Panel) const
        void attend(AttentionOptions, Panel, KeyBlock, bint, Rows, Rows, Lookahead, char*) const
        void finish(AttentionOptions, Panel, bint) const
        bint are_finite(Rows, int64_t, int64_t) const
        void drain(int64_t, int64_t, Rows, Rows) const

    cppclass AttentionTiles:
        int64_t panel_width
        int64_t decode_width
        ForwardTiles panel
        ForwardTiles decode
        BackwardTiles backward
        bint attend_single_block(AttentionOptions, Panel, KeyBlock, Lookahead, char*) const
        void stage(int64_t, int64_t, Storage, Rows, Rows) const
        void store(int64_t, int64_t, Storage, int64_t, Rows, Rows) const
        void merge(AttentionOptions, Query, Partial*, int64_t) const
        void write_weights(AttentionOptions, Panel, KeyBlock, char*) const
        MaskSpan mask_span(const char*, int64_t) const
