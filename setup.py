"""Builds the one extension. The package's metadata is in pyproject.toml."""

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from itertools import dropwhile, pairwise
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, PlatformError

PACKAGE = Path("fastattn")
CSRC = PACKAGE / "csrc"
KERNELS = PACKAGE / "_kernels.pyx"

# No contraction: every fma is explicit, so full and tail tiles round alike.
COMMON_FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=off", "-fvisibility=hidden", f"-I{CSRC}"]
# On the command line, so that they reach the inline functions of .pxd files too.
DIRECTIVES = "boundscheck=False,wraparound=False,cdivision=True,auto_pickle=False"

# Inherited flags to drop, by prefix. Fast math loses NaN and turns on flush-to-zero for the whole
# process; link-time optimisation could move AVX code into a baseline caller.
UNSAFE_FLAGS: tuple[str, ...] = (
    "-Ofast",
    "-ffast-math",
    "-ffinite-math-only",
    "-funsafe-math",
    "-flto",
)
UNSAFE_FLAGS += ("-ffat-lto-objects", "-fuse-linker-plugin")
# CPython's wrapping integers keep the compiler from simplifying the tiles' loop counters.
WRAPPING_FLAGS = ("-fwrapv", "-fno-strict-overflow")

# The pause call is OpenMP 5. Without it a forked child would hang, so older run times do not count.
OPENMP_PROBE = """
#include <omp.h>
int main() {
  int threads = 0;
#pragma omp parallel reduction(+ : threads)
  threads += 1;
  return omp_pause_resource_all(omp_pause_soft) + threads;
}
"""
# Of Homebrew on Arm and on Intel, MacPorts, and a conda environment.
LIBOMP_PREFIXES = ("/opt/homebrew/opt/libomp", "/usr/local/opt/libomp", "/opt/local", sys.prefix)
NO_THREADS = """
WARNING: the compiler has no OpenMP 5, so fastattn will run on ONE THREAD.
Install the run time (macOS: brew install libomp; Debian's Clang: apt install libomp-dev), or set
LIBOMP_PREFIX to where it is, and build again.
"""

# The folder of the Windows Python to build for, if any. tools/windows names one to build on Linux.
CROSS_PYTHON = os.environ.get("FASTATTN_WINDOWS_PYTHON")
WINDOWS_PYTHON = CROSS_PYTHON or (sys.base_prefix if sys.platform == "win32" else None)
# GCC spills AVX vectors as if Windows aligned the stack for them, which it does not.
WINDOWS_FLAGS = ["-DMS_WIN64", "-DNDEBUG", "-Wa,-muse-unaligned-vector-move"]
NO_MINGW = "fastattn needs MinGW-w64's 64-bit g++ on the PATH: install it, as from winlibs.com"


def without(prefixes: tuple[str, ...], command: Iterable[str]) -> list[str]:
    return [word for word in command if not word.startswith(prefixes)]


def for_one_architecture(command: Sequence[str]) -> list[str]:
    """Make every `-arch` flag name the one in ARCHFLAGS. A universal Python on macOS passes two."""
    flags = os.environ.get("ARCHFLAGS") or " ".join(command)
    names = sorted(set(re.findall(r"(?<!\S)-arch\s+(\S+)", flags)))
    if len(names) > 1:
        choices = " or ".join(f"ARCHFLAGS='-arch {name}'" for name in names)
        raise PlatformError(f"fastattn builds for one architecture at a time: set {choices}")
    words = pairwise(["", *command])
    return [names[0] if names and before == "-arch" else word for before, word in words]


