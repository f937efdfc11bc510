"""Fused attention, dense and ragged: no score matrix is stored, and hidden keys cost nothing."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, overload

import numpy as np
from numpy.typing import ArrayLike

from fastattn import _checks, _kernels
from fastattn._attention_problem import (
    DenseProblem,
    Problem,
    QueryOffset,
    RaggedProblem,
    Window,
    dense_operand,
)
from fastattn._checks import Array
from fastattn._output import Output

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from fastattn._options import DenseOptions, RaggedOptions

__all__ = ["attention", "attention_weights", "ragged_attention"]


@overload
def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[DenseOptions],
) -> Array: ...
@overload
def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    return_lse: Literal[True],
    **options: Unpack[DenseOptions],
) -> tuple[Array, Array]: ...
@overload
def attention(
    q: ArrayLike, k: ArrayLike, v: ArrayLike, *, return_lse: bool, **options: Unpack[DenseOptions]
) -> Array | tuple[Array, Array]: ...
def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    causal: bool = False,
    window: Window = None,
    q_offset: QueryOffset = None,
    kv_lengths: ArrayLike | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    seed: int | None = None,
    return_lse: bool = False,
    out: Array | None = None,
) -> Array | tuple[Array, Array]:
    """Return softmax(softcap(scale * q k^T) + bias) v, over the keys that each query sees.

    Arrays are (..., heads, length, dim). With fewer key heads, head h reads key head h // group.
    A query that sees nothing gives zeros.

    Args:
        mask: Booleans, True to attend: (queries, keys), or with the axes of q, any of size 1.
        bias: Floats of the same form, added to the scores. -inf hides a key.
        causal: Hide the keys after each query's position.
        window: (left, right), how many keys a query sees on each side. None leaves a side open.
        q_offset: The key position of the first query: an int, one per batch entry, or "end" to
            align the last query with the last valid key. Needed with `causal` or `window` when
            there are not as many queries as keys.
        kv_lengths: How many keys of each batch entry are valid.
        scale: By default 1 / sqrt(dim).
        softcap: Turn each scaled score s into softcap * tanh(s / softcap).
        dropout: The rate at which weights are zeroed. The rest are divided by 1 - dropout.
        seed: Chooses those weights. By default a new one is drawn.
        return_lse: Also return the log-sum-exp of each query's logits, for the backward pass.
        out: Where to write the output.
    """
    options = causal, window, scale, softcap, dropout, seed
    problem = DenseProblem(q, k, v, mask, bias, q_offset, kv_lengths, *options)
    return _forward(problem, return_lse, out)


@overload
def ragged_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[RaggedOptions],
) -> Array: ...
@overload
def ragged_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    return_lse: Literal[True],
    **options: Unpack[RaggedOptions],
) -> tuple[Array, Array]: ...
@overload
def ragged_attention(
    q: ArrayLike, k: ArrayLike, v: ArrayLike, *, return_lse: bool, **options: Unpack[RaggedOptions]
) -> Array | tuple[Array, Array]: ...
def ragged_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    offsets: ArrayLike | None = None,
    kv_lengths: ArrayLike | None = None,
    kv_offsets: ArrayLike | None = None,
    causal: bool = False,
    window: Window = None,
    scale: float | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    seed: int | None = None,
    return_lse: bool = False,
    out: Array | None = None,
) -> Array | tuple[Array, Array]:
    """Attend within each sequence of a packed batch, whose arrays are (tokens, heads, dim).

    `lengths` or `offsets` divides the queries, and the keys too unless `kv_lengths` or
    `kv_offsets` does. A sequence's last query sits at its last key. The other options are those of
    `attention`.
    """
    options = causal, window, scale, softcap, dropout, seed
    problem = RaggedProblem(q, k, v, lengths, offsets, kv_lengths, kv_offsets, *options)
    return _forward(problem, return_lse, out)


def attention_weights(
    q: ArrayLike,
    k: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    causal: bool = False,
    window: Window = None,
    q_offset: QueryOffset = None,
    kv_lengths: ArrayLike | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    seed: int | None = None,
    out: Array | None = None,
) -> Array:
    """Return the (..., heads, queries, keys) weights that `attention` applies, for inspection."""
    k = dense_operand("k", k)
    options = causal, window, scale, softcap, dropout, seed
    problem = DenseProblem(q, k, k[..., :0], mask, bias, q_offset, kv_lengths, *options)
    shape = (*problem.output_shape[:-1], k.shape[-2])
    weights = Output(out, shape, problem.dtype, problem.inputs)
    _kernels.attention_weights(problem.for_kernels(), weights.buffer)
    return weights.finish()


def _forward(problem: Problem, return_lse: bool, out: Array | None) -> Array | tuple[Array, Array]:
    return_lse = _checks.flag("return_lse", return_lse)
    output = Output(out, problem.output_shape, problem.dtype, problem.inputs, writes_16_bits=True)
    lse = np.empty((*problem.output_shape[:-1], 1), problem.compute) if return_lse else None
    buffers = problem.by_head(output.buffer), None if lse is None else problem.by_head(lse)
    _kernels.attention_forward(problem.for_kernels(), *buffers)
    return output.finish() if lse is None else (output.finish(), lse[..., 0])
