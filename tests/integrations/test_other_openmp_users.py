"""PyTorch and scikit-learn each bring an OpenMP run time of their own."""

import importlib.util

import pytest

from fresh_process import WORKLOAD, run_python

pytestmark = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ["torch", "sklearn"])),
    reason="needs torch and scikit-learn",
)

COMPUTE_IN_TURN = """
import threadpoolctl

torch.set_num_threads(2)
for _ in range(2):
    fastattn.set_num_threads(2)
    ours = compute()
    assert _kernels.last_team_size() == (2 if fastattn.info()["openmp"] else 1)
    theirs = torch.from_numpy(x).reshape(1000, 1000).softmax(1)
    np.testing.assert_allclose(ours, theirs.numpy().ravel(), rtol=1e-5)
    sklearn.cluster.KMeans(2, n_init=1, random_state=0).fit(x[:8000].reshape(-1, 4))

torch.set_num_threads(1)
assert fastattn.get_num_threads() == 2
with threadpoolctl.threadpool_limits(1):
    assert np.array_equal(compute(), ours)
    assert _kernels.last_team_size() == 1
"""


@pytest.mark.parametrize(
    "order",
    [
        "fastattn, torch, sklearn.cluster",
        "torch, sklearn.cluster, fastattn",
        "sklearn.cluster, fastattn, torch",
    ],
)
def test_any_import_order_works(order):
    run_python(f"import {order}", WORKLOAD, COMPUTE_IN_TURN)


# The parent's OpenMP pool is running at the fork, and fastattn is not there to stop it.
BEFORE_THE_IMPORT = f"""
import os, signal
import torch

torch.set_num_threads(2)
torch.ones(2000, 2000).softmax(1)

def late_worker(threads):
    signal.alarm(60)  # A hung child must not outlive the test.
    exec({WORKLOAD!r}, globals())
    if threads:
        fastattn.set_num_threads(threads)
    assert abs(compute().sum() - 1000) < 0.1
    return _kernels.last_team_size()
"""


@pytest.mark.parametrize(("threads", "team"), [(None, 1), (2, 2)])
def test_a_data_loader_worker_may_import_late(threads, team):
    code = f"""
        loader = torch.utils.data.DataLoader(
            [{threads}], None, num_workers=1, collate_fn=late_worker, multiprocessing_context="fork"
        )
        assert list(loader) == [{team}]
    """
    run_python(BEFORE_THE_IMPORT, code)


def test_a_forked_child_may_import_late_and_fork_again():
    code = """
        for generation in range(2):
            if pid := os.fork():
                os._exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) != 0)
            assert late_worker(2) == late_worker(2) == 2
        os._exit(0)
    """
    run_python(BEFORE_THE_IMPORT, code)
