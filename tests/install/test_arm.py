"""The extension, cross-built for aarch64 and run by Debian's Python for that CPU under QEMU."""

import json
import shutil
import sys

import pytest

from commands import CHECKOUT, program, run

pytestmark = pytest.mark.release

PACKAGES = ["numpy", "threadpoolctl", "ml_dtypes", "pytest", "hypothesis"]
HAS_DOT_PRODUCTS = {"neoverse-n1": True, "cortex-a53": False}
# Emulation is some fifty times slower, so of each family only these run.
QUICK = {
    "fused/test_attention.py": ["known_values", "positions"],
    "fused/test_attention_backward.py": ["hidden_contents_change_nothing_and_have_no_gradient"],
    "fused/test_quantize.py": ["integers_are_used_where_the_target_has_them"],
    "fused/test_score_options.py": ["chunks", "relative_bias_is_clipped_at_its_ends"],
    "band/test_banded.py": [
        "forward_and_backward_match_kaldi",
        "forward_and_backward_match_reference",
    ],
    "cache/test_paged_attention.py": ["a_decoding_step_matches_the_reference"],
    "cache/test_paged_cache.py": [
        "int8_is_small_and_close",
        "int8_rounds_to_the_nearest_of_256_levels",
    ],
    "core/test_guard_pages.py": ["linear_parameters", "attention_weights_and_bias_rows"],
    "layers/test_linear.py": [
        "activation_follows_its_formula",
        "every_count_of_rows",
        "layer_norm",
    ],
    "sequence/test_key_lists.py": ["sums_match_reference", "gradients_by_differences"],
    "layers/test_rotary.py": ["rope_matches_reference"],
    "sequence/test_padding.py": ["matches_paddle_lite"],
    "sequence/test_sequence.py": ["softmax_matches_paddle", "softmax_and_sum_match_reference"],
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """An aarch64 file system with Python, and in `site` the packages and fastattn."""
    compiler = program("aarch64-linux-gnu-g++", "g++-aarch64-linux-gnu")
    root = tmp_path_factory.mktemp("aarch64")
    for folder in "lists", "archives":
        (root / folder / "partial").mkdir(parents=True)
    (root / "status").touch()
    settings = {"APT::Architecture": "arm64", "APT::Architectures": "arm64"}
    settings |= {"Dir::State::Lists": root / "lists", "Dir::State::Status": root / "status"}
    settings |= {"Dir::Cache": root, "APT::Install-Recommends": "false"}
    apt = program("apt-get", "apt"), *(f"--option={key}={x}" for key, x in settings.items())
    run(*apt, "update", cwd=root)
    wanted = "python3", "libpython3-dev", "libstdc++6", "libgomp1"
    run(*apt, "install", "--yes", "--download-only", *wanted, cwd=root)
    for package in root.glob("archives/*.deb"):
        run("dpkg", "--extract", package, root, cwd=root)

    name = (root / "usr/bin/python3").resolve().name
    version = name.removeprefix("python")
    platforms = (f"--platform=manylinux{tag}_aarch64" for tag in ("_2_28", "2014"))
    pip = sys.executable, "-m", "pip", "install", "--only-binary=:all:", "--target=site"
    run(*pip, f"--python-version={version}", *platforms, *PACKAGES, cwd=root)
    run(
        *(sys.executable, "setup.py", "build", "-b", root / "build", "--build-lib", root / "site"),
        cwd=CHECKOUT,
        CXX=compiler,
        CPPFLAGS=f"-I{root}/usr/include/{name} -idirafter {root}/usr/include",
        SETUPTOOLS_EXT_SUFFIX=".so",
    )
    shutil.copytree(CHECKOUT / "tests", root / "project/tests")
    shutil.copy(CHECKOUT / "pyproject.toml", root / "project")
    return root


def python(root, cpu, *arguments):
    emulator = program("qemu-aarch64", "qemu-user"), "-cpu", cpu, "-L", root
    command = *emulator, root / "usr/bin/python3", *arguments
    return run(*command, cwd=root / "project", PYTHONPATH=str(root / "site"))


@pytest.mark.parametrize("cpu", HAS_DOT_PRODUCTS)
def test_one_build_picks_its_tiles_by_the_cpu(root, cpu):
    script = (
        "import json, numpy, fastattn; "
        "print(json.dumps([fastattn.info(), fastattn._kernels.has_tiles(numpy.dtype('int8'))]))"
    )
    info, has_int8 = json.loads(python(root, cpu, "-c", script))
    assert (info["isa"], info["openmp"], has_int8) == ("neon", True, HAS_DOT_PRODUCTS[cpu])


@pytest.mark.parametrize("cpu", HAS_DOT_PRODUCTS)
def test_each_family(root, cpu):
    tests = [f"tests/{file}::test_{name}" for file, names in QUICK.items() for name in names]
    assert " passed" in python(root, cpu, "-m", "pytest", "-q", "-k", "neon", *tests)


DOT_PRODUCT = """
#include "simd/neon.h"
using fastattn::I32;
I32 dot(I32 sum, I32 a, I32 w) { return fastattn::dot_bytes(a, w, sum); }
"""


@pytest.mark.parametrize("cpu", ["generic", "neoverse-v1", "a64fx"])
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_sdot_is_assembled_whatever_the_compiler_and_its_cpu(compiler, cpu, tmp_path):
    command = [program("aarch64-linux-gnu-g++", "g++-aarch64-linux-gnu")]
    if compiler == "clang":
        command = [program("clang++", "clang"), "--target=aarch64-linux-gnu"]
    (tmp_path / "dot.cpp").write_text(DOT_PRODUCT)
    flags = "-std=c++17", "-O2", f"-mcpu={cpu}", f"-I{CHECKOUT}/fastattn/csrc"
    run(*command, *flags, "-c", "dot.cpp", cwd=tmp_path)
    listing = run("aarch64-linux-gnu-objdump", "--disassemble", "dot.o", cwd=tmp_path)
    assert "sdot\tv0.4s, v1.16b, v2.16b" in listing
