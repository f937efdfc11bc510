"""What every GPU call needs: a device, operands that kernels can read, results and launches."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from fastattn._core import checks
from fastattn._core.checks import Array, DType
from fastattn._core.devices import as_gpu_array, import_cupy, is_on_gpu
from fastattn._core.output import check_disjoint, check_out, clashes, each_out, nothing_to_add_to
from fastattn.cuda._source import options, source
from fastattn.cuda._stream import on_stream_of

cupy = import_cupy()

GpuArray: TypeAlias = Any

WARP, BLOCK = 32, 256  # as in common.cuh


def struct(*fields: int) -> Array:
    """64-bit fields as an array of one element, which CuPy passes by value."""
    return np.array(fields, np.int64).view([("fields", np.int64, (len(fields),))])


def view(array: GpuArray) -> Array:
    """The `View` of common.cuh."""
    return struct(array.data.ptr, *(stride // array.itemsize for stride in array.strides[:2]))


class _Outline(np.ndarray[Any, Any]):
    """Prints without reading, as debuggers and tracebacks that show arguments would crash."""

    def __repr__(self) -> str:
        return f"<GPU memory of shape {self.shape} and type {self.dtype}>"

    __str__ = __repr__


def outline(array: GpuArray) -> Array:
    """A NumPy array with the same addresses, for the overlap checks. It must never be read."""
    if not array.size:
        return np.empty(array.shape, array.dtype)
    interface = {
        "version": 3,
        "data": (array.data.ptr, False),
        "typestr": f"|V{array.itemsize}",
        "shape": array.shape,
        "strides": array.strides,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(array.dtype, _Outline)


@contextmanager
def gpu_call(family: str, *others: Any, **operands: GpuArray) -> Iterator[Call]:
    """Run on the operands' device and stream. Results reach `out` when the block ends.

    `others` are any further arrays that the call reads or writes, such as `out`.
    """
    device = next(x.device for x in operands.values() if isinstance(x, cupy.ndarray))
    with device, on_stream_of([*operands.values(), *others], device.id):
        call = Call(family, device, operands)
        yield call
        for out, buffer in call.copies:
            out[...] = buffer


class Call:
    """One call's types, its readable `inputs`, and the `results` to return."""

    def __init__(self, family: str, device: Any, named: dict[str, GpuArray]) -> None:
        self.family, self.device = family, device
        operands = [self.expect_device(name, array) for name, array in named.items()]
        self.dtype = checks.result_type(*operands)
        self.compute = checks.compute_type(self.dtype)
        self.inputs = [x if self._is_usable(x) else x.astype(self.compute, "C") for x in operands]
        self.results: list[Array] = []
        self.copies: list[tuple[GpuArray, GpuArray]] = []

    def expect_device(self, name: str, array: object) -> GpuArray:
        """Refuse an array that is not on this call's GPU."""
        rule = f"{name} must be on GPU {self.device.id} like the other data"
        if not isinstance(array, cupy.ndarray):
            raise TypeError(f"{rule}, got a host array")
        if array.device.id != self.device.id:
            raise ValueError(f"{rule}, got GPU {array.device.id}")
        return array

    def output(
        self,
        out: Any,
        shape: tuple[int, ...],
        *,
        accumulate: bool = False,
        in_place: bool = False,
        dense: bool = False,
        name: str = "out",
    ) -> GpuArray:
        """Add a result, and return the buffer to write, by the rules of `Output`."""
        if out is None:
            if accumulate:
                raise nothing_to_add_to(name)
            out, overlaps = cupy.empty(shape, self.dtype), False
        else:
            out = self.expect_device(name, as_gpu_array(name, out) if is_on_gpu(out) else out)
            check_out(name, outline(out), shape, self.dtype)
            overlaps = clashes(outline(out), [outline(x) for x in self.inputs], in_place)
        self.results.append(out)
        if self._is_usable(out) and not overlaps and (not dense or out.flags.c_contiguous):
            return out
        buffer = out.astype(self.compute, "C") if accumulate else self.empty(shape)
        self.copies.append((out, buffer))
        return buffer

    def gradients(self, out: Any, like: Sequence[GpuArray], accumulate: bool) -> list[GpuArray]:
        """An `output` shaped like each array of `like`, as `gradient_outputs` gives on the host."""
        buffers = [
            self.output(array, x.shape, accumulate=accumulate, name=f"out[{i}]")
            for i, (array, x) in enumerate(zip(each_out(out, len(like)), like, strict=True))
        ]
        check_disjoint([outline(x) for x in self.results])
        return buffers

    def empty(self, shape: tuple[int, ...], dtype: DType | None = None) -> GpuArray:
        """Uninitialised memory, of the compute type by default."""
        return cupy.empty(shape, self.compute if dtype is None else dtype)

    def upload(self, array: Array) -> GpuArray:
        """Copy a table to the device, on the current stream and without waiting."""
        return cupy.asarray(array, order="C")

    def launch(self, name: str, tasks: int, team: int, *arguments: object) -> None:
        """Give each task `team` threads. An int is passed in 64 bits and a float as a double."""
        blocks = -(-tasks * team // BLOCK)
        if blocks >= 2**31:
            raise ValueError(f"a GPU call must need fewer than 2**31 blocks, got {blocks}")
        if blocks:
            kernel = _module(self.family, self.compute.itemsize, self.device.id).get_function(name)
            kernel((blocks,), (BLOCK,), arguments)

    def _is_usable(self, array: GpuArray) -> bool:
        return checks.is_readable(outline(array), self.compute)


@functools.cache
def _module(family: str, itemsize: int, device_id: int) -> Any:
    """A family's kernels. `device_id` is only a cache key, so each device has its own module."""
    return cupy.RawModule(code=source(family), options=options(itemsize))
