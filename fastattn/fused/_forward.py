"""The forward calls. Each names its options, and hands them to the two records."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, overload

from numpy.typing import ArrayLike

from fastattn._core.checks import Array
from fastattn._core.quantize import Quantize
from fastattn.fused import _passes
from fastattn.fused._operands import dense_operand, dense_operands, ragged_operands
from fastattn.fused._scoring import Scoring
from fastattn.fused._visibility import Chunk, QueryOffset, Visibility, Window

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from fastattn.fused._options import DenseOptions, RaggedOptions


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
    quantize: Quantize = None,
    return_lse: bool = False,
    out: Array | None = None,
) -> Array | tuple[Array, Array]:
    """Return softmax(softcap(scale * q k^T) + biases) v, over the keys that each query sees.

    Arrays are (..., heads, length, dim). With fewer key heads, head h reads key head h // group.
    A query that sees nothing gives zeros.

    Args:
        mask: Booleans, True to attend: (queries, keys), or with the axes of q, any of size 1.
        bias: Floats of the same form, added to the scores. -inf hides a key.
        causal: Hide the keys after each query's position.
        window: (left, right), how many keys a query sees on each side. None leaves a side open.
        chunk: A size C, or (C, left): a query sees its own chunk of keys and `left` earlier ones,
            by default 0, or all of them for None.
        q_offset: The key position of the first query: an int, one per batch entry, or "end" to
            align the last query with the last valid key. Needed by the options that depend on
            positions when there are not as many queries as keys.
        kv_lengths: How many keys of each batch entry are valid.
        scale: By default 1 / sqrt(dim).
        softcap: Turn each scaled score s into softcap * tanh(s / softcap).
        alibi_slopes: (heads,), or a row for each batch entry. Adds -slope * abs(j - p), for key j
            and a query at position p.
        relative_bias: (heads, 2R + 1), or shaped like q with that last axis. Adds
            table[clip(j - p, -R, R) + R].
        sinks: (heads,). One more logit in each softmax, which has no value. `lse` includes it.
        dropout: The rate at which weights are zeroed. The rest are divided by 1 - dropout.
        seed: Chooses those weights. By default a new one is drawn.
        quantize: "int16" or "int8" permits rounding the operands of the products to that width.
        return_lse: Also return the log-sum-exp of each query's logits, for the backward pass.
        out: Where to write the output.
    """
    return _passes.forward(
        dense_operands(q, k, v),
        Scoring(
            scale=scale,
            softcap=softcap,
            bias=bias,
            alibi_slopes=alibi_slopes,
            relative_bias=relative_bias,
            sinks=sinks,
            dropout=dropout,
            seed=seed,
            quantize=quantize,
        ),
        Visibility(
            causal=causal,
            window=window,
            chunk=chunk,
            q_offset=q_offset,
            kv_lengths=kv_lengths,
            mask=mask,
        ),
        return_lse=return_lse,
        out=out,
    )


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
    chunk: Chunk = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    relative_bias: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    dropout: float = 0.0,
    seed: int | None = None,
    quantize: Quantize = None,
    return_lse: bool = False,
    out: Array | None = None,
) -> Array | tuple[Array, Array]:
    """Attend within each sequence of a packed batch, whose arrays are (tokens, heads, dim).

    `lengths` or `offsets` divides the queries, and the keys too unless `kv_lengths` or
    `kv_offsets` does. A sequence's last query sits at its last key. The other options are those of
    `attention`.
    """
    return _passes.forward(
        ragged_operands(
            q, k, v, lengths=lengths, offsets=offsets, kv_lengths=kv_lengths, kv_offsets=kv_offsets
        ),
        Scoring(
            scale=scale,
            softcap=softcap,
            alibi_slopes=alibi_slopes,
            relative_bias=relative_bias,
            sinks=sinks,
            dropout=dropout,
            seed=seed,
            quantize=quantize,
        ),
        Visibility(causal=causal, window=window, chunk=chunk),
        return_lse=return_lse,
        out=out,
    )


def attention_weights(
    q: ArrayLike,
    k: ArrayLike,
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
    out: Array | None = None,
) -> Array:
    """Return the (..., heads, queries, keys) weights that `attention` applies, for inspection."""
    k = dense_operand("k", k)
    return _passes.weights(
        dense_operands(q, k, k[..., :0]),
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
        out=out,
    )
