"""MPNet (Song et al., 2020): RoBERTa, with T5's bias by distance, which all layers share."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from fastattn._blocks import Attention
from fastattn.models._architectures.roberta import Roberta
from fastattn.models._loader import Loader
from fastattn.models._values import Values

# The least distance in each of a side's 16 buckets: exact below 8, then 8 * sqrt(2) ** i.
_BUCKET_STARTS = (*range(9), 12, 16, 23, 32, 46, 64, 91)
_BUCKETS = 2 * len(_BUCKET_STARTS)


class MPNet(Roberta):
    prefix = "mpnet"
    names: Mapping[str, str] = {
        **Roberta.names,
        "bucket_biases": "encoder.relative_attention_bias",
        "query": "encoder.layer.{}.attention.attn.q",
        "key": "encoder.layer.{}.attention.attn.k",
        "value": "encoder.layer.{}.attention.attn.v",
        "attention_output": "encoder.layer.{}.attention.attn.o",
        "attention_norm": "encoder.layer.{}.attention.LayerNorm",
    }

    def __init__(self, config: Values) -> None:
        config.choice("relative_attention_num_buckets", [_BUCKETS], _BUCKETS)
        config.choice("pad_token_id", [1], 1)
        super().__init__(config)
        self.token_types = 0

    def attention_for_layers(self, load: Loader) -> Callable[[Loader], Attention]:
        biases = load.table("bucket_biases", _BUCKETS, self.heads.count)
        distances = np.arange(-_BUCKET_STARTS[-1], _BUCKET_STARTS[-1] + 1)  # key less query
        buckets = np.digitize(abs(distances), _BUCKET_STARTS[1:]) + _BUCKETS // 2 * (distances > 0)
        table = np.ascontiguousarray(biases[buckets].T)
        return lambda layer: layer.attention(self.hidden, self.heads, relative_bias=table)
