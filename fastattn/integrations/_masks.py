"""The attention masks of transformers, as options for the kernel instead of dense tensors."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils

from fastattn.integrations._tensors import with_rank

# Closures of one factory share its code object, which tells them from look-alikes.
_AND = masking_utils.and_masks().__code__
_LEFT_WINDOW = masking_utils.sliding_window_overlay(1).__code__
_BOTH_WINDOWS = masking_utils.sliding_window_bidirectional_overlay(1).__code__
_CHUNKS = masking_utils.chunked_overlay(1, torch.zeros(1)).__code__


class _LazyMask(Tensor):  # type: ignore[misc]
    """Options for the kernel, which pass for the additive (batch, 1, queries, keys) mask.

    Some models slice, extend or add the mask themselves. Any such operation fills in `dense`,
    which from then on is the mask, since it may have been written to.
    """

    options: dict[str, Any]
    dense: Tensor | None

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, shape: tuple[int, ...], dtype: torch.dtype, **options: Any) -> Any:
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device="cpu")
        self.options, self.dense = options, None
        return self

    @classmethod
    def __torch_dispatch__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, cls.filled, (args, kwargs or {}))
        return func(*args, **kwargs)

    def contiguous(self, *args: Any, **kwargs: Any) -> _LazyMask:
        return self  # generate() calls this on the masks that it prepares

    def filled(self) -> Tensor:
        if self.dense is None:
            queries, keys = self.shape[-2:]
            left, right = self.options.get("window") or (None, None)
            offset = self.options.get("q_offset", 0)
            visible = torch.ones(queries, keys, dtype=torch.bool)
            if left is not None:
                visible = visible.triu(offset - left)
            if right is not None:
                visible = visible.tril(offset + right)
            if (chunk := self.options.get("chunk")) is not None:
                positions = torch.arange(offset, offset + queries)[:, None]
                visible &= positions // chunk == torch.arange(keys) // chunk
            if self.options.get("mask") is not None:
                visible = visible & self.options["mask"]
            self.dense = torch.zeros(self.shape, dtype=self.dtype)
            self.dense.masked_fill_(~visible, torch.finfo(self.dtype).min)
        return self.dense


class _Ranges(NamedTuple):
    """The sides of a window, and the size of a chunk. None sets no limit."""

    left: int | None = None
    right: int | None = None
    chunk: int | None = None


def _ranges_of(function: Callable[..., Any], first_key: int) -> _Ranges | None:
    """What a mask function amounts to, or None for any other pattern."""
    if function is masking_utils.causal_mask_function:
        return _Ranges(right=0)
    if function is masking_utils.bidirectional_mask_function:
        return _Ranges()
    code = getattr(function, "__code__", None)
    if not any(code is known for known in (_AND, _LEFT_WINDOW, _BOTH_WINDOWS, _CHUNKS)):
        return None
    arguments = inspect.getclosurevars(function).nonlocals
    if code is _CHUNKS:  # these start after an entry's padding, and ours at the first key
        size, starts = arguments["chunk_size"], arguments["left_padding"]
        return None if ((starts - first_key) % size).any() else _Ranges(chunk=size)
    (argument,) = arguments.values()
    if code is not _AND:
        if not isinstance(argument, int) or argument < 1:
            return None
        return _Ranges(argument - 1) if code is _LEFT_WINDOW else _Ranges(argument, argument)
    parts = [ranges for part in argument if (ranges := _ranges_of(part, first_key)) is not None]
    lefts, rights, chunks = ({n for part in parts if (n := part[i]) is not None} for i in range(3))
    if len(parts) != len(argument) or len(chunks) > 1:
        return None
    return _Ranges(*(min(limits, default=None) for limits in (lefts, rights, chunks)))


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    **kwargs: Any,
) -> Tensor:
    """Describe a pattern as ranges and one row of keys per entry, or else as dense booleans.

    Never None, which would leave causality to a module's flag, and some are absent or wrong.
    """
    shape = batch_size, 1, q_length, kv_length
    dtype = dtype if dtype.is_floating_point else torch.float32
    ranges = _ranges_of(mask_function, int(kv_offset))
    if ranges is None or (isinstance(q_offset, Tensor) and q_offset.numel() != 1):
        kwargs.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
        visible = masking_utils.sdpa_mask(
            batch_size=batch_size,
            q_length=q_length,
            kv_length=kv_length,
            q_offset=q_offset,
            kv_offset=kv_offset,
            mask_function=mask_function,
            attention_mask=attention_mask,
            **kwargs,
        )
        return _LazyMask(shape, dtype, mask=visible)

    keys = None
    if attention_mask is not None:
        padded = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        keys = padded[:batch_size, None, None, kv_offset : kv_offset + kv_length].bool()
        keys = None if keys.all() else keys.clone()
    if keys is None and ranges == _Ranges():
        return _LazyMask(shape, dtype)
    # A static cache's offset is a tensor that it goes on to update in place.
    offset = int(q_offset) - int(kv_offset)
    window = ranges.left, ranges.right
    return _LazyMask(shape, dtype, mask=keys, window=window, chunk=ranges.chunk, q_offset=offset)


def visibility(
    mask: Tensor | None, queries: int, keys: int, causal: bool, sliding_window: int | None
) -> dict[str, Any]:
    """The kernel's options for which keys each query sees. A mask, if any, says it all."""
    if mask is None:
        side = None if sliding_window is None else sliding_window - 1
        offset = keys - 1 if queries == 1 else 0
        return {"window": (side, 0 if causal else side), "q_offset": offset}
    if isinstance(mask, _LazyMask):
        # One that hides nothing fits any shape: a model that expects None need not size it.
        if mask.dense is None and (not mask.options or mask.shape[-2:] == (queries, keys)):
            return dict(mask.options)
        mask = mask.filled()
    mask = with_rank(mask, 4)
    return {"bias" if mask.is_floating_point() else "mask": mask}
