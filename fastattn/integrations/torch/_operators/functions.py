"""fastattn's operators on CPU tensors, for autograd, compilers and transforms."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from typing_extensions import Unpack

from fastattn._core import checks
from fastattn._core.options import Function, documents
from fastattn.fused._options import DenseForward, PagedForward, RaggedForward
from fastattn.integrations.torch._operators import list_schemas, schemas, tensors
from fastattn.integrations.torch._operators.dispatch import call, schema_types
from fastattn.integrations.torch._operators.operator import Arguments
from fastattn.sequence._sparse import SparseOptions

# `attn_mask`, `is_causal`, `dropout_p` and PyTorch's generator replace the options left out here.
_DENSE = schemas.keywords(DenseForward, "mask", "bias", "kv_lengths", "causal", "dropout", "seed")
_RAGGED, _PAGED = schemas.keywords(RaggedForward), schemas.keywords(PagedForward)
_SPARSE = schemas.keywords(SparseOptions)


def _documents(keywords: dict[str, Any]) -> Callable[[Function], Function]:
    return documents(type("Keywords", (), {"__annotations__": keywords}))


def _known(options: Mapping[str, object], keywords: dict[str, Any]) -> Mapping[str, object]:
    for name in options:
        if name not in keywords:
            raise TypeError(f"got an unexpected keyword argument {name!r}")
    return options


@_documents(_DENSE)
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    enable_gqa: bool = False,
    **options: Unpack[DenseForward],
) -> Tensor:
    """Stand in for `torch.nn.functional.scaled_dot_product_attention` on the CPU.

    The keywords after `enable_gqa` are those of `fastattn.attention`. With `is_causal`, `q_offset`
    is 0 by default. Dropout follows `torch.manual_seed`, though it drops other weights than PyTorch
    would. Only `query`, `key` and `value` may require a gradient.
    """
    query, key, value = tensors.autocast(query=query, key=key, value=value)
    if not query.dtype == key.dtype == value.dtype:
        dtypes = f"{query.dtype}, {key.dtype} and {value.dtype}"
        raise TypeError(f"query, key and value must have one dtype, got {dtypes}")
    if not 0 <= checks.real("dropout_p", dropout_p) <= 1:
        raise ValueError(f"dropout_p must be between 0 and 1, got {dropout_p}")

    q, k, v = _broadcast(query, key, value, enable_gqa)
    arguments: Arguments = {"q": q, "k": k, "v": v, **_known(options, _DENSE)}
    q_offset = arguments.get("q_offset")
    if attn_mask is not None and (offset := _causal_bias_offset(attn_mask, q, k)) is not None:
        if is_causal or q_offset is not None:
            raise ValueError("is_causal must be False, and q_offset None, with a CausalBias")
        attn_mask, is_causal, arguments["q_offset"] = None, True, offset
    elif isinstance(q_offset, str) and q_offset == "end":
        arguments["q_offset"] = k.shape[-2] - q.shape[-2]
    elif q_offset is None and is_causal:
        arguments["q_offset"] = 0
    if attn_mask is not None:
        (attn_mask,) = tensors.autocast(attn_mask=attn_mask)
        tensors.expect_constants(attn_mask=attn_mask)
        arguments.update(tensors.mask_or_bias(attn_mask, q.ndim))
    if is_causal is not False:
        arguments["causal"] = is_causal
    if 0 < dropout_p < 1:
        arguments["dropout"] = dropout_p
    # Callers `view` the result, so it needs PyTorch's strides: the query's from its fused kernel,
    # which takes no dropout or mask of three axes, and otherwise contiguous ones.
    is_plain = query.is_contiguous() or dropout_p or (attn_mask is not None and attn_mask.ndim == 3)
    like = None if is_plain or not _pytorch_fuses(query, key, value, enable_gqa) else q
    output = call(schemas.ATTENTION, arguments, like=like)
    if dropout_p == 1:
        output = output * 0
    return output[0] if q is not query and query.ndim == key.ndim == value.ndim == 2 else output


@_documents(_RAGGED)
def ragged_attention(q: Tensor, k: Tensor, v: Tensor, **options: Unpack[RaggedForward]) -> Tensor:
    """`fastattn.ragged_attention` with autograd. By default PyTorch's generator draws `seed`."""
    q, k, v = tensors.autocast(q=q, k=k, v=v)
    return call(schemas.RAGGED_ATTENTION, {"q": q, "k": k, "v": v, **_known(options, _RAGGED)})


@_documents(_PAGED)
def paged_attention(
    q: Tensor,
    key_pages: Tensor,
    value_pages: Tensor,
    page_table: ArrayLike,
    kv_lengths: ArrayLike,
    **options: Unpack[PagedForward],
) -> Tensor:
    """`fastattn.paged_attention`, which has no gradient. Autocast leaves the pages as they are."""
    data = {"q": q, "key_pages": key_pages, "value_pages": value_pages}
    tensors.expect_tensors(data)
    pages = {"page_table": page_table, "kv_lengths": kv_lengths}
    return call(schemas.PAGED_ATTENTION, {**data, **pages, **_known(options, _PAGED)})


def restricted_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    *,
    scale: float | None = None,
    output_context: bool = False,
) -> Tensor:
    """The output of `fastattn.restricted_attention`, with autograd.

    `output_context` appends the weights to it, and gradients flow through them too.
    """
    data = {"queries": queries, "keys": keys, "values": values}
    tensors.expect_tensors(data)
    options = {"scale": scale, "output_context": output_context}
    return call(schemas.RESTRICTED_ATTENTION, {**data, **options})


