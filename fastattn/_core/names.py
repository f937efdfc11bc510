"""The ids by which callers name their streams and sequences."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from fastattn._core.guard import reads

Item = TypeVar("Item")


class ById(Generic[Item]):
    """Gives `len`, `in` and iteration over ids to an object that has a guard."""

    _by_id: dict[Hashable, Item]

    @reads
    def __len__(self) -> int:
        return len(self._by_id)

    @reads
    def __contains__(self, name: Hashable, /) -> bool:
        return plain("id", name) in self._by_id

    @reads
    def __iter__(self) -> Iterator[Hashable]:
        return iter(list(self._by_id))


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
