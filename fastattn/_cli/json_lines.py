"""Texts from JSON Lines: an object on each line that is not blank."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from fastattn._cli.fields import listed, matches, place_of
from fastattn._cli.reading import LineError

# An object becomes a tuple of pairs, which keeps a repeated key. `int` refuses very long numbers.
_DECODER = json.JSONDecoder(object_pairs_hook=tuple, parse_int=float)
_KINDS = {
    tuple: "an object",
    list: "an array",
    str: "a string",
    float: "a number",
    bool: "a boolean",
    type(None): "null",
}
_SURROGATE = re.compile("[\ud800-\udfff]")
_RULE = "JSON Lines holds one whole object a line, with no array around them and no pretty-printing"


def texts(lines: Iterable[str], field: str) -> Iterator[str]:
    for number, line in enumerate(lines, 1):
        if line.isspace():
            continue
        pairs = _pairs(line, number)
        names = [name for name, _ in pairs]
        name, text = pairs[place_of(names, field, number)]
        if not isinstance(text, str):
            kind = _KINDS[type(text)]
            raise LineError(number, f"{name!r} is {kind}, not a string ({listed(names)})")
        if _SURROGATE.search(text):  # JSON can spell one, but the tokenizer cannot take it
            raise LineError(number, f"{name!r} holds half of a surrogate pair")
        yield text


def fields_instead(head: Sequence[str], field: str) -> list[str] | None:
    """The fields of the first lines, if they lack `field`. None if they are meant as records."""
    # Prose has no fields, but broken JSON is a fault to report.
    objects = [line for line in head if line.lstrip().startswith(("{", "["))]
    try:
        names = list(dict.fromkeys(name for line in objects for name, _ in _pairs(line, 1)))
    except LineError:
        return None
    return None if matches(names, field) else names


def _pairs(line: str, number: int) -> tuple[tuple[str, Any], ...]:
    try:
        value = _DECODER.decode(line.rstrip())
    except json.JSONDecodeError as error:
        problem = f"not valid JSON ({error.msg}: column {error.pos + 1})"
        raise LineError(number, f"{problem}; {_RULE}") from None
    except RecursionError:
        raise LineError(number, "the JSON is nested too deeply") from None
    if not isinstance(value, tuple):
        raise LineError(number, f"{_KINDS[type(value)]}, not an object; {_RULE}")
    return value
