"""The backward passes of fused attention, which recompute the weights a block at a time."""

from __future__ import annotations

from numpy.typing import ArrayLike

from fastattn._core import checks
from fastattn._core.checks import Array
from fastattn.fused import _passes
from fastattn.fused._operands import dense_operands, ragged_operands
from fastattn.fused._scoring import Scoring
from fastattn.fused._visibility import Chunk, QueryOffset, Visibility, Window


def attention_backward(
    grad: ArrayLike,
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    output: ArrayLike,
    lse: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    causal: bool = False,
    window: Window = None,
    chunk: Chunk = None,
    q_offset: QueryOffset = None,
    kv_lengths: ArrayLike | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    relative_bias: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    dropout: float = 0.0,
    seed: int | None = None,
    out: tuple[Array, Array, Array] | None = None,
) -> tuple[Array, Array, Array]:
    """Return (dq, dk, dv), given the gradient of the output of `attention`.

    `output` and `lse` are what the forward call returned with `return_lse=True`, and the options
    must be that call's. Dropout needs the same `seed`.
    """
    checks.expect_forward_seed(dropout, seed)
    grad = checks.floats("grad", grad)
    return _passes.backward(
        dense_operands(q, k, v, grad),
        Scoring(
            scale=scale,
            softcap=softcap,
            bias=bias,
            alibi_slopes=alibi_slopes,
            relative_bias=relative_bias,
            sinks=sinks,
            dropout=dropout,
            seed=seed,
        ),
        Visibility(
            causal=causal,
            window=window,
            chunk=chunk,
            q_offset=q_offset,
            kv_lengths=kv_lengths,
            mask=mask,
        ),
        grad=grad,
        output=output,
        lse=lse,
        out=out,
    )


def ragged_attention_backward(
    grad: ArrayLike,
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    output: ArrayLike,
    lse: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    offsets: ArrayLike | None = None,
    kv_lengths: ArrayLike | None = None,
    kv_offsets: ArrayLike | None = None,
    causal: bool = False,
    window: Window = None,
    chunk: Chunk = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    relative_bias: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    dropout: float = 0.0,
    seed: int | None = None,
    out: tuple[Array, Array, Array] | None = None,
) -> tuple[Array, Array, Array]:
    """Return (dq, dk, dv) for `ragged_attention`, as `attention_backward` does for `attention`."""
    checks.expect_forward_seed(dropout, seed)
    grad = checks.floats("grad", grad)
    return _passes.backward(
        ragged_operands(
            q,
            k,
            v,
            grad,
            lengths=lengths,
            offsets=offsets,
            kv_lengths=kv_lengths,
            kv_offsets=kv_offsets,
        ),
        Scoring(
            scale=scale,
            softcap=softcap,
            alibi_slopes=alibi_slopes,
            relative_bias=relative_bias,
            sinks=sinks,
            dropout=dropout,
            seed=seed,
        ),
        Visibility(causal=causal, window=window, chunk=chunk),
        grad=grad,
        output=output,
        lse=lse,
        out=out,
    )
