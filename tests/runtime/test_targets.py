"""The instruction set: what import chooses, and what info() reports."""

import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fastattn
import fastattn.nn

from fresh_process import run_python
from support import assert_same_bits, normal, not_on_windows


def test_info():
    info = fastattn.info()
    assert info["available_isas"][0] == "baseline"
    assert info["isa"] in info["available_isas"]
    assert info["threads"] == fastattn.get_num_threads()
    assert isinstance(info["openmp"], bool)


@pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs Linux on x86-64"
)
def test_the_targets_are_those_of_the_flags_that_linux_lists():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    avx512 = {"avx512f", "avx512bw", "avx512dq", "avx512vl"} <= flags
    runs = {
        "baseline": True,
        "avx2": {"avx2", "fma", "f16c"} <= flags,
        "avxvnni": "avx_vnni" in flags or (avx512 and "avx512_vnni" in flags),
        "avx512": avx512,
    }
    assert fastattn.info()["available_isas"] == [name for name in runs if runs[name]]


@pytest.mark.skipif("avxvnni" not in fastattn.info()["available_isas"], reason="needs AVX-VNNI")
def test_avxvnni_has_the_bits_of_avx2_except_in_int8():
    x = normal(np.random.default_rng(0), (300, 130))
    x[::7, 5] = 300  # an outlier
    before, results = fastattn.info()["isa"], []
    try:
        for name in ("avx2", "avxvnni"):
            fastattn._kernels.select_isa(name)
            assert fastattn.info()["isa"] == name
            layers = [fastattn.nn.Linear.from_weights(x, quantize=q) for q in (None, "int16")]
            attended = [fastattn.attention(*[x[None]] * 3, quantize=q) for q in (None, "int16")]
            results.append((*(linear(x) for linear in layers), *attended))
    finally:
        fastattn._kernels.select_isa(before)
    assert_same_bits(*results)


def test_import_applies_the_environment():
    code = "import fastattn; print(fastattn.info()['isa'], fastattn.get_num_threads())"
    assert run_python(code, FASTATTN_ISA="baseline", OMP_NUM_THREADS="5") == "baseline 5"


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs to choose its CPUs")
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


def inspected(build, tool, *options):
    """What a tool says of an object file. Linking would hide whose code is whose."""
    if platform.machine() != "x86_64":
        pytest.skip("only x86-64 compiles targets with their own flags")
    root = Path(fastattn.__file__).parents[1]
    objects = list(root.glob(f"build/temp.*{sys.implementation.cache_tag}/{build}.o"))
    if not objects or not shutil.which(tool):
        pytest.skip(f"needs {tool} and the object files that `make build` leaves")
    return subprocess.check_output([tool, *options, objects[0]], text=True)


@not_on_windows("ELF objects")
def test_the_two_builds_of_avxvnni_differ_in_their_encoding_alone():
    vex, evex = (inspected(name, "objdump", "-dw") for name in ("avxvnni", "avxvnni_evex"))
    assert not re.search(r":\t62 ", vex)  # the first byte of every EVEX instruction
    products = re.findall(r":\tc4 .*(vpdp.*)", vex)
    assert {text.split()[0] for text in products} == {"vpdpbusd", "vpdpwssd"}
    assert products == re.findall(r":\t62 .*(vpdp.*)", evex)


@pytest.mark.parametrize("build", ["avx2", "avxvnni", "avxvnni_evex", "avx512_bw", "avx512"])
@not_on_windows("ELF objects")
def test_vector_code_cannot_reach_a_baseline_caller(build):
    listing = inspected(build, "nm", "-C", "--defined-only")
    symbols = [line.split(maxsplit=2)[1:] for line in listing.splitlines()]
    assert symbols
    assert [name for kind, name in symbols if kind == "W"] == []
    # A static initialiser would run at import, whatever the CPU.
    assert [name for _, name in symbols if name.startswith("_GLOBAL__sub_I")] == []
