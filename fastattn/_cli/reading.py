"""Lines of text from a byte stream."""

import codecs
import io
from collections.abc import Iterable, Iterator
from typing import Any

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_IF_COMPRESSED = "If it is gzip data, unpack it or end its name in .gz"
_BATCH_LINES, _BATCH_CHARACTERS = 1024, 1 << 20

# Bad bytes decode to a lone surrogate, which no valid text holds, so that their line is known.
_UNDECODABLE = "\udfff"
codecs.register_error("fastattn.mark", lambda error: (_UNDECODABLE, error.end))


class LineError(ValueError):
    """A fault of the input, at a line that counts from 1."""

    def __init__(self, number: int, problem: str) -> None:
        super().__init__(f"line {number}: {problem}")


class _Rejoined(io.RawIOBase):
    """A stream with its first bytes put back, since a pipe cannot be rewound."""

    def __init__(self, head: bytes, rest: io.BufferedIOBase) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        # Only what has arrived: to fill the buffer would be to wait on an open pipe.
        data = self._head.read(len(buffer)) or self._rest.read1(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def read_lines(stream: io.BufferedIOBase, encoding: str) -> Iterator[str]:
    """Yield each line with its LF or CRLF. A byte-order mark overrides `encoding`."""
    if not (head := stream.read(4)):
        return
    encoding = next((codec for mark, codec in _MARKS.items() if head.startswith(mark)), encoding)
    whole = io.BufferedReader(_Rejoined(head, stream))
    with io.TextIOWrapper(whole, encoding, "fastattn.mark", newline="\n") as lines:
        for number, line in enumerate(lines, 1):
            if _UNDECODABLE in line:
                advice = "name the file's encoding with --encoding"
                raise LineError(number, f"not valid {encoding}; {advice}. {_IF_COMPRESSED}")
            if "\0" in line:
                advice = "for UTF-16 without a BOM, pass --encoding utf-16-le (or -be)"
                raise LineError(number, f"holds a NUL; {advice}. {_IF_COMPRESSED}")
            if number == 1 and "\r" in line[:-1] and not line.endswith("\n"):
                raise LineError(number, "the lines end in CR alone; convert them to LF or CRLF")
            if line != "\ufeff":  # a file of nothing but a mark is empty
                yield line.removeprefix("\ufeff")


def without_ending(line: str) -> str:
    return line.removesuffix("\n").removesuffix("\r")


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
