"""How alike embeddings are. An index is read in blocks that stay in cache, and never copied."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from fastattn import _kernels
from fastattn._core import checks
from fastattn._core.checks import FLOAT32, Array
from fastattn.models._pooling import normalized
from fastattn.models._values import supported
from fastattn.sequence._lists import stored

_BLOCK_ELEMENTS = 1 << 17
_FEWEST_ROWS = 512  # in a block, since NumPy holds the GIL through a product of 500 rows or fewer


def _dots(x: Array, y: Array) -> Array:
    dots: Array = np.matmul(x[:, None, :], y[:, :, None])
    return dots.reshape(len(x))


def _norms(x: Array) -> Array:
    return np.maximum(np.sqrt(_dots(x, x)), 1e-12)


def _euclidean(x: Array, y: Array) -> Array:
    differences = x - y  # |x|^2 - 2 x.y + |y|^2 would cancel for the nearest rows
    return -np.sqrt(_dots(differences, differences))


def _manhattan(x: Array, y: Array) -> Array:
    differences = x - y
    return -_dots(np.abs(differences, out=differences), np.ones((1, x.shape[1]), FLOAT32))


# Each gives the score of x[i] with y[i]. For the cosine, x has unit length already.
MEASURES: dict[str, Callable[[Array, Array], Array]] = {
    "cosine": lambda x, y: _dots(x, y) / _norms(y),
    "dot": _dots,
    "dot_product": _dots,
    "euclidean": _euclidean,
    "manhattan": _manhattan,
}


def all_pairs(name: str, a: ArrayLike, b: ArrayLike) -> Array:
    measure = MEASURES[supported("similarity_fn_name", name, MEASURES)]
    a, b = _rows("a", a), _rows("b", b)
    checks.expect_shape("b", b, (len(b), a.shape[1]), "with the width of a")
    scores = np.empty((len(a), len(b)), FLOAT32)
    queries, index, out = (a, b, scores) if len(a) <= len(b) else (b, a, scores.T)
    queries, blocks = _prepared(name, queries), _blocks(index)
    if len(queries) > 1 and measure not in (_euclidean, _manhattan):  # one BLAS call for a block
        for block in blocks:
            rows = _float32(index[block])
            out[:, block] = queries @ rows.T / (_norms(rows) if name == "cosine" else 1)
        return scores
    for query, row in zip(queries, out, strict=True):
        copies = np.tile(query, (len(index[blocks[0]]), 1))  # which is faster than broadcasting
        for block in blocks:
            rows = _float32(index[block])
            row[block] = measure(copies[: len(rows)], rows)
    return scores


def pairwise(name: str, a: ArrayLike, b: ArrayLike) -> Array:
    measure = MEASURES[supported("similarity_fn_name", name, MEASURES)]
    a, b = _rows("a", a), _rows("b", b)
    checks.expect_shape("b", b, a.shape, "that of a")
    return np.concatenate([measure(_prepared(name, a[x]), _float32(b[x])) for x in _blocks(a)])


def _blocks(rows: Array) -> list[slice]:
    step = max(_BLOCK_ELEMENTS // max(rows.shape[1], 1), _FEWEST_ROWS)
    return [slice(start, start + step) for start in range(0, len(rows) or 1, step)]


def _prepared(name: str, rows: Array) -> Array:
    return normalized(_float32(rows)) if name == "cosine" else _float32(rows)


def _float32(rows: Array) -> Array:
    if rows.dtype != np.float16 or not rows.size:
        return np.ascontiguousarray(rows, FLOAT32)
    # Sums of one row each, since the kernel widens several times faster than NumPy does.
    wide = np.empty(rows.shape, FLOAT32)
    split = _kernels.Split("lengths", np.ones(len(rows), np.int64), True)
    narrow = stored(rows, FLOAT32)[:, None]
    _kernels.sequence_sum(split, narrow, None, None, False, None, wide)
    return wide


def _rows(name: str, value: ArrayLike) -> Array:
    rows = checks.as_array(name, value)
    if rows.dtype.kind not in "iu":
        rows = checks.floats(name, rows)
    if rows.ndim not in (1, 2):
        raise checks.wrong_shape(name, rows, "(width,) or (embeddings, width)")
    return np.atleast_2d(rows)