def accepts(command: Sequence[str], program: str, link: Sequence[str]) -> bool:
    """Whether `command` compiles and links `program`, which is never run."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "probe.cpp")
        source.write_text(program)
        arguments = [*command, str(source), *link, "-o", str(source.with_suffix(""))]
        return subprocess.run(arguments, capture_output=True, check=False).returncode == 0


def openmp_flags(compiler: Sequence[str]) -> tuple[list[str], list[str]]:
    """Those that compile and link with threads. If there are none, it warns."""
    candidates = [(["-fopenmp"], ["-fopenmp"])]
    # Apple's Clang has OpenMP only in its front end, and no run time.
    prefixes = [os.environ.get("LIBOMP_PREFIX"), *LIBOMP_PREFIXES]
    for prefix in filter(None, prefixes):
        for part in "", "/libomp":  # MacPorts has folders of that name
            if Path(include := f"{prefix}/include{part}", "omp.h").is_file():
                lib = f"{prefix}/lib{part}"
                link = [f"-L{lib}", f"-Wl,-rpath,{lib}", "-lomp"]
                candidates.append((["-Xpreprocessor", "-fopenmp", f"-I{include}"], link))
    for flags, link in candidates:
        if accepts([*compiler, *flags], OPENMP_PROBE, link):
            return flags, link
    print(NO_THREADS, file=sys.stderr, flush=True)
    return [], []


def windows_toolchain() -> tuple[list[str], list[str], str]:
    """As `BuildKernels._toolchain`, but with none of Python's own flags, which are for MSVC."""
    program = shutil.which(os.environ.get("CXX", "g++"))
    if not program or b"x86_64-w64-mingw32" not in subprocess.check_output(
        [program, "-dumpmachine"]
    ):
        raise PlatformError(NO_MINGW)
    banner = subprocess.check_output([program, "--version"], text=True)
    return [program, *COMMON_FLAGS, *WINDOWS_FLAGS], [program, "-shared", "-static", "-s"], banner


def windows_python_flags(folder: str) -> tuple[list[str], list[str]]:
    """Those that compile and link against that Python."""
    is_free = not CROSS_PYTHON and sysconfig.get_config_var("Py_GIL_DISABLED")
    (library,) = Path(folder).glob("python3??t.dll" if is_free else "python3[0-9][0-9].dll")
    return [f"-I{folder}/include", *(["-DPy_GIL_DISABLED=1"] if is_free else [])], [str(library)]


def registered_targets(compiler: Sequence[str]) -> dict[str, list[str]]:
    """The flags of each target that the registry lists for the compiler's architecture."""
    command = [*compiler, "-E", "-P", "-x", "c++", str(CSRC / "targets.def")]
    registry = subprocess.check_output(command, text=True)
    entries = re.findall(r'FASTATTN_TARGET\((\w+),\s*(".*?"),', registry)
    return {name: flags.replace('"', "").split() for name, flags in entries}


def make(
    output: Path, command: Sequence[str], inputs: Iterable[Path], tool: str, log: Path
) -> Path:
    """Run `command -o output`, unless the log shows that the same recipe made `output`.

    A recipe is the command, the tool's version and the contents of the inputs.
    """
    recipe = hashlib.sha256(repr((command, tool)).encode())
    for path in sorted(inputs):
        recipe.update(hashlib.sha256(path.read_bytes()).digest())
    stamp = log / f"{output.name}.recipe"
    if output.exists() and stamp.exists() and stamp.read_text() == recipe.hexdigest():
        return output

    stamp.unlink(missing_ok=True)
    output.parent.mkdir(parents=True, exist_ok=True)
    arguments = [*command, "-o", str(output)]
    print(shlex.join(arguments), flush=True)
    if subprocess.run(arguments, check=False).returncode != 0:
        raise CompileError(f"could not build {output}")
    stamp.write_text(recipe.hexdigest())
    return output


