"""Lines of text from a byte stream."""

import codecs
from collections.abc import Iterable, Iterator
from typing import BinaryIO

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_READ_BYTES = 1 << 16
_BATCH_LINES, _BATCH_CHARACTERS = 1024, 1 << 20

# Bad bytes decode to a lone surrogate, which no valid text holds, so that their line is known.
_UNDECODABLE = "\udfff"
codecs.register_error("fastattn.mark", lambda error: (_UNDECODABLE, error.end))


def read_lines(stream: BinaryIO, name: str, encoding: str) -> Iterator[str]:
    """Yield each line without its LF or CRLF. A byte-order mark overrides `encoding`."""
    head = stream.read(4)
    encoding = next((codec for mark, codec in _MARKS.items() if head.startswith(mark)), encoding)
    for number, line in enumerate(_split(_decode(head, stream, encoding)), 1):
        text = line.removeprefix("\ufeff").removesuffix("\n").removesuffix("\r")
        if _UNDECODABLE in text:
            problem = f"not valid {encoding}; name the file's encoding with --encoding"
        elif "\0" in text:
            problem = "holds a NUL; for UTF-16 without a BOM, pass --encoding utf-16-le (or -be)"
        elif number == 1 and "\r" in text and not line.endswith("\n"):
            problem = "the lines end in CR alone; convert them to LF or CRLF"
        else:
            if line != "\ufeff":  # a file of nothing but a mark is empty
                yield text
            continue
        raise ValueError(f"{name}, line {number}: {problem}")


def _decode(data: bytes, stream: BinaryIO, encoding: str) -> Iterator[str]:
    decoder = codecs.getincrementaldecoder(encoding)("fastattn.mark")
    while data:
        yield decoder.decode(data)
        data = stream.read(_READ_BYTES)
    yield decoder.decode(b"", final=True)


def _split(pieces: Iterable[str]) -> Iterator[str]:
    """Split after LF only. `str.splitlines` would also split at form feeds and U+2028."""
    unfinished: list[str] = []
    for piece in pieces:
        *ends, rest = piece.split("\n")
        for end in ends:
            yield "".join([*unfinished, end, "\n"])
            unfinished.clear()
        unfinished.append(rest)
    if last := "".join(unfinished):
        yield last


def batches(lines: Iterable[str]) -> Iterator[list[str]]:
    """Lists of bounded size. There is always a last one, possibly empty."""
    batch: list[str] = []
    characters = 0
    for line in lines:
        batch.append(line)
        characters += len(line)
        if len(batch) == _BATCH_LINES or characters >= _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    yield batch
