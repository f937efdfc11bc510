"""Results as .npy or JSON Lines, at no risk to the input or to what a file already holds."""

import json
import os
import re
import shutil
import stat
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from fastattn._cli.reading import JSON_LINES_SUFFIXES
from fastattn._core.checks import Array

_WRITTEN_SUFFIXES = ("npy", *JSON_LINES_SUFFIXES, "txt", "out", "log", "tmp")
_FORMAT_SUFFIX = re.compile(r"[a-z]\w{0,7}|7z|safetensors")  # not a date, or mktemp's ten letters
# What each subcommand writes: the axes of its array, and each of its JSON lines.
_FLOAT = rb"-?\d+(?:\.\d+(?:e[-+]\d+)?|e[-+]\d+)"
_RESULTS = {
    "embed": (2, rb"\[%s(?:,%s)*\]\n" % (_FLOAT, _FLOAT)),
    "rerank": (1, rb'(?:%s|\{"line": \d+, "score": %s, "text": ".*"\})\n' % (_FLOAT, _FLOAT)),
}


def is_npy(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() == ".npy"


def write_npy(blocks: Iterable[Array], file: BinaryIO) -> None:
    """Stack one or more blocks. NumPy pads the header so that the row count can grow in place."""
    rows = 0
    for block in blocks:
        rows += len(block)
        header = {"descr": "<f4", "fortran_order": False, "shape": (rows, *block.shape[1:])}
        file.seek(0)
        np.lib.format.write_array_header_1_0(file, header)
        file.seek(0, os.SEEK_END)
        file.write(block.astype("<f4", copy=False).tobytes())


def write_json_lines(blocks: Iterable[Array], file: BinaryIO) -> None:
    """A number or an array a line, with the fewest digits that give the same float32 back."""
    for block in blocks:
        if not np.isfinite(block).all():
            raise ValueError("the model gave NaN or infinity, which JSON cannot hold")
        for row in block:
            text = f"[{','.join(map(str, row))}]" if row.ndim else str(row)
            file.write(f"{text}\n".encode())
        file.flush()


def write_hits(hits: Iterable[Mapping[str, Any]], file: BinaryIO) -> None:
    for hit in hits:
        score = float(str(np.float32(hit["score"])))
        row = {"line": hit["corpus_id"] + 1, "score": score, "text": hit["text"]}
        file.write(f"{json.dumps(row, allow_nan=False)}\n".encode())


def refuse_input_as_output(source: Path | None, path: Path | None) -> None:
    """A terminal or a socket may be both, since it has two directions."""
    with suppress(OSError):  # the output is new, or a stream is in memory
        read = source.stat() if source else os.fstat(sys.stdin.fileno())
        written = path.stat() if path else os.fstat(sys.stdout.fileno())
        is_two_way = stat.S_ISCHR(read.st_mode) or stat.S_ISSOCK(read.st_mode)
        if os.path.samestat(read, written) and not is_two_way:
            raise ValueError(f"{path or 'standard output'} is the input too; choose another output")


def protect_output(path: Path | None, command: str, texts: Iterator[str]) -> Iterator[str]:
    """Refuse to replace a file that `command` did not write, or to replace any with nothing."""
    if not (path and path.is_file() and path.stat().st_size) or _descriptor(path) is not None:
        return texts
    if not _holds_results(path, command):
        raise ValueError(f"{path} exists and is not an output of {command}; --force replaces it")

    def checked() -> Iterator[str]:
        is_empty = True
        for text in texts:
            is_empty = is_empty and not text.strip()
            yield text
        if is_empty:
            raise ValueError(f"the input is empty, so {path} is kept; --force replaces it")

    return checked()


def _holds_results(path: Path, command: str) -> bool:
    axes, line_pattern = _RESULTS[command]
    if is_npy(path):
        with suppress(ValueError, EOFError):
            array = np.lib.format.open_memmap(path, "r")
            return bool(array.dtype == "<f4" and array.ndim == axes)
        return False
    with path.open("rb") as file:
        lines = iter(lambda: file.readline(1 << 26), b"")  # another file may be one endless line
        return all(map(re.compile(line_pattern).fullmatch, lines))


def open_output(path: Path | None) -> AbstractContextManager[BinaryIO]:
    """A stream is written at its end. A file appears whole or not at all."""
    if path is None:
        return nullcontext(sys.stdout.buffer)
    suffix = path.suffix[1:].lower()
    if suffix not in _WRITTEN_SUFFIXES and _FORMAT_SUFFIX.fullmatch(suffix):
        raise ValueError(f"{path}: .{suffix} files are not written; end the name in .npy or .jsonl")
    descriptor = _descriptor(path)
    if descriptor is None and (path.is_file() or not path.exists()):
        return _replacing(path)
    if is_npy(path):
        raise ValueError(f"{path} is not a file of its own, which a .npy array needs")
    return path.open("ab") if descriptor is None else os.fdopen(os.dup(descriptor), "ab")


def _descriptor(path: Path) -> int | None:
    """The open stream that `path` names: /dev/fd/N, or standard output or error by any name."""
    if path.parent.resolve() == Path("/dev/fd").resolve() and path.exists():
        return int(path.name)
    for descriptor in 1, 2:
        with suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return None


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    target = path.resolve()
    partial = target.with_name(f".fastattn-{os.urandom(8).hex()}.tmp")
    try:
        with partial.open("xb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        if error.filename == str(partial):
            error.filename = str(path)
        raise
    finally:
        if partial.exists():
            partial.unlink()
