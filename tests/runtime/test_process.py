"""Living in a host process: its threads, forks, environment and floating-point mode."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl

import fastattn
from fastattn import _kernels

from fresh_process import WORKLOAD, run_python
from support import not_on_windows

needs_openmp = pytest.mark.skipif(not fastattn.info()["openmp"], reason="a serial build")

LARGE = np.sin(np.arange(1_000_000, dtype=np.float32))

FORK = """
import os, signal

def fork_and_compute():
    pid = os.fork()
    if pid == 0:
        signal.alarm(30)  # A hung child must not outlive the test.
        same = np.array_equal(compute(), expected)
        os._exit(0 if same and _kernels.last_team_size() == team else 1)
    assert os.waitpid(pid, 0)[1] == 0

team = 2 if fastattn.info()["openmp"] else 1
fastattn.set_num_threads(2)
expected = compute()
"""


def compute(x=LARGE):
    return fastattn.sequence_softmax(x, lengths=[100] * (len(x) // 100))


def team_size(x=LARGE):
    compute(x)
    return _kernels.last_team_size()


@pytest.fixture(autouse=True)
def _two_threads(set_threads):
    set_threads(2)


@needs_openmp
@pytest.mark.parametrize("threads", [1, 2, 5])
def test_large_call_takes_the_whole_team(threads):
    fastattn.set_num_threads(threads)
    assert team_size() == threads


@needs_openmp
@pytest.mark.parametrize(("threads", "team"), [(2, 2), (256, 1)])
def test_a_larger_team_needs_more_work(threads, team):
    fastattn.set_num_threads(threads)
    assert team_size(LARGE[:80_000]) == team


def test_small_call_is_serial():
    assert team_size(LARGE[:200]) == 1


@needs_openmp
def test_limit_reaches_other_threads():
    with ThreadPoolExecutor(1) as worker:
        assert worker.submit(team_size).result() == 2
        with threadpoolctl.threadpool_limits(1):
            assert worker.submit(team_size).result() == 1
        assert worker.submit(team_size).result() == 2


def test_openmp_setting_of_other_libraries_is_left_alone():
    others = threadpoolctl.ThreadpoolController().select(internal_api="openmp")
    before = others.info()
    fastattn.set_num_threads(7)
    compute()
    assert others.info() == before


def test_many_python_threads_get_the_same_bits():
    inputs = [LARGE[: 100_000 * n] * n for n in range(1, 9)]
    expected = [compute(x) for x in inputs]

    def agrees(index):
        fastattn.set_num_threads(1 + index % 3)
        return np.array_equal(compute(inputs[index % 8]), expected[index % 8])

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(agrees, range(64)))


def test_calls_release_the_gil():
    # Only a thread that runs during the call can see `out` part written.
    x = np.zeros(4_000_000, np.float32)
    out = np.zeros_like(x)
    lengths = np.full(1000, 4000)
    seen = threading.Event()
    deadline = time.monotonic() + 20

    def work():
        while not seen.is_set() and time.monotonic() < deadline:
            out[:: len(out) - 1] = 0
            fastattn.sequence_softmax(x, lengths=lengths, out=out)

    fastattn.set_num_threads(1)
    with ThreadPoolExecutor(1) as worker:
        job = worker.submit(work)
        while not job.done():
            first, last = out[:: len(out) - 1].tolist()
            if first != 0 and last == 0:
                seen.set()
        job.result()
    assert seen.is_set()


@not_on_windows("fork")
def test_fork_after_a_parallel_call():
    code = """
        for _ in range(2):
            fork_and_compute()
            fastattn.set_num_threads(2)  # ends any rest that a busy host has caused
            assert np.array_equal(compute(), expected)
            assert _kernels.last_team_size() == team
    """
    run_python(WORKLOAD, FORK, code)


@not_on_windows("fork")
def test_fork_while_another_thread_computes():
    code = """
        import threading
        from concurrent.futures import ThreadPoolExecutor

        started, stop = threading.Event(), threading.Event()

        def work():
            while not stop.is_set():
                started.set()
                assert np.array_equal(compute(), expected)

        with ThreadPoolExecutor(1) as worker:
            job = worker.submit(work)
            started.wait()
            try:
                for _ in range(8):
                    fork_and_compute()
            finally:
                stop.set()
            job.result()
    """
    run_python(WORKLOAD, FORK, code)


@not_on_windows("libc")
@pytest.mark.skipif(sys.platform == "darwin", reason="reads libc's environ")
def test_environment_is_unchanged():
    # os.environ would miss a setenv from C.
    before = """
        import ctypes, itertools
        import numpy, threadpoolctl

        def environment():
            entries = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.CDLL(None), "environ")
            return set(itertools.takewhile(bool, entries))

        before = environment()
    """
    after = """
        fastattn.set_num_threads(2)
        compute()
        assert environment() == before, [e.split(b"=")[0] for e in environment() ^ before]
    """
    run_python(before, WORKLOAD, after)


def test_flush_to_zero_does_not_leak():
    code = """
        def check():
            tiny = np.float32(1e-38) / np.float32(4)
            assert tiny.view(np.uint32) != 0, "subnormal results are flushed"
            assert tiny * np.float32(1e10) > 0, "subnormal operands are read as zero"

        check()
        for threads in (1, 2):
            fastattn.set_num_threads(threads)
            compute()
            check()
    """
    run_python(WORKLOAD, code)
