"""What the operator tests share: recorded cases, memory layouts, comparisons and strategies."""

import ctypes
import mmap
import re
import sys
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from hypothesis import strategies as st

import fastattn

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
KERNEL_TYPES = [np.dtype(np.float32), np.dtype(np.float64)]
HALF_TYPES = [np.dtype(np.float16), BFLOAT16]

# On max|got - expected| / max(1, max|expected|). For 16 bits it is one unit in the last place.
TOLERANCES = {"float64": 1e-13, "float32": 1e-5, "float16": 2**-10, "bfloat16": 2**-7}
# On relative_error, for Gaussian input.
BOUNDS = {"int16": 0.001, "int8": 0.02}
REAL_BOUNDS = {"int16": 0.0015, "int8": 0.04}  # with a real model's outliers


def not_on_windows(lacking):
    return pytest.mark.skipif(sys.platform == "win32", reason=f"Windows has no {lacking}")


def path_pattern(file):
    """Matches a file's name as this system writes it."""
    return re.escape(str(Path(file)))


def computes_in(quantize):
    """Whether the current target has that arithmetic, and not just something more exact."""
    return fastattn._kernels.has_tiles(np.dtype(quantize))


def golden(*stems, skip=()):
    """The cases of some files in data/, as pytest parameters with an attribute per array."""
    cases = {}
    for stem in stems:
        with np.load(Path(__file__).parent / "data" / f"{stem}.npz") as archive:
            for key, array in archive.items():
                case, _, name = key.partition(".")
                if name and case not in skip:
                    array.flags.writeable = False
                    value = array if array.ndim else array.item()
                    cases.setdefault(f"{stem}-{case}", {})[name] = value
    return [pytest.param(SimpleNamespace(**arrays), id=name) for name, arrays in cases.items()]


def normal(rng, shape, dtype=np.float32):
    return rng.standard_normal(shape).astype(dtype)


def widen(*arrays):
    return [np.asarray(array).astype(np.float64) for array in arrays]


def results(value):
    """An operator's result as a tuple, whether it has one array or several."""
    return value if isinstance(value, tuple) else (value,)


