"""The forward calls, on dense, ragged and paged keys."""

from __future__ import annotations

from typing import Literal, overload

from numpy.typing import ArrayLike

from fastattn._core.checks import Array
from fastattn._core.options import Unpack, checked, documents
from fastattn.fused import _passes
from fastattn.fused._operands import dense_operand, dense_operands, paged_operands, ragged_operands
from fastattn.fused._options import DenseForward, DenseOptions, PagedForward, RaggedForward


@overload
def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[DenseForward],
) -> Array: ...
@overload
def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    return_lse: Literal[True],
    **options: Unpack[DenseForward],
) -> tuple[Array, Array]: ...
@overload
def attention(
    q: ArrayLike, k: ArrayLike, v: ArrayLike, *, return_lse: bool, **options: Unpack[DenseForward]
) -> Array | tuple[Array, Array]: ...
@documents(DenseForward)
def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    return_lse: bool = False,
    **options: Unpack[DenseForward],
) -> Array | tuple[Array, Array]:
    """Return softmax(softcap(scale * q k^T) + biases) v, over the keys that each query sees.

    Arrays are (..., heads, length, dim). With fewer key heads, head h reads key head h // group.
    A query that sees nothing gives zeros. With `return_lse`, the result is a pair, whose second is
    the log-sum-exp of each query's logits, for the backward pass.

    With `relative_keys` or `relative_queries`, keys further than R from a query cost much less than
    near ones, and `quantize` rounds the tables too. When query heads share a key head, one table of
    `relative_keys` for all heads is fastest; otherwise its cost grows with the size of the group.
    """
    return _passes.forward(dense_operands(q, k, v), checked(options, DenseForward), return_lse)


@overload
def ragged_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[RaggedForward],
) -> Array: ...
@overload
def ragged_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    return_lse: Literal[True],
    **options: Unpack[RaggedForward],
) -> tuple[Array, Array]: ...
@overload
def ragged_attention(
    q: ArrayLike, k: ArrayLike, v: ArrayLike, *, return_lse: bool, **options: Unpack[RaggedForward]
) -> Array | tuple[Array, Array]: ...
@documents(RaggedForward)
def ragged_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    return_lse: bool = False,
    **options: Unpack[RaggedForward],
) -> Array | tuple[Array, Array]:
    """`attention` within each sequence of a packed batch, whose arrays are (tokens, heads, dim).

    A sequence's last query sits at its last key.
    """
    given = checked(options, RaggedForward)
    return _passes.forward(ragged_operands(q, k, v, given), given, return_lse)


@overload
def paged_attention(
    q: ArrayLike,
    key_pages: ArrayLike,
    value_pages: ArrayLike,
    page_table: ArrayLike,
    kv_lengths: ArrayLike,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[PagedForward],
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
    **options: Unpack[PagedForward],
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
    **options: Unpack[PagedForward],
) -> Array | tuple[Array, Array]: ...
@documents(PagedForward)
def paged_attention(
    q: ArrayLike,
    key_pages: ArrayLike,
    value_pages: ArrayLike,
    page_table: ArrayLike,
    kv_lengths: ArrayLike,
    *,
    return_lse: bool = False,
    **options: Unpack[PagedForward],
) -> Array | tuple[Array, Array]:
    """`ragged_attention` on paged keys, by default with one query to a sequence.

    Pages are (pages, kv_heads, page_size, dim). Sequence b has kv_lengths[b] keys, and key j is at
    slot j % page_size of page page_table[b, j // page_size]. Entries of the table that no query
    sees may hold anything.
    """
    given = checked(options, PagedForward)
    operands = paged_operands(q, key_pages, value_pages, page_table, kv_lengths, given)
    return _passes.forward(operands, given, return_lse)


@documents(DenseOptions)
def attention_weights(
    q: ArrayLike, k: ArrayLike, *, out: Array | None = None, **options: Unpack[DenseOptions]
) -> Array:
    """Return the (..., heads, queries, keys) weights that `attention` applies, for inspection."""
    k = dense_operand("k", k)
    return _passes.weights(dense_operands(q, k, k[..., :0]), checked(options, DenseOptions), out)
