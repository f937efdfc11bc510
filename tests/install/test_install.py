"""What a user gets from the sdist, in clean environments away from the checkout.

The extension is compiled twice in all: once as usual and once without OpenMP.
"""

import json
import os
import platform
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
SMOKE = Path(__file__).with_name("smoke.py")
# A forced OpenBLAS kernel would crash an emulated older CPU.
NOT_INHERITED = ("PYTHONPATH", "FASTATTN_", "OMP_", "OPENBLAS_")

NO_OPENMP_COMPILER = """#!/bin/sh
for argument; do
  case $argument in -fopenmp*) echo "unsupported option $argument" >&2; exit 1;; esac
done
exec {compiler} "$@"
"""


def run(*command, cwd, succeeds=True, **variables):
    """Return the command's stdout, or its stderr if it is meant to fail."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(NOT_INHERITED)}
    result = subprocess.run(
        command,
        cwd=cwd,
        env=inherited | variables,
        capture_output=True,
        text=True,
        timeout=1800,
        check=False,
    )
    assert (result.returncode == 0) == succeeds, result.stdout + result.stderr
    return result.stdout if succeeds else result.stderr


def install(folder, *requirements, **variables):
    """Install into a new environment under `folder`, and return its interpreter."""
    run(sys.executable, "-m", "venv", "venv", cwd=folder)
    python = folder / "venv/bin/python"
    run(python, "-m", "pip", "install", *requirements, cwd=folder, **variables)
    return python


def smoke(python, *emulator):
    return json.loads(run(*emulator, python, SMOKE, cwd=python.parent))


def emulator(cpu):
    if platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"):
        pytest.skip("needs an x86-64 machine and qemu-x86_64 (Debian's qemu-user)")
    return "qemu-x86_64", "-cpu", cpu


@pytest.fixture(scope="module")
def source_tree(tmp_path_factory):
    """The checkout less its build products: an old egg-info would hide gaps in MANIFEST.in."""
    products = shutil.ignore_patterns(".*", "build", "dist", "venv", "*.egg-info", "*.so")
    return shutil.copytree(CHECKOUT, tmp_path_factory.mktemp("source") / "tree", ignore=products)


@pytest.fixture(scope="module")
def sdist(source_tree, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    run(sys.executable, "-m", "build", "--sdist", "--outdir", folder, cwd=source_tree)
    return next(folder.glob("*.tar.gz"))


@pytest.fixture(scope="module")
def wheel(sdist, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", sdist, cwd=folder)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def python(wheel, tmp_path_factory):
    return install(tmp_path_factory.mktemp("installed"), wheel)


def test_sdist_builds_and_runs(python):
    info = smoke(python)
    assert info["isa"] == info["available_isas"][-1]
    assert info["openmp"] or sys.platform != "linux"


def test_wheel_holds_the_package_and_its_types_only(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert {"fastattn/py.typed", "fastattn/_kernels.pyi"} <= names
    assert all(name.startswith("fastattn/") for name in names)
    assert {Path(name).suffix for name in names} == {".py", ".pyi", ".so", ".typed"}


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="NumPy 1.26 ends at Python 3.12")
def test_same_wheel_serves_the_oldest_dependencies(wheel, tmp_path):
    smoke(install(tmp_path, wheel, "numpy==1.26.*", "threadpoolctl==3.5.0"))


def test_source_tree_that_hides_the_install_says_what_to_do(python, source_tree):
    message = run(python, "-c", "import fastattn", cwd=source_tree, succeeds=False)
    assert "ImportError" in message
    assert "pip install -e ." in message


@pytest.mark.parametrize(
    ("cpu", "targets"),
    [
        ("Nehalem", ["baseline"]),
        ("SandyBridge", ["baseline"]),
        ("Haswell", ["baseline", "avx2"]),
    ],
)
def test_older_cpu(python, cpu, targets):
    info = smoke(python, *emulator(cpu))
    assert (info["available_isas"], info["isa"]) == (targets, targets[-1])


def test_forcing_a_target_that_the_cpu_lacks(python, tmp_path):
    command = *emulator("Nehalem"), python, "-c", "import fastattn"
    message = run(*command, cwd=tmp_path, succeeds=False, FASTATTN_ISA="avx2")
    assert "FASTATTN_ISA='avx2'" in message


def test_compiler_without_openmp_builds_serial(sdist, tmp_path):
    wrapper = tmp_path / "c++"
    wrapper.write_text(NO_OPENMP_COMPILER.format(compiler=os.environ.get("CXX", "c++")))
    wrapper.chmod(0o755)
    python = install(tmp_path, sdist, CXX=str(wrapper))
    assert smoke(python)["openmp"] is False
