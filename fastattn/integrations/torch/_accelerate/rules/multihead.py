"""`nn.MultiheadAttention`, and so `nn.Transformer`."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fastattn._core.quantize import Quantize
from fastattn.integrations.torch._accelerate import weights
from fastattn.integrations.torch._accelerate.rules.attention import Attention, AttentionRule
from fastattn.integrations.torch._accelerate.rules.linear import Packed, nested
from fastattn.integrations.torch._accelerate.table import Rule, Status, seeded
from fastattn.integrations.torch._operators import schemas, tensors
from fastattn.integrations.torch._operators.dispatch import call


class PackedAttention(Packed, Attention):
    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        masks = key_padding_mask, attn_mask
        is_constant = not any(map(tensors.needs_grad, masks))
        if is_constant and not self.training and (attn_mask is not None or not is_causal):
            if not query.is_nested:
                result = self._dense(query, key, value, *masks, need_weights, average_attn_weights)
            elif query is key is value and all(x is None for x in masks) and not need_weights:
                result = self._ragged(query)
            else:
                result = None
            if result is not None:
                return result
        options = need_weights, attn_mask, average_attn_weights, is_causal
        return super().forward(query, key, value, key_padding_mask, *options)  # type: ignore[no-any-return]

    def _dense(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        padding: Tensor | None,
        mask: Tensor | None,
        need_weights: bool,
        average: bool,
    ) -> tuple[Tensor, Tensor | None] | None:
        if not query.ndim == key.ndim == value.ndim == 3:
            return None
        width, operands = self.embed_dim, {}
        for i, (name, x) in enumerate(zip("qkv", (query, key, value), strict=True)):
            if (y := self._product(x, "identity", i * width, width)) is None:
                return None
            y = y.unflatten(-1, (self.num_heads, self.head_dim))
            operands[name] = y.transpose(1, 2) if self.batch_first else y.permute(1, 2, 0, 3)
        (batch, heads, queries, _), keys = operands["q"].shape, operands["k"].size(2)
        if padding is not None:
            if padding.shape != (batch, keys):
                return None
            operands["bias"] = _additive(padding)[:, None, None]
        if mask is not None:
            if mask.shape not in ((queries, keys), (batch * heads, queries, keys)):
                return None
            bias = _additive(mask) if mask.ndim == 2 else _additive(mask).unflatten(0, (-1, heads))
            operands["bias"] = bias + operands["bias"] if "bias" in operands else bias
        y = call(schemas.ATTENTION, operands | {"quantize": self._attends_in}, like=operands["q"])
        y = y.transpose(1, 2) if self.batch_first else y.permute(2, 0, 1, 3)
        shares = None
        if need_weights:
            del operands["v"]
            shares = call(schemas.ATTENTION_WEIGHTS, operands)
            shares = shares.mean(1) if average else shares
        return weights.project(self.out_proj, y.flatten(2)), shares

    def _ragged(self, x: Tensor) -> tuple[Tensor, None] | None:
        """nn.TransformerEncoder turns a padded batch into a nested tensor."""
        lengths = [len(sequence) for sequence in x.unbind()]
        if (y := self._product(torch.cat(x.unbind()))) is None:
            return None
        q, k, v = y.unflatten(-1, (3, self.num_heads, self.head_dim)).unbind(-3)
        operands = {"q": q, "k": k, "v": v, "lengths": lengths, "quantize": self._attends_in}
        y = call(schemas.RAGGED_ATTENTION, operands).flatten(1)
        return nested(weights.project(self.out_proj, y), lengths), None


class MultiheadAttention(AttentionRule, name="multihead attention"):
    types = ("torch.nn.modules.activation.MultiheadAttention",)
    mixin, weight = PackedAttention, "in_proj_weight"

    def refusal(self, module: nn.Module, quantize: Quantize) -> str:
        if module.bias_k is not None or module.add_zero_attn or not module._qkv_same_embed_dim:
            return "it has add_bias_kv, add_zero_attn, kdim or vdim"
        return super().refusal(module, quantize)

    def examples(self, module: nn.Module) -> Iterator[tuple[Any, ...]]:
        yield *seeded(3, 4, 4, module.embed_dim), torch.ones(4, 4, dtype=torch.bool).triu(1)

    def status(self, module: nn.Module) -> Status:
        projection = Rule.status(self, module)
        return super().status(module) if projection[0] else projection


def _additive(mask: Tensor) -> Tensor:
    """In nn.MultiheadAttention's boolean masks, True hides a key."""
    return mask if mask.is_floating_point() else torch.where(mask, -torch.inf, 0.0)
