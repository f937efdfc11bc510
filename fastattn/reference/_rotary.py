"""Rotary position encoding."""

import numpy as np
from numpy.typing import ArrayLike

from fastattn.reference._softmax import _Array


def rope(
    x: _Array,
    positions: ArrayLike,
    *,
    theta: float = 10000.0,
    frequencies: ArrayLike | None = None,
    interleaved: bool = False,
) -> _Array:
    """Each pair, as a complex number, times exp(i * position * frequency)."""
    if frequencies is None:
        frequencies = theta ** (-np.arange(0, x.shape[-1], 2) / x.shape[-1])
    angles = np.outer(np.asarray(positions, np.float64), np.asarray(frequencies, np.float64))[
        :, None
    ]
    n = angles.shape[-1]
    real, imaginary = (
        (np.s_[: 2 * n : 2], np.s_[1 : 2 * n : 2]) if interleaved else (np.s_[:n], np.s_[n : 2 * n])
    )
    turned = (x[..., real] + 1j * x[..., imaginary]) * np.exp(1j * angles)
    y = x.copy()
    y[..., real], y[..., imaginary] = turned.real, turned.imag
    return y
