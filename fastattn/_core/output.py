"""Where results go: into `out`, or into a buffer if a kernel cannot write `out` directly."""

import itertools
from collections.abc import Sequence

import numpy as np

from fastattn._core.checks import Array, DType, compute_type, is_readable, result_type
from fastattn._core.devices import is_on_gpu

_OVERLAP_EFFORT = 100_000  # candidate solutions that NumPy may try


class Output:
    """One result. A kernel writes `buffer`, and `finish` returns what the caller should get.

    `buffer` is `out` itself unless that is 16-bit, oddly strided, or shares memory with one of
    `inputs`. With `in_place`, the kernel allows `out` to be exactly an input. With `dense`, it
    needs every axis contiguous, not only the last. With `writes_16_bits`, it rounds for itself.
    """

    __slots__ = ("_direct", "_dtype", "_out", "buffer")

    def __init__(
        self,
        out: Array | None,
        shape: tuple[int, ...],
        dtype: DType,
        inputs: Sequence[Array] = (),
        *,
        accumulate: bool = False,
        in_place: bool = False,
        dense: bool = False,
        writes_16_bits: bool = False,
        name: str = "out",
    ) -> None:
        self._out = out
        self._dtype = dtype
        self._direct: Array | None = None
        compute = dtype if writes_16_bits else compute_type(dtype)
        if out is None:
            if accumulate:
                raise nothing_to_add_to(name)
            self.buffer: Array = np.empty(shape, compute)
            return
        check_out(name, out, shape, dtype)
        usable = is_readable(out, compute) and (not dense or out.flags.c_contiguous)
        if usable and not clashes(out, inputs, in_place):
            self.buffer = self._direct = np.asarray(out)
        elif accumulate:
            self.buffer = np.array(out, compute, order="C")
        else:
            self.buffer = np.empty(shape, compute)

    def finish(self) -> Array:
        """The result in its own type, and in `out` if that was given."""
        if self._out is None:
            return narrowed(self.buffer, self._dtype)
        if self.buffer is not self._direct:
            self._out[...] = narrowed(self.buffer, self._dtype)
        return self._out


def narrowed(array: Array, dtype: DType) -> Array:
    """Round to the result type. As in the kernels, overflow gives infinity and no warning."""
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        return array.astype(dtype)


def narrowed_but_finite(bias: Array, dtype: DType) -> Array:
    """No wider than `dtype`. A finite bias must not become infinite, which would hide its key."""
    if bias.itemsize <= dtype.itemsize:
        return bias
    limit = np.finfo(dtype).max
    narrow = np.empty(bias.shape, dtype)
    with np.errstate(under="ignore"):
        np.clip(bias, -limit, limit, out=narrow, casting="same_kind")
    np.copyto(narrow, bias, casting="same_kind", where=np.isinf(bias))
    return narrow


def gradient_outputs(
    out: Sequence[Array] | None,
    operands: Sequence[Array],
    dtype: DType,
    inputs: Sequence[Array],
    **how: bool,
) -> list[Output]:
    """An output shaped like each of `operands`. `how` is as for `Output`."""
    if out is None:
        return [Output(None, x.shape, dtype, (), name="out", **how) for x in operands]
    outputs = [
        Output(array, x.shape, dtype, inputs, name=f"out[{i}]", **how)
        for i, (array, x) in enumerate(zip(each_out(out, len(operands)), operands, strict=True))
    ]
    check_disjoint(out)
    return outputs


def nothing_to_add_to(name: str) -> ValueError:
    """The error for accumulating without `out`."""
    return ValueError(f"accumulate=True needs {name} to add to, got None")


def each_out(out: object, count: int) -> Sequence[Array | None]:
    """An `out` of `count` arrays, checked. If it is None, a None for each."""
    if out is None:
        return [None] * count
    if not isinstance(out, (tuple, list)) or any(array is None for array in out):
        raise TypeError(f"out must be a tuple of {count} arrays, got {type(out).__name__}")
    if len(out) != count:
        raise ValueError(f"out must be a tuple of {count} arrays, got {len(out)}")
    return out


def check_disjoint(out: Sequence[Array]) -> None:
    """Refuse outputs that overlap each other."""
    for i, j in itertools.combinations(range(len(out)), 2):
        if _overlap(out[i], out[j]):
            raise ValueError(f"out[{i}] and out[{j}] must not overlap, but they share memory")


def check_out(name: str, out: object, shape: tuple[int, ...], dtype: DType) -> None:
    """Refuse an `out` that cannot take the result."""
    if not isinstance(out, np.ndarray):
        if is_on_gpu(out):
            raise TypeError(f"{name} is on a GPU, but must be on the host like the other data")
        raise TypeError(f"{name} must be a NumPy array, got {type(out).__name__}")
    if result_type(out) != dtype:  # which ignores byte order
        raise TypeError(f"{name} must have the result's type, {dtype}, got {out.dtype}")
    if out.shape != shape:
        raise ValueError(f"{name} must have the result's shape, {shape}, got {out.shape}")
    flags = out.flags
    if not flags.c_contiguous and _overlaps_itself(out):
        raise ValueError(f"{name} must not overlap itself, got strides {out.strides}")
    if not flags.writeable:
        raise ValueError(f"{name} must be writeable, got a read-only array")


def clashes(out: Array, inputs: Sequence[Array], in_place: bool) -> bool:
    """Whether writing `out` could change an input before it is read."""
    for array in inputs:
        if _overlap(out, array) and not (in_place and _same_elements(out, array)):
            return True
    return False


def _overlap(a: Array, b: Array) -> bool:
    """Whether the arrays share an element. Interleaved ones do not; undecidable ones count."""
    return np.may_share_memory(a, b, _OVERLAP_EFFORT)  # type: ignore[arg-type]


def _same_elements(a: Array, b: Array) -> bool:
    return a is b or (
        (a.shape, a.strides, a.dtype, a.ctypes.data) == (b.shape, b.strides, b.dtype, b.ctypes.data)
    )


def _overlaps_itself(array: Array) -> bool:
    # Two elements that coincide first differ along some axis, and by translation one of them can
    # be taken to have index 0 there.
    for axis in range(array.ndim):
        rest = array[(0,) * axis]
        if _overlap(rest[:1], rest[1:]):
            return True
    return False
