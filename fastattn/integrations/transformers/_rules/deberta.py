"""The disentangled attention of DeBERTa v2 and v3."""

import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastattn.integrations.torch._accelerate.rules.attention import AttentionRule
from fastattn.integrations.torch._accelerate.rules.linear import PackedLinear
from fastattn.integrations.torch._accelerate.table import seeded
from fastattn.integrations.torch._accelerate.weights import Matrix, PackedWeight
from fastattn.integrations.torch._operators import tensors
from fastattn.integrations.transformers._rules import relative
from fastattn.integrations.transformers._rules.relative import Relative, split

# The last projection of positions by each matrix, after all else that it depends on. A matrix never
# changes and the rest is compared by value, so this cannot go stale. No module holds it.
_PROJECTED: weakref.WeakKeyDictionary[Matrix, tuple[Any, list[Any], Tensor]]
_PROJECTED = weakref.WeakKeyDictionary()


class Disentangled(Relative):
    _bypassed = "dropout", "pos_dropout"

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor,
        output_attentions: bool = False,
        query_states: Tensor | None = None,
        relative_pos: Tensor | None = None,
        rel_embeddings: Tensor | None = None,
    ) -> Any:
        x, rest = hidden_states, (query_states, relative_pos, rel_embeddings)
        queries = x if query_states is None else query_states
        if (
            output_attentions
            or not self._takes(x, attention_mask, *rest)
            or queries.shape != x.shape
            or (tables := self._tables(relative_pos, rel_embeddings, x.size(1))) is None
        ):
            return super().forward(x, attention_mask, output_attentions, *rest)
        dim, terms = self.attention_head_size, sum(y in self.pos_att_type for y in ("c2p", "p2c"))
        projected = self.query_proj(queries), self.key_proj(x), self.value_proj(x)
        q, k, v = (split(y, dim) for y in projected)
        scale = (dim * (1 + terms)) ** -0.5
        return self._attend(q, k, v, attention_mask.bool(), scale=scale, **tables), None

    def _tables(
        self, buckets: Tensor | None, embeddings: Tensor | None, length: int
    ) -> dict[str, Tensor] | None:
        if not self.relative_attention:
            return {}
        if buckets is None or embeddings is None or buckets.shape[:-2] not in ((), (1,), (1, 1)):
            return None
        if (buckets := relative.by_distance(buckets.long(), 1, length)) is None:
            return None
        span, dim, tables = self.pos_ebd_size, self.attention_head_size, {}
        for term, name, layer, rows in (
            ("c2p", "relative_keys", "key_proj", span + buckets),
            ("p2c", "relative_queries", "query_proj", span - buckets.flip(1)),
        ):
            if term in self.pos_att_type:
                projection = getattr(self, layer if self.share_att_key else f"pos_{layer}")
                positions = _projected(projection, embeddings[None, : 2 * span], dim)
                tables[name] = positions.index_select(1, rows[0].clamp(0, 2 * span - 1))
        return tables


def _projected(layer: nn.Module, x: Tensor, dim: int) -> Tensor:
    """(heads, positions, dim), which is computed again only if something has changed."""
    weight, bias = layer._parameters.get("weight"), layer._parameters.get("bias")
    is_packed = type(layer).forward is PackedLinear.forward and type(weight) is PackedWeight
    is_pure = is_packed and weight.is_whole and not relative.is_hooked(layer)
    if not is_pure or bias is None or not tensors.is_plain(bias):
        return split(layer(x)[0], dim)
    settings = dim, x.dtype, torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
    arrays = [tensors.as_array("positions", y) for y in (x, bias)]
    known = _PROJECTED.get(weight.matrix)
    if not (known and known[0] == settings and all(map(np.array_equal, known[1], arrays))):
        known = settings, [y.copy() for y in arrays], split(layer(x)[0], dim).contiguous()
        _PROJECTED[weight.matrix] = known
    return known[2]


class Deberta(AttentionRule, name="deberta attention"):
    types = ("transformers.models.deberta_v2.modeling_deberta_v2.DisentangledSelfAttention",)
    mixin = Disentangled

    def examples(self, module: nn.Module) -> Iterator[tuple[Any, ...]]:
        width, tokens = module.query_proj.in_features, relative.padding(10)
        positions = torch.arange(10, device="cpu")
        buckets = (positions[:, None] - positions)[None] ** 3  # near ones, and some to be clipped
        embeddings = seeded(2 * getattr(module, "pos_ebd_size", 1), width)
        mask = tokens[:, None, None] & tokens[:, None, :, None]
        yield seeded(2, 10, width), mask.long(), False, None, buckets, embeddings
