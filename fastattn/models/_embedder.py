"""Texts to embeddings."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Annotated, Any

import numpy as np
from numpy.typing import ArrayLike

from fastattn._core.checks import Array, flag
from fastattn._core.options import Option, Options, Unpack, checked, documents
from fastattn.models import _similarity
from fastattn.models._architectures.base import Architecture
from fastattn.models._arguments import TEXTS_ALIASES, Running, aliases, delivered, only, positive
from fastattn.models._loader import Loader
from fastattn.models._model import Model
from fastattn.models._pooling import ACTIVATIONS, normalized, pool, without_prefix
from fastattn.models._settings import embedder_settings
from fastattn.models._text import Batch, checked_text, gathered, numbered
from fastattn.models._truncation import encoded
from fastattn.models._values import NAMED_TEXTS, TEXT, Json, Values, supported

_ROLES = ("query", "document")  # prompts that are empty unless the checkpoint gives them
_POOLED = "sentence_embedding"


def _pooled_only(name: str, value: object) -> None:
    supported(name, value, [_POOLED])


class _Encoding(Running, total=False):
    prompt_name: Annotated[str | None, Option("Which of `prompts` goes before each text.")]
    prompt: Annotated[str | None, Option("What goes before each text.", checked_text)]
    normalize: Annotated[bool | None, Option("Scale to unit length, before truncating.", flag)]
    truncate_dim: Annotated[int | None, Option("Keep only this many leading features.", positive)]
    normalize_embeddings: Annotated[bool, Option("Scale to unit length at the end.", flag, False)]
    precision: Annotated[str, only("float32", "embeddings are not rounded")]
    output_value: Annotated[str, Option("Must be the default.", _pooled_only, _POOLED)]


def _setting(key: str, check: Callable[[Any], object], doc: str) -> Any:
    """An attribute that is kept among the model's settings, and so in its pickle."""

    def assign(model: Model, value: object) -> None:
        settings = model._settings | {key: check(value)}
        model._description = model._description | {"settings": settings}

    return property(lambda model: model._settings[key], assign, doc=doc)


def _checked_prompts(prompts: Any) -> Any:
    if not NAMED_TEXTS.fits(prompts):
        raise TypeError(f"prompts must be a dict of str, got {prompts!r:.80}")
    return prompts


def _like(a: object, b: object, scores: Array) -> Array:
    """Tensors give a tensor, so that what follows `convert_to_tensor` finds one."""
    has_tensor = any(type(x).__module__ == "torch" for x in (a, b))
    return delivered(scores, {"convert_to_tensor": has_tensor})


