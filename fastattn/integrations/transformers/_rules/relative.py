"""What the rules for attention with relative positions share.

A table "by distance" has an entry for each `j - i` from -R to R, as the kernel's tables do.
"""

from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules

from fastattn.integrations.torch._accelerate.rules.attention import Attention
from fastattn.integrations.torch._operators import schemas, tensors
from fastattn.integrations.torch._operators.dispatch import call
from fastattn.integrations.transformers._masks import LazyMask, Options


class Relative(Attention):
    _bypassed: ClassVar[tuple[str, ...]] = ()  # children that are not called as the original does

    def _takes(self, x: Tensor, *others: Tensor | None) -> bool:
        """Whether this is plain inference on `x`, of which nobody watches the steps."""
        children = [child for name in self._bypassed if (child := self._modules.get(name))]
        return (
            tensors.is_plain(x, *(y for y in others if not isinstance(y, LazyMask)))
            and x.ndim == 3
            and x.dtype is not torch.float64
            and not (self.training or any(y.training or is_hooked(y) for y in children))
            and not (torch.is_grad_enabled() and any(y.requires_grad for y in self.parameters()))
        )

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any
    ) -> Tensor:
        """Take (batch, heads, length, dim), and return (batch, length, heads * dim)."""
        visibility, blind = reduced(mask)
        operands = {"q": q, "k": k, "v": v, "quantize": self._attends_in, **options}
        operands = {name: x.float() if torch.is_tensor(x) else x for name, x in operands.items()}
        like = q.new_empty(len(q), q.size(2), q.size(1), v.size(3)).transpose(1, 2)
        y = call(schemas.ATTENTION, operands | visibility, like=like).to(v.dtype)
        if blind is not None:  # these models give all such keys the lowest score, and so one weight
            mean = v.mean(2, keepdim=True).repeat_interleave(q.size(1) // v.size(1), 1)
            torch.where(blind, mean, y, out=y)
        return y.transpose(1, 2).flatten(2)


class Lazy(LazyMask):
    """Passes for the result of the option `fill`, which is called only if something reads it."""

    def filled(self) -> Tensor:
        if self.dense is None:
            self.dense = self.options["fill"]()
        return self.dense


def hooks(module: nn.Module) -> list[Any]:
    return [*module._forward_hooks.values(), *modules._global_forward_hooks.values()]


def is_hooked(module: nn.Module) -> bool:
    before = module._forward_pre_hooks or modules._global_forward_pre_hooks
    return bool(before or hooks(module) or "forward" in vars(module))


def split(x: Tensor, dim: int) -> Tensor:
    """(..., length, heads * dim) as (..., heads, length, dim)."""
    return x.unflatten(-1, (-1, dim)).transpose(-2, -3)


def reduced(mask: Tensor | None) -> tuple[Options, Tensor | None]:
    """The kernel's options for a boolean or additive mask, and any queries that see no key."""
    if isinstance(mask, LazyMask):
        is_padding = mask.dense is None and mask.options.keys() <= {"mask"}
        mask = mask.options.get("mask") if is_padding else mask.filled()
    if mask is None:
        return {}, None
    mask = tensors.with_rank(mask, 4)
    values = tensors.as_array("mask", mask if mask.stride(2) else mask[:, :, :1])
    if mask.is_floating_point():
        if not ((seen := values == 0) | (values == torch.finfo(mask.dtype).min)).all():
            return {"bias": mask}, None
    else:
        seen = values
    if seen.all():
        return {}, None
    queries, keys = seen.any(3, keepdims=True), seen.any(2, keepdims=True)
    is_padding = np.count_nonzero(seen) == (queries.sum(2) * keys.sum(3)).sum()
    blind = None if queries.all() else torch.from_numpy(~queries)
    return {"mask": torch.from_numpy(keys if is_padding else seen)}, blind


def shared(x: Tensor) -> Tensor | None:
    """The one entry that the batch repeats, if it does."""
    if (
        len(x) > 1
        and x.stride(0)
        and not ((array := tensors.as_array("x", x))[1:] == array[0]).all()
    ):
        return None
    return x[0]


def by_distance(x: Tensor, heads: int, length: int) -> Tensor | None:
    """The (heads, 2R + 1) table that makes `x` for the whole batch, if there is one."""
    if x.shape[-2:] != (length, length) or x.numel() % (heads * length * length):
        return None
    if isinstance(x, Lazy):
        if x.dense is None and "table" in x.options:
            return x.options["table"]
        x = x.filled()
    if (first := shared(x.reshape(-1, heads, length, length))) is None:
        return None
    array = tensors.as_array("x", first)
    if not (array[:, 1:, 1:] == array[:, :-1, :-1]).all():
        return None
    return trimmed(torch.cat([first[:, 1:, 0].flip(1), first[:, 0]], 1))


def trimmed(table: Tensor) -> Tensor:
    """The table without the distances beyond which it is constant, and which the kernel clips."""
    array, middle = tensors.as_array("table", table), table.size(1) // 2
    steps = np.flatnonzero((array[:, 1:] != array[:, :-1]).any(0))
    reach = int(max(middle - steps[0], steps[-1] + 1 - middle)) if len(steps) else 0
    return table[:, middle - reach : middle + reach + 1]


def spread(table: Tensor, batch: int, length: int) -> Tensor:
    """The (batch, heads, length, length) matrices that a table by distance stands for."""
    reach, positions = table.size(1) // 2, torch.arange(length, device="cpu")
    index = (positions - positions[:, None]).clamp(-reach, reach) + reach
    return table[:, index].expand(batch, -1, -1, -1).contiguous()


def padding(length: int) -> Tensor:
    """For examples: the tokens of a batch of two, of which the second is padded."""
    return torch.tensor([[True] * length, [True] * (length - 3) + [False] * 3], device="cpu")