def sequence_softmax(
    x: Tensor,
    *,
    lengths: ArrayLike | None = None,
    offsets: ArrayLike | None = None,
    index: ArrayLike | None = None,
) -> Tensor:
    """`fastattn.sequence_softmax` with autograd."""
    tensors.expect_tensors({"x": x})
    split = {"lengths": lengths, "offsets": offsets, "index": index}
    return call(schemas.SEQUENCE_SOFTMAX, {"x": x, **split})


@_documents(_SPARSE)
def sparse_attention(
    q: Tensor, k: Tensor, v: Tensor, rows: ArrayLike, **options: Unpack[SparseOptions]
) -> Tensor:
    """`fastattn.sparse_attention`, with gradients for q, k, v and `bias`."""
    q, k, v = tensors.autocast(q=q, k=k, v=v)
    operands = {"q": q, "k": k, "v": v, "rows": rows}
    return call(list_schemas.SPARSE_ATTENTION, {**operands, **_known(options, _SPARSE)})


def sequence_sum(
    x: Tensor,
    *,
    rows: ArrayLike | None = None,
    weights: Tensor | None = None,
    lengths: ArrayLike | None = None,
    offsets: ArrayLike | None = None,
    index: ArrayLike | None = None,
    count: int | None = None,
) -> Tensor:
    """`fastattn.sequence_sum`, with gradients for x and `weights`.

    Under a compiler, a tracer or a `torch.func` transform, `index` needs `count`.
    """
    data = {"x": x} if weights is None else {"x": x, "weights": weights}
    tensors.expect_tensors(data)
    edges = {"rows": rows, "lengths": lengths, "offsets": offsets, "index": index, "count": count}
    given = schema_types(list_schemas.SEQUENCE_SUM, edges)  # whose shapes give the result's
    if index is not None and count is None:
        if tensors.is_traced():
            raise ValueError("count must be given with index when tracing, since it is a shape")
        owners = checks.integers("index", tensors.as_array("index", given["index"]))
        given["count"] = int(owners.max(initial=-1)) + 1
    return call(list_schemas.SEQUENCE_SUM, {**data, **given})


def _pytorch_fuses(q: Tensor, k: Tensor, v: Tensor, grouped: bool) -> bool:
    """Whether PyTorch's fused CPU kernel takes operands of these shapes and strides."""
    q_axes, k_axes, unbroadcast = [*q.shape], [*k.shape], 1 if grouped else 2
    return bool(
        len(q_axes) == len(k_axes) == 4
        and k_axes == [*v.shape]
        and (q_axes[:unbroadcast], q_axes[3]) == (k_axes[:unbroadcast], k_axes[3])
        and q.stride(3) == k.stride(3) == v.stride(3) == 1
    )


def _causal_bias_offset(mask: Tensor, q: Tensor, k: Tensor) -> int | None:
    """The first query's position if `mask` is a CausalBias, whose elements are uninitialised."""
    module = sys.modules.get("torch.nn.attention.bias")  # importing it would load the compiler
    if type(mask) is Tensor or module is None or not isinstance(mask, module.CausalBias):
        return None
    queries, keys = mask.seq_len_q, mask.seq_len_kv
    if queries == keys or mask.variant == module.CausalVariant.UPPER_LEFT:
        return 0
    if (queries, keys) != (q.shape[-2], k.shape[-2]):
        wanted = f"{q.shape[-2]} queries and {k.shape[-2]} keys"
        raise ValueError(f"attn_mask must be for {wanted}, got {queries} and {keys}")
    return int(keys - queries)


def _broadcast(q: Tensor, k: Tensor, v: Tensor, grouped: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Give the operands equal batch axes and a head axis. Autograd sums over what is expanded."""
    # Slicing a torch.Size is slow, and a decoding step notices.
    q_axes, k_axes, v_axes, end = [*q.shape], [*k.shape], [*v.shape], -3 if grouped else -2
    keys_fit = k_axes == v_axes or k_axes[:-2] == v_axes[:-2]
    if keys_fit and len(q_axes) == len(k_axes) > 2 and q_axes[:end] == k_axes[:end]:
        return q, k, v
    for name, x in ("query", q), ("key", k), ("value", v):
        if x.ndim < 2:
            raise ValueError(f"{name} must be (..., length, dim), got shape {tuple(x.shape)}")
    rank = max(q.ndim, k.ndim, v.ndim, 3)
    q, k, v = (tensors.with_rank(x, rank) for x in (q, k, v))
    try:
        batch = torch.broadcast_shapes(*(x.shape[:end] for x in (q, k, v)))
    except RuntimeError:
        shapes = ", ".join(str(tuple(axes)) for axes in (q_axes, k_axes, v_axes))
        hint = "" if grouped else "; for fewer key heads than query heads, pass enable_gqa=True"
        raise ValueError(f"query, key and value must broadcast, got {shapes}{hint}") from None
    batch, heads = (batch, q.shape[-3]) if grouped else (batch[:-1], batch[-1])
    fewer, more = min(k.shape[-3], v.shape[-3]), max(k.shape[-3], v.shape[-3])
    key_heads = heads if fewer and more % fewer else more

    def expanded(x: Tensor, count: int) -> Tensor:
        if x.shape[-3] not in (1, count):
            x = torch.repeat_interleave(x, count // x.shape[-3], dim=-3)
        return x.expand(*batch, count, *x.shape[-2:])

    return expanded(q, heads), expanded(k, key_heads), expanded(v, key_heads)
