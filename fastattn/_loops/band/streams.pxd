# Where a stream's frames lie: the newest are packed with those of other streams, and the earlier
# ones are in its own ring, frame t at row t % capacity. Times count from the stream's start.

from libc.stdint cimport int64_t
from libc.string cimport memcpy

from fastattn._loops.core.rows cimport Rows


cdef struct Stream:
    Rows ring
    int64_t capacity
    int64_t seen  # how many frames came before `frames`
    Rows frames
    int64_t count
    int64_t due  # the time of the first output
    int64_t outputs
    int64_t output_row  # where they start among the packed outputs


cdef inline char* frame_at(const Stream* stream, int64_t time) noexcept nogil:
    if time >= stream.seen:
        return stream.frames.data + (time - stream.seen) * stream.frames.stride
    return stream.ring.data + time % stream.capacity * stream.ring.stride


cdef struct KeepJob:
    const Stream* streams
    int64_t frame_bytes


cdef inline void keep_task(const void* given, int64_t task, char* scratch) noexcept nogil:
    """Move a stream's last frames into its ring."""
    cdef const KeepJob* job = <const KeepJob*>given
    cdef const Stream* before = &job.streams[task]
    cdef Stream after = before[0]
    cdef int64_t time
    after.seen += before.count
    for time in range(max(before.seen, after.seen - after.capacity), after.seen):
        memcpy(frame_at(&after, time), frame_at(before, time), job.frame_bytes)