class Embedder(Model):
    """A sentence-transformers model: tokenizer, transformer, pooling, dense layers, scaling."""

    _texts_per_item = 1
    _read_settings = staticmethod(embedder_settings)

    prompts = _setting("prompts", _checked_prompts, "What may go before a text, by name.")
    default_prompt_name = _setting(
        "default_prompt_name",
        lambda name: None if name is None else checked_text("default_prompt_name", name),
        "The prompt that `encode` uses unless it is given one, or None.",
    )
    truncate_dim = _setting(
        "truncate_dim",
        lambda width: None if width is None else positive("truncate_dim", width),
        "How many leading features `encode` keeps by default, or None for all.",
    )
    similarity_fn_name = _setting(
        "similarity",
        lambda name: supported("similarity_fn_name", name or "cosine", _similarity.MEASURES),
        "The measure that `similarity` uses. Pickles of format 1 lack it, and load with cosine.",
    )

    @TEXTS_ALIASES
    @documents(_Encoding)
    def encode(self, texts: str | Iterable[str], **options: Unpack[_Encoding]) -> Array:
        """Float32 embeddings, (texts, width), or (width,) for one str.

        Texts are read a batch at a time, and each is cut to `max_length` tokens. None means the
        model's setting.
        """
        return self._encode(texts, None, checked(options, _Encoding))

    @TEXTS_ALIASES
    @documents(_Encoding)
    def encode_query(self, texts: str | Iterable[str], **options: Unpack[_Encoding]) -> Array:
        """`encode`, by default with the checkpoint's "query" prompt."""
        return self._encode(texts, "query", checked(options, _Encoding))

    @TEXTS_ALIASES
    @documents(_Encoding)
    def encode_document(self, texts: str | Iterable[str], **options: Unpack[_Encoding]) -> Array:
        """`encode`, by default with the checkpoint's "document" prompt."""
        return self._encode(texts, "document", checked(options, _Encoding))

    @aliases(embeddings1="a", embeddings2="b")
    def similarity(self, a: ArrayLike, b: ArrayLike) -> Array:
        """(rows of a, rows of b), by the checkpoint's measure: cosine unless it names another.

        A single query, or a Euclidean or Manhattan distance, runs on one thread.
        """
        return _like(a, b, _similarity.all_pairs(self.similarity_fn_name, a, b))

    @aliases(embeddings1="a", embeddings2="b")
    def similarity_pairwise(self, a: ArrayLike, b: ArrayLike) -> Array:
        """(rows,): the same measure, of each row of `a` with that row of `b`."""
        return _like(a, b, _similarity.pairwise(self.similarity_fn_name, a, b))

    def get_embedding_dimension(self) -> int:
        """The width of what `encode` gives by default."""
        return min(self._width, self.truncate_dim or self._width)

    get_sentence_embedding_dimension = get_embedding_dimension  # its older name

    def _encode(self, texts: str | Iterable[str], role: str | None, options: Options) -> Array:
        prefix, modes = self._prompt(role, options), self._settings["pooling"]
        unpooled = 0 if self._settings["include_prompt"] else self._tokens_in(prefix)
        normalize = options.get("normalize", self._settings["normalize"])
        width = min(self._width, options.get("truncate_dim", self.get_embedding_dimension()))

        def embed(batch: Batch) -> Array:
            x, split = self._network(*batch), batch.split
            if unpooled:
                x, split = without_prefix(x, split, unpooled)
            x = np.concatenate([pool(mode, x, split) for mode in modes], axis=1)
            for linear, activation in self._dense:
                x = activation(linear(x))
            x = (normalized(x) if normalize else x)[:, :width]
            return normalized(x) if options.get("normalize_embeddings") else x

        given = [texts] if isinstance(texts, str) else texts
        items = (
            (prefix + checked_text(f"texts[{index}]", text),)
            for index, text in numbered("texts", given, "a str, or a sequence or stream of them")
        )
        rows = gathered(embed, self._batches("texts", items, given, options), width)
        return delivered(rows.reshape(width) if isinstance(texts, str) else rows, options)

    def _build(self, description: Json, architecture: Architecture, load: Loader) -> None:
        super()._build(description, architecture, load)
        self._width: int = architecture.hidden * len(self._settings["pooling"])
        self._dense = []
        for dense in self._settings["dense"]:
            part, self._width = f"{dense['name']}.linear", dense["outputs"]
            linear = load.linear(part, dense["inputs"], self._width, bias=dense["bias"])
            self._dense.append((linear, ACTIVATIONS[dense["activation"]]))

    def _prompt(self, role: str | None, options: Options) -> str:
        if "prompt" in options:
            if "prompt_name" in options:
                raise ValueError("at most one of prompt and prompt_name may be given, got both")
            return str(options["prompt"])
        name = options.get("prompt_name", role)
        file = "config_sentence_transformers.json"
        prompts, what = Values(f"{file}: prompts", self._settings["prompts"]), "prompt_name"
        if name is None:
            name, what = self._settings["default_prompt_name"], f"{file}: default_prompt_name"
        if name is not None and not (isinstance(name, str) and name in (*prompts, *_ROLES)):
            raise ValueError(f"{what} must be one of {sorted(prompts)}, got {name!r}")
        return "" if name is None else prompts.optional(name, TEXT) or ""

    def _tokens_in(self, prompt: str) -> int:
        """How many tokens to leave out of pooling: the prompt's, and a special one before them."""
        if not prompt:
            return 0
        tokens = encoded(self._tokenizer, (prompt,))
        if any(tokens.special_tokens_mask[-1:]):  # the tokenizer's closing token, as [SEP] is
            return len(tokens) - 1
        added = self._tokenizer.get_added_tokens_decoder()
        if tokens.ids and tokens.ids[-1] in added and added[tokens.ids[-1]].special:
            # sentence-transformers pools this token or not, by which class of tokenizer it uses.
            raise ValueError(
                f"include_prompt false is not supported with a prompt that ends in the special "
                f"token {tokens.tokens[-1]!r}"
            )
        return len(tokens)
