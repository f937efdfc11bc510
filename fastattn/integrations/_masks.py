"""The attention masks of transformers, as options for the kernel instead of dense tensors."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from fastattn.integrations._patterns import Ranges, ranges_of
from fastattn.integrations._tensors import is_traced, with_rank


class _LazyMask(Tensor):  # type: ignore[misc]
    """Options for the kernel, which pass for the additive (batch, 1, queries, keys) mask.

    Some models slice, extend or add the mask themselves. Any such operation fills in `dense`,
    which from then on is the mask, since it may have been written to.
    """

    options: dict[str, Any]
    dense: Tensor | None

    def __new__(cls, shape: tuple[int, ...], dtype: torch.dtype, **options: Any) -> Any:
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device="cpu")
        self.options, self.dense = options, None
        return self

    @classmethod
    def __torch_dispatch__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        def dense(x: Any) -> Any:
            if type(x) in (list, tuple):
                return [dense(item) for item in x]
            return x.filled() if isinstance(x, cls) else x

        return func(*dense(args), **{name: dense(x) for name, x in (kwargs or {}).items()})

    def contiguous(self, *args: Any, **kwargs: Any) -> _LazyMask:
        return self  # generate() calls this on the masks that it prepares

    def filled(self) -> Tensor:
        if self.dense is None:
            queries, keys = self.shape[-2:]
            left, right = self.options.get("window", (None, None))
            ranges = Ranges(left, right, self.options.get("chunk"))
            visible = ranges.visible(queries, keys, self.options.get("q_offset", 0))
            if self.options.get("mask") is not None:
                visible = visible & self.options["mask"]
            self.dense = torch.zeros(self.shape, dtype=self.dtype)
            self.dense.masked_fill_(~visible, torch.finfo(self.dtype).min)
        return self.dense


def make_mask(batch_size: int, q_length: int, kv_length: int, **request: Any) -> Tensor:
    """Describe a pattern as ranges and one row of keys per entry, or else as a dense tensor.

    Never None, which would leave causality to a module's flag, and some are absent or wrong.
    """
    request.update(batch_size=batch_size, q_length=q_length, kv_length=kv_length)
    request.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
    if not request.setdefault("dtype", torch.float32).is_floating_point:
        request["dtype"] = torch.float32
    if not is_traced():
        # It reads private parts of transformers and of PyTorch, which may change in any way.
        with suppress(Exception):
            return _lazy_mask(**request)
    return masking_utils.eager_mask(**request)


def _lazy_mask(dtype: torch.dtype, **request: Any) -> Tensor:
    batch_size, kv_length = request["batch_size"], request["kv_length"]
    shape, keys = (batch_size, 1, request["q_length"], kv_length), None
    q_offset, kv_offset = request.get("q_offset", 0), int(request.get("kv_offset", 0))
    pattern = request.get("mask_function", masking_utils.causal_mask_function)
    if (ranges := ranges_of(pattern, kv_offset)) is None:
        return _LazyMask(shape, dtype, mask=masking_utils.sdpa_mask(**request))
    if (attention_mask := request.get("attention_mask")) is not None:
        given = attention_mask[:batch_size, kv_offset : kv_offset + kv_length]
        keys = torch.zeros((len(given), 1, 1, kv_length), dtype=torch.bool)
        keys[:, 0, 0, : given.shape[1]] = given  # a static cache is longer than its mask
        keys = None if keys.all() else keys
    if keys is None and ranges == Ranges():
        return _LazyMask(shape, dtype)
    # A static cache's offset is a tensor that it goes on to update in place.
    offset = int(q_offset) - kv_offset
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
    elif mask.is_floating_point() and is_traced():  # the kernel skips only what -inf hides
        mask = mask.masked_fill(mask == torch.finfo(mask.dtype).min, -torch.inf)
    mask = with_rank(mask, 4)
    return {"bias" if mask.is_floating_point() else "mask": mask}