class BuildKernels(build_ext):
    """Compiles each target with its own flags: in parallel, and only what changed."""

    def build_extension(self, ext: Extension) -> None:
        compiler, linker, compiler_version = self._toolchain()
        temp = Path(self.build_temp)
        temp.mkdir(parents=True, exist_ok=True)
        if self.force:
            for stamp in temp.glob("*.recipe"):
                stamp.unlink()

        targets = registered_targets(compiler)
        headers = [*CSRC.rglob("*.h"), CSRC / "targets.def"]
        if WINDOWS_PYTHON:  # whose threads need no OpenMP
            flags, libraries = windows_python_flags(WINDOWS_PYTHON)
        else:
            flags, libraries = openmp_flags(compiler)
            flags = [*flags, *(f"-I{folder}" for folder in self.compiler.include_dirs)]

        def compile_object(name: str, source: Path, command: list[str]) -> Path:
            command = [*command, "-c", str(source)]
            return make(temp / f"{name}.o", command, [source, *headers], compiler_version, temp)

        def compile_target(name: str) -> Path:
            names = [f"-DBUILD={name}", f"-DTARGET={name.partition('_')[0]}"]
            command = [*without(WRAPPING_FLAGS, compiler), *targets[name], *names]
            return compile_object(name, CSRC / "target.cpp", command)

        def compile_kernels() -> Path:
            cython = [sys.executable, "-m", "cython", "-3", "--cplus", "-X", DIRECTIVES]
            inputs = [KERNELS, *PACKAGE.rglob("*.px[di]")]
            source = make(
                temp / "_kernels.cpp", [*cython, str(KERNELS)], inputs, version("Cython"), temp
            )
            return compile_object("_kernels", source, [*compiler, f"-I{PACKAGE}", *flags])

        with ThreadPoolExecutor(self.parallel or os.cpu_count()) as pool:
            jobs = [
                pool.submit(compile_kernels),
                *(pool.submit(compile_target, t) for t in targets),
            ]
        # Of duplicate weak symbols the linker keeps the first, so baseline code goes first.
        objects = [job.result() for job in jobs]
        link = [*linker, *map(str, objects), *libraries]
        make(Path(self.get_ext_fullpath(ext.name)), link, objects, compiler_version, temp)

    def copy_extensions_to_source(self) -> None:
        """Swap the file in by renaming: overwriting would crash processes that have it loaded."""
        for ext in self.extensions:
            name = ext.name.replace(".", os.sep) + sysconfig.get_config_var("EXT_SUFFIX")
            built, in_place = Path(self.build_lib, name), Path(name)
            if not in_place.exists() or in_place.read_bytes() != built.read_bytes():
                staged = in_place.with_suffix(f".{os.getpid()}.tmp")
                shutil.copy(built, staged)
                staged.replace(in_place)

    def _toolchain(self) -> tuple[list[str], list[str], str]:
        """The compile command, the link command and the compiler's version text."""
        if WINDOWS_PYTHON:
            return windows_toolchain()
        commands = vars(self.compiler)
        compiler = [*without(UNSAFE_FLAGS, commands["compiler_so_cxx"]), *COMMON_FLAGS]
        # Link with the compiler itself. setuptools keeps Python's own linker when CXX is set, and
        # g++ would pair Clang's objects with the wrong OpenMP run time.
        link_flags = dropwhile(lambda word: not word.startswith("-"), commands["linker_so_cxx"])
        if any(flag.startswith("-fsanitize") for flag in compiler):
            # Wrapping would hide signed overflow, and instrumented tiles optimise slowly.
            compiler = [*without(WRAPPING_FLAGS, compiler), "-O1"]
        linker = without(UNSAFE_FLAGS, [*commands["compiler_cxx"], *link_flags])
        try:
            program = without(UNSAFE_FLAGS, commands["compiler_cxx"])
            banner = subprocess.check_output([*program, "--version"], text=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise PlatformError(
                f"fastattn needs a C++17 compiler: install g++ or clang++, or set CXX ({error})"
            ) from error
        return for_one_architecture(compiler), for_one_architecture(linker), banner


class Wheel(bdist_wheel):
    """Names a wheel after the Python that it is for, which may not be the one that builds it."""

    def get_tag(self) -> tuple[str, str, str]:
        if not CROSS_PYTHON:
            return super().get_tag()
        _, (library,) = windows_python_flags(CROSS_PYTHON)
        python = Path(library).stem.replace("python", "cp")
        return python, python, "win_amd64"


if __name__ == "__main__":
    setup(
        ext_modules=[Extension("fastattn._kernels", [str(KERNELS)], language="c++")],
        cmdclass={"build_ext": BuildKernels, "bdist_wheel": Wheel},
    )
