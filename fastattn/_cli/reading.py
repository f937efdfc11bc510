"""The texts of the input, whether it holds lines, JSON or a table."""

import csv
import gzip
import io
import json
import re
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, groupby, islice, repeat
from pathlib import Path
from typing import Any, BinaryIO

FORMATS = ("lines", "jsonl", "json", "csv", "tsv")
UNREAD_SUFFIXES = """parquet arrow feather avro orc xls xlsx xlsm xlsb ods xml yaml yml db sqlite
    npz h5 hdf5 mat pkl pickle safetensors zip 7z tar tgz bz2 xz zst"""
_JSON_SUFFIXES = "json jsonl ndjson jl jsonlines ldjson"
_BATCH_TEXTS, _BATCH_CHARACTERS = 1024, 1 << 20
_MAX_CHARACTERS = 1 << 26  # of a line, a cell or a JSON array, since each is held whole
_TITLE_ROWS = 3  # any more are taken for records, which must never be skipped
_JSON_START = re.compile(r'\[\s*(\]|\{\s*(".*)?)?|\{\s*(".*[,\[{}])?')  # not "[1] Smith" or "{sic}"
_NAME = r'"?[^\W\d\u0e00-\uffff][\w.:-]*( [\w.-]+){0,2}"?'  # in a script that spaces its prose
_NAMES = rf'(?!\t.* )({_NAME}|"")?([,;|\t]{_NAME})+[,;|]*'  # an index has no name
_TABLE_START = re.compile(rf'.*\S *\t\s*\S.*|{_NAMES}|"?sep=."?')
_QUOTE_ADVICE = "if quotes are part of the texts, pass --no-quoting"
_DECODER = json.JSONDecoder(object_pairs_hook=tuple)  # pairs, unlike a dict, keep a repeated key
Lines = Iterable[str]  # each with its ending
Record = tuple[str, Sequence[str], Sequence[Any]]  # where it stands ("line 3"), names, and values


class Text(str):
    """A text, which takes its record's id through batching and ranking."""

    id: Mapping[str, str | int] = {}  # as a member of the output's object, if one was asked for


def read_texts(source: BinaryIO, args: Namespace) -> Iterator[Text]:
    """Yield the text of each line or record, as the command's arguments ask."""
    name = args.input.name.lower() if args.input else ""
    is_packed, suffix = name.endswith(".gz"), Path(name.removesuffix(".gz")).suffix[1:]
    try:
        if not args.format and suffix in UNREAD_SUFFIXES.split():
            raise ValueError(f".{suffix} files are not read; give JSON, CSV, TSV or lines")
        lines = _decoded(gzip.GzipFile(fileobj=source) if is_packed else source, args.encoding)
        head = next(batches(lines))  # no more than the first results wait for in any case
        lines, fields = chain(head, lines), args.field or ["text"]
        kind = args.format or _format_of(suffix, next(filter(str.strip, head), "").rstrip())
        if kind != "lines":
            table = _table(head, lines, fields[-1], kind, args.no_quoting)
            for record in table if kind in ("csv", "tsv") else _json(head, lines):
                yield _text(record, fields, args.id_field)
        elif args.field or args.id_field is not None:
            raise ValueError("--field or --id-field needs records; pass --format jsonl, csv or tsv")
        else:  # among LFs a lone CR ends no line, so that rows count as `wc -l` does
            endings = ("\n",) if any(x.endswith("\n") for x in head) else ("\r", "\n")
            yield from (Text(line.rstrip("\r\n")) for line in _joined(lines, endings, "a line"))
    except (ValueError, csv.Error, EOFError, gzip.BadGzipFile) as error:
        raise ValueError(f"{args.input or 'standard input'}: {error}") from None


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


def _format_of(suffix: str, line: str) -> str:
    if suffix in ("csv", "tsv"):
        return suffix
    if suffix in _JSON_SUFFIXES.split() or _JSON_START.fullmatch(line.lstrip()):
        return "json"
    if _TABLE_START.fullmatch(line):
        raise ValueError(f"starts like a table ({line[:60]!r}); pass --format csv, tsv or lines")
    return "lines"


def _joined(lines: Lines, endings: tuple[str, ...], what: str) -> Iterator[str]:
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


def _json(head: list[str], lines: Lines) -> Iterator[Record]:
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


def _table(head: list[str], lines: Lines, field: str, kind: str, plain: bool) -> Iterator[Record]:
    if not _filled(head) and not _filled(lines):
        return
    if "".join(head[:2]).endswith("\r\r\n"):  # Windows made each CRLF a CRCRLF
        head, lines = [x for x in head if x != "\r\n"], (x for x in lines if x != "\r\n")
    stated = re.findall(r'^"?sep=(.)', head[0])
    separator = stated[0] if stated else _separator(head, field, kind)
    dialect: Any = {"delimiter": separator, "quoting": csv.QUOTE_NONE if plain else 0}
    csv.field_size_limit(_MAX_CHARACTERS)
    above, header = _header(list(csv.reader(head[len(stated) :], **dialect)), field)
    is_spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
    reader = csv.reader(lines, **dialect, skipinitialspace=is_spaced, strict=True)
    number, gap, empty_rows = 1, "", 0  # the next row's line; where empty rows began, and how many
    try:
        header = next(islice(reader, len(stated) + above, None))
        number = reader.line_num + 1
        for row in reader:
            where, number = f"line {number}", reader.line_num + 1
            if _filled(row) or len(row) == len(header) == 1:
                if gap and len(header) > 1:  # pandas saves a record so, and a spreadsheet a gap
                    raise ValueError(f"{gap} has only separators; delete it, or fill in a cell")
                _check_row(where, row, header, separator)
                yield from repeat((gap, header, [""]), empty_rows)  # one column's empty texts
                yield where, header, row
                gap, empty_rows = "", 0
            elif len(row) > 1 or len(header) == 1:
                gap, empty_rows = gap or where, empty_rows + 1
    except csv.Error:
        problem = f"does not end its cell within {_MAX_CHARACTERS:,} characters"
        raise ValueError(f"line {number} has a quote that {problem}; {_QUOTE_ADVICE}") from None


