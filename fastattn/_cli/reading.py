"""The texts of the input, whether it holds lines, JSON or a table."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any, BinaryIO

FORMATS = ("lines", "jsonl", "json", "csv", "tsv")
JSON_LINES_SUFFIXES = ("jsonl", "ndjson", "jl", "jsonlines", "ldjson")
_FORMAT_BY_SUFFIX = dict.fromkeys(JSON_LINES_SUFFIXES, "jsonl") | {x: x for x in FORMATS}
_UNREAD_SUFFIX = re.compile(r"parquet|arrow|feather|xls.?|ods|xml|ya?ml|zip|7z|tar|tgz|bz2|xz|zst")
_SEPARATORS = ",;\t|"
_BATCH_TEXTS, _BATCH_CHARACTERS = 1024, 1 << 20
_MAX_CHARACTERS = 1 << 26  # of a line, a cell or a JSON array, since each is held whole
_HEAD_ROWS = 30  # in which the format and the header must show

_OBJECT_LINE = re.compile(r"""\s*\{\s*["'][^"']*["']\s*:.*\},?\s*""")
# An array of objects or of strings, or a pretty-printed object. Not "[1] Smith" or "{sic}".
_DOCUMENT_START = re.compile(r'\s*(\[\s*\{\s*"[^"]*"\s*:|\[\s*(".*?"|\d+)\s*,\s*"|\{\s*\n\s*")')
_COLUMN_NAME = re.compile(r"(?!\d)[\w#][\w.:/()#-]{0,30}( [\w.:/()#-]+){0,3}")
_PROSE_AFTER_COMMA = re.compile(r" |\d{3}\b")  # "yes, please" and "1,000"
# An object becomes a tuple of pairs, which keeps a repeated key.
_DECODER = json.JSONDecoder(object_pairs_hook=tuple)

# Where a record stands ("line 3"), the names of its fields, and their values.
Record = tuple[str, Sequence[str], Sequence[Any]]


def read_texts(
    source: BinaryIO,
    path: Path | None,
    kind: str | None = None,
    field: str | None = None,
    encoding: str = "utf-8-sig",
) -> Iterator[str]:
    """Yield the text of each line or record. `kind` is one of FORMATS, or None to find it out."""
    name = path.name.lower() if path else ""
    suffix = Path(name.removesuffix(".gz")).suffix[1:]
    advice = ""
    try:
        if not kind and _UNREAD_SUFFIX.fullmatch(suffix):
            raise ValueError(f".{suffix} files are not read; give JSON, CSV, TSV or lines")
        unpacked = gzip.GzipFile(fileobj=source, mode="rb") if name.endswith(".gz") else source
        lines = _decoded(unpacked, encoding)
        head = next(batches(lines))  # no more than the first results wait for in any case
        lines = chain(head, lines)
        advice = "" if kind else ". If each whole line is a text, pass --format lines"
        kind = kind or _FORMAT_BY_SUFFIX.get(suffix) or _format_of(head, field)
        if kind == "lines":
            advice = ""
            if field is not None:
                raise ValueError("--field needs records; pass --format jsonl, csv or tsv")
            yield from _plain_lines(head, lines)
            return
        field = "text" if field is None else field
        if kind in ("csv", "tsv"):
            records = _table_records(head, lines, field, "," if kind == "csv" else "\t")
        else:
            records = _json_records(head, lines)
        for record in records:
            yield _text_of(record, field)
            advice = ""  # they are records indeed
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path}: not valid gzip data ({error})") from None
    except ValueError as error:
        raise ValueError(f"{path or 'standard input'}: {error}{advice}") from None


def batches(texts: Iterable[str]) -> Iterator[list[str]]:
    """Lists of bounded size. There is always a last one, possibly empty."""
    batch: list[str] = []
    characters = 0
    for text in texts:
        batch.append(text)
        characters += len(text)
        if len(batch) == _BATCH_TEXTS or characters >= _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    yield batch


def _decoded(source: Any, encoding: str) -> Iterator[str]:
    """Each line with its LF, CRLF or CR."""
    advice = "name its encoding, as in --encoding cp1252 or utf-16, or unpack it if compressed"
    number = 0
    with io.TextIOWrapper(source, encoding, newline="") as file:
        try:
            while line := file.readline(_MAX_CHARACTERS + 1):
                number += 1
                if len(line) > _MAX_CHARACTERS:
                    raise _too_long(f"line {number}")
                if "\0" in line:
                    raise ValueError(f"line {number} holds a NUL; {advice}")
                yield line.removeprefix("\ufeff")  # files joined by `cat` bring a mark each
        except UnicodeDecodeError as error:
            number += 1 + error.object.count(b"\n", 0, error.start)
            raise ValueError(f"line {number} is not valid {error.encoding}; {advice}") from None


def _too_long(what: str) -> ValueError:
    rule = "a record or a JSON array is held whole; split it, or save it as JSON Lines"
    return ValueError(f"{what} has more than {_MAX_CHARACTERS:,} characters, and {rule}")


def _plain_lines(head: list[str], lines: Iterable[str]) -> Iterator[str]:
    """A lone CR ends a line only in a file without LFs, so that rows count as `wc -l` does."""
    has_lf = any(line.endswith("\n") for line in head)
    text = ""
    for line in lines:
        text += line
        if len(text) > _MAX_CHARACTERS:
            raise _too_long("a line")
        if not has_lf and line.endswith("\n"):
            raise ValueError("the first lines end in CR and later ones in LF; convert them to LF")
        if not (has_lf and line.endswith("\r")):
            yield text.rstrip("\r\n")
            text = ""
    if text:
        yield text.rstrip("\r")


def _format_of(head: list[str], field: str | None) -> str:
    """JSON is unmistakable. A table is not, so it is read only on the user's word."""
    filled = [line for line in head if line.strip()][:_HEAD_ROWS]
    objects = sum(1 for line in filled if _OBJECT_LINE.fullmatch(line))
    is_document = any(_DOCUMENT_START.match("".join(filled[title:])) for title in (0, 1))
    if is_document or 2 * objects >= max(len(filled), 1):
        return "json"
    if field is not None:
        return "csv"
    for separator in _SEPARATORS:
        rows = [row for _, row in _head_rows(filled, separator)]
        for start in range(len(rows)):
            if _starts_a_table(rows, start):
                raise ValueError(f"looks like a table ({_listed(rows[start])}); pass --format csv")
    return "lines"


