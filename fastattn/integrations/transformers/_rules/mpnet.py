"""MPNet, whose encoder makes one bias by distance for the attention of all its layers."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fastattn._core.quantize import Quantize
from fastattn.integrations.torch._accelerate.rules.attention import AttentionRule
from fastattn.integrations.torch._accelerate.table import Converted, Rule, seeded
from fastattn.integrations.torch._operators import tensors
from fastattn.integrations.transformers._rules import relative
from fastattn.integrations.transformers._rules.relative import Lazy, Relative, split

_FAMILY = "transformers.models.mpnet.modeling_mpnet"


class Biased(Relative):
    _bypassed = ("dropout",)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        position_bias: Tensor | None = None,
        output_attentions: bool = False,
        **kwargs: Any,
    ) -> Any:
        x, mask, bias = hidden_states, attention_mask, position_bias
        heads = self.num_attention_heads
        if (
            output_attentions
            or not self._takes(x, mask, bias)
            or not (mask is None or mask.is_floating_point())
            or bias is None
            or bias.shape[-3:-2] != (heads,)
            or (table := relative.by_distance(bias, heads, x.size(1))) is None
        ):
            return super().forward(x, mask, bias, output_attentions, **kwargs)
        q, k, v = (split(y(x), self.attention_head_size) for y in (self.q, self.k, self.v))
        return (self.o(self._attend(q, k, v, mask, relative_bias=table)),)


class MPNet(AttentionRule, name="mpnet attention"):
    types, mixin = (f"{_FAMILY}.MPNetSelfAttention",), Biased

    def examples(self, module: nn.Module) -> Iterator[tuple[Any, ...]]:
        mask = ~relative.padding(10)[:, None, None] * torch.finfo(torch.float32).min
        bias = relative.spread(seeded(module.num_attention_heads, 13), 2, 10)
        yield seeded(2, 10, module.q.in_features), mask.float(), bias


class LazilyBiased(Converted):
    def compute_position_bias(self, x: Tensor, position_ids: Any = None, *a: Any, **kw: Any) -> Any:
        embedding = self.relative_attention_bias
        is_usual = position_ids is None and not (a or kw or relative.is_hooked(embedding))
        if not (is_usual and tensors.is_plain(x, *embedding.parameters())):
            return super().compute_position_bias(x, position_ids, *a, **kw)
        return _bias(self, *x.shape[:2])


def _bias(encoder: nn.Module, batch: int, length: int) -> Tensor:
    buckets = encoder.relative_position_bucket(torch.arange(1 - length, length, device="cpu"))
    table = relative.trimmed(encoder.relative_attention_bias(buckets).T).contiguous()
    fill = partial(relative.spread, table, batch, length)
    return Lazy((batch, len(table), length, length), table.dtype, table=table, fill=fill)


class MPNetEncoder(Rule, name="mpnet encoder"):
    types, mixin, takes_root = (f"{_FAMILY}.MPNetEncoder",), LazilyBiased, False

    def refusal(self, module: nn.Module, quantize: Quantize) -> str:
        """It tries the one method that it replaces, since a trial would copy every layer."""
        if reason := super().refusal(module, quantize):
            return reason
        if relative.is_hooked(module.relative_attention_bias):
            return "its embedding of distances is hooked"
        try:
            wanted = module.compute_position_bias(seeded(1, 160, 1))
            is_same = torch.equal(_bias(module, 1, 160), wanted)
        except Exception:
            is_same = False
        return "" if is_same else "its bias is not the one that the rule computes"
