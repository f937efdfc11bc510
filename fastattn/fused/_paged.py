"""Attention over keys that lie in pages."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, overload

from numpy.typing import ArrayLike

from fastattn._core.checks import Array
from fastattn._core.quantize import Quantize
from fastattn.fused import _passes
from fastattn.fused._operands import paged_operands
from fastattn.fused._scoring import Scoring
from fastattn.fused._visibility import Chunk, Visibility, Window

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from fastattn.fused._options import PackedOptions


@overload
def paged_attention(
    q: ArrayLike,
    key_pages: ArrayLike,
    value_pages: ArrayLike,
    page_table: ArrayLike,
    kv_lengths: ArrayLike,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[PackedOptions],
) -> Array: ...
@overload
def paged_attention(
    q: ArrayLike,
    key_pages: ArrayLike,
    value_pages: ArrayLike,
    page_table: ArrayLike,
    kv_lengths: ArrayLike,
    *,
    return_lse: Literal[True],
    **options: Unpack[PackedOptions],
) -> tuple[Array, Array]: ...
@overload
def paged_attention(
    q: ArrayLike,
    key_pages: ArrayLike,
    value_pages: ArrayLike,
    page_table: ArrayLike,
    kv_lengths: ArrayLike,
    *,
    return_lse: bool,
    **options: Unpack[PackedOptions],
) -> Array | tuple[Array, Array]: ...
def paged_attention(
    q: ArrayLike,
    key_pages: ArrayLike,
    value_pages: ArrayLike,
    page_table: ArrayLike,
    kv_lengths: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    offsets: ArrayLike | None = None,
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
    """Attend within each sequence of packed queries, (tokens, heads, dim), to its paged keys.

    Pages are (pages, kv_heads, page_size, dim). Sequence b has kv_lengths[b] keys, and key j is at
    slot j % page_size of page page_table[b, j // page_size]. Entries of the table that no query
    sees may hold anything.

    `lengths` or `offsets` divides the queries, by default one to a sequence. A sequence's last
    query sits at its last key. The other options are those of `attention`.
    """
    return _passes.forward(
        paged_operands(
            q, key_pages, value_pages, page_table, kv_lengths, lengths=lengths, offsets=offsets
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