def _starts_a_table(rows: list[list[str]], start: int) -> bool:
    """Whether a header or a first record stands at `start`, below that many rows of title."""
    first, *body = rows[start:]
    has_field = bool(_places(first, "text"))
    if _width(first) == 1:
        is_word_list = any(row[0].isalpha() for row in rows[:start])
        return has_field and bool(body) and start <= 3 and not is_word_list
    is_steady = sum(len(row) == len(first) for row in body) >= max(0.8 * len(body), 1)
    is_tight = not any(map(_PROSE_AFTER_COMMA.match, first[1:]))
    if has_field:
        return is_steady or is_tight
    is_numbered = all(row[0].isdecimal() for row in body) and _are_names(first[:1])
    return is_steady and len(body) >= start and (is_tight or is_numbered)


def _are_names(row: list[str]) -> bool:
    return any(row) and all(_COLUMN_NAME.fullmatch(cell) for cell in row if cell)


def _json_records(head: list[str], lines: Iterable[str]) -> Iterator[Record]:
    first = next((line.strip() for line in head if line.strip()), "")
    if first.startswith("[") or first == "{":
        document = io.StringIO()
        for line in lines:
            document.write(line)
            if document.tell() > _MAX_CHARACTERS:
                raise _too_long("the JSON array")
        value = _parsed(document.getvalue(), 1)
        items = value if isinstance(value, list) else [value]
        values = ((f"record {n}", item) for n, item in enumerate(items, 1))
    else:
        values = ((f"line {n}", _parsed(x, n)) for n, x in enumerate(lines, 1) if x.strip())
    for where, pairs in values:
        if not isinstance(pairs, tuple):
            raise ValueError(f"{where} is not a JSON object")
        yield where, [name for name, _ in pairs], [value for _, value in pairs]


def _parsed(text: str, number: int) -> Any:
    try:
        return _DECODER.decode(text.rstrip())
    except json.JSONDecodeError as error:
        where = f"line {number + error.lineno - 1}, column {error.colno}"
        rule = "give one object a line, or one array of objects"
        raise ValueError(f"{where} is not valid JSON ({error.msg}); {rule}") from None


