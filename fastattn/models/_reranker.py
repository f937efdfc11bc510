"""Pairs of texts to relevance scores."""

from __future__ import annotations

import heapq
import math
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, Any, TypedDict, TypeGuard

import numpy as np

from fastattn._core.checks import FLOAT32, Array, flag, integer
from fastattn._core.options import checked, documents
from fastattn.models._architectures.base import Architecture
from fastattn.models._loader import Loader
from fastattn.models._model import Model
from fastattn.models._pooling import ACTIVATIONS
from fastattn.models._settings import reranker_settings
from fastattn.models._text import Batch, Running, checked_text, gathered, numbered
from fastattn.models._values import Json

if TYPE_CHECKING:
    from typing_extensions import NotRequired, Unpack


class _Hit(TypedDict):
    corpus_id: int
    score: float
    text: NotRequired[str]


class Reranker(Model):
    """A cross-encoder, which reads a query and a passage together."""

    _texts_per_item = 2
    _default_owner = "cross-encoder"
    _read_settings = staticmethod(reranker_settings)

    @documents(Running)
    def predict(
        self,
        pairs: Sequence[str] | Iterable[Sequence[str]],
        *,
        logits: bool = False,
        **options: Unpack[Running],
    ) -> Any:
        """A float32 score for each (query, passage), or a scalar for one pair.

        A checkpoint with several labels adds an axis for them. A pair of more than `max_length`
        tokens loses them from its longer text. `logits` leaves out the checkpoint's activation.
        """
        activate = ACTIVATIONS["Identity"] if flag("logits", logits) else self._activate
        is_one = _is_sequence(pairs) and len(pairs) == 2 and isinstance(pairs[0], str)
        given = [pairs] if is_one else pairs
        items = (
            _checked_pair(f"pairs[{index}]", pair)
            for index, pair in numbered("pairs", given, "a pair, or a sequence or stream of them")
        )
        work = self._batches("pairs", items, given, checked(options, Running))
        labels = self._settings["labels"]
        rows = gathered(lambda batch: activate(self._logits(batch)), work, labels)
        scores = rows.reshape(-1) if labels == 1 else rows
        return scores[0] if is_one else scores

    def rank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        top_k: int | None = None,
        return_documents: bool = False,
        show_progress_bar: bool | None = None,
        batch_size: int = 32,
    ) -> list[_Hit]:
        """The best documents first, each as {"corpus_id", "score"} and perhaps its "text".

        The order is that of the logits, which differ where a sigmoid rounds to 1. Ties keep the
        given order. With `top_k`, no more of a stream is held than those and a batch.
        """
        if (labels := self._settings["labels"]) != 1:
            raise ValueError(f"ranking needs one score a pair, but the model gives {labels}")
        query = checked_text("query", query)
        count = sys.maxsize if top_k is None else integer("top_k", top_k, 0)
        return_documents = flag("return_documents", return_documents)
        unscored: deque[tuple[int, str]] = deque()

        def pairs() -> Iterator[tuple[str, str]]:
            for index, text in numbered("documents", documents, "a sequence or stream of str"):
                unscored.append((index, text if return_documents else ""))
                yield query, checked_text(f"documents[{index}]", text)

        def scored(work: Iterable[Batch]) -> Iterator[tuple[float, int, str]]:
            for batch in work:
                for logit in self._logits(batch)[:, 0].tolist():
                    index, text = unscored.popleft()
                    if math.isnan(logit):
                        raise ValueError(f"the model gave NaN for documents[{index}]")
                    yield logit, index, text

        options = {"show_progress_bar": show_progress_bar, "batch_size": batch_size}
        work = self._batches("documents", pairs(), documents, checked(options, Running))
        best = heapq.nlargest(count, scored(work), key=itemgetter(0))
        scores = self._activate(np.array([logit for logit, _, _ in best], FLOAT32)).tolist()
        return [
            _Hit(corpus_id=index, score=score, text=text)
            if return_documents
            else _Hit(corpus_id=index, score=score)
            for (_, index, text), score in zip(best, scores, strict=True)
        ]

    def _logits(self, batch: Batch) -> Array:
        return np.ascontiguousarray(self._classifier(self._network(*batch), batch))

    def _build(self, description: Json, architecture: Architecture, load: Loader) -> None:
        self._classifier = architecture.classifier(load, description["settings"]["labels"])
        self._activate = ACTIVATIONS[description["settings"]["activation"]]
        super()._build(description, architecture, load)


def _checked_pair(name: str, pair: object) -> tuple[str, str]:
    if not _is_sequence(pair):
        raise TypeError(f"{name} must be a (query, passage) pair, got {type(pair).__name__}")
    if len(pair) != 2:
        raise ValueError(f"{name} must be a (query, passage) pair, got {len(pair)} items")
    return checked_text(f"{name}[0]", pair[0]), checked_text(f"{name}[1]", pair[1])


def _is_sequence(value: object) -> TypeGuard[Sequence[Any]]:
    return isinstance(value, (list, tuple)) or (isinstance(value, np.ndarray) and value.ndim > 0)
