"""The keywords of the constructors, and those that all calls on texts share.

Many are sentence-transformers'. One that fastattn does not implement is accepted with the value
that asks for what it does anyway.
"""

import functools
import os
from collections.abc import Callable
from typing import Annotated, Any, TypedDict, cast

from fastattn._core.checks import Array, flag, integer
from fastattn._core.options import Function, Option, Options
from fastattn._core.quantize import Quantize, checked_quantize
from fastattn.models._checkpoint import Location


def positive(name: str, value: object) -> int:
    return integer(name, value, 1)


def only(allowed: object, reason: str) -> Option:
    """An option with one value. None and an empty dict ask for nothing, so they pass too."""

    def check(name: str, value: object) -> None:
        if str(value) not in (str(allowed), "None", "{}"):  # as text, for torch.device("cpu")
            raise ValueError(f"{name} must be {allowed!r}, got {value!r:.80}: {reason}")

    return Option(f"Must be {allowed!r}: {reason}.", check, allowed)


def _of_type(kinds: Any, description: str) -> Callable[[str, object], object]:
    def check(name: str, value: object) -> object:
        if not isinstance(value, kinds):
            raise TypeError(f"{name} must be {description}, got {type(value).__name__}")
        return value

    return check


def aliases(**ours: str) -> Callable[[Function], Function]:
    """Let a method take sentence-transformers' keywords, each given as `theirs="ours"`."""

    def decorate(method: Any) -> Any:
        @functools.wraps(method)
        def call(*arguments: Any, **keywords: Any) -> Any:
            for alias in sorted(ours.keys() & keywords.keys()):
                if ours[alias] in keywords:
                    raise TypeError(f"{ours[alias]} was given twice, the second time as {alias}")
                keywords[ours[alias]] = keywords.pop(alias)
            return method(*arguments, **keywords)

        return call

    return decorate


TEXTS_ALIASES = aliases(sentences="texts", inputs="texts")
_STR = _of_type(str, "a str or None")
_PATH = _of_type(str | os.PathLike, "a str, a path or None")
_TOKEN = _of_type(str | bool, "a str, a bool or None")
_CPU = only("cpu", "models run on the CPU")
_NO_KEYWORDS = only(None, "the checkpoint's files give these settings")
NO_ACTIVATION = only(None, "apply your own to predict(..., logits=True)")


class Loading(TypedDict, total=False):
    quantize: Annotated[
        Quantize,
        Option('"int16" or "int8" permits integer products.', lambda _, x: checked_quantize(x)),
    ]
    max_length: Annotated[int | None, Option("The most tokens in a sequence.", positive)]
    revision: Annotated[str | None, Option("A branch, tag or commit.", _STR)]
    subfolder: Annotated[str | None, Option("The model's folder in the checkpoint.", _STR)]
    token: Annotated[str | bool | None, Option("For a gated or private model.", _TOKEN)]
    cache_dir: Annotated[Location | None, Option("The Hugging Face cache.", _PATH)]
    cache_folder: Annotated[Location | None, Option("The same.", _PATH)]
    local_files_only: Annotated[bool, Option("Never download.", flag, False)]
    prompts: Annotated[dict[str, str] | None, Option("An Embedder's, added to the checkpoint's.")]
    default_prompt_name: Annotated[str | None, Option("An Embedder's attribute of that name.")]
    truncate_dim: Annotated[int | None, Option("Likewise.")]
    similarity_fn_name: Annotated[str | None, Option("Likewise.")]
    device: Annotated[object, _CPU]
    backend: Annotated[str, only("torch", "the safetensors weights are read, never an export")]
    trust_remote_code: Annotated[bool, only(False, "a checkpoint's code is never run")]
    model_kwargs: Annotated[dict[str, Any] | None, _NO_KEYWORDS]
    config_kwargs: Annotated[dict[str, Any] | None, _NO_KEYWORDS]
    processor_kwargs: Annotated[dict[str, Any] | None, _NO_KEYWORDS]
    tokenizer_kwargs: Annotated[dict[str, Any] | None, _NO_KEYWORDS]
    num_labels: Annotated[None, only(None, "the head is the checkpoint's")]
    activation_fn: Annotated[None, NO_ACTIVATION]


class Running(TypedDict, total=False):
    """The keywords of a call on texts that change no number."""

    progress: Annotated[bool, Option("Show a bar on standard error.", flag, False)]
    show_progress_bar: Annotated[bool | None, Option("The same.", flag)]
    batch_size: Annotated[int, Option("Has no effect: tokens fill a batch.", positive, 32)]
    device: Annotated[object, _CPU]
    convert_to_numpy: Annotated[bool, Option("May be False with convert_to_tensor.", flag, True)]
    convert_to_tensor: Annotated[bool, Option("Give a PyTorch tensor.", flag, False)]


def delivered(result: Array, options: Options) -> Array:
    """The result, as a tensor if `convert_to_tensor` asks for one."""
    if not options.get("convert_to_tensor"):
        return result
    try:
        import torch
    except ImportError as error:
        raise ImportError("convert_to_tensor needs PyTorch; without it you get NumPy") from error
    return cast(Array, torch.as_tensor(result))
