"""The texts of the input, whether it holds lines, JSON or a table."""

import csv
import gzip
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, pairwise, repeat
from pathlib import Path
from typing import Any, BinaryIO

FORMATS = ("lines", "jsonl", "json", "csv", "tsv")
JSON_LINES_SUFFIXES = "jsonl ndjson jl jsonlines ldjson"
UNREAD_SUFFIXES = """parquet arrow feather avro orc xls xlsx xlsm xlsb ods xml yaml yml db sqlite
    npz h5 hdf5 mat pkl pickle safetensors zip 7z tar tgz bz2 xz zst"""
_FORMAT_BY_SUFFIX = dict.fromkeys(JSON_LINES_SUFFIXES.split(), "jsonl") | {x: x for x in FORMATS}
_SEPARATORS = ",;\t|"
_BATCH_TEXTS, _BATCH_CHARACTERS = 1024, 1 << 20
_HEAD_ROWS = 30  # in which the format and the header must show
_MAX_CHARACTERS = 1 << 26  # of a line, a cell or a JSON array, since each is held whole
# The first or second line is an object, or opens a longer object or an array. Not "[1] Smith".
_OBJECT = r"""\{\s*["'][^"']*["']\s*:.*\},?(\n|$)"""
_JSON_START = re.compile(rf'(.*\n)?({_OBJECT}|(\[\s*\{{|\{{\n)\s*"|\[\s*(".*?"|\d+)\s*,\s*")')
_ENCLOSED = re.compile(r'".*",?|\[.*\],?|<.*>')
_NUMBER = re.compile(r"\s*-?\d+(\.\d+)?\s*")
_DECODER = json.JSONDecoder(object_pairs_hook=tuple)  # pairs, unlike a dict, keep a repeated key
Record = tuple[str, Sequence[str], Sequence[Any]]  # where it stands ("line 3"), names, and values


class TextWithId(str):
    """A record's text, which takes the record's id through batching and ranking."""

    id: str | int


def read_texts(
    source: BinaryIO,
    path: Path | None,
    kind: str | None,
    encoding: str,
    fields: Sequence[str] = (),
    id_field: str | None = None,
) -> Iterator[str]:
    """Yield the text of each line or record. `kind` is one of FORMATS, or None to find it out."""
    name = path.name.lower() if path else ""
    is_packed, suffix = name.endswith(".gz"), Path(name.removesuffix(".gz")).suffix[1:]
    advice, needs_records = "", bool(fields) or id_field is not None
    try:
        if not kind and suffix in UNREAD_SUFFIXES.split():
            raise ValueError(f".{suffix} files are not read; give JSON, CSV, TSV or lines")
        lines = _decoded(gzip.GzipFile(fileobj=source) if is_packed else source, encoding)
        head = next(batches(lines))  # no more than the first results wait for in any case
        lines = chain(head, lines)
        advice = "" if kind else ". If each whole line is a text, pass --format lines"
        kind = kind or _FORMAT_BY_SUFFIX.get(suffix) or _format_of(head, needs_records, suffix)
        if kind == "lines" and needs_records:
            flag = "--field" if fields else "--id-field"
            raise ValueError(f"{flag} needs records; pass --format jsonl, csv or tsv")
        fields, is_table = fields or ["text"], kind in ("csv", "tsv")
        records = _table(head, lines, fields[-1], kind) if is_table else _json(head, lines)
        texts = (_text(record, fields, id_field) for record in records)
        for text in _lines(head, lines) if kind == "lines" else texts:
            yield text
            advice = ""  # the format was right
    except (ValueError, csv.Error, EOFError, gzip.BadGzipFile) as error:
        raise ValueError(f"{path or 'standard input'}: {error}{advice}") from None


def batches(texts: Iterable[str]) -> Iterator[list[str]]:
    """Lists of bounded size. There is always a last one, possibly empty."""
    batch, characters = [], 0
    for text in texts:
        batch.append(text)
        characters += len(text)
        if len(batch) == _BATCH_TEXTS or characters >= _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    yield batch


def _decoded(source: Any, encoding: str) -> Iterator[str]:
    """Each line with its LF, CRLF or CR. One that is too long comes in pieces, to be refused."""
    advice = "name its encoding, as in --encoding cp1252 or utf-16, or unpack it if compressed"
    number = 0
    with io.TextIOWrapper(source, encoding, newline="") as file:
        try:
            for number, line in enumerate(iter(lambda: file.readline(_MAX_CHARACTERS + 1), ""), 1):
                if "\0" in line:
                    raise ValueError(f"line {number} holds a NUL; {advice}")
                yield line.removeprefix("\ufeff")  # files joined by `cat` bring a mark each
        except UnicodeDecodeError as error:
            number += 1 + error.object.count(b"\n", 0, error.start)
            raise ValueError(f"line {number} is not valid {error.encoding}; {advice}") from None


