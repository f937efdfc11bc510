"""Tokens to one row a sequence, and the functions that are applied to such rows.

No sum in pooling depends on the other sequences in the batch.
"""

from collections.abc import Callable

import numpy as np

from fastattn import _kernels
from fastattn._core.checks import FLOAT32, Array
from fastattn._kernels import Split

MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
# Of a Dense module's output or a reranker's logits, by their names in torch.nn.
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "Identity": np.ascontiguousarray,
    "Sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),  # which cannot overflow
    "Tanh": np.tanh,
}


def bounds(split: Split) -> tuple[Array, Array]:
    """Each sequence's first row, and the row after its last."""
    offsets = np.frombuffer(split.buffer, np.int64)
    return offsets[:-1], offsets[1:]


def sequence_starts(split: Split) -> Array:
    """For each row, the first row of its sequence."""
    starts, ends = bounds(split)
    return starts.repeat(ends - starts)


def last_rows(wanted: Array, split: Split) -> Array:
    """Each sequence's last row that is `wanted`, or else its first."""
    rows = np.where(wanted, np.arange(len(wanted)), sequence_starts(split))
    return np.maximum.reduceat(rows, bounds(split)[0])


def pool(mode: str, x: Array, split: Split) -> Array:
    """No sequence may be empty."""
    starts, ends = bounds(split)
    if mode in ("cls", "lasttoken"):
        return x.take(starts if mode == "cls" else ends - 1, axis=0)
    if mode == "max":
        return np.maximum.reduceat(x, starts)
    divisors = (ends - starts).astype(FLOAT32)
    if mode == "weightedmean":
        x = x * (np.arange(1, len(x) + 1) - sequence_starts(split)).astype(FLOAT32)[:, None]
        divisors = divisors * (divisors + 1) / 2
    elif mode == "mean_sqrt_len_tokens":
        divisors = np.sqrt(divisors)
    sums = np.empty((split.count, x.shape[1]), FLOAT32)
    _kernels.sequence_sum(split, x[:, None], None, None, False, None, sums)
    sums /= divisors[:, None]
    return sums


def without_prefix(x: Array, split: Split, count: int) -> tuple[Array, Split]:
    """Drop each sequence's first `count` rows, but never its last."""
    starts, ends = bounds(split)
    firsts = np.minimum(starts + count, ends - 1)
    kept = np.arange(len(x)) >= firsts.repeat(ends - starts)
    return x[kept], Split("lengths", ends - firsts, True)


def normalized(x: Array) -> Array:
    """Rows of unit length. NumPy sums each contiguous row on its own, pairwise."""
    unit: Array = x / np.maximum(np.sqrt(np.square(x).sum(axis=1, keepdims=True)), 1e-12)
    return unit


def softmax(x: Array) -> Array:
    weights: Array = np.exp(x - x.max(axis=1, keepdims=True))
    weights /= weights.sum(axis=1, keepdims=True)
    return weights
