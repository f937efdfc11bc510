"""What a user gets from each kind of install, in clean environments away from the checkout.

A build takes over a minute of CPU time, so three of them share the matrix:

    sdist, then a wheel   GCC          this Python   locked and oldest dependencies; older CPUs
    git URL               Clang        Python 3.14t  NumPy 2; the tests of threads, with no GIL
    sdist                 no OpenMP    Python 3.10   NumPy 1.26

`make test-install` runs what is not marked `release`: the first build, and one install of it.
Every download, for a build or an install, is at the version in requirements/lock.txt, or in OLDEST.
"""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from commands import CHECKOUT, LOCK, constrained_by, program, run
from manual import examples_in, offline_examples

SMOKE = Path(__file__).with_name("smoke.py")
OLDEST = {"numpy": "1.26.4", "threadpoolctl": "3.5.0"}

# -O1 shortens this build. The others test the optimiser.
NO_OPENMP_COMPILER = """#!/bin/sh
for argument; do
  case $argument in -fopenmp*) echo "unsupported option $argument" >&2; exit 1;; esac
done
exec {compiler} "$@" -O1
"""


def oldest_dependencies(folder):
    """The variables for a lock in which OLDEST takes the place of those packages."""
    kept = [line for line in LOCK.read_text().splitlines() if line.split("==")[0] not in OLDEST]
    path = folder / "oldest.txt"
    path.write_text("\n".join([*kept, *map("==".join, OLDEST.items())]))
    return constrained_by(path)


def version_in(python, package):
    script = f"from importlib.metadata import version; print(version({package!r}))"
    return run(python, "-c", script, cwd=python.parent).strip()


def interpreter(version):
    """A Python of this version that can make environments: from PATH, or else from pyenv."""
    name = f"python{version}"
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    for path in filter(None, [shutil.which(name), *sorted(pyenv.glob(f"versions/*/bin/{name}"))]):
        # A pyenv shim is on PATH even when its version is not selected, and then it fails.
        probe = subprocess.run([path, "-c", "import ensurepip"], capture_output=True, check=False)
        if probe.returncode == 0:
            return path
    return pytest.skip(f"needs {name}, with venv, on PATH or in pyenv")


def install(folder, *requirements, base=sys.executable, **variables):
    """Install into a new environment under `folder`, and return its interpreter."""
    run(base, "-m", "venv", "venv", cwd=folder)
    python = folder / "venv/bin/python"
    # Without the cache, or pip could reuse a wheel that another compiler built.
    run(python, "-m", "pip", "install", "--no-cache-dir", *requirements, cwd=folder, **variables)
    return python


def copy_checkout(destination):
    """The checkout less its build products: an old egg-info would hide gaps in MANIFEST.in."""
    products = shutil.ignore_patterns(".*", "build", "dist", "venv", "*.egg-info", "*.so")
    return shutil.copytree(CHECKOUT, destination, ignore=products)


def run_readme(python, select=offline_examples):
    script = "".join(example.code for example in select(CHECKOUT / "README.md"))
    run(python, "-c", script, cwd=python.parent)


def smoke(python, *emulator, serial=False):
    """Check every kernel family, and return what the `fastattn info` script prints."""
    run(*emulator, python, "-W", "error", SMOKE, *["--serial"] * serial, cwd=python.parent)
    if not emulator:
        run(python, CHECKOUT / "examples/demo.py", cwd=python.parent)
        run_readme(python)
    script = python.with_name("fastattn")
    command = (*emulator, python, script) if emulator else (script,)  # QEMU cannot run a script
    info = json.loads(run(*command, "info", cwd=python.parent))
    assert info["version"]
    return info


def emulator(cpu):
    if platform.machine() != "x86_64":
        pytest.skip("needs an x86-64 machine")
    return program("qemu-x86_64", "qemu-user"), "-cpu", cpu


@pytest.fixture(scope="module")
def source_tree(tmp_path_factory):
    return copy_checkout(tmp_path_factory.mktemp("source") / "tree")


def reusing_tiles(folder):
    """The variables for a build that starts from copies of the objects that `make build` left.

    setup.py keeps an object only if its command, its compiler and the contents of all its sources
    are the same. So a header that the sdist lacks still fails the build.
    """
    objects = CHECKOUT / f"build/temp.{sysconfig.get_platform()}-{sys.implementation.cache_tag}"
    if objects.exists():
        shutil.copytree(objects, folder / "temp", ignore=shutil.ignore_patterns("_kernels*"))
    (folder / "build.cfg").write_text(f"[build_ext]\nbuild_temp = {folder / 'temp'}\n")
    return {"DIST_EXTRA_CONFIG": str(folder / "build.cfg")}


@pytest.fixture(scope="module")
def products(source_tree, tmp_path_factory):
    """The folder in which `make wheel` has left an sdist, and the wheel that it then repaired."""
    environment = f"VENV={sys.prefix}", f"--assume-old={sys.prefix}/wheel.installed"
    compiler = {"CXX": "g++"} if shutil.which("g++") else {}
    reuse = reusing_tiles(tmp_path_factory.mktemp("objects"))
    run("make", "wheel", *environment, cwd=source_tree, **compiler, **reuse)
    return source_tree / "build/wheel"


@pytest.fixture(scope="module")
def sdist(products):
    return next(products.glob("*.tar.gz"))


@pytest.fixture(scope="module")
def wheel(products):
    return next(products.glob("*.whl"))


@pytest.fixture(scope="module")
def python(wheel, tmp_path_factory):
    return install(tmp_path_factory.mktemp("installed"), wheel)


def test_sdist_builds_and_runs(python):
    info = smoke(python)
    assert info["isa"] == info["available_isas"][-1]
    assert info["openmp"] or sys.platform != "linux"