def _format_of(head: list[str], needs_records: bool, suffix: str) -> str:
    """JSON objects are unmistakable. Other records are not, so they are refused, never guessed."""
    filled = [line.strip() for line in head if line.strip()][:_HEAD_ROWS]
    if _JSON_START.match("\n".join(filled)) or _most(line[:2] == '{"' for line in filled):
        return "json"
    if needs_records:
        return "csv"
    may_be_data = bool(filled) and suffix not in ("txt", "text", "md", "markdown", "rst")
    for rows in (_head_rows(head, separator) for separator in _SEPARATORS):
        if row := _start_of_table(rows, may_be_data):
            raise ValueError(f"looks like a table ({_listed(row)}); pass --format csv")
    if may_be_data and (re.fullmatch("<.*>", filled[0]) or _most(map(_ENCLOSED.fullmatch, filled))):
        raise ValueError("looks like XML, or JSON without objects; give JSON objects, CSV or TSV")
    return "lines"


def _most(tests: Iterable[object]) -> bool:
    return sum(1 if test else -1 for test in tests) > 0


def _start_of_table(rows: list[list[str]], may_be_data: bool) -> list[str]:
    """A header with "text", or the first of mostly equal rows that are not sentences, or []."""
    for n, (row, below) in enumerate(pairwise([*rows, []])):
        fits = len(row) == len(below) and (len(row) > 1 or n == 0)
        if _places(row, "text") and (fits or "text" in row[1:]):  # not "images, text, sound"
            return row
    equal = [row for row in rows if _width(row) > 1 and _most(len(x) == len(row) for x in rows)]
    if len(equal) < 2 or not may_be_data:
        return []
    is_spaced = all(re.match(r"[ \d]", cell) for cell in equal[0][1:])  # "yes, sir" or "3,50"
    is_prose = is_spaced and (len(equal[0]) == 2 or equal[0][-1].endswith((".", "!", "?")))
    return [] if is_prose and not any(map(_NUMBER.fullmatch, equal[-1])) else equal[0]


def _joined(lines: Iterable[str], endings: tuple[str, ...], what: str) -> Iterator[str]:
    """Join each line to the next, unless it has one of the endings."""
    text = ""
    for line in lines:
        text += line
        if len(text) > _MAX_CHARACTERS:
            raise ValueError(f"{what} has more than {_MAX_CHARACTERS:,} characters; split it")
        if line.endswith(endings):
            yield text
            text = ""
    if text:
        yield text


def _lines(head: list[str], lines: Iterable[str]) -> Iterator[str]:
    """A lone CR ends a line only in a file without LFs, so that rows count as `wc -l` does."""
    has_lf = any(line.endswith("\n") for line in head)
    for line in _joined(lines, ("\n",) if has_lf else ("\r", "\n"), "a line"):
        if line.endswith("\n") and not has_lf:
            raise ValueError("the first lines end in CR and later ones in LF; convert them to LF")
        yield line.rstrip("\r\n")


def _json(head: list[str], lines: Iterable[str]) -> Iterator[Record]:
    is_whole = re.match(r"\s*(\[|\{\s*[\r\n])", "".join(head))  # one value over many lines
    endings, what = ((), "the JSON array") if is_whole else (("\r", "\n"), "a line")
    for number, text in enumerate(_joined(lines, endings, what), 1):
        if not text.strip():
            continue
        try:
            value = _DECODER.decode(text.rstrip())
        except json.JSONDecodeError as error:
            where = f"line {number + error.lineno - 1}, column {error.colno}"
            raise ValueError(f"{where} is not valid JSON ({error.msg})") from None
        for n, pairs in enumerate(value if is_whole and isinstance(value, list) else [value], 1):
            where = f"record {n}" if is_whole else f"line {number}"
            if not isinstance(pairs, tuple):
                raise ValueError(f"{where} is not a JSON object")
            yield where, [name for name, _ in pairs], [value for _, value in pairs]


