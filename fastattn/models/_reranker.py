"""Pairs of texts to relevance scores."""

from __future__ import annotations

import heapq
import math
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, Annotated, Any, TypedDict

import numpy as np

from fastattn._core.checks import FLOAT32, flag, integer
from fastattn._core.options import checked, documents
from fastattn.models._arguments import NO_ACTIVATION, Running, aliases, delivered, only
from fastattn.models._classifier import Scorer
from fastattn.models._settings import is_classifier, reranker_settings
from fastattn.models._text import Batch, checked_pair, checked_text, is_sequence, numbered

if TYPE_CHECKING:
    from typing_extensions import NotRequired, Unpack


class _Hit(TypedDict):
    corpus_id: int
    score: float
    text: NotRequired[str]


class _Predicting(Running, total=False):
    activation_fn: Annotated[None, NO_ACTIVATION]
    apply_softmax: Annotated[bool, only(False, "Classifier gives probabilities")]


class Reranker(Scorer):
    """A cross-encoder, which reads a query and a passage together."""

    _default_owner = "cross-encoder"
    _read_settings = staticmethod(reranker_settings)

    @aliases(sentences="pairs", inputs="pairs", activation_fct="activation_fn")
    @documents(_Predicting)
    def predict(
        self,
        pairs: Sequence[str] | Iterable[Sequence[str]],
        *,
        logits: bool = False,
        **options: Unpack[_Predicting],
    ) -> Any:
        """A float32 score for each (query, passage), or a scalar for one pair.

        A checkpoint with several labels adds an axis for them. A pair of more than `max_length`
        tokens loses them from its longer text. `logits` leaves out the checkpoint's activation.
        """
        running = checked(options, _Predicting)
        is_one = is_sequence(pairs) and len(pairs) == 2 and isinstance(pairs[0], str)
        if is_one and is_classifier(self._description["config"], self._settings["labels"]):
            raise ValueError(
                "pairs holds two texts, and this checkpoint is a classifier: use Classifier to "
                "score each, or pass [(first, second)] to score them as one pair"
            )
        given = [pairs] if is_one else pairs
        items = (
            _checked_pair(f"pairs[{index}]", pair)
            for index, pair in numbered("pairs", given, "a pair, or a sequence or stream of them")
        )
        rows = self._scores("pairs", items, given, logits, running)
        scores = rows.reshape(-1) if self._settings["labels"] == 1 else rows
        return delivered(scores[0] if is_one else scores, running)

    @aliases(activation_fct="activation_fn")
    @documents(_Predicting)
    def rank(
        self,
        query: str,
        documents: Iterable[str],
        top_k: int | None = None,
        return_documents: bool = False,
        **options: Unpack[_Predicting],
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

        running = checked(options, _Predicting)
        if running.get("convert_to_tensor"):
            raise ValueError("convert_to_tensor must be False: the score of a hit is a float")
        work = self._batches("documents", pairs(), documents, running)
        best = heapq.nlargest(count, scored(work), key=itemgetter(0))
        scores = self._activate(np.array([logit for logit, _, _ in best], FLOAT32)).tolist()
        return [
            _Hit(corpus_id=index, score=score, text=text)
            if return_documents
            else _Hit(corpus_id=index, score=score)
            for (_, index, text), score in zip(best, scores, strict=True)
        ]


def _checked_pair(name: str, pair: object) -> tuple[str, str]:
    if not is_sequence(pair):
        hint = "; Classifier takes single texts" if isinstance(pair, str) else ""
        raise TypeError(f"{name} must be a (query, passage) pair, got {type(pair).__name__}{hint}")
    return checked_pair(name, pair)
