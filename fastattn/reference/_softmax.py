"""Softmax, its gradient, and the scale of its logits."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_Array = NDArray[Any]


def _key_scale(scale: float | None, key_dim: int) -> float:
    return max(key_dim, 1) ** -0.5 if scale is None else scale


def _softmax(x: _Array, axis: int) -> _Array:
    """Softmax that gives zeros where every logit is -inf."""
    peak = x.max(axis, keepdims=True, initial=-np.inf)
    with np.errstate(invalid="ignore", over="ignore"):
        terms = np.exp(x - np.where(peak == -np.inf, 0, peak))
        total = terms.sum(axis, keepdims=True)
        return np.asarray(terms / np.where(total == 0, 1, total))


def _softmax_backward(grad: _Array, y: _Array, axis: int) -> _Array:
    return np.asarray(y * (grad - (grad * y).sum(axis, keepdims=True)))
