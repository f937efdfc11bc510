"""The attention masks of transformers, as options for the kernel instead of dense tensors."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils

from fastattn.integrations._tensors import with_rank

# Closures of one factory share its code object, which tells them from look-alikes.
_AND = masking_utils.and_masks().__code__
_LEFT_WINDOW = masking_utils.sliding_window_overlay(1).__code__
_BOTH_WINDOWS = masking_utils.sliding_window_bidirectional_overlay(1).__code__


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
            if self.options.get("mask") is not None:
                visible = visible & self.options["mask"]
            self.dense = torch.zeros(self.shape, dtype=self.dtype)
            self.dense.masked_fill_(~visible, torch.finfo(self.dtype).min)
        return self.dense


def _window_of(function: Callable[..., Any]) -> tuple[int | None, int | None] | None:
    """The (left, right) that a mask function amounts to, or None for any other pattern."""
    if function is masking_utils.causal_mask_function:
        return None, 0
    if function is masking_utils.bidirectional_mask_function:
        return None, None
    code = getattr(function, "__code__", None)
    if not any(code is known for known in (_AND, _LEFT_WINDOW, _BOTH_WINDOWS)):
        return None
    (argument,) = inspect.getclosurevars(function).nonlocals.values()
    if code is not _AND:
        if not isinstance(argument, int) or argument < 1:
            return None
        return (argument - 1, None) if code is _LEFT_WINDOW else (argument, argument)
    windows = [window for part in argument if (window := _window_of(part)) is not None]
    if len(windows) != len(argument):
        return None
    lefts = [left for left, _ in windows if left is not None]
    rights = [right for _, right in windows if right is not None]
    return min(lefts, default=None), min(rights, default=None)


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
    """Describe a pattern as a window and one row of keys per entry, or else as dense booleans.

    Never None, which would leave causality to a module's flag, and some are absent or wrong.
    """
    shape = batch_size, 1, q_length, kv_length
    dtype = dtype if dtype.is_floating_point else torch.float32
    window = _window_of(mask_function)
    if window is None or (isinstance(q_offset, Tensor) and q_offset.numel() != 1):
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
    if keys is None and window == (None, None):
        return _LazyMask(shape, dtype)
    # A static cache's offset is a tensor that it goes on to update in place.
    offset = int(q_offset) - int(kv_offset)
    return _LazyMask(shape, dtype, mask=keys, window=window, q_offset=offset)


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
