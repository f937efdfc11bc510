"""The thread count, its default, the choice of instruction set and info()."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import threadpoolctl

import fastattn
from fastattn import runtime

from fresh_process import run_python

pytestmark = pytest.mark.usefixtures("set_threads")

V2 = "sys/fs/cgroup"
V1 = "sys/fs/cgroup/cpu,cpuacct"


@pytest.fixture
def default_threads(tmp_path, monkeypatch):
    """The default on a machine with 8 CPUs and the given files."""
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(runtime, "_usable_cpus", lambda: 8)

    def with_files(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        return runtime._default_threads(tmp_path)

    return with_files


def v1_files(quota):
    return {
        "proc/self/cgroup": "5:memory:/other\n4:cpu,cpuacct:/docker/abc",
        f"{V1}/cpu.cfs_quota_us": str(quota),
        f"{V1}/cpu.cfs_period_us": "100000",
    }


def test_info():
    info = fastattn.info()
    assert info["available_isas"][0] == "baseline"
    assert info["isa"] in info["available_isas"]
    assert info["threads"] == fastattn.get_num_threads()
    assert isinstance(info["openmp"], bool)


@pytest.mark.parametrize("count", [1, 3, np.int64(5), 1024])
def test_set_num_threads(count):
    fastattn.set_num_threads(count)
    assert fastattn.get_num_threads() == count


@pytest.mark.parametrize(
    ("count", "error"),
    [(n, ValueError) for n in (0, -1, 1025, 2**70)]
    + [(n, TypeError) for n in (2.0, "2", None, True)],
)
def test_bad_count_is_refused_and_changes_nothing(count, error):
    fastattn.set_num_threads(3)
    with pytest.raises(error, match="n must be"):
        fastattn.set_num_threads(count)
    assert fastattn.get_num_threads() == 3


def test_threadpoolctl_reads_the_count():
    fastattn.set_num_threads(3)
    (ours,) = threadpoolctl.ThreadpoolController().select(internal_api="fastattn").info()
    assert (ours["user_api"], ours["num_threads"]) == ("openmp", 3)


@pytest.mark.parametrize(("user_api", "inside"), [(None, 1), ("openmp", 1), ("blas", 3)])
def test_threadpoolctl_limits_and_restores(user_api, inside):
    fastattn.set_num_threads(3)
    with threadpoolctl.threadpool_limits(1, user_api=user_api):
        assert fastattn.get_num_threads() == inside
    assert fastattn.get_num_threads() == 3


def test_last_setting_wins():
    with threadpoolctl.threadpool_limits(1):
        fastattn.set_num_threads(2)
        assert fastattn.get_num_threads() == 2


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        pytest.param({}, 8, id="no cgroups"),
        pytest.param({f"{V2}/cpu.max": "100000 100000"}, 1, id="one CPU"),
        pytest.param({f"{V2}/cpu.max": "10000 100000"}, 1, id="a tenth of a CPU"),
        pytest.param({f"{V2}/cpu.max": "250000 100000"}, 3, id="rounded up"),
        pytest.param({f"{V2}/cpu.max": "6400000 100000"}, 8, id="affinity is less"),
        pytest.param({f"{V2}/cpu.max": "max 100000"}, 8, id="unlimited"),
        pytest.param({f"{V2}/cpu.max": "100000 0", "proc/self/cgroup": "?"}, 8, id="malformed"),
        pytest.param(
            {
                "proc/self/cgroup": "0::/pod/job",
                f"{V2}/pod/cpu.max": "200000 100000",
                f"{V2}/pod/job/cpu.max": "400000 100000",
                f"{V2}/neighbour/cpu.max": "100000 100000",
            },
            2,
            id="a parent is tighter",
        ),
        pytest.param(v1_files(200000), 2, id="v1"),
        pytest.param(v1_files(-1), 8, id="v1 unlimited"),
    ],
)
def test_default_follows_the_container_quota(default_threads, files, expected):
    assert default_threads(files) == expected


@pytest.mark.parametrize(
    ("setting", "expected"), [("12", 12), (" 4,2", 4), ("", 1), ("999999", 1024)]
)
def test_omp_num_threads_beats_the_quota(default_threads, monkeypatch, setting, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    assert default_threads({f"{V2}/cpu.max": "100000 100000"}) == expected


@pytest.mark.parametrize("setting", ["0", "-2", "1.5", "many"])
def test_bad_omp_num_threads_is_ignored_with_a_warning(default_threads, monkeypatch, setting):
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    with pytest.warns(RuntimeWarning, match="OMP_NUM_THREADS"):
        assert default_threads({}) == 8


def test_import_applies_the_environment():
    code = "import fastattn; print(fastattn.info()['isa'], fastattn.get_num_threads())"
    assert run_python(code, FASTATTN_ISA="baseline", OMP_NUM_THREADS="5") == "baseline 5"


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="no CPU affinity on this system")
def test_import_follows_affinity_and_takes_the_best_target():
    run_python("""
        import os
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        import fastattn
        info = fastattn.info()
        assert info["threads"] == 1, info
        assert info["isa"] == info["available_isas"][-1], info
    """)


@pytest.mark.parametrize("setting", [{"OMP_PROC_BIND": "true"}, {"OMP_PLACES": "threads"}])
def test_pinning_keeps_the_default(setting):
    code = "import fastattn; print(fastattn.get_num_threads())"
    assert run_python(code, **setting) == run_python(code)


@pytest.mark.parametrize("name", ["avx9000", "avx512"])
def test_unavailable_target_is_a_clear_error(name):
    available = fastattn.info()["available_isas"]
    if name in available:
        name = "neon"
    message = run_python("import fastattn", succeeds=False, FASTATTN_ISA=name)
    assert f"FASTATTN_ISA={name!r}" in message
    assert ", ".join(available) in message


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86-64 has several targets")
@pytest.mark.parametrize("target", ["avx2", "avx512"])
def test_vector_code_cannot_reach_a_baseline_caller(target):
    # Linking hides which symbols were weak, so read the object files.
    root = Path(fastattn.__file__).parents[1]
    objects = list(root.glob(f"build/temp.*{sys.implementation.cache_tag}/{target}.o"))
    if not objects or not shutil.which("nm"):
        pytest.skip("needs nm and the object files that `make build` leaves")
    listing = subprocess.check_output(["nm", "-C", "--defined-only", objects[0]], text=True)
    symbols = [line.split(maxsplit=2)[1:] for line in listing.splitlines()]
    assert symbols
    assert [name for kind, name in symbols if kind == "W"] == []
    # A static initialiser would run at import, whatever the CPU.
    assert [name for _, name in symbols if name.startswith("_GLOBAL__sub_I")] == []
