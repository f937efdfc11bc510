"""Texts to embeddings."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from fastattn._core.checks import Array, flag
from fastattn.models._checkpoint import Checkpoint
from fastattn.models._model import Model
from fastattn.models._pooling import normalized, pool, without_prefix
from fastattn.models._settings import embedder_settings
from fastattn.models._text import Batch, batches, checked_text, gathered, numbered
from fastattn.models._truncation import encoded
from fastattn.models._values import TEXT, Json, Values


class Embedder(Model):
    """A sentence-transformers model: tokenizer, transformer, pooling and normalising."""

    _texts_per_item = 1

    def encode(
        self,
        texts: str | Iterable[str],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        normalize: bool | None = None,
        progress: bool = False,
    ) -> Array:
        """Float32 embeddings, (texts, hidden), or (hidden,) for one str.

        Texts are read a batch at a time, and each is cut to `max_length` tokens. `prompt`, or the
        checkpoint's prompt of that name, goes before each. None means the checkpoint's setting.
        """
        prefix, modes = self._prompt(prompt_name, prompt), self._settings["pooling"]
        unpooled = 0 if self._settings["include_prompt"] else self._tokens_in(prefix)
        normalize = (
            self._settings["normalize"] if normalize is None else flag("normalize", normalize)
        )

        def embed(batch: Batch) -> Array:
            x, split = self._network(*batch), batch.split
            if unpooled:
                x, split = without_prefix(x, split, unpooled)
            pooled = np.concatenate([pool(mode, x, split) for mode in modes], axis=1)
            return normalized(pooled) if normalize else pooled

        given = [texts] if isinstance(texts, str) else texts
        items = (
            (prefix + checked_text(f"texts[{index}]", text),)
            for index, text in numbered("texts", given, "a str, or a sequence or stream of them")
        )
        work = batches("texts", self._tokenizer, items, typed=False)
        width = self._architecture.hidden * len(modes)
        rows = gathered(embed, work, width, given, progress=progress)
        return rows.reshape(width) if isinstance(texts, str) else rows

    def _read_settings(self, checkpoint: Checkpoint, config: Values) -> tuple[Json, Values]:
        return embedder_settings(checkpoint)

    def _prompt(self, name: str | None, prompt: str | None) -> str:
        if prompt is not None:
            if name is not None:
                raise ValueError("at most one of prompt and prompt_name may be given, got both")
            return checked_text("prompt", prompt)
        file = "config_sentence_transformers.json"
        prompts, what = Values(f"{file}: prompts", self._settings["prompts"]), "prompt_name"
        if name is None:
            name, what = self._settings["default_prompt_name"], f"{file}: default_prompt_name"
        if name is not None and not (isinstance(name, str) and name in prompts):
            raise ValueError(f"{what} must be one of {sorted(prompts)}, got {name!r}")
        return "" if name is None else prompts.optional(name, TEXT) or ""

    def _tokens_in(self, prompt: str) -> int:
        """How many of a sequence's first tokens are the prompt's, the opening special one too."""
        if not prompt:
            return 0
        special: list[int] = encoded(self._tokenizer, (prompt,)).special_tokens_mask
        return len(special) - sum(special[-1:])
