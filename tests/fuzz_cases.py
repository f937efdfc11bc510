"""Ways to spoil an argument, and rules that say which spoiled values are still valid."""

import itertools
import math
import re

import numpy as np

from support import LAYOUTS, guarded, normal

INT64_MAX = 2**63 - 1
DTYPES = ["f2", "f8", ">f4", "i1", "i4", "u8", "?", "c8", "O", "U3", "g"]
NUMBERS = [0, -1, 1, 2, 3, 2.5, 2**63, -(2**63), 10**400, np.nan, np.inf, "2", 1j, [2, 2], True]
NO_ARRAYS = ["text", object(), {}, [[1.0], [1.0, 2.0]]]
JUNK = [*NO_ARRAYS, 3.0]


def data(*shape):
    return normal(np.random.default_rng(shape), shape)


def assert_clear(error, names):
    """The message starts with what is wrong, unlike that of some NumPy call on the way."""
    subjects = [*names, "queries and keys", "array is too big"]
    assert re.match(rf"({'|'.join(subjects)})\b", str(error)), repr(error)


def spoiled_arrays(x):
    for axis, size in enumerate(x.shape):
        yield np.expand_dims(x, axis)
        yield guarded(x.take(0, axis))
        for other in sorted({0, 1, size - 1, size + 1}):
            yield guarded(x.take(np.arange(other) % size, axis))
        yield x.swapaxes(axis, -1)
        yield np.broadcast_to(guarded(x.take([0], axis)), x.shape)
    yield from (np.abs(x).clip(max=9).astype(dtype) for dtype in DTYPES)
    yield from (layout(x) for layout in LAYOUTS.values())


def spoiled_integers(values):
    for place, number in itertools.product(range(len(values)), [*NUMBERS, 2**62, INT64_MAX]):
        yield [*values[:place], number, *values[place + 1 :]]
    yield from (np.array(values).astype(dtype) for dtype in DTYPES)
    yield from (values[:-1], values[::-1], [*values, 0], [], np.array([values]), values[-1])
    # These have the right sum, modulo 2**64.
    yield [INT64_MAX, INT64_MAX, sum(values) + 2]
    yield [*values, *[2**62] * 4]
    yield np.array([2**64 - 1, *values[1:-1], values[-1] + values[0] + 1], np.uint64)


def spoiled(value):
    if isinstance(value, np.ndarray):
        return [*spoiled_arrays(value), *JUNK]
    return [*(spoiled_integers(value) if isinstance(value, (list, tuple)) else NUMBERS), *JUNK]


# Rules. Each function returns a test of one argument's value.

FLOATS = "efd"
ANY_REALS = FLOATS + "?" + np.typecodes["AllInteger"]


def one_of(*choices):
    return lambda x: any(type(x) is type(choice) and x == choice for choice in choices)


def either(*rules):
    return lambda x: any(rule(x) for rule in rules)


def integer(low=-INT64_MAX - 1, high=INT64_MAX):
    return lambda x: type(x) is int and low <= x <= high


def real(test=math.isfinite):
    return lambda x: (type(x) is float or (isinstance(x, int) and x < 1e308)) and test(x)


def array(fits, types=FLOATS):
    """`fits` takes the shape, and `types` has NumPy's characters."""
    return lambda x: isinstance(x, np.ndarray) and x.dtype.char in types and fits(x.shape)


def shaped(pattern, types=FLOATS):
    """In a pattern such as "6 * ...", * is any size and ... is any number of axes."""
    axes = [{"*": r"\d+,", "...": r"(\d+,)*"}.get(axis, f"{axis},") for axis in pattern.split()]
    return array(lambda shape: re.fullmatch("".join(axes), "".join(f"{n}," for n in shape)), types)


def broadcasts(shape, full):
    pairs = zip(shape[::-1], full[::-1], strict=False)
    return len(shape) <= len(full) and all(size in (1, other) for size, other in pairs)


def integers(test):
    """Whatever NumPy reads as integers that fit int64. `test` takes them as an array of objects."""

    def rule(x):
        try:
            x = np.asarray(x)
        except ValueError:
            return False
        is_whole = x.dtype.kind in "iu" or not x.size
        return is_whole and all(n <= INT64_MAX for n in x.flat) and test(x.astype(object))

    return rule


def vector(test, count=None):
    return integers(lambda x: x.ndim == 1 and count in (None, len(x)) and test(x.tolist()))


def last_level(rule):
    """Of a nested LoD only the last level counts."""
    return lambda x: rule(x[-1] if isinstance(x, list) and x and isinstance(x[-1], list) else x)


def lengths(rows, count=None):
    return last_level(vector(lambda x: sum(x) == rows and min(x) >= 0, count))


def offsets(test):
    return last_level(vector(lambda x: x[:1] == [0] and x == sorted(x) and test(x)))


def up_to(limit, count):
    return vector(lambda x: min(x) >= 0 and max(x) <= limit, count)
