# The choice of instruction set.

cdef extern from "platform.h" namespace "fastattn" nogil:
    const Target* find_target(const char* name)
    const Target* int8_target(const Target* target)

cdef const Target* target
cdef str target_name


def available_isas():
    """The targets that this CPU can run, from slowest to fastest."""
    return [name for name in ("baseline", "avx2", "avx512") if find_target(name.encode())]


def select_isa(str name):
    global target, target_name
    if name not in available_isas():
        raise ValueError(f"instruction set {name!r} is not one of {available_isas()}")
    target = find_target(name.encode())
    target_name = name


def current_isa():
    return target_name


cdef inline const Tiles* tiles_for(int64_t itemsize) noexcept nogil:
    return &target.f64 if itemsize == 8 else &target.f32


select_isa(available_isas().pop())
