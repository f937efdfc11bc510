"""Resident memory, as Linux reports it."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

STATUS = Path("/proc/self/status")


def resident_bytes(field: str) -> int:
    """VmRSS is now and VmHWM the peak. Unlike these, getrusage's peak is inherited."""
    fields = dict(line.split(":", 1) for line in STATUS.read_text().splitlines())
    return int(fields[field].split()[0]) * 1024


def in_fresh_process(measure: Callable[..., float], *arguments: object) -> float:
    """Call `measure` where no earlier benchmark has raised the peak."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *arguments).result()
