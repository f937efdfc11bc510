"""The operators in `torch.ops.fastattn`. Arguments have the names of the functions over arrays."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

import fastattn
from fastattn._core import checks
from fastattn._core.checks import Array
from fastattn.integrations._operator import Arguments, Operator, Results
from fastattn.integrations._tensors import result_type


def _tensors(*names: str) -> dict[str, str]:
    return dict.fromkeys(names, "Tensor")


def _optional(*names: str) -> dict[str, str]:
    return dict.fromkeys(names, "Tensor?")


def _empty(shape: tuple[int, ...], *operands: Tensor) -> Tensor:
    return operands[0].new_empty(shape, dtype=result_type([x.dtype for x in operands]))


def _gradient(
    name: str,
    data: tuple[str, ...],
    saved: tuple[str, ...],
    options: Mapping[str, str],
    **rest: Any,
) -> Operator:
    """The operator that gives the gradient of each of `data`."""

    def fake(given: Arguments) -> Results:
        return tuple(_empty(given[x].shape, given["grad"], *map(given.get, data)) for x in data)

    results = tuple(f"grad_{x}" for x in data)
    others = _tensors(*saved) | dict(options)
    return Operator(f"{name}_backward", ("grad", *data), others, results, fake=fake, **rest)


# Fused attention. A schema's lists cannot hold None, so 2**63 - 1 stands for "no limit" in `window`
# and `chunk`. A seed's 64 unsigned bits travel in a signed tensor.

_QKV, _OUTPUTS = ("q", "k", "v"), ("output", "lse")
_SHARED = {
    **_optional("alibi_slopes", "relative_bias", "sinks", "seed"),
    "causal": "bool?",
    "window": "SymInt[]?",
    "chunk": "SymInt[]?",
    **dict.fromkeys(["scale", "softcap", "dropout"], "float?"),
}
_DENSE = _optional("mask", "bias", "q_offset") | _SHARED
_RAGGED = _optional("lengths", "offsets", "kv_lengths", "kv_offsets") | _SHARED
_PAGED = _tensors("page_table", "kv_lengths") | _optional("lengths", "offsets") | _SHARED


def _seeded(name: str, seed: Array | None = None, **arguments: Any) -> Any:
    # Dropout must come with a seed: a compiler assumes that equal arguments give equal results.
    checks.expect_forward_seed(arguments.get("dropout", 0), seed)
    return getattr(fastattn, name)(**arguments, seed=None if seed is None else int(seed) % 2**64)


def _attend(name: str, q: Array, **arguments: Any) -> Any:
    """The output is at least float32: the gradients of q and k would magnify its rounding."""
    q = checks.readable(checks.floats("q", q), checks.compute_type(q.dtype)) if q.ndim else q
    return _seeded(name, q=q, **arguments, return_lse=True)


def _fake_attention(data: tuple[str, ...], given: Arguments) -> Results:
    q, k, v = (given[name] for name in data)
    shapes = (*q.shape[:-1], *v.shape[-1:]), q.shape[:-1]
    dtype = result_type([q.dtype, k.dtype, v.dtype, torch.float32])
    return tuple(q.new_empty(shape, dtype=dtype) for shape in shapes)


def _as_leading_axis(given: Arguments, axes: Mapping[str, int], size: int) -> Arguments | None:
    """Make the vmapped axis a batch axis. None if a seed or a per-entry option prevents that."""
    shared_ranks = {"alibi_slopes": 1, "relative_bias": 2, "sinks": 1, "q_offset": 0}
    rank, folded = given["q"].ndim + ("q" not in axes), dict(given)
    for name, x in given.items():
        if name == "seed" or (
            name in shared_ranks and (name in axes or x.ndim > shared_ranks[name])
        ):
            return None
        if isinstance(x, Tensor) and name not in shared_ranks:
            batched = x.movedim(axes[name], 0) if name in axes else x.expand(size, *x.shape)
            is_matrix = name in ("mask", "bias") and batched.ndim == 3
            folded[name] = batched[(slice(None), *[None] * (rank - 3))] if is_matrix else batched
    return folded


def _attention(
    name: str,
    options: Mapping[str, str],
    data: tuple[str, ...] = _QKV,
    fold: Callable[..., Any] | None = None,
) -> Operator:
    backward = partial(_seeded, f"{name}_backward")
    return Operator(
        name,
        data,
        dict(options) | {"quantize": "str?"},
        _OUTPUTS,
        kernel=partial(_attend, name),
        fake=partial(_fake_attention, data),
        gradient=_gradient(name, data, _OUTPUTS, options, kernel=backward, fold=fold)
        if data == _QKV
        else None,
        fold=fold,
    )


ATTENTION = _attention("attention", _DENSE, fold=_as_leading_axis)
RAGGED_ATTENTION = _attention("ragged_attention", _RAGGED)
PAGED_ATTENTION = _attention("paged_attention", _PAGED, ("q", "key_pages", "value_pages"))


def _fake_weights(given: Arguments) -> Results:
    q, k = given["q"], given["k"]
    return (_empty((*q.shape[:-1], *k.shape[-2:-1]), q, k),)


ATTENTION_WEIGHTS = Operator(
    "attention_weights",
    ("q", "k"),
    _DENSE,
    ("weights",),
    kernel=partial(_seeded, "attention_weights"),
    fake=_fake_weights,
)

# The band.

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
    kernel=fastattn.restricted_attention,
    fake=_fake_band,
    gradient=_gradient(
        "restricted_attention",
        _BAND,
        ("weights",),
        {"scale": "float?"},
        kernel=fastattn.restricted_attention_backward,
    ),
)

# Sequence softmax.

_SPLIT = _optional("lengths", "offsets", "index")

SEQUENCE_SOFTMAX = Operator(
    "sequence_softmax",
    ("x",),
    _SPLIT,
    ("y",),
    kernel=fastattn.sequence_softmax,
    fake=lambda given: (_empty(given["x"].shape, given["x"]),),
    gradient=_gradient(
        "sequence_softmax", ("y",), (), _SPLIT, kernel=fastattn.sequence_softmax_backward
    ),
)
