"""Qwen3 (Yang et al., 2025): Llama, with an RMSNorm on each head of the queries and the keys."""

from __future__ import annotations

from collections.abc import Mapping

from fastattn._blocks import Norm
from fastattn.models._architectures.llama import Llama
from fastattn.models._loader import Loader


class Qwen3(Llama):
    names: Mapping[str, str] = {
        **Llama.names,
        "query_norm": "layers.{}.self_attn.q_norm",
        "key_norm": "layers.{}.self_attn.k_norm",
    }
    refused: tuple[str, ...] = (*Llama.refused, "use_sliding_window", "mlp_bias")
    default_head_size = 128

    def head_norms(self, load: Loader) -> tuple[Norm, Norm]:
        size = self.heads.size
        return self.norm(load, "query_norm", size), self.norm(load, "key_norm", size)
