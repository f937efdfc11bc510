"""The ids by which callers name their streams and sequences."""

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any


def plain(argument: str, name: Any) -> Hashable:
    """A tensor hashes by identity, and so would never be found again."""
    value: Hashable = name.tolist() if hasattr(name, "tolist") else name
    try:
        hash(value)
    except TypeError:
        raise TypeError(f"{argument} must be hashable, got {name!r}") from None
    return value


def distinct(ids: Iterable[Hashable]) -> list[Hashable]:
    if (
        isinstance(ids, (str, bytes, set, frozenset))
        or not hasattr(ids, "__iter__")
        or getattr(ids, "ndim", 1) != 1
    ):
        raise TypeError(f"ids must be a sequence of ids, in order, got {ids!r}")
    names = [plain("each of ids", name) for name in ids]
    if len(set(names)) < len(names):
        raise ValueError(
            f"ids must differ, got {Counter(names).most_common(1)[0][0]!r} more than once"
        )
    return names
