"""The attention masks of transformers, as options for the kernel instead of dense tensors."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedModel, masking_utils

from fastattn.integrations.torch._operators.tensors import is_traced, mask_or_bias

Options = dict[str, Any]  # keywords of `fastattn.attention`

_NEVER_NONE = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
_BLOCK = 256  # queries compared at a time, which keeps the memory linear in the keys
# These take 0 for False, and so would hide just the keys that an additive mask shows.
_LOGICAL = {getattr(torch.ops.aten, f"logical_{x}") for x in ("not", "and", "or", "xor")}
_READ_AS_BOOLEANS = (
    "this model reads its attention mask as booleans, and fastattn's is additive; "
    'load it with attn_implementation="sdpa"'
)


class LazyMask(Tensor):  # type: ignore[misc]
    """Options for the kernel, which pass for the (batch, 1, queries, keys) mask of a given type.

    Some models slice, extend or add the mask themselves. Any such operation fills in `dense`,
    which from then on is the mask, since it may have been written to.
    """

    options: Options
    dense: Tensor | None

    def __new__(cls, shape: tuple[int, ...], dtype: torch.dtype, **options: Any) -> Any:
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device="cpu")
        self.options, self.dense = options, None
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket in _LOGICAL and any(map(_is_additive, args)):
            raise NotImplementedError(_READ_AS_BOOLEANS)
        args, kwargs = tree_map_only(cls, cls.filled, (args, kwargs or {}))
        return func(*args, **kwargs)

    def contiguous(self, *args: Any, **kwargs: Any) -> Tensor:
        return self  # generate() calls this on the masks that it prepares

    def filled(self) -> Tensor:
        if self.dense is None:
            visible = _visible(*self.shape[-2:], **self.options)
            self.dense = torch.zeros(self.shape, dtype=self.dtype)
            if self.dtype is torch.bool:
                self.dense |= visible
            else:
                self.dense.masked_fill_(~visible, torch.finfo(self.dtype).min)
        return self.dense


def _is_additive(x: object) -> bool:
    return isinstance(x, LazyMask) and x.is_floating_point()


def make_mask(batch_size: int, q_length: int, kv_length: int, **request: Any) -> Tensor:
    """The mask function of the backend. It takes the arguments of `masking_utils.sdpa_mask`.

    It returns a mask even where transformers would accept None. With None, attention would have
    to take causality from the module's `is_causal`, which some models omit or set wrongly.
    """
    request.update(batch_size=batch_size, q_length=q_length, kv_length=kv_length)
    dtype = request.pop("dtype", torch.float32)
    dtype = dtype if dtype.is_floating_point else torch.float32
    if _can_be_lazy(request):
        return _lazy_mask(request, dtype)
    if _takes_booleans(type(request.get("config"))):  # a dense mask cannot refuse to be misread
        return masking_utils.sdpa_mask(**request | _NEVER_NONE)
    return masking_utils.eager_mask(dtype=dtype, **request | _NEVER_NONE)


def make_sdpa_mask(**request: Any) -> Tensor | None:
    """What `masking_utils.sdpa_mask` returns, None included, but not filled in until it is read."""
    if not _can_be_lazy(request) or request["q_length"] == 1:
        return masking_utils.sdpa_mask(**request)
    # Whether there is a mask does not depend on its pattern, and this one takes no memory.
    blank = {"mask_function": lambda *_: torch.tensor([[[[True]]]]), "use_vmap": False}
    if masking_utils.sdpa_mask(**request | blank) is None:
        return None
    return _lazy_mask(request, torch.bool)


def _can_be_lazy(request: dict[str, Any]) -> bool:
    return not is_traced() and torch.device(request.get("device", "cpu")).type == "cpu"


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _takes_booleans(config_class: type) -> bool:
    """Whether the models of this config's family are written for the boolean masks of "sdpa"."""
    family = config_class.__module__.rpartition(".")[0] + "."
    models = (x for x in PreTrainedModel.__subclasses__() if x.__module__.startswith(family))
    return {model._supports_sdpa for model in models} == {True}


