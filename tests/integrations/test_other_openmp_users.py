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

fastattn.set_num_threads(2)
torch.set_num_threads(2)
for _ in range(2):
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
