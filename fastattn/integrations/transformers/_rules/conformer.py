"""Wav2Vec2-Conformer and Wav2Vec2-BERT, with the positions of Transformer-XL or of Shaw.

Both hand "sdpa" a dense matrix of scores. This rule computes them in the kernel instead, and leaves
all other calls and kinds of position to the rule for "sdpa".
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fastattn._core.quantize import Quantize
from fastattn.integrations.torch._accelerate.table import Rule, seeded
from fastattn.integrations.transformers import _backend
from fastattn.integrations.transformers._rules import relative, sdpa
from fastattn.integrations.transformers._rules.relative import Relative, split

_UNREAD = "output_hidden_states", "return_dict", "use_cache"


class Conforming(Relative):
    def _is_sdpa(self, kwargs: dict[str, Any]) -> bool:
        """Whether the call would reach our "sdpa" with no further request."""
        return (
            self.config._attn_implementation == sdpa.NAME
            and not self.is_causal
            and all(x is None or x is False or name in _UNREAD for name, x in kwargs.items())
            and not _backend.records_weights(self, kwargs.get("output_attentions"))
        )

    def _shifted(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Any, positions: Tensor, *biases: Tensor
    ) -> Tensor:
        """Transformer-XL's scores: (q + biases[0]) . k + (q + biases[1]) . positions[j - i]."""
        keys = split(positions.float(), q.size(3))
        for_keys, for_positions = (x.float()[:, None] for x in biases)
        with torch.autocast("cpu", enabled=False):
            bias = (keys @ (for_positions - for_keys).mT)[..., 0] * self.scaling
        options = {"relative_keys": keys, "relative_bias": bias, "scale": self.scaling}
        return self._attend(q + for_keys, k, v, mask, **options)


def shared_positions(positions: Tensor | None, x: Tensor) -> Tensor | None:
    """(1, 2 * length - 1, features), if the whole batch has these embeddings of its distances."""
    if positions is None or positions.shape[1:-1] != (2 * x.size(1) - 1,):
        return None
    return None if relative.shared(positions) is None else positions[:1]


class ConformingRule(sdpa.Sdpa):
    rank, matches = 2, Rule.matches

    def refusal(self, module: nn.Module, quantize: Quantize) -> str:
        return super().refusal(module, quantize) or Rule.refusal(self, module, quantize)


class Conformer(Conforming):
    _bypassed = ("distance_embedding",)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        relative_position_embeddings: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        x, mask, given = hidden_states, attention_mask, relative_position_embeddings
        kind = self.position_embeddings_type
        if not (self._takes(x, mask, given) and self._is_sdpa(kwargs)):
            return super().forward(x, mask, given, **kwargs)
        positions = shared_positions(given, x) if kind == "relative" else None
        if positions is None and kind != "relative_key":
            return super().forward(x, mask, given, **kwargs)
        layers = self.linear_q, self.linear_k, self.linear_v
        q, k, v = (split(layer(x), self.head_size) for layer in layers)
        if positions is None:
            left, right = self.left_max_position_embeddings, self.right_max_position_embeddings
            distances = torch.arange(-max(left, right), max(left, right) + 1, device="cpu")
            keys = self.distance_embedding(distances.clamp(-left, right) + left)[None]
            y = self._attend(q, k, v, mask, relative_keys=keys, scale=self.scaling)
        else:
            projected = self.linear_pos(positions)[0]
            y = self._shifted(q, k, v, mask, projected, self.pos_bias_u, self.pos_bias_v)
        return self.linear_out(y), None


class Wav2Vec2Conformer(ConformingRule, name="wav2vec2-conformer attention"):
    types = tuple(
        f"transformers.models.wav2vec2_{x.lower()}.modeling_wav2vec2_{x.lower()}"
        f".Wav2Vec2{x}SelfAttention"
        for x in ("Conformer", "Bert")
    )
    mixin = Conformer

    def refusal(self, module: nn.Module, quantize: Quantize) -> str:
        has_table = hasattr(module, "linear_pos") or hasattr(module, "distance_embedding")
        return super().refusal(module, quantize) or ("" if has_table else "it has no relative keys")

    def examples(self, module: nn.Module) -> Iterator[tuple[Any, ...]]:
        width, mask = module.num_heads * module.head_size, relative.padding(12)[:, None, None]
        yield seeded(2, 12, width), mask.expand(-1, -1, 12, -1), seeded(1, 23, width)
