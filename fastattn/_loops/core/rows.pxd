# Declarations of csrc/core/rows.h, where each is described.

from libc.stdint cimport int64_t


cdef extern from "core/rows.h" namespace "fastattn" nogil:
    const int64_t kAlignment
    const int64_t kByteGroup
    const int64_t kByteGroupSize

    ctypedef enum Arithmetic:
        kFloat32
        kFloat64
        kInt16
        kInt8
        kArithmetics

    ctypedef enum Storage:
        kNative
        kFloat16
        kBFloat16
        kBytes
        kCentredBytes

    ctypedef struct Rows:
        char* data
        int64_t stride


cdef inline Rows rows_at(Rows rows, int64_t first) noexcept nogil:
    return Rows(rows.data + first * rows.stride, rows.stride)