class Tensor:
    """Offers its memory through DLPack alone."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


# Memory layouts. Each function returns a copy, and any gaps between its elements hold NaN.


def guarded(array, *, side="end"):
    """A copy that touches an unreadable page, so that straying by one byte is a crash."""
    page = mmap.PAGESIZE
    size = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for start in (0, page + size):
        _forbid(ctypes.c_void_p(memory.ctypes.data + start), ctypes.c_size_t(page))
    start = page + size - array.nbytes if side == "end" else page
    return _fill(np.ndarray(array.shape, array.dtype, memory, start), array)


def _forbid(address, size):
    if sys.platform == "win32":
        no_access, before = 1, ctypes.c_ulong()
        assert ctypes.windll.kernel32.VirtualProtect(address, size, no_access, ctypes.byref(before))
    else:
        assert ctypes.CDLL(None).mprotect(address, size, 0) == 0


def _fill(view, array):
    view[...] = array
    return view


def _spread(array, axis, step, margin=0):
    shape, index = list(array.shape), [slice(None)] * array.ndim
    index[axis] = slice(margin, margin + shape[axis] * step, step)
    shape[axis] = shape[axis] * step + 2 * margin
    return _fill(np.full(shape, np.nan, array.dtype)[tuple(index)], array)


def _unaligned(array):
    memory = np.empty(array.nbytes + 1, np.uint8)
    return _fill(np.ndarray(array.shape, array.dtype, memory, 1), array)


def _read_only(array):
    copy = array.copy()
    copy.flags.writeable = False
    return copy


def _byte_swapped(array):
    # bfloat16 has only the native order.
    return array.astype(array.dtype if array.dtype == BFLOAT16 else array.dtype.newbyteorder())


LAYOUTS = {
    "contiguous": np.copy,
    "page_end": guarded,
    "page_start": lambda array: guarded(array, side="start"),
    "column_slice": lambda array: _spread(array, -1, 1, margin=3),
    "alternate_rows": lambda array: _spread(array, 0, 2),
    "alternate_columns": lambda array: _spread(array, -1, 2),
    "reversed_rows": lambda array: guarded(array[::-1])[::-1],
    "reversed": lambda array: np.flip(np.flip(array).copy()),
    "fortran": lambda array: array.copy("F"),
    "unaligned": _unaligned,
    "read_only": _read_only,
    "byte_swapped": _byte_swapped,
}
OUT_LAYOUTS = [name for name in LAYOUTS if name not in ("read_only", "byte_swapped")]


def poisoned(shape, dtype=np.float32, layout="page_end"):
    """An output full of NaN, which shows any element that is skipped or read."""
    return LAYOUTS[layout](np.full(shape, np.nan, dtype))


# Comparisons


def assert_close(got, expected, tolerance=None):
    """Equal shapes, NaN and infinity in the same places, and the rest within the tolerance."""
    assert got.shape == expected.shape
    tolerance = tolerance or TOLERANCES[got.dtype.name]
    got, expected = widen(got, expected)
    finite = np.isfinite(expected)
    assert np.array_equal(got[~finite], expected[~finite], equal_nan=True)
    error = np.abs(got[finite] - expected[finite]).max(initial=0)
    assert error <= tolerance * np.abs(expected[finite]).max(initial=1)


def relative_error(got, expected):
    assert got.shape == expected.shape
    got, expected = widen(got, expected)
    return np.abs(got - expected).sum() / (np.abs(expected).sum() or 1)


def assert_same_bits(got, expected):
    for one, other in zip(results(got), results(expected), strict=True):
        assert (one.shape, one.dtype) == (other.shape, other.dtype)
        bits = f"u{one.itemsize}"
        differing = np.count_nonzero(one.view(bits) != other.view(bits))
        assert differing == 0


def assert_same_bits_on_any_team(call):
    before = fastattn.get_num_threads()
    try:
        fastattn.set_num_threads(1)
        serial = call()
        for threads in (2, 3):
            fastattn.set_num_threads(threads)
            assert_same_bits(call(), serial)
    finally:
        fastattn.set_num_threads(before)


def assert_gradient(function, x, grad, dx, rng):
    """Check dx against central differences of sum(grad * function(x)) along random directions."""
    for _ in range(3):
        step = 1e-5 * rng.standard_normal(x.shape)
        change = np.sum(grad * (function(x + step) - function(x - step))) / 2
        assert np.sum(dx * step) == pytest.approx(change, rel=1e-6, abs=1e-12)


def peak_memory(call):
    """The most bytes that Python and NumPy held during a call, beyond what they held before."""
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


# Hypothesis strategies


def sizes(low, high):
    """Sizes in a range, often on or beside a multiple of a vector's width."""
    near = [edge + off for edge in (4, 8, 16, 32, 48, 64, 96, 128) for off in (-1, 0, 1)]
    return st.integers(low, high) | st.sampled_from([n for n in near if low <= n <= high])


dtypes = st.sampled_from(2 * KERNEL_TYPES + HALF_TYPES)
head_axes = st.sampled_from([(), (1,), (2,), (5,)])
# Half of all arrays lie where a kernel works on them directly and a stray access is fatal.
layouts = st.just("page_end") | st.sampled_from(list(LAYOUTS))
out_layouts = st.just("page_end") | st.sampled_from(OUT_LAYOUTS)


class Arrays:
    """Makes the arrays of one example: one type, seeded values, and a drawn layout for each."""

    def __init__(self, data, dtypes=dtypes):
        self.draw = data.draw
        self.dtype = self.draw(dtypes, label="dtype")
        self.rng = np.random.default_rng(self.draw(st.integers(0, 2**16), label="seed"))

    def arrange(self, array):
        return LAYOUTS[self.draw(layouts, label="layout")](array.astype(self.dtype))

    def input(self, *shape):
        return self.arrange(self.rng.standard_normal(shape))

    def output(self, shape, accumulate=False):
        """An output, and the float64 values that the result should be added to."""
        out = poisoned(shape, self.dtype, self.draw(out_layouts, label="out layout"))
        if not accumulate:
            return out, np.zeros(shape)
        out[...] = normal(self.rng, shape, self.dtype)
        return out, out.astype(np.float64)
