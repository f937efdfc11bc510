# Moving a weight matrix into and out of the strips that csrc/layers/tiles.h describes.

from libc.stdint cimport int64_t, uint32_t

from fastattn._loops.core.arrays cimport Array, address
from fastattn._loops.core.integers cimport ceil_div


cdef struct PackJob:
    Array matrix
    uint32_t* packed
    int64_t depth
    int64_t width
    int64_t halves
    int64_t columns  # of one half, or of one group
    uint32_t flipped_bits
    bint unpacking


cdef inline void pack_task(const void* given, int64_t strip, char* scratch) noexcept nogil:
    cdef const PackJob* job = <const PackJob*>given
    cdef int64_t columns = job.columns, half_width = job.width // job.halves
    cdef int64_t strips = ceil_div(columns, half_width), group = strip // strips
    cdef uint32_t* packed = job.packed + strip * job.depth * job.width
    cdef int64_t block, lane, column, row, k
    cdef uint32_t* words
    cdef uint32_t flip = job.flipped_bits
    for block in range(ceil_div(job.depth, 64)):  # so that the strided side stays in L1
        for lane in range(job.width):
            column = strip % strips * half_width + lane % half_width
            row = (group + lane // half_width) * columns + column
            words = <uint32_t*>address(&job.matrix, row, 0, 0)
            for k in range(block * 64, min((block + 1) * 64, job.depth)):
                if not job.unpacking:
                    packed[k * job.width + lane] = words[k] ^ flip if column < columns else flip
                elif column < columns:
                    words[k] = packed[k * job.width + lane] ^ flip
