"""The texts of the input, whether it holds lines or records."""

import gzip
import io
import zlib
from argparse import Namespace
from collections.abc import Iterator
from itertools import chain

from fastattn._cli import json_lines, tables
from fastattn._cli.fields import listed
from fastattn._cli.formats import is_gzip, warn
from fastattn._cli.reading import LineError, read_lines, without_ending

_HEAD_LINES = 10  # in which to look for the field, not counting blank ones


def read_texts(stream: io.BufferedIOBase, kind: str, args: Namespace) -> Iterator[str]:
    """Yield the text of each line or record, as soon as it has been read."""
    name = args.input or "standard input"
    if is_gzip(args.input):
        stream = gzip.GzipFile(fileobj=stream, mode="rb")
    lines = read_lines(stream, args.encoding)
    try:
        yield from map(without_ending, lines) if kind == "lines" else _records(lines, kind, args)
    except LineError as error:
        raise ValueError(f"{name}, {error}") from None
    except EOFError:
        raise ValueError(f"{name}: the gzip data is cut short") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{name}: not valid gzip data ({error})") from None


def _records(lines: Iterator[str], kind: str, args: Namespace) -> Iterator[str]:
    field = "text" if args.field is None else args.field
    head = _head(lines)
    lines = chain(head, lines)
    if kind == "jsonl":
        others = json_lines.fields_instead(head, field)
        texts = json_lines.texts(lines, field)
    else:
        others = tables.fields_instead(head, field, tables.SEPARATORS[kind])
        texts = tables.texts(lines, field, tables.SEPARATORS[kind])
    if not head or others is None or args.format or args.field is not None:
        return texts
    # Only the name spoke of records, and files of plain lines go by such names too.
    warn(
        f"{args.input} does not begin with a field {field!r} ({listed(others)}), so each whole "
        "line is read as a text; pass --field NAME, delete any title above the header, or pass "
        "--format lines if that is meant"
    )
    return map(without_ending, lines)


def _head(lines: Iterator[str]) -> list[str]:
    head, filled = [], 0
    for line in lines:
        head.append(line)
        filled += not line.isspace()
        if filled == _HEAD_LINES:
            break
    return head