def _lazy_mask(request: dict[str, Any], dtype: torch.dtype) -> Tensor:
    # transformers sets these flags only on its own patterns, with no overlay or packing added.
    is_stock = request.get("allow_is_causal_skip") or request.get("allow_is_bidirectional_skip")
    request = request | _NEVER_NONE
    batch_size, q_length, kv_length = (request[x] for x in ("batch_size", "q_length", "kv_length"))
    shape, kv_offset = (batch_size, 1, q_length, kv_length), int(request.get("kv_offset", 0))
    # int() copies a static cache's offset, a tensor that the cache goes on to update in place.
    offset = int(request.get("q_offset", 0)) - kv_offset
    if (options := _ranges(request, offset, bool(is_stock))) is None:
        return LazyMask(shape, dtype, mask=masking_utils.sdpa_mask(**request))
    if (attention_mask := request.get("attention_mask")) is not None:
        given = attention_mask[:batch_size, kv_offset : kv_offset + kv_length]
        keys = torch.zeros((len(given), 1, 1, kv_length), dtype=torch.bool)
        keys[:, 0, 0, : given.shape[1]] = given  # a static cache is longer than its mask
        if not keys.all():
            options["mask"] = keys
    return LazyMask(shape, dtype, **options)


def _ranges(request: dict[str, Any], offset: int, is_stock: bool) -> Options | None:
    """The options that hide the same keys as `mask_function`, or None if we know of none."""
    pattern = request.get("mask_function", masking_utils.causal_mask_function)
    if pattern is masking_utils.bidirectional_mask_function:
        return {}
    if pattern is masking_utils.causal_mask_function:
        return {"window": (None, 0), "q_offset": offset}
    size, queries, keys = request.get("local_size"), request["q_length"], request["kv_length"]
    if not size or queries < 2:  # the dense mask of one query is no larger than its padding
        return None
    # `local_size` is the size of a causal window, of a two-sided window or of a causal chunk, and
    # no argument says which. So keep those that agree with the dense mask. For a stock pattern,
    # the first two and the last two queries decide it; any other is compared in full.
    candidates: list[Options] = [
        {"window": (size - 1, 0)},
        {"window": (size, size)},
        {"window": (None, 0), "chunk": size},
    ]
    starts, block = ((0, queries - 2), 2) if is_stock else (range(0, queries, _BLOCK), _BLOCK)
    for start in starts:
        rows = min(block, queries - start)
        part = {"q_length": rows, "q_offset": request.get("q_offset", 0) + start}
        dense = masking_utils.sdpa_mask(**{**request, **part, "attention_mask": None})
        candidates = [
            x for x in candidates if (dense == _visible(rows, keys, offset + start, **x)).all()
        ]
        if not candidates:
            return None
    return {**candidates[0], "q_offset": offset}


def _visible(
    queries: int,
    keys: int,
    q_offset: int = 0,
    window: tuple[int | None, int | None] = (None, None),
    chunk: int | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """The dense booleans for these options of the kernel."""
    visible, (left, right) = torch.ones(queries, keys, dtype=torch.bool), window
    if left is not None:
        visible = visible.triu(q_offset - left)
    if right is not None:
        visible = visible.tril(q_offset + right)
    if chunk is not None:
        positions = torch.arange(q_offset, q_offset + queries)[:, None]
        visible &= positions // chunk == torch.arange(keys) // chunk
    return visible if mask is None else visible & mask


def visibility(
    mask: Tensor | None, queries: int, keys: int, causal: bool, sliding_window: int | None
) -> Options:
    """The kernel's options for which keys each query sees. A mask overrules the last two."""
    if mask is None:
        side = None if sliding_window is None else sliding_window - 1
        offset = keys - 1 if queries == 1 else 0
        return {"window": (side, 0 if causal else side), "q_offset": offset}
    if isinstance(mask, LazyMask):
        # A mask that hides nothing may have any shape: "sdpa" would have got None in its place,
        # so some models never resize it to match their keys.
        if mask.dense is None and (not mask.options or mask.shape[-2:] == (queries, keys)):
            return dict(mask.options)
        mask = mask.filled()
    elif mask.is_floating_point() and is_traced():
        # `eager_mask` hides a key with the lowest finite number, but the kernel skips only -inf.
        mask = mask.masked_fill(mask == torch.finfo(mask.dtype).min, -torch.inf)
    return mask_or_bias(mask, 4)