def test_the_build_and_the_install_follow_the_lock(wheel, python):
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith(".dist-info/WHEEL"))
        (builder,) = re.findall(r"Generator: setuptools \((.+)\)", archive.read(name).decode())
    pins = {f"setuptools=={builder}", f"numpy=={version_in(python, 'numpy')}"}
    assert pins <= set(LOCK.read_text().split())


def test_wheel_holds_the_package_its_types_and_its_gpu_sources_only(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    kernels = {path.relative_to(CHECKOUT).as_posix() for path in CHECKOUT.glob("fastattn/*/*.cu*")}
    assert {"fastattn/py.typed", "fastattn/_kernels.pyi", *kernels} <= names
    assert all(name.startswith("fastattn/") for name in names)
    assert {Path(name).suffix for name in names} == {".py", ".pyi", ".so", ".typed", ".cu", ".cuh"}


@pytest.mark.release
@pytest.mark.skipif(sys.version_info >= (3, 13), reason="NumPy 1.26 ends at Python 3.12")
def test_same_wheel_serves_the_oldest_dependencies(wheel, tmp_path):
    python = install(tmp_path, wheel, **oldest_dependencies(tmp_path))
    assert {name: version_in(python, name) for name in OLDEST} == OLDEST
    smoke(python)


IN_TURNS = """
import os, sys
for name in sys.argv[1:]:
    __import__(name)
import fastattn, numpy as np
assert fastattn.__file__.startswith(sys.prefix)
x, before = np.ones((8, 512, 64), "f"), len(os.listdir("/proc/self/task"))
fastattn.set_num_threads(2)
assert np.allclose(fastattn.attention(x, x, x), 1)
assert len(os.listdir("/proc/self/task")) > before, "no worker was started"
if torch := sys.modules.get("torch"):
    for _ in range(3):
        assert (torch.ones(512, 512) @ torch.ones(512, 512) == 512).all()
        assert np.allclose(fastattn.attention(x, x, x), 1)
"""


@pytest.mark.release
@pytest.mark.usefixtures("products")
def test_a_repaired_wheel_has_threads_alone_and_beside_pytorch(source_tree, tmp_path):
    (repaired,) = source_tree.glob("dist/*manylinux*.whl")
    python = install(tmp_path, "--only-binary=:all:", repaired, PATH="")  # so, with no compiler
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    assert list(packages.glob("fastattn.libs/libgomp-*"))
    smoke(python)
    run(python, "-c", IN_TURNS, cwd=tmp_path)
    (packages / "pytorch.pth").write_text(sysconfig.get_path("purelib"))
    for order in ("torch", "fastattn"), ("fastattn", "torch"):
        run(python, "-c", IN_TURNS, *order, cwd=tmp_path)
    run_readme(python, examples_in)  # with the heavy packages, which that .pth file lends


def test_source_tree_that_hides_the_install_says_what_to_do(python, source_tree):
    message = run(python, "-c", "import fastattn", cwd=source_tree, succeeds=False)
    assert "ImportError" in message
    assert "pip install -e ." in message


@pytest.mark.release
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


@pytest.mark.release
def test_forcing_a_target_that_the_cpu_lacks(python, tmp_path):
    command = *emulator("Nehalem"), python, "-c", "import fastattn"
    message = run(*command, cwd=tmp_path, succeeds=False, FASTATTN_ISA="avx2")
    assert "FASTATTN_ISA='avx2'" in message


@pytest.mark.release
def test_git_url_with_clang_on_the_newest_python_with_no_gil(tmp_path):
    base, clang, git = interpreter("3.14t"), program("clang++", "clang"), program("git", "git")
    # A repository of its own, so that uncommitted changes are tested too.
    tree = copy_checkout(tmp_path / "repository")
    identity = "-c", "user.name=Test", "-c", "user.email=test@example.com"
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Snapshot"]):
        run(git, *identity, *arguments, cwd=tree)
    python = install(tmp_path, f"git+{tree.as_uri()}", "numpy>=2", base=base, CXX=clang)
    run(python, "-m", "pip", "install", "pytest", "hypothesis", "ml_dtypes", cwd=tmp_path)
    script = "import sys, fastattn.nn; assert not sys._is_gil_enabled()"
    run(python, "-W", "error", "-c", script, cwd=tmp_path)
    tests = "runtime/test_concurrent_calls.py", "runtime/test_threads.py", "cache/test_guard.py"
    run(python.with_name("pytest"), *(tree / "tests" / name for name in tests), cwd=tmp_path)

    probe = [clang, "-fopenmp", "-fsyntax-only", "-include", "omp.h", "-xc++", os.devnull]
    has_openmp = subprocess.run(probe, capture_output=True, check=False).returncode == 0
    assert smoke(python, serial=not has_openmp)["openmp"] is has_openmp
    if not has_openmp:
        pytest.skip("Clang's threads need its OpenMP run time (Debian's libomp-dev)")


@pytest.mark.release
def test_sdist_without_openmp_on_the_oldest_python(sdist, tmp_path):
    base = interpreter("3.10")
    wrapper = tmp_path / "c++"
    wrapper.write_text(NO_OPENMP_COMPILER.format(compiler=os.environ.get("CXX", "c++")))
    wrapper.chmod(0o755)
    python = install(tmp_path, sdist, base=base, CXX=str(wrapper), **oldest_dependencies(tmp_path))
    assert version_in(python, "numpy") == OLDEST["numpy"]
    assert smoke(python, serial=True)["openmp"] is False
    assert "has no OpenMP" in run(python, SMOKE, cwd=tmp_path, succeeds=False)
