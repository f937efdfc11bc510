"""A stand-in for the little of CuPy that fastattn uses, which runs the kernels on the host."""

import ctypes
import functools
import re
import shutil
import subprocess
import tempfile
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import ClassVar

import numpy as np
import pytest


class Device(nullcontext):
    def __init__(self, number):
        super().__init__()
        self.id = number


class Stream:
    """Work runs at once, but each stream knows which launches a GPU would have ordered before."""

    entered: ClassVar[list] = []
    by_address: ClassVar[dict] = {}
    finished: ClassVar[set] = set()  # the launches that the host has waited for

    def __init__(self):
        self.ptr, self.launches, self.follows = id(self), set(), set()
        self.by_address[self.ptr] = self

    def __enter__(self):
        self.entered.append(self)
        return self

    def __exit__(self, *error):
        self.entered.pop()

    @classmethod
    def from_external(cls, stream):
        return cls.by_address[stream.__cuda_stream__()[1]]

    def launch(self):
        self.launches.add(launch := object())
        return launch

    def record(self):
        return self.launches | self.follows

    def wait_event(self, event):
        self.follows |= event

    def synchronize(self):
        self.finished.update(self.record())


Stream.entered.append(Stream())


class GpuArray:
    """Wraps a NumPy array, and like a CuPy array will not turn into one."""

    def __init__(self, host, device=0):
        self.host, self.device = host, Device(device)
        self.data = SimpleNamespace(ptr=host.ctypes.data)
        for name in ("shape", "strides", "dtype", "ndim", "size", "itemsize", "flags"):
            setattr(self, name, getattr(host, name))

    def __array__(self, *args, **options):
        raise AssertionError("a GPU array was read on the host")

    def __dlpack_device__(self):
        return 2, self.device.id

    def __len__(self):
        return len(self.host)

    def __getitem__(self, index):
        return GpuArray(self.host[index])

    def __setitem__(self, index, other):
        with np.errstate(all="ignore"):
            self.host[index] = other.host

    def astype(self, dtype, order, copy=True):
        return GpuArray(self.host.astype(dtype, order, copy=copy))

    def reshape(self, *shape):
        return GpuArray(self.host.reshape(shape))

    def get(self):
        return self.host.copy()


def _empty(shape, dtype):
    return GpuArray(np.full(shape, np.nan if np.dtype(dtype).kind == "f" else -1, dtype))


def _by_value(argument):
    if isinstance(argument, GpuArray):
        return np.array(argument.data.ptr)
    assert argument is not None, "not every CuPy passes None as a null pointer"
    assert np.size(argument) == 1
    return np.asarray(argument)


def _launch(function, grid, block, arguments):
    assert block == (256,)
    Stream.entered[-1].launch()
    values = [_by_value(argument) for argument in arguments]
    pointers, sizes = np.array([[x.ctypes.data, x.nbytes] for x in values] + [[0, 0]]).T.copy()
    function.restype = ctypes.c_char_p
    assert function(*grid, pointers.ctypes, sizes.ctypes) is None


def stand_in(folder):
    """The module, which builds its kernels in `folder`."""
    if not shutil.which("g++"):
        pytest.skip("emulating a GPU needs g++")
    compiler = ["g++", "-xc++", "-U_FORTIFY_SOURCE", "-fno-gnu-unique", "-fcf-protection=none"]
    compiler += ["-include", Path(__file__).with_name("cuda.h")]

    @functools.cache
    def raw_module(code, options):
        run = functools.partial(subprocess.run, text=True, check=True, stdout=subprocess.PIPE)
        expanded = run(["g++", "-xc++", *options, "-E", "-P", "-"], input=code).stdout
        for name in re.findall(r"__launch_bounds__\(kBlock\)\s+(\w+)", expanded):
            code += (
                f'extern "C" const char* run_{name}(unsigned blocks, void** args, size_t* sizes)'
                f"{{ return emulator::launch({name}, blocks, args, sizes); }}\n"
            )
        path = f"{tempfile.mkdtemp(dir=folder)}/kernels.so"
        run([*compiler, *options, "-O1", "-shared", "-fPIC", "-o", path, "-"], input=code)
        library = ctypes.CDLL(path)
        return SimpleNamespace(
            get_function=lambda name: functools.partial(_launch, library[f"run_{name}"])
        )

    return SimpleNamespace(
        ndarray=GpuArray,
        empty=_empty,
        asarray=lambda array, order="K": GpuArray(np.array(array, order=order)),
        from_dlpack=lambda tensor: GpuArray(tensor.array.host, tensor.array.device.id),
        cuda=SimpleNamespace(
            Device=Device, Stream=Stream, get_current_stream=lambda: Stream.entered[-1]
        ),
        RawModule=raw_module,
    )
