"""Process-wide state: the instruction set, the thread count and fork handling."""

import os
import warnings
from pathlib import Path
from typing import Any

import threadpoolctl

from fastattn import _kernels
from fastattn._core import checks
from fastattn._core.cgroups import cpu_quotas

# OpenMP ends the process when it cannot start a thread, so absurd counts must not reach it.
_MAX_THREADS = 1024
_PF_FORKNOEXEC = 0x40


def set_num_threads(n: int) -> None:
    """Set how many threads a call may use, for every Python thread of the process.

    `n` is from 1 to 1024 and may exceed the number of cores. Results do not depend on it.
    """
    _kernels.set_num_threads(checks.integer("n", n, 1, _MAX_THREADS))


def get_num_threads() -> int:
    """Return how many threads a call may use.

    It starts at `OMP_NUM_THREADS`, or else at what the CPU affinity, OpenMP and the container's
    quota allow. `set_num_threads` and threadpoolctl change it, and the last setting wins.
    """
    return _kernels.get_num_threads()


def info() -> dict[str, Any]:
    """Describe how calls run in this process.

    The keys are "isa" (the instruction set in use), "available_isas" (those that this CPU runs,
    worst to best), "threads" (as `get_num_threads`) and "openmp" (False in a serial build).
    """
    return {
        "isa": _kernels.current_isa(),
        "available_isas": _kernels.available_isas(),
        "threads": get_num_threads(),
        "openmp": _kernels.has_openmp(),
    }


class _Controller(threadpoolctl.LibController):  # type: ignore[misc]
    """Lets threadpoolctl read and limit the thread count."""

    user_api = "openmp"
    internal_api = "fastattn"
    filename_prefixes = ("_kernels",)
    check_symbols = ("fastattn_thread_count",)

    def get_num_threads(self) -> int:
        return get_num_threads()

    def set_num_threads(self, num_threads: int) -> None:
        # The limit is meant for every library at once, so clamp it instead of raising.
        set_num_threads(max(1, min(num_threads, _MAX_THREADS)))

    def get_version(self) -> None:
        return None


def _requested_threads() -> int | None:
    """The outermost level of `OMP_NUM_THREADS`, which is a list such as "4,2"."""
    setting = os.environ.get("OMP_NUM_THREADS", "").strip()
    if not setting:
        return None
    first = setting.partition(",")[0].strip()
    if first.isdecimal() and int(first) > 0:
        return int(first)
    message = f"fastattn ignores OMP_NUM_THREADS={setting!r}: expected a positive integer"
    warnings.warn(message, RuntimeWarning, stacklevel=2)
    return None


def _usable_cpus() -> int:
    if _kernels.has_openmp():
        return _kernels.usable_threads()
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _default_threads(root: Path = Path("/")) -> int:
    count = _requested_threads() or min([_usable_cpus(), *cpu_quotas(root)])
    return min(count, _MAX_THREADS)


def _was_forked() -> bool:
    """Whether Linux says that this process is a copy of another, and no new program."""
    try:
        stat = Path("/proc/self/stat").read_bytes()
    except OSError:
        return False
    flags = stat.rpartition(b")")[2].split()[6]  # the name before them may hold anything
    return bool(int(flags) & _PF_FORKNOEXEC)


def _select_requested_isa() -> None:
    name = os.environ.get("FASTATTN_ISA", "").strip().lower()
    if not name:
        return
    available = _kernels.available_isas()
    if name not in available:
        raise ValueError(
            f"FASTATTN_ISA={name!r} is not an instruction set that this machine runs: "
            f"choose from {', '.join(available)}, or unset it to get the best"
        )
    _kernels.select_isa(name)


_select_requested_isa()
set_num_threads(_default_threads())
threadpoolctl.register(_Controller)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_kernels.before_fork,
        after_in_parent=_kernels.after_fork_in_parent,
        after_in_child=_kernels.after_fork_in_child,
    )
if _was_forked():
    _kernels.after_unseen_fork()