def _table_records(
    head: list[str], lines: Iterable[str], field: str, usual_separator: str
) -> Iterator[Record]:
    if not "".join(head).strip() and not any(map(str.strip, lines)):
        return
    start, separator, header = _find_header(head, field, usual_separator)
    lines = islice(lines, start, None)
    if head[start].endswith("\r") and head[start + 1 : start + 2] == ["\r\n"]:
        lines = (line for line in lines if line != "\r\n")  # Windows made each CRLF a CRCRLF
    is_spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=is_spaced, strict=True)
    is_one_column = _width(header) == 1
    where, empty_rows = f"line {start + 1}", 0
    try:
        header = next(reader)
        while True:
            where = f"line {start + reader.line_num + 1}"
            if (row := next(reader, None)) is None:
                return
            if not _width(row) and not (is_one_column and (any(row) or len(row) == 1)):
                empty_rows += 1
                continue
            if is_one_column:  # where an empty row is how an empty text is saved
                yield from repeat((where, header, [""] * len(header)), empty_rows)
            empty_rows = 0
            _check_row(where, row, header, separator)
            yield where, header, row
    except csv.Error as error:
        rule = f'a quote must close within {_MAX_CHARACTERS:,} characters, and one inside is ""'
        raise ValueError(f"{where} is not a valid row ({error}); {rule}") from None


def _find_header(head: list[str], field: str, usual_separator: str) -> tuple[int, str, list[str]]:
    """The first row that holds the field: its line from 0, its separator, and its names."""
    stated = re.findall(r'^"?sep=(.)', head[0])
    tables = {x: _head_rows(head, x) for x in stated or usual_separator + _SEPARATORS}
    rows = [(line, x, row) for x, table in tables.items() for line, row in table]
    rows.sort(key=lambda entry: (entry[0], -len(entry[2])))
    found = next((entry for entry in rows if _places(entry[2], field)), None)
    if found is None:
        likeliest = max((row for *_, row in rows), key=lambda x: _are_names(x) * _width(x))
        raise ValueError(f"no field {field!r} ({_listed(likeliest)}); name one with --field")
    start, separator, header = found
    for line, row in tables[separator]:
        # Below "id,type", the row "1,text" is a record. Below "March 3, 2024" it is a header.
        is_names = _are_names(row) and (len(row) > 1 or " " not in row[0])
        is_rival = is_names or any(name.strip().isdecimal() for name in header)
        if line < start and _width(row) >= _width(header) and is_rival:
            problem = f"no field {field!r} on line {line + 1} ({_listed(row)})"
            raise ValueError(f"{problem}; name one with --field, or delete it if it is a title")
    return found


def _head_rows(head: list[str], separator: str) -> list[tuple[int, list[str]]]:
    """The first rows that are not blank, each after the line on which it starts, from 0."""
    csv.field_size_limit(_MAX_CHARACTERS)
    reader = csv.reader(head, delimiter=separator)
    rows: list[tuple[int, list[str]]] = []
    while len(rows) < _HEAD_ROWS and (line := reader.line_num) < len(head):
        if _width(row := next(reader)):
            rows.append((line, row))
    return rows


def _width(row: list[str]) -> int:
    return sum(1 for cell in row if cell.strip())


def _check_row(where: str, row: list[str], header: list[str], separator: str) -> None:
    if len(row) != len(header):
        problem = f"has {len(row)} field(s), but the header has {len(header)} ({_listed(header)})"
        raise ValueError(f"{where} {problem}; a text with a separator or line break needs quotes")
    if len(row) > 1 and row == header:
        raise ValueError(f"{where} repeats the header; delete it")
    # Many programs write TSV with no quoting, so that two stray quotes would join their rows.
    if separator == "\t" and any(
        re.search("[\r\n]", cell) and ("\t" in cell or len(row) == 1) for cell in row
    ):
        raise ValueError(f"{where} has a quote that runs over rows; if meant, use CSV or JSON")


def _text_of(record: Record, field: str) -> str:
    where, names, values = record
    if len(places := _places(names, field)) != 1:
        problem = f"has {'more than one' if places else 'no'} field {field!r} ({_listed(names)})"
        raise ValueError(f"{where} {problem}; name one with --field")
    if not isinstance(text := values[places[0]], str):
        raise ValueError(f"{where} has no string in {field!r} ({_listed(names)})")
    if re.search("[\ud800-\udfff]", text):  # JSON can spell one, but the tokenizer cannot take it
        raise ValueError(f"{where} has half of a surrogate pair in {field!r}")
    return text


def _places(names: Sequence[str], field: str) -> list[int]:
    """Where the field stands: by its exact name, or else in another case or between spaces."""
    exact = [place for place, name in enumerate(names) if name == field]
    loose = field.strip().casefold()
    return exact or [place for place, name in enumerate(names) if name.strip().casefold() == loose]


def _listed(names: Sequence[str]) -> str:
    """Cut short, since a file with no header has whole texts for names."""
    return f"fields found: {', '.join(repr(name[:40]) for name in names[:20]) or 'none'}"
