"""The CPU quotas that a container puts on this process."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def cpu_quotas(root: Path) -> Iterator[int]:
    """Yield each cgroup v2 or v1 quota on this process, rounded up to whole CPUs."""
    for folder in _folders(root):
        words = _read_words(folder / "cpu.max") or [
            *_read_words(folder / "cpu.cfs_quota_us"),
            *_read_words(folder / "cpu.cfs_period_us"),
        ]
        try:
            quota, period = map(int, words)
        except ValueError:  # No such files, or "max".
            continue
        if quota > 0 and period > 0:
            yield -(-quota // period)


def _folders(root: Path) -> Iterator[Path]:
    """Yield each folder that may hold a CPU quota on this process: its groups and their parents."""
    mount = root / "sys/fs/cgroup"
    yield mount
    for line in _read_words(root / "proc/self/cgroup"):
        # id:controllers:path, where v2 names no controllers.
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or "cpu" in controllers.split(","):
            group = PurePosixPath(path.lstrip("/"))
            for level in (group, *group.parents):
                yield mount / controllers / level


def _read_words(path: Path) -> list[str]:
    try:
        return os.fsdecode(path.read_bytes()).split()
    except OSError:
        return []
