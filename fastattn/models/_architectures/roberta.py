"""RoBERTa and XLM-RoBERTa (Liu et al., 2019): BERT, with positions that pass over padding."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from fastattn._core.checks import Array
from fastattn._kernels import Split
from fastattn.models._architectures.bert import Bert
from fastattn.models._pooling import sequence_starts
from fastattn.models._values import Values, whole


class Roberta(Bert):
    prefix = "roberta"
    names: Mapping[str, str] = {
        **Bert.names,
        "head": "classifier.dense",
        "classifier": "classifier.out_proj",
    }

    def __init__(self, config: Values) -> None:
        super().__init__(config)
        self.padding_id = config.read("pad_token_id", whole(-1, self.positions - 2), 1)
        self.longest = self.positions - self.padding_id - 1

    def position_ids(self, ids: Array, split: Split) -> Array:
        """Padding stands at its own id, and the other tokens count on from there."""
        counted = ids != self.padding_id
        before = counted.cumsum() - counted
        before -= before[sequence_starts(split)]
        positions: Array = np.where(counted, self.padding_id + 1 + before, self.padding_id)
        return positions
