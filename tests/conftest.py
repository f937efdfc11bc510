import pytest
from hypothesis import HealthCheck, settings

import fastattn

pytest.register_assert_rewrite("support")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(scope="module", params=fastattn.info()["available_isas"])
def isa(request):
    """Run on each target that the CPU has. Hypothesis needs a scope wider than a function."""
    before = fastattn.info()["isa"]
    fastattn._kernels.select_isa(request.param)
    yield request.param
    fastattn._kernels.select_isa(before)


@pytest.fixture
def set_threads():
    """`set_num_threads`, undone when the test ends."""
    before = fastattn.get_num_threads()
    yield fastattn.set_num_threads
    fastattn.set_num_threads(before)
