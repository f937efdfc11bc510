"""Checks on the values in a checkpoint's JSON files."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

Json: TypeAlias = dict[str, Any]


class Kind(NamedTuple):
    description: str
    fits: Callable[[Any], bool]


def whole(low: int, high: int) -> Kind:
    return Kind(f"an integer from {low} to {high}", lambda x: type(x) is int and low <= x <= high)


def number(low: float, high: float = math.inf) -> Kind:
    return Kind(
        f"a number from {low} to {high}", lambda x: type(x) in (int, float) and low <= x <= high
    )


def _texts(values: Any) -> bool:
    return all(isinstance(value, str) for value in values)


# Far above any model's, and small enough that a false one fails before it takes time or memory.
SIZE = whole(1, 2**24)
FLAG = Kind("true or false", lambda x: x in (True, False))
TEXT = Kind("a string", lambda x: isinstance(x, str))
TEXTS = Kind("a list of strings", lambda x: isinstance(x, list) and _texts(x))
OBJECT = Kind("an object", lambda x: isinstance(x, dict))
NAMED_TEXTS = Kind("an object of strings", lambda x: isinstance(x, dict) and _texts(x.values()))


def setting(values: Json, key: str, kind: Kind, default: Any = ...) -> Any:
    """`values[key]`, which must be there unless it has a default. One of None allows null too."""
    value = values.get(key, default)
    if value is ...:
        raise ValueError(f"the checkpoint's settings have no {key}")
    if not (value is default or kind.fits(value)):
        raise ValueError(f"the checkpoint's {key} must be {kind.description}, got {value!r:.80}")
    return value


def supported(what: str, value: Any, choices: Any) -> Any:
    """`value`, if it is among `choices`. A setting that is not implemented is never ignored."""
    if value not in list(choices):
        names = ", ".join(map(repr, choices))
        raise ValueError(f"{what} {value!r} is not supported; fastattn implements {names}")
    return value
