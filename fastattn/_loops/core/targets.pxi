# The choice of instruction set.

from libc.stdint cimport int64_t

from fastattn._loops.core.arrays cimport arithmetic_of
from fastattn._loops.core.tasks cimport PARALLEL_WORK
from fastattn._loops.core.threads cimport thread_count
from fastattn._loops.target cimport Candidate, Tiles, candidates, find_tiles


cdef const Candidate* chosen


cdef str name_of(const Candidate* candidate):
    """Every build of a target has the same."""
    return candidate.name.decode().partition("_")[0]


def available_isas():
    """The targets that this CPU can run, from slowest to fastest."""
    return list(dict.fromkeys(name.partition("_")[0] for name in available_builds()))


def available_builds():
    """The place in the registry of each build that this CPU can run, by its full name."""
    cdef const Candidate* registry = candidates()
    cdef int i = 0
    places = {}
    while registry[i].name:
        if registry[i].runs_floats:
            places[registry[i].name.decode()] = i
        i += 1
    return places


def select_isa(str name):
    """Use a target's best build or, as the tests do, a build that is named in full."""
    global chosen
    builds = available_builds()
    places = [builds[x] for x in builds if name in (x, x.partition("_")[0])]
    if not places:
        raise ValueError(f"instruction set {name!r} is not one of {available_isas()}")
    chosen = candidates() + <int>max(places)


def current_isa():
    return name_of(chosen)


cdef const Tiles* tiles_for(dtype) except NULL:
    """The tiles that compute in a NumPy type."""
    cdef const Tiles* tiles = find_tiles(chosen, arithmetic_of(dtype))
    if not tiles:
        raise ValueError(f"{current_isa()} does not compute in {dtype} on this CPU")
    return tiles


def has_tiles(dtype):
    """Whether the target computes in a type. It offers only integers that beat float32."""
    return find_tiles(chosen, arithmetic_of(dtype)) != NULL


cdef void burst_task(const void* rounds, int64_t task, char* scratch) noexcept nogil:
    chosen.target.fma_burst((<const int64_t*>rounds)[0])


def fma_burst(int64_t rounds):
    """The benchmarks' limit: keep every multiply-add unit full, and return the flops done."""
    run(burst_task, &rounds, thread_count, PARALLEL_WORK, 0)
    return chosen.target.fma_burst(1) * rounds * thread_count


select_isa(available_isas().pop())
