"""The instruction set: what import chooses, and what info() reports."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fastattn

from fresh_process import run_python


def test_info():
    info = fastattn.info()
    assert info["available_isas"][0] == "baseline"
    assert info["isa"] in info["available_isas"]
    assert info["threads"] == fastattn.get_num_threads()
    assert isinstance(info["openmp"], bool)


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


@pytest.mark.parametrize("name", ["avx9000", "avx512"])
def test_unavailable_target_is_a_clear_error(name):
    available = fastattn.info()["available_isas"]
    if name in available:
        name = "neon"
    message = run_python("import fastattn", succeeds=False, FASTATTN_ISA=name)
    assert f"FASTATTN_ISA={name!r}" in message
    assert ", ".join(available) in message


@pytest.mark.skipif(
    platform.machine() != "x86_64", reason="only x86-64 compiles targets with their own flags"
)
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
