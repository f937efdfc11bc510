"""Pairs of texts to relevance scores."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypeGuard

import numpy as np

from fastattn._core.checks import Array
from fastattn.models._architectures.base import Architecture
from fastattn.models._checkpoint import Checkpoint
from fastattn.models._loader import Loader
from fastattn.models._model import Model
from fastattn.models._settings import reranker_settings
from fastattn.models._text import Batch, batches, checked_text, gathered, numbered
from fastattn.models._values import Json, Values


class Reranker(Model):
    """A cross-encoder, which reads a query and a passage together."""

    _texts_per_item = 2

    def predict(
        self, pairs: Sequence[str] | Iterable[Sequence[str]], *, progress: bool = False
    ) -> Any:
        """A float32 score for each (query, passage), or a scalar for one pair.

        A checkpoint with several labels adds an axis for them. A pair of more than `max_length`
        tokens loses them from its longer text.
        """
        is_one = _is_sequence(pairs) and len(pairs) == 2 and isinstance(pairs[0], str)
        given = [pairs] if is_one else pairs
        items = (
            _checked_pair(f"pairs[{index}]", pair)
            for index, pair in numbered("pairs", given, "a pair, or a sequence or stream of them")
        )
        typed = self._settings["typed"] and self._architecture.token_types > 1
        work = batches("pairs", self._tokenizer, items, typed=typed)
        labels = self._settings["labels"]
        rows = gathered(self._scores, work, labels, given, progress=progress)
        scores = rows.reshape(-1) if labels == 1 else rows
        return scores[0] if is_one else scores

    def _scores(self, batch: Batch) -> Array:
        scores = np.ascontiguousarray(self._classifier(self._network(*batch), batch.split))
        if self._settings["activation"] == "Sigmoid":
            scores = np.exp(-np.logaddexp(0, -scores))  # which cannot overflow
        return np.tanh(scores) if self._settings["activation"] == "Tanh" else scores

    def _read_settings(self, checkpoint: Checkpoint, config: Values) -> tuple[Json, Values]:
        return reranker_settings(checkpoint, config)

    def _build(self, description: Json, architecture: Architecture, load: Loader) -> None:
        self._classifier = architecture.classifier(load, description["settings"]["labels"])
        super()._build(description, architecture, load)


def _checked_pair(name: str, pair: object) -> tuple[str, str]:
    if not _is_sequence(pair):
        raise TypeError(f"{name} must be a (query, passage) pair, got {type(pair).__name__}")
    if len(pair) != 2:
        raise ValueError(f"{name} must be a (query, passage) pair, got {len(pair)} items")
    return checked_text(f"{name}[0]", pair[0]), checked_text(f"{name}[1]", pair[1])


def _is_sequence(value: object) -> TypeGuard[Sequence[Any]]:
    return isinstance(value, (list, tuple)) or (isinstance(value, np.ndarray) and value.ndim > 0)
