"""The team rests when it stalls, and only then."""

import os

import pytest

import fastattn
from fastattn import _kernels

from fresh_process import WORKLOAD, run_python

MS = 1_000_000


def rests(gains, threads=2):
    return [rest // MS for rest in _kernels.rests_after([int(g * MS) for g in gains], threads)]


def test_a_hiccup_among_gains_costs_no_rest():
    assert not any(rests(5 * [-8, *[0.1] * 400]))


def test_waking_the_workers_is_no_stall():
    assert not any(rests([-0.2] * 1000))


def test_gains_shorten_the_rests_again():
    stalled, recovered = rests([-8] * 9), rests([-8] * 9 + [1] * 80 + [-8] * 3)
    assert 0 < recovered[-1] < stalled[-1]


@pytest.mark.skipif(
    not hasattr(os, "sched_getaffinity") or len(os.sched_getaffinity(0)) < 2,
    reason="needs two cores, and their affinity",
)
@pytest.mark.skipif(not fastattn.info()["openmp"], reason="a serial build")
def test_threads_that_share_one_core_give_way():
    code = """
        import os
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # behind OpenMP's back
        fastattn.set_num_threads(2)
        expected, sizes = compute(), set()
        for _ in range(2000):
            assert np.array_equal(compute(), expected)
            sizes.add(_kernels.last_team_size())
            if 1 in sizes:
                break
        assert 1 in sizes
    """
    run_python(WORKLOAD, code)
