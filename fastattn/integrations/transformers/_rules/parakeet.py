"""Parakeet's FastConformer, which has the positions of Transformer-XL."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fastattn.integrations.torch._accelerate.table import seeded
from fastattn.integrations.transformers._rules import conformer, relative


class FastConformer(conformer.Conforming):
    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: Tensor | None,
        attention_mask: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        x, mask = hidden_states, attention_mask
        if (
            not (self._takes(x, position_embeddings, mask) and self._is_sdpa(kwargs))
            or not (mask is None or mask.dtype is torch.bool)
            or (positions := conformer.shared_positions(position_embeddings, x)) is None
        ):
            return super().forward(x, position_embeddings, mask, **kwargs)
        layers = self.q_proj, self.k_proj, self.v_proj
        q, k, v = (relative.split(layer(x), self.head_dim) for layer in layers)
        projected = self.relative_k_proj(positions)[0]
        return self.o_proj(self._shifted(q, k, v, mask, projected, self.bias_u, self.bias_v)), None


class Parakeet(conformer.ConformingRule, name="parakeet attention"):
    types = ("transformers.models.parakeet.modeling_parakeet.ParakeetEncoderAttention",)
    mixin, wrappers = FastConformer, ("kernels",)

    def examples(self, module: nn.Module) -> Iterator[tuple[Any, ...]]:
        width, frames = module.config.hidden_size, relative.padding(10)
        mask = frames[:, None, None] & frames[:, None, :, None]
        yield seeded(2, 10, width), seeded(1, 19, width).repeat(2, 1, 1), mask