def _table(head: list[str], lines: Iterable[str], field: str, kind: str) -> Iterator[Record]:
    if not "".join(head).strip() and not any(map(str.strip, lines)):
        return
    separator, header = _find_header(head, field, kind)
    if "".join(head[:2]).endswith("\r\r\n"):  # Windows made each CRLF a CRCRLF
        lines = (line for line in lines if line != "\r\n")
    is_spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=is_spaced, strict=True)
    number, gap, empty_rows = 1, "", 0  # the next row's line; where empty rows began, and how many
    try:
        header = next(row for row in reader if _places(row, field))
        number = reader.line_num + 1
        for row in reader:
            where, number = f"line {number}", reader.line_num + 1
            if _width(row) or len(row) == len(header) == 1:
                if gap and len(header) > 1:  # pandas saves a record so, and a spreadsheet a gap
                    raise ValueError(f"{gap} has only separators; delete it, or fill in a cell")
                _check_row(where, row, header, separator)
                yield from repeat((gap, header, [""]), empty_rows)  # one column's empty texts
                yield where, header, row
                gap, empty_rows = "", 0
            elif len(row) > 1 or len(header) == 1:
                gap, empty_rows = gap or where, empty_rows + 1
    except csv.Error as error:
        rule = f'a quote must close within {_MAX_CHARACTERS:,} characters, and one inside is ""'
        raise ValueError(f"line {number} is not a valid row ({error}); {rule}") from None


def _find_header(head: list[str], field: str, kind: str) -> tuple[str, list[str]]:
    """The separator and the names of the first row that holds the field."""
    stated = re.findall(r'^"?sep=(.)', head[0])
    separators = stated or ("\t" if kind == "tsv" else "") + _SEPARATORS
    tables = {x: _head_rows(head[len(stated) :], x) for x in separators}
    rows = [(n, x, row) for x, table in tables.items() for n, row in enumerate(table)]
    if not (found := [entry for entry in rows if _places(entry[2], field)]):
        widest = max((row for *_, row in rows), key=_width, default=[])
        raise ValueError(f"no field {field!r} ({_listed(widest)}); name one with --field")
    n, separator, header = min(found, key=lambda entry: (entry[0], -len(entry[2])))
    # A title fills one cell. So may the real header, above one column or above "0,text".
    cells = 1 if _width(header) == 1 or any(map(_NUMBER.fullmatch, header)) else 2
    for row in tables[separator][:n]:
        if len(row) >= len(header) and _width(row) >= cells:
            remedy = "name one with --field, or delete that row if it is a title"
            raise ValueError(f"no field {field!r} in the first row ({_listed(row)}); {remedy}")
    return separator, header


def _head_rows(head: list[str], separator: str) -> list[list[str]]:
    csv.field_size_limit(_MAX_CHARACTERS)
    return list(islice(filter(_width, csv.reader(head, delimiter=separator)), _HEAD_ROWS))


def _width(row: list[str]) -> int:
    return sum(1 for cell in row if cell.strip())


def _check_row(where: str, row: list[str], header: list[str], separator: str) -> None:
    if len(row) != len(header):
        problem = f"has {len(row)} field(s), but the header has {len(header)} ({_listed(header)})"
        raise ValueError(f"{where} {problem}; a text with a separator or line break needs quotes")
    if len(row) > 1 and row == header:
        raise ValueError(f"{where} repeats the header; delete it")
    # Many programs write TSV with no quoting, so that two stray quotes would join their rows.
    if separator == "\t" and any(re.search("[\r\n]", x) for x in row if "\t" in x or len(row) == 1):
        raise ValueError(f"{where} has a quote that runs over rows; if meant, use CSV or JSON")


def _text(record: Record, fields: Sequence[str], id_field: str | None) -> str:
    where, names, _ = record
    parts = [_value(record, field, "--field") for field in fields]
    for field, part in zip(fields, parts, strict=True):
        if not isinstance(part, str):
            raise ValueError(f"{where} has no string in {field!r} ({_listed(names)})")
        if re.search("[\ud800-\udfff]", part):  # JSON can spell one, but no tokenizer takes it
            raise ValueError(f"{where} has half of a surrogate pair in {field!r}")
    text = " ".join(filter(None, parts))
    if id_field is not None:
        text = TextWithId(text)
        text.id = _value(record, id_field, "--id-field")
        if type(text.id) not in (str, int) or text.id == "":
            raise ValueError(f"{where} has no id in {id_field!r}; give a string or a whole number")
    return text


def _value(record: Record, field: str, flag: str) -> Any:
    where, names, values = record
    if len(places := _places(names, field)) != 1:
        problem = f"has {'more than one' if places else 'no'} field {field!r} ({_listed(names)})"
        raise ValueError(f"{where} {problem}; name one with {flag}")
    return values[places[0]]


def _places(names: Sequence[str], field: str) -> list[int]:
    """Where the field stands: by its exact name, or else in another case or between spaces."""
    exact = [place for place, name in enumerate(names) if name == field]
    loose = field.strip().casefold()
    return exact or [place for place, name in enumerate(names) if name.strip().casefold() == loose]


def _listed(names: Sequence[str]) -> str:
    """Cut short, since a file with no header has whole texts for names."""
    return f"fields found: {', '.join(repr(name[:40]) for name in names[:20]) or 'none'}"
