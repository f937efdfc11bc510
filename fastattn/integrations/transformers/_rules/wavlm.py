"""WavLM, which multiplies a bias by distance with a gate for each query."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fastattn.integrations.torch._accelerate import weights
from fastattn.integrations.torch._accelerate.rules.attention import AttentionRule
from fastattn.integrations.torch._accelerate.table import seeded
from fastattn.integrations.torch._operators import schemas
from fastattn.integrations.torch._operators.dispatch import call
from fastattn.integrations.transformers import _backend
from fastattn.integrations.transformers._rules import relative
from fastattn.integrations.transformers._rules.relative import Lazy, Relative, split

_RECORDER = "transformers.utils.output_capturing"  # its hooks stay, and are idle unless asked


class Gated(Relative):
    _bypassed = ("rel_attn_embed",)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        position_bias: Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        x, mask, bias = hidden_states, attention_mask, position_bias
        if (
            not self._takes(x, mask, bias)
            or kwargs.get("output_attentions")
            or _backend.records_weights(self, None)
            or any(getattr(y, "__module__", "") != _RECORDER for y in relative.hooks(self))
            or not (mask is None or mask.shape == x.shape[:2])
        ):
            return super().forward(x, mask, bias, *args, **kwargs)
        (batch, length, _), heads, dim = x.shape, self.num_heads, self.head_dim
        bias = self._bias(batch, length) if bias is None else bias
        if (table := relative.by_distance(bias, heads, length)) is None:
            return super().forward(x, mask, bias, *args, **kwargs)

        gates = self.gru_rel_pos_linear(split(x, dim)).unflatten(-1, (2, 4)).sum(-1).sigmoid()
        gate = gates[..., :1] * (gates[..., 1:] * self.gru_rel_pos_const - 1) + 2
        layers = self.q_proj, self.k_proj, self.v_proj
        q, k, v = (split(weights.project(layer, x), dim) for layer in layers)
        k, quantize = self._keys_to_round(q, k)
        # The gate is one more feature of the query, and meets only the bias.
        q, k = torch.cat([q, gate], -1), nn.functional.pad(k, (0, 1))
        keys = nn.functional.pad(table[..., None].float() * dim**0.5, (dim, 0))
        options = {"relative_keys": keys, "scale": dim**-0.5}
        seen = None if mask is None else mask.eq(1)[:, None, None]
        y = self._attend(q, k, v, seen, quantize=quantize, **options)
        y = weights.project(self.out_proj, y)

        def shares() -> Tensor:
            operands = {"q": q.float(), "k": k.float(), "mask": seen, **options}
            mean = call(schemas.ATTENTION_WEIGHTS, operands).mean(1, keepdim=True)
            return mean.to(y.dtype).expand(-1, heads, -1, -1).contiguous()

        return y, Lazy((batch, heads, length, length), y.dtype, fill=shares), bias

    def _bias(self, batch: int, length: int) -> Tensor:
        buckets = self._relative_positions_bucket(torch.arange(1 - length, length, device="cpu"))
        table = relative.trimmed(self.rel_attn_embed(buckets).T)

        def fill() -> Tensor:
            return relative.spread(table, batch, length).flatten(0, 1)

        return Lazy((batch * len(table), length, length), table.dtype, table=table, fill=fill)


class WavLM(AttentionRule, name="wavlm attention"):
    subtracts_key_bias = True
    types, mixin = ("transformers.models.wavlm.modeling_wavlm.WavLMAttention",), Gated

    def examples(self, module: nn.Module) -> Iterator[tuple[Any, ...]]:
        arguments = seeded(2, 10, module.embed_dim), relative.padding(10)
        yield arguments  # only the first layer can make the bias
        yield *arguments, relative.spread(seeded(module.num_heads, 13), 2, 10).flatten(0, 1)
