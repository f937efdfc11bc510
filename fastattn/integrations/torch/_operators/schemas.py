"""The operators in `torch.ops.fastattn`. Arguments have the names of the functions over arrays."""

from collections.abc import Mapping
from typing import Any, get_type_hints

import torch
from torch import Tensor

import fastattn
from fastattn._core import checks
from fastattn._core.quantize import Quantize
from fastattn.fused._options import DenseForward, PagedForward, RaggedForward
from fastattn.fused._scoring import RELATIVE_TABLES
from fastattn.fused._visibility import Chunk, Window
from fastattn.integrations.torch._operators.operator import (
    FORWARD_ONLY,
    Arguments,
    Fold,
    Operator,
    Results,
)
from fastattn.integrations.torch._operators.tensors import result_type

Names = tuple[str, ...]

# A schema's type for each declared type of option. All others travel as tensors.
_KINDS: dict[object, str] = {bool: "bool?", float: "float?", float | None: "float?"}
_KINDS |= {Window: "SymInt[]?", Chunk: "SymInt[]?", Quantize: "str?"}
# Saved programs rely on the places of these arguments. A new option is not listed: it follows them.
_ORDER = ["mask", "bias", "q_offset", "lengths", "offsets", "kv_lengths", "kv_offsets"]
_ORDER += ["alibi_slopes", "relative_bias", "sinks", "seed"]
_ORDER += ["causal", "window", "chunk", "scale", "softcap", "dropout", "quantize"]


def keywords(declaration: type, *without: str) -> dict[str, Any]:
    """The annotations of a declaration's options. No call on tensors takes `out`."""
    hints = get_type_hints(declaration, include_extras=True)
    return {name: hint for name, hint in hints.items() if name not in ("out", *without)}


def _schema(declaration: type, *without: str) -> dict[str, str]:
    hints = keywords(declaration, *without)
    names = (name for name in (*_ORDER, *hints) if name in hints)
    return {name: _KINDS.get(hints[name].__origin__, "Tensor?") for name in names}


def _empty(shape: tuple[int, ...], *operands: Tensor) -> Tensor:
    return operands[0].new_empty(shape, dtype=result_type([x.dtype for x in operands]))


def _gradient(name: str, data: Names, others: dict[str, str], fold: Fold | None = None) -> Operator:
    """The operator that gives the gradient of each of `data`."""

    def fake(given: Arguments) -> Results:
        return tuple(_empty(given[x].shape, given["grad"], *map(given.get, data)) for x in data)

    results = tuple(f"grad_{x}" for x in data)
    return Operator(f"{name}_backward", ("grad", *data), others, results, fake, fold=fold)


def _attention(
    name: str, data: Names, options: dict[str, str], fold: Fold | None = None
) -> Operator:
    """Its output is at least float32: the gradients of q and k would magnify its rounding."""

    def kernel(q: checks.Array, **arguments: Any) -> Any:
        q = checks.readable(checks.floats("q", q), checks.compute_type(q.dtype)) if q.ndim else q
        return getattr(fastattn, name)(q=q, **arguments, return_lse=True)

    def fake(given: Arguments) -> Results:
        q, k, v = (given[x] for x in data)
        shapes = (*q.shape[:-1], *v.shape[-1:]), q.shape[:-1]
        dtype = result_type([q.dtype, k.dtype, v.dtype, torch.float32])
        return tuple(q.new_empty(shape, dtype=dtype) for shape in shapes)

    saved = {"output": "Tensor", "lse": "Tensor"}
    saved |= {x: kind for x, kind in options.items() if x not in FORWARD_ONLY}
    gradient = _gradient(name, data, saved, fold) if hasattr(fastattn, f"{name}_backward") else None
    return Operator(name, data, options, ("output", "lse"), fake, kernel, gradient, fold)


def _as_leading_axis(given: Arguments, axes: Mapping[str, int], size: int) -> Arguments | None:
    """Make the vmapped axis a batch axis, if every other tensor is one that all entries share."""
    shared_ranks = {"alibi_slopes": 1, "relative_bias": 2, "sinks": 1, "q_offset": 0}
    shared_ranks |= dict.fromkeys(RELATIVE_TABLES, 3)
    rank, folded = given["q"].ndim + ("q" not in axes), dict(given)
    for name, x in given.items():
        if name in ("q", "k", "v", "grad", "output", "lse", "mask", "bias"):
            batched = x.movedim(axes[name], 0) if name in axes else x.expand(size, *x.shape)
            is_matrix = name in ("mask", "bias") and batched.ndim == 3
            folded[name] = batched[(slice(None), *[None] * (rank - 3))] if is_matrix else batched
        elif isinstance(x, Tensor) and (name in axes or x.ndim > shared_ranks.get(name, -1)):
            return None
    return folded


def _fake_weights(given: Arguments) -> Results:
    q, k = given["q"], given["k"]
    return (_empty((*q.shape[:-1], *k.shape[-2:-1]), q, k),)


_QKV, _PAGES = ("q", "k", "v"), {"page_table": "Tensor", "kv_lengths": "Tensor"}
_WEIGHTS = _schema(DenseForward, "kv_lengths", "quantize")
ATTENTION = _attention("attention", _QKV, _schema(DenseForward, "kv_lengths"), _as_leading_axis)
ATTENTION_WEIGHTS = Operator("attention_weights", ("q", "k"), _WEIGHTS, ("weights",), _fake_weights)
RAGGED_ATTENTION = _attention("ragged_attention", _QKV, _schema(RaggedForward))
PAGED_ATTENTION = _attention(
    "paged_attention", ("q", "key_pages", "value_pages"), _PAGES | _schema(PagedForward)
)

_BAND = "queries", "keys", "values"


def _fake_band(given: Arguments) -> Results:
    data = [given[name] for name in _BAND]
    # Bad shapes must get past this, to the kernel's own errors.
    query_dim, key_dim, value_dim = (x.shape[-1] if x.ndim else 0 for x in data)
    taps = max(query_dim - key_dim, 0)
    width = value_dim + (taps if given.get("output_context") else 0)
    return tuple(_empty((*data[0].shape[:-1], last), *data) for last in (width, taps))


RESTRICTED_ATTENTION = Operator(
    "restricted_attention",
    _BAND,
    {"scale": "float?", "output_context": "bool?"},
    ("output", "weights"),
    _fake_band,
    gradient=_gradient("restricted_attention", _BAND, {"weights": "Tensor", "scale": "float?"}),
)

_SPLIT = dict.fromkeys(["lengths", "offsets", "index"], "Tensor?")
SEQUENCE_SOFTMAX = Operator(
    "sequence_softmax",
    ("x",),
    _SPLIT,
    ("y",),
    lambda given: (_empty(given["x"].shape, given["x"]),),
    gradient=_gradient("sequence_softmax", ("y",), _SPLIT),
)
