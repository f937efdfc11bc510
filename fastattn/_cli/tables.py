"""Texts from CSV and TSV: a header, and then a record in each row."""

import csv
import re
import sys
from collections.abc import Iterable, Iterator, Sequence

from fastattn._cli.fields import listed, matches, place_of
from fastattn._cli.reading import LineError

SEPARATORS = {"csv": ",", "tsv": "\t"}
_OTHER_SEPARATOR = {
    ",": "commas; pass --format csv",
    "\t": "tabs; pass --format tsv",
    ";": "semicolons; save the file with commas or tabs",
    "|": "bars; save the file with commas or tabs",
}
# By the words of the csv module's errors, which are written for programmers.
_CAUSES = {
    "unexpected end": "a quote is never closed",
    "expected after": 'a quote is not closed, or a quote inside a quoted field is not doubled ("")',
    "new-line": "a CR stands outside quotes; convert the line endings to LF or CRLF",
}


def texts(lines: Iterable[str], field: str, separator: str) -> Iterator[str]:
    rows = _rows(lines, separator)
    number, header = _header(rows)
    if not header:
        return
    if not matches(header, field):
        problem = f"no field {field!r} ({listed(header)})"
        raise LineError(number, f"{problem}; if this is a title above the header, delete it")
    place = place_of(header, field, number)
    spaced = header[place].startswith(" ")
    for number, row in rows:
        if fault := _fault(row, header, separator):
            raise LineError(number, fault)
        if spaced and row[place].startswith(' "'):  # the quotes would pass for text
            raise LineError(number, "a space stands between a separator and a quote; delete it")
        yield row[place].removeprefix(" ") if spaced else row[place]


def fields_instead(head: Sequence[str], field: str, separator: str) -> list[str] | None:
    """The header's fields, if they lack `field`. Refuses a header that has it but is misread."""
    try:
        start, header = _header(_rows(head, separator))
    except LineError:  # prose, perhaps, that begins with a quote
        start, header = 1, []
    if matches(header, field):
        return None
    width = sum(1 for name in header if name.strip())
    for number, line in enumerate(head, 1):
        for other, advice in _OTHER_SEPARATOR.items():
            names = [name.strip().strip('"') for name in re.split(f"[{other}\r]", line.rstrip())]
            # No wider than the header, it is a record that happens to hold the field's name.
            if len(names) <= max(width, 1) or not matches(names, field):
                continue
            if other != separator:
                raise LineError(number, f"the fields are separated by {advice}")
            if number > start:
                raise LineError(number, "the header must come first; delete the lines above it")
            return None
    return header


def _header(rows: Iterator[tuple[int, list[str]]]) -> tuple[int, list[str]]:
    return next(((number, row) for number, row in rows if "".join(row).strip()), (1, []))


def _rows(lines: Iterable[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each row and the line on which it starts. A blank line is not a row."""
    csv.field_size_limit(sys.maxsize)
    reader = csv.reader(lines, delimiter=separator, strict=True)
    number = 1
    try:
        for row in reader:
            if len(row) > 1 or (row and not row[0].isspace()):
                yield number, row
            number = reader.line_num + 1
    except csv.Error as error:
        cause = next((cause for words, cause in _CAUSES.items() if words in str(error)), str(error))
        raise LineError(number, cause) from None


def _fault(row: list[str], header: list[str], separator: str) -> str | None:
    if len(row) > 1 and not "".join(row).strip():
        # Programs differ on whether it is a record, and a guess would shift every later row.
        return "an empty row, with nothing but separators; delete it"
    if len(row) != len(header):
        return (
            f"{len(row)} field(s), but the header has {len(header)} ({listed(header)}); "
            "a text that holds a separator or a line break needs quotes"
        )
    if len(row) > 1 and row == header:
        return "the header is repeated; delete it"
    # Many programs write TSV with no quoting, so that two stray quotes would join their rows.
    if separator == "\t" and any("\n" in cell and ("\t" in cell or len(row) == 1) for cell in row):
        return "a quote runs over several rows; if that is meant, use CSV or JSON Lines"
    return None
