import os
import re
from contextlib import contextmanager

import numpy as np
import pytest
import threadpoolctl
from hypothesis import HealthCheck, settings

import fastattn

import devices
import emulator

pytest.register_assert_rewrite("attention_cases", "fuzz_cases", "fuzz_subjects", "support")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

# BLAS threads spin after each of the references' small products, on cores that the kernels need.
threadpoolctl.threadpool_limits(1, user_api="blas")

# The only reasons for which a test may skip under FASTATTN_TEST_STRICT=1, which .ci/run and
# `make test-release` set.
ABSENT_HARDWARE = re.compile(r"needs (CuPy and )?a GPU|x86-64|AVX|\b(cores|CPUs)\b")
ABSENT_ON_WINDOWS = "Windows has no "  # from `support.not_on_windows`


def fail_if_a_tool_is_missing(report):
    is_skip = report.skipped and not hasattr(report, "wasxfail")
    if is_skip and os.environ.get("FASTATTN_TEST_STRICT") == "1":
        *_, reason = report.longrepr
        if not ABSENT_HARDWARE.search(reason) and ABSENT_ON_WINDOWS not in reason:
            report.outcome = "failed"
            report.longrepr = (
                f"{reason}\nWith FASTATTN_TEST_STRICT=1 only absent hardware may skip."
            )
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return fail_if_a_tool_is_missing((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return fail_if_a_tool_is_missing((yield))


IN_USE = [fastattn.info()["isa"]]  # by full name, which `info` does not give


def use_isa(name):
    fastattn._kernels.select_isa(name)
    IN_USE.append(name)
    yield name
    IN_USE.pop()
    fastattn._kernels.select_isa(IN_USE[-1])


# On a CPU with VNNI, the name avx512 does not reach the integer tiles that do without it.
BUILDS = fastattn.info()["available_isas"]
if {"avx512", "avx512_bw"} <= fastattn._kernels.available_builds().keys():
    BUILDS.insert(-1, "avx512_bw")


@pytest.fixture(scope="module", params=BUILDS)
def isa(request):
    """Run on each target that the CPU has. Hypothesis needs a scope wider than a function."""
    yield from use_isa(request.param)


@pytest.fixture
def int8_isa():
    """The best target on which int8 is not replaced by something more exact."""
    for name in reversed(fastattn.info()["available_isas"]):
        with contextmanager(use_isa)(name):
            if fastattn._kernels.has_tiles(np.dtype("int8")):
                yield name
                return
    pytest.skip("needs AVX2")


@pytest.fixture
def small_int16(monkeypatch):
    """Use int16 even for weights that are too small to gain by it."""
    monkeypatch.setattr("fastattn.layers.linear._SMALLEST_INT16", 0)


@pytest.fixture(scope="session")
def emulated_cupy(tmp_path_factory):
    return emulator.stand_in(tmp_path_factory.mktemp("kernels"))


@pytest.fixture(scope="module", params=devices.GPUS)
def cupy(request):
    """CuPy on a real GPU, and a stand-in that runs the same kernels on the host."""
    yield from devices.use_gpu(request)


@pytest.fixture(scope="module", params=[*fastattn.info()["available_isas"], *devices.GPUS])
def device(request):
    """Run on each CPU target and each GPU. The tests see NumPy arrays either way."""
    if request.param in devices.GPUS:
        for module in devices.use_gpu(request):
            with devices.operators_on(module, request.module):
                yield request.param
    else:
        yield from use_isa(request.param)


def is_redundant(item):
    """A GPU has no thread count to vary, and two builds have the float tiles of others."""
    params = item.callspec.params if hasattr(item, "callspec") else {}
    if any(params.get(name) in ("avxvnni", "avx512_bw") for name in ("isa", "device")):
        names_a_width = re.search(r"test_(linear|quantize).py::test_int(8|16)", item.nodeid)
        return not (params.get("quantize") or names_a_width)
    return "thread_count" in item.name and any(f"[{gpu}" in item.name for gpu in devices.GPUS)


def pytest_collection_modifyitems(config, items):
    items[:] = [item for item in items if not is_redundant(item)]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def set_threads():
    """`set_num_threads`, undone when the test ends."""
    before = fastattn.get_num_threads()
    yield fastattn.set_num_threads
    fastattn.set_num_threads(before)
