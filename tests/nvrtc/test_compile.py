"""NVRTC compiles every kernel to machine code, which needs no GPU."""

import ctypes
from importlib.metadata import files as installed_files
from importlib.resources import files

import pytest

from fastattn.cuda._source import options, source

FAMILIES = sorted(x.name[:-3] for x in files("fastattn.cuda").iterdir() if x.name.endswith(".cu"))


@pytest.fixture(scope="module")
def nvrtc():
    paths = {path.name: path.locate() for path in installed_files("nvidia-cuda-nvrtc-cu12")}
    ctypes.CDLL(next(x for name, x in paths.items() if name.startswith("libnvrtc-builtins.so")))
    return ctypes.CDLL(paths["libnvrtc.so.12"])


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
@pytest.mark.parametrize("itemsize", [4, 8])
@pytest.mark.parametrize("family", FAMILIES)
def test_compiles_without_warnings(nvrtc, family, itemsize, architecture):
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    code = source(family).encode()
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), code, None, 0, None, None) == 0
    added_by_cupy = "-ftz=true", f"-arch={architecture}"
    flags = [flag.encode() for flag in (*options(itemsize), *added_by_cupy)]
    status = nvrtc.nvrtcCompileProgram(program, len(flags), (ctypes.c_char_p * len(flags))(*flags))
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    log = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    assert (status, log.value.decode()) == (0, "")
