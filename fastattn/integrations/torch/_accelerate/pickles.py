"""The one function that a pickled accelerated model names, and the number of its format."""

from collections.abc import Callable
from typing import Any

FORMAT = 1
READERS: dict[str, Callable[..., Any]] = {}  # for each kind of object, what makes one


def reduced(what: str, *args: Any) -> tuple[Any, ...]:
    return _unpickle, (FORMAT, what, *args)


def _unpickle(number: int, what: str, *args: Any) -> Any:
    if number > FORMAT:
        found = f"format {FORMAT} or an earlier one, got {number}"
        raise ValueError(f"an accelerated model must have {found}; it comes from a later release")
    return READERS[what](*args)


_unpickle.__module__ = "fastattn.integrations.torch"  # so that private modules are free to move
