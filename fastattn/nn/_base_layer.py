"""What encoder and decoder layers share: their parts, and the skip connections around them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import ClassVar

from fastattn._core import checks
from fastattn._core.checks import Array
from fastattn.cache import KVCache
from fastattn.nn._attention import MultiHeadAttention
from fastattn.nn._feed_forward import FeedForward
from fastattn.nn._module import Module, Source, differs_from_torch
from fastattn.nn._norm import LayerNorm, checked_eps
from fastattn.nn._scope import Present, Scope


class BaseLayer(Module):
    """Attentions and then a feed-forward block, each inside a skip connection with a norm.

    A block f with norm LN gives x + f(LN(x)); with `post_layernorm_residual`, LN(x) + f(LN(x));
    and with `norm_first=False`, LN(x + f(x)).
    """

    # The prefixes of each block's norm and of the block, in order.
    _NAMES: ClassVar[Sequence[tuple[str, str]]]
    _TORCH_NAMES: ClassVar[Sequence[tuple[str, str]]]

    @differs_from_torch("hidden_act", "norm_first")
    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        num_heads: int,
        seq_length: int | None = None,
        attention_dropout_rate: float = 0.1,
        hidden_dropout_rate: float = 0.1,
        post_layernorm_residual: bool = False,
        hidden_act: str = "gelu",
        parallel_config: object = None,
        *,
        layer_norm_eps: float = 1e-5,
        norm_first: bool = True,
    ) -> None:
        self._norm_first = checks.flag("norm_first", norm_first)
        self._skips_norm = not checks.flag("post_layernorm_residual", post_layernorm_residual)
        if post_layernorm_residual and not norm_first:
            raise ValueError(
                "post_layernorm_residual must be False with norm_first=False, which has no norm "
                "before a block for the skip connection to carry"
            )
        self._attentions = [
            MultiHeadAttention(hidden_size, num_heads, hidden_dropout_rate, attention_dropout_rate)
            for _ in self._NAMES[:-1]
        ]
        self._output = FeedForward(hidden_size, ffn_hidden_size, hidden_dropout_rate, hidden_act)
        self.hidden_size, self.num_heads = self._output.hidden_size, self._attentions[0].num_heads
        checked_eps("layer_norm_eps", layer_norm_eps)
        self._norms = [LayerNorm(hidden_size, eps=layer_norm_eps) for _ in self._NAMES]

    def _forward(
        self, x: Array, scopes: Sequence[Scope], caches: Sequence[KVCache | None]
    ) -> tuple[Array, Present]:
        """Each attention has a scope and a cache. The present is that of the last."""
        for i, attention in enumerate(self._attentions):
            x, skip = self._enter(self._norms[i], x)
            x, present = attention._forward(x, scopes[i], caches[i], skip)
            x = self._leave(self._norms[i], x)
        x, skip = self._enter(self._norms[-1], x)
        return self._leave(self._norms[-1], self._output._forward(x, skip)), present

    def _enter(self, norm: LayerNorm, x: Array) -> tuple[Array, Array]:
        """A block's input, and what its skip connection carries."""
        normed = norm._block(x) if self._norm_first else x
        return normed, x if self._skips_norm else normed

    def _leave(self, norm: LayerNorm, y: Array) -> Array:
        return y if self._norm_first else norm._block(y, y)

    def _parts(self, source: Source) -> Mapping[str, Module]:
        names = self._TORCH_NAMES if source == "torch" else self._NAMES
        blocks = zip(names, self._norms, [*self._attentions, self._output], strict=True)
        parts: dict[str, Module] = {}
        for (norm_name, block_name), norm, block in blocks:
            parts |= {norm_name: norm, block_name: block}
        return parts
