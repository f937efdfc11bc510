"""What the public classes share: loading, and a pickle."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar

from tokenizers import Tokenizer

from fastattn._core import checks
from fastattn._core.options import Options, checked, documents
from fastattn._core.pickles import check_format
from fastattn.layers import expect_shape
from fastattn.models._architectures import architecture_of
from fastattn.models._architectures.base import Architecture
from fastattn.models._arguments import Loading
from fastattn.models._checkpoint import Checkpoint, Location
from fastattn.models._loader import Loader, Tensor
from fastattn.models._text import Batch, batches, with_progress
from fastattn.models._tokenizer import load_tokenizer, shortest_length
from fastattn.models._values import Json, Values
from fastattn.models._weights import Weights

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

_FORMAT = 3  # of pickles. Earlier formats held rounded weights as floats
_SETTINGS_SINCE_FORMAT_1: Json = {"dense": [], "truncate_dim": None, "similarity": "cosine"}
_EMBEDDER_SETTINGS = ("prompts", "default_prompt_name", "truncate_dim", "similarity_fn_name")
# Setting these changes a model of sentence-transformers. A class here honours one or refuses it.
_UPSTREAM_SETTINGS = (*_EMBEDDER_SETTINGS, "activation_fn", "processor")


class Model:
    """A network, built from weights and a description in plain values. A pickle keeps both."""

    _texts_per_item: ClassVar[int]  # 0 if the model takes token ids
    _default_owner: ClassVar[str] = "sentence-transformers"  # of a short name on the hub
    _tokenizer: Tokenizer
    _users_tokenizer: Tokenizer | None = None

    @documents(Loading)
    def __init__(self, model_name_or_path: Location, **options: Unpack[Loading]) -> None:
        """Load a local folder, or a Hugging Face model, from the cache if it is there."""
        given, cls = checked(options, Loading), type(self)
        quantize, max_length = given.get("quantize"), given.get("max_length")
        overrides = {name: given[name] for name in _EMBEDDER_SETTINGS if name in given}
        for name in overrides:
            if not hasattr(cls, name):
                raise TypeError(f"{cls.__name__} does not implement {name}")
        checkpoint = Checkpoint(model_name_or_path, cls._default_owner, given)
        config = checkpoint.values("config.json")
        architecture = architecture_of(config)
        architecture.check_overrides(config)
        if max_length is not None:
            max_length = checks.integer("max_length", max_length, 1, architecture.longest)

        settings, text = self._read_settings(checkpoint, config, architecture)
        if cls._texts_per_item:
            self._tokenizer, max_length = load_tokenizer(
                checkpoint, text, max_length, architecture, pairs=cls._texts_per_item == 2
            )
        description = {
            "name": checkpoint.name,
            "config": dict(config),
            "settings": settings,
            "quantize": quantize,
            "max_length": max_length or architecture.context,
        }
        folders = {dense["name"]: dense["folder"] for dense in settings.get("dense", [])}
        weights = Weights(checkpoint, architecture.names, folders)
        self._build(description, architecture, Loader(weights.read, quantize))
        if weights.unused:
            raise ValueError(
                f"config.json of {checkpoint.name} leaves {len(weights.unused)} of the encoder's "
                f"tensors unused, such as {min(weights.unused)}; correct it, or remove them"
            )
        for name, value in overrides.items():
            is_added = name == "prompts" and isinstance(value, dict)
            setattr(self, name, settings["prompts"] | value if is_added else value)

    @classmethod
    @documents(Loading)
    def from_pretrained(cls, name_or_folder: Location, **options: Unpack[Loading]) -> Self:
        """The constructor, by its name in transformers."""
        return cls(name_or_folder, **options)

    @property
    def tokenizer(self) -> Tokenizer:
        """Your own copy, which neither truncates nor pads. Changing it changes no result."""
        if not self._texts_per_item:
            raise AttributeError(f"{type(self).__name__} takes token ids, and has no tokenizer")
        if self._users_tokenizer is None:
            copy = Tokenizer.from_str(self._tokenizer.to_str())
            copy.no_truncation()
            self._users_tokenizer = copy
        return self._users_tokenizer

    @property
    def max_length(self) -> int:
        """The most tokens in one sequence, special ones included."""
        return int(self._description["max_length"])

    @property
    def max_seq_length(self) -> int:
        """`max_length` by its name in sentence-transformers. It can be set."""
        return self.max_length

    @max_seq_length.setter
    def max_seq_length(self, value: int) -> None:
        texts = self._texts_per_item
        shortest = shortest_length(self._tokenizer, texts == 2) if texts else 1
        value = checks.integer("max_seq_length", value, shortest, self._architecture.longest)
        if texts:  # on a copy, since other threads may be using the tokenizer
            copy = Tokenizer.from_str(self._tokenizer.to_str())
            copy.enable_truncation(value, direction=copy.truncation["direction"])
            self._tokenizer = copy
        self._description: Json = self._description | {"max_length": value}

    if not TYPE_CHECKING:  # a type checker that saw __setattr__ would accept any misspelt name

        def __setattr__(self, name: str, value: object) -> None:
            if name in _UPSTREAM_SETTINGS and not hasattr(type(self), name):
                raise AttributeError(f"{type(self).__name__} does not implement setting {name}")
            super().__setattr__(name, value)

    @property
    def _settings(self) -> Any:
        return self._description["settings"]

    @staticmethod
    def _read_settings(
        checkpoint: Checkpoint, config: Values, architecture: Architecture
    ) -> tuple[Json, Values]:
        """The plain settings that the model keeps, and those that its tokenizer is made from."""
        return {}, Values("", {})

    def _build(self, description: Json, architecture: Architecture, load: Loader) -> None:
        self._description = description
        self._architecture, self._network = architecture, architecture.network(load)
        self._held = load.held

    def _batches(
        self, name: str, items: Iterable[tuple[str, ...]], source: object, options: Options
    ) -> Iterator[Batch]:
        """`items` come from `source`, the argument `name`. `options` are those of `Running`."""
        if not options.get("convert_to_numpy", True) and not options.get("convert_to_tensor"):
            raise ValueError("convert_to_numpy must be True, unless convert_to_tensor is")
        typed = self._settings.get("typed", False) and self._architecture.token_types > 1
        work = batches(name, self._tokenizer, items, typed)
        has_bar = options.get("progress") or options.get("show_progress_bar")
        return with_progress(work, source) if has_bar else work

    def __repr__(self) -> str:
        name, quantize = self._description["name"], self._description["quantize"]
        return f"{type(self).__name__}({name!r}, {quantize=}, max_length={self.max_length})"

    def __getstate__(self) -> Json:
        params = {
            tensor.pickled_name: array
            for tensors, arrays in self._held
            for tensor, array in zip(tensors, arrays(), strict=True)
        }
        return {
            "format": _FORMAT,
            "description": self._description,
            "tokenizer": self._tokenizer.to_str() if self._texts_per_item else None,
            "params": params,
        }

    def __setstate__(self, state: Json) -> None:
        check_format(self, state, _FORMAT)
        if self._texts_per_item:
            self._tokenizer = Tokenizer.from_str(state["tokenizer"])
        description = state["description"]
        if state["format"] == 1:
            settings = _SETTINGS_SINCE_FORMAT_1 | description["settings"]
            description = description | {"settings": settings}
        architecture = architecture_of(Values("config.json", description["config"]))

        def read(tensor: Tensor) -> checks.Array:
            array: checks.Array = state["params"][tensor.pickled_name]
            expect_shape(tensor.pickled_name, array, tensor.shape)
            return array

        self._build(description, architecture, Loader(read, description["quantize"]))
