"""How alike embeddings are, by the names of `similarity_fn_name`."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from fastattn._core import checks
from fastattn._core.checks import FLOAT32, Array
from fastattn.models._pooling import normalized
from fastattn.models._values import supported

_ORDERS = {"euclidean": 2, "manhattan": 1}
MEASURES = ("cosine", "dot", "dot_product", *_ORDERS)


def similarity(name: str, a: ArrayLike, b: ArrayLike) -> Array:
    supported("similarity_fn_name", name, MEASURES)
    a, b = _rows("a", a), _rows("b", b)
    checks.expect_shape("b", b, (len(b), a.shape[1]), "with the width of a")
    scores = np.empty((len(a), len(b)), FLOAT32)
    if name in _ORDERS:
        for row, vector in zip(scores, a, strict=True):
            row[:] = -np.linalg.norm(b - vector, _ORDERS[name], axis=1)
        return scores
    if name == "cosine":
        a, b = normalized(a), normalized(b)
    np.matmul(a, b.T, out=scores)
    return scores


def _rows(name: str, value: ArrayLike) -> Array:
    rows = checks.as_array(name, value)
    if rows.dtype.kind not in "iu":
        rows = checks.floats(name, rows)
    if rows.ndim not in (1, 2):
        raise checks.wrong_shape(name, rows, "(width,) or (embeddings, width)")
    return np.atleast_2d(rows).astype(FLOAT32, copy=False)