def _separator(head: list[str], field: str, kind: str) -> str:
    """The one that splits the longest run of rows evenly, outside quotes. A lone name has none."""
    first = next(filter(str.strip, head), "").strip('"\r\n')
    if kind == "tsv" and ("\t" in "".join(head) or not re.search("[,;|]", first)):
        return "\t"
    if _places([first], field):
        return ","
    rows = re.findall("[^\r\n]+", re.sub(r'(?<![^\s,;|"])"[^"]*"?', "", "".join(head)))
    runs = [(len([*g]), n, x) for x in ",;\t|" for n, g in groupby(r.count(x) for r in rows) if n]
    named = [x for x in ",;\t|" if _places(first.split(x), field)]  # settles "text;Price, EUR"
    return max(runs, key=lambda run: (run[0], run[2] in named, run[1]), default=(0, 0, ","))[2]


def _header(rows: list[list[str]], field: str) -> tuple[int, list[str]]:
    """The first row below any title, which fills one cell or is narrower and above a blank line."""
    filled = [n for n, row in enumerate(rows) if _filled(row)]
    wide = [n for n in filled if _filled(rows[n][1:])][:1] or filled[:1]
    below_gap = [n for n in filled if n > wide[0] and not _filled(rows[n - 1])][:1]
    wider = [n for n in below_gap if len(rows[n]) > len(rows[wide[0]])]
    for n in [n for n in filled[:1] if len(rows[n]) == 1] + wide + wider:
        is_sentence = n > filled[0] and rows[n][1].startswith(" ")  # "by mail, text, or phone"
        if _places(rows[n], field) and not is_sentence and filled.index(n) <= _TITLE_ROWS:
            return n, rows[n]
    shown = [n for n in wide if filled.index(n) <= _TITLE_ROWS] or filled
    found = _listed(rows[shown[0]] if shown else [])
    raise ValueError(f"no field {field!r} ({found}); name one with --field, or delete a title row")


def _filled(cells: Iterable[str]) -> bool:
    return any(map(str.strip, cells))


def _check_row(where: str, row: list[str], header: list[str], separator: str) -> None:
    # Many programs write TSV with no quoting, so that two stray quotes would join their rows.
    if separator == "\t" and any(re.search("[\r\n]", x) for x in row if "\t" in x or len(row) == 1):
        raise ValueError(f"{where} has a quote that runs over rows; {_QUOTE_ADVICE}")
    if len(row) != len(header):
        problem = f"has {len(row)} field(s), but the header has {len(header)} ({_listed(header)})"
        raise ValueError(f"{where} {problem}; a text with a separator or line break needs quotes")
    if len(row) > 1 and row == header:
        raise ValueError(f"{where} repeats the header; delete it")


def _text(record: Record, fields: Sequence[str], id_field: str | None) -> Text:
    text = Text(" ".join(filter(None, (_value(record, x, "--field") for x in fields))))
    if re.search("[\ud800-\udfff]", text):  # JSON can spell one, but no tokenizer takes it
        raise ValueError(f"{record[0]} has half of a surrogate pair in its text")
    if id_field is not None:
        text.id = {"id": _value(record, id_field, "--id-field")}
    return text


def _value(record: Record, field: str, flag: str) -> Any:
    where, names, values = record
    if len(places := _places(names, field)) != 1:
        problem = f"has {'more than one' if places else 'no'} field {field!r} ({_listed(names)})"
        raise ValueError(f"{where} {problem}; name one with {flag}")
    value = values[places[0]]
    if flag == "--field" and not isinstance(value, str):
        raise ValueError(f"{where} has no string in {field!r} ({_listed(names)})")
    if flag == "--id-field" and (type(value) not in (str, int) or value == ""):
        raise ValueError(f"{where} has no id in {field!r}; give a string or a whole number")
    return value


def _places(names: Sequence[str], field: str) -> list[int]:
    """Where the field stands: by its exact name, or else in another case or between spaces."""
    exact = [place for place, name in enumerate(names) if name == field]
    loose = field.strip().casefold()
    return exact or [place for place, name in enumerate(names) if name.strip().casefold() == loose]


def _listed(names: Sequence[str]) -> str:
    """Cut short, since a file with no header has whole texts for names."""
    return f"fields found: {', '.join(repr(name[:40]) for name in names[:20]) or 'none'}"
