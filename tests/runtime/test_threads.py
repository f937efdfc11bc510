"""The thread count and its default."""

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


@pytest.mark.parametrize("setting", [{"OMP_PROC_BIND": "true"}, {"OMP_PLACES": "threads"}])
def test_pinning_keeps_the_default(setting):
    code = "import fastattn; print(fastattn.get_num_threads())"
    assert run_python(code, **setting) == run_python(code)
