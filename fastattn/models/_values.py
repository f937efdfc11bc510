"""Checks on the values in a checkpoint's JSON files."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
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


# Far above any model's, and small enough that a false one fails before it takes time or memory.
SIZE = whole(1, 2**24)
LAYERS, WINDOW = whole(0, 1024), whole(0, 2**63 - 1)
POSITIONS = whole(1, 2**20)  # no tensor's shape confirms it, and rope's table has a row for each
EPS, THETA, FACTOR = number(0, 1e30), number(1e-30, 1e38), number(1e-6, 1e6)
FLAG = Kind("true or false", lambda x: x in (True, False))
TEXT = Kind("a string", lambda x: isinstance(x, str))
TEXTS = Kind("a list of strings", lambda x: isinstance(x, list) and all(map(TEXT.fits, x)))
OBJECT = Kind("an object", lambda x: isinstance(x, dict))
COLLECTION = Kind("an object or a list", lambda x: isinstance(x, dict | list))
NAMED_TEXTS = Kind("an object of strings", lambda x: OBJECT.fits(x) and TEXTS.fits([*x.values()]))


class Values(Json):
    """A JSON object whose errors name its file. A value is checked only when it is read."""

    def __init__(self, file: str, values: Json) -> None:
        super().__init__(values)
        self._file = file
        self._other_files: dict[str, str] = {}

    def read(self, key: str, kind: Kind, default: Any = ...) -> Any:
        """The value, which must be set unless it has a default. Null counts as unset."""
        value = self.get(key)
        if value is None:
            if default is ...:
                raise ValueError(f"{self._file} has no {key}")
            return default
        if not kind.fits(value):
            raise ValueError(f"{self.place(key)} must be {kind.description}, got {value!r:.80}")
        return value

    def optional(self, key: str, kind: Kind) -> Any:
        """The value, or None for one that is absent, null, false, zero or empty."""
        return self.read(key, kind) if self.get(key) else None

    def flag(self, key: str) -> bool:
        return bool(self.optional(key, FLAG))

    def choice(self, key: str, choices: Iterable[Any], default: Any = None) -> Any:
        value = self.get(key)
        return supported(self.place(key), default if value is None else value, choices)

    def section(self, key: str) -> Values:
        return Values(self.place(key), self.optional(key, OBJECT) or {})

    def refuse(self, *keys: str) -> None:
        """These settings are not implemented, so they must be off."""
        for key in filter(self.get, keys):
            raise ValueError(f"{self.place(key)} {self[key]!r} is not supported")

    def only(self, *known: str) -> None:
        """A key from a later sentence-transformers may change the result, even if it is false."""
        for key in sorted(self.keys() - known):
            raise ValueError(f"{self.place(key)} is unknown to fastattn, and may change the result")

    def override(self, other: Values) -> None:
        given = {key: value for key, value in other.items() if value is not None}
        self.update(given)
        self._other_files |= dict.fromkeys(given, other._file)

    def place(self, key: str) -> str:
        return f"{self._other_files.get(key, self._file)}: {key}"


def supported(what: str, value: Any, choices: Any) -> Any:
    """`value`, if it is among `choices`. A setting that is not implemented is never ignored."""
    if value not in list(choices):
        names = ", ".join(map(repr, choices))
        raise ValueError(f"{what} {value!r} is not supported; fastattn implements {names}")
    return value
