"""What setup.py does with the two `-arch` flags of a universal Python on macOS."""

import runpy
from types import SimpleNamespace

import pytest
from setuptools.errors import PlatformError

from commands import CHECKOUT

UNIVERSAL = ["true", "-arch", "arm64", "-arch", "x86_64"]


def toolchain():
    commands = dict.fromkeys(["compiler_so_cxx", "linker_so_cxx"], UNIVERSAL)
    compiler = SimpleNamespace(compiler_type="unix", compiler_cxx=["true"], **commands)
    build = runpy.run_path(str(CHECKOUT / "setup.py"))["BuildKernels"]
    return build._toolchain(SimpleNamespace(compiler=compiler))[:2]


@pytest.mark.parametrize("setting", ["", "-arch x86_64 -arch arm64"])
def test_two_architectures_are_refused_with_what_to_set(monkeypatch, setting):
    monkeypatch.setenv("ARCHFLAGS", setting)
    with pytest.raises(PlatformError, match=r"set ARCHFLAGS='-arch arm64' or .*x86_64"):
        toolchain()


def test_that_setting_reaches_the_compiler_and_the_linker(monkeypatch):
    monkeypatch.setenv("ARCHFLAGS", "-arch arm64")
    for command in toolchain():
        assert "arm64" in command
        assert "x86_64" not in command
