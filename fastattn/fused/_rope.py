"""Rotary position encoding."""

from __future__ import annotations

from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from fastattn import _kernels
from fastattn._core import checks
from fastattn._core.checks import FLOAT64, Array
from fastattn._core.output import Output


def rope(
    x: ArrayLike,
    positions: ArrayLike,
    *,
    theta: float = 10000.0,
    frequencies: ArrayLike | None = None,
    interleaved: bool = False,
    out: Array | None = None,
) -> Array:
    """Turn pair i of each head of x, (tokens, heads, dim), by position * frequencies[i].

    Args:
        positions: An integer for each token.
        theta: Sets the default frequencies, theta ** (-2i / dim).
        frequencies: At most dim / 2. With n of them, only the first 2n features turn.
        interleaved: Pair i is features 2i and 2i + 1, and not i and i + n.
        out: Where to write the result. It may be `x`.
    """
    x, positions = checks.floats("x", x), checks.integers("positions", positions)
    if x.ndim != 3:
        raise checks.wrong_shape("x", x, "(tokens, heads, dim)")
    checks.expect_shape("positions", positions, (len(x),), "one for each token")
    if (theta := checks.finite("theta", theta)) <= 0:
        raise ValueError(f"theta must be positive, got {theta}")
    rates = _geometric(theta, x.shape[2]) if frequencies is None else _checked(frequencies, x)
    if interleaved := checks.flag("interleaved", interleaved):
        rates = np.multiply.outer(rates, (-1, 1)).ravel()
    dtype, (x,) = checks.computable(x)
    result = Output(out, x.shape, dtype, [x, positions], in_place=True)
    _kernels.rotate(x, positions, rates, interleaved, result.buffer)
    return result.finish()


@lru_cache(maxsize=16)
def _geometric(theta: float, dim: int) -> Array:
    if dim % 2:
        raise ValueError(f"x must have an even dim, unless frequencies are given, got {dim}")
    rates: Array = theta ** (-np.arange(0, dim, 2) / dim)
    return rates


def _checked(frequencies: ArrayLike, x: Array) -> Array:
    rates = checks.finite_floats("frequencies", frequencies).astype(FLOAT64)
    if rates.ndim != 1 or 2 * len(rates) > x.shape[2]:
        raise checks.wrong_shape("frequencies", rates, f"a vector of at most {x.shape[2] // 2}")
    return rates
