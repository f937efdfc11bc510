"""How setup.py looks for OpenMP, with a stand-in for Apple's Clang."""

import runpy

import pytest

from commands import CHECKOUT

# It succeeds only with OpenMP in the front end, the header's folder and the library.
APPLE_CLANG = """#!/bin/sh
case "$*" in "-Xpreprocessor -fopenmp -I$FOLDER/include"*"-L$FOLDER/lib"*-lomp*) exit 0;; esac
exit 1
"""


@pytest.fixture
def find_flags(tmp_path, monkeypatch):
    (compiler := tmp_path / "clang++").write_text(APPLE_CLANG)
    compiler.chmod(0o755)
    monkeypatch.setenv("FOLDER", str(tmp_path))
    monkeypatch.setenv("LIBOMP_PREFIX", str(tmp_path))
    return lambda: runpy.run_path(str(CHECKOUT / "setup.py"))["openmp_flags"]([str(compiler)])


@pytest.mark.parametrize("part", ["", "/libomp"])
def test_libomp_is_found(tmp_path, find_flags, capsys, part):
    (include := tmp_path / f"include{part}").mkdir(parents=True)
    (include / "omp.h").touch()
    assert find_flags() == (
        ["-Xpreprocessor", "-fopenmp", f"-I{include}"],
        [f"-L{tmp_path}/lib{part}", f"-Wl,-rpath,{tmp_path}/lib{part}", "-lomp"],
    )
    assert capsys.readouterr().err == ""


def test_a_build_without_it_warns(find_flags, capsys):
    assert find_flags() == ([], [])
    assert "ONE THREAD" in capsys.readouterr().err
