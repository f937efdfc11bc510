"""Texts or pairs to a score for each label."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fastattn._core.checks import Array, flag
from fastattn._core.options import Options, Unpack, checked, documents
from fastattn.models._architectures.base import Architecture
from fastattn.models._arguments import TEXTS_ALIASES, Running, delivered
from fastattn.models._loader import Loader
from fastattn.models._model import Model
from fastattn.models._pooling import ACTIVATIONS, softmax
from fastattn.models._settings import classifier_settings
from fastattn.models._text import Batch, checked_pair, checked_text, gathered, is_sequence, numbered
from fastattn.models._values import Json


class Scorer(Model):
    """A network with a classification head, which Classifier and Reranker share."""

    _texts_per_item = 2

    def _scores(
        self,
        name: str,
        items: Iterable[tuple[str, ...]],
        source: object,
        logits: bool,
        options: Options,
    ) -> Array:
        """(items, labels). The other arguments are those of `_batches`."""
        activate = ACTIVATIONS["Identity"] if flag("logits", logits) else self._activate
        work = self._batches(name, items, source, options)
        return gathered(lambda x: activate(self._logits(x)), work, self._settings["labels"])

    def _logits(self, batch: Batch) -> Array:
        return np.ascontiguousarray(self._head(self._network(*batch), batch))

    def _build(self, description: Json, architecture: Architecture, load: Loader) -> None:
        settings = description["settings"]
        self._head = architecture.classifier(load, settings["labels"])
        self._activate = (ACTIVATIONS | {"Softmax": softmax})[settings["activation"]]
        super()._build(description, architecture, load)


class Classifier(Scorer):
    """A sequence classifier, as transformers' text-classification pipeline runs it."""

    _default_owner = ""
    _read_settings = staticmethod(classifier_settings)

    @property
    def labels(self) -> list[str]:
        """The name of each column of `predict`."""
        return list(self._settings["label_names"])

    @TEXTS_ALIASES
    @documents(Running)
    def predict(
        self,
        texts: str | Iterable[str | Sequence[str]],
        *,
        logits: bool = False,
        **options: Unpack[Running],
    ) -> Any:
        """Float32 probabilities, (texts, labels), or (labels,) for one str.

        Each item is a text or a pair of them, so `["a", "b"]` is two texts and `[("a", "b")]` one
        pair. A regression gives its raw values, as `logits` does for any checkpoint.
        """
        running, given = checked(options, Running), [texts] if isinstance(texts, str) else texts
        items = (
            _checked_item(f"texts[{i}]", x)
            for i, x in numbered("texts", given, "a str, or a sequence or stream of texts or pairs")
        )
        rows = self._scores("texts", items, given, logits, running)
        return delivered(rows[0] if isinstance(texts, str) else rows, running)


def _checked_item(name: str, item: object) -> tuple[str, ...]:
    """As in transformers' pipeline, a pair whose second text is empty is its first text alone."""
    if not is_sequence(item):
        return (checked_text(name, item),)
    first, second = checked_pair(name, item)
    return (first, second) if second else (first,)
