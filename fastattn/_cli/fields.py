"""Finding the text among the fields of a record."""

from collections.abc import Sequence

from fastattn._cli.reading import LineError

_NAMES_SHOWN, _CHARACTERS_SHOWN = 20, 40


def matches(names: Sequence[str], field: str) -> list[int]:
    """Where the field stands: by its exact name, or else in another case or between spaces."""
    exact = [place for place, name in enumerate(names) if name == field]
    loose = field.strip().casefold()
    return exact or [place for place, name in enumerate(names) if name.strip().casefold() == loose]


def place_of(names: Sequence[str], field: str, number: int) -> int:
    """The one place of the field among the names on line `number`."""
    places = matches(names, field)
    if len(places) != 1:
        count = "more than one" if places else "no"
        raise LineError(number, f"{count} field {field!r} ({listed(names)})")
    return places[0]


def listed(names: Sequence[str]) -> str:
    """Cut short, since a file with no header has whole texts for names."""
    shown = [
        repr(name if len(name) <= _CHARACTERS_SHOWN else f"{name[:_CHARACTERS_SHOWN]}...")
        for name in names[:_NAMES_SHOWN]
    ]
    more = ", ..." if len(names) > _NAMES_SHOWN else ""
    return f"fields found: {', '.join(shown) or 'none'}{more}"
