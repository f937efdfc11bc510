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
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO

import numpy as np

from fastattn._cli.reading import JSON_LINES_SUFFIXES, UNREAD_SUFFIXES

_UNWRITTEN_SUFFIXES = f"{UNREAD_SUFFIXES} csv tsv json gz bin dat raw f32 fvecs faiss pt pth"
# Ends the padding of our .npy headers. It is white space, so that readers of the format skip it.
_MARK = b"\t \t\t\n"
_FLOAT = rb"-?\d+(?:\.\d+(?:e[-+]\d+)?|e[-+]\d+)"


def is_npy(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() == ".npy"


def write_rows(blocks: Iterable[Any], file: BinaryIO, path: Path | None) -> None:
    """Write the blocks as one .npy array, or as a JSON number or array a line."""
    rows = 0
    for block in blocks:
        rows += len(block)
        if is_npy(path):  # NumPy pads the header so that the row count can grow in place
            header = {"descr": "<f4", "fortran_order": False, "shape": (rows, *block.shape[1:])}
            file.seek(0)
            np.lib.format.write_array_header_1_0(file, header)
            file.seek(-len(_MARK), os.SEEK_CUR)
            file.write(_MARK)
            file.seek(0, os.SEEK_END)
            file.write(block.astype("<f4", copy=False).tobytes())
        elif np.isfinite(block).all():  # str() gives the fewest digits that keep a float32
            lines = (f"[{','.join(map(str, row))}]" if row.ndim else str(row) for row in block)
            file.writelines(f"{line}\n".encode() for line in lines)
            file.flush()
        else:
            raise ValueError("the model gave NaN or infinity, which JSON cannot hold")


def write_hits(hits: Iterable[Mapping[str, Any]], file: BinaryIO) -> None:
    for hit in hits:
        score = float(str(np.float32(hit["score"])))
        row = {"line": hit["corpus_id"] + 1, "score": score, "text": hit["text"]}
        file.write(f"{json.dumps(row, allow_nan=False)}\n".encode())
    file.flush()


def refuse_input_as_output(source: Path | None, path: Path | None) -> None:
    """A terminal or a socket may be both, since it has two directions."""
    with suppress(OSError):  # the output is new, or a stream is in memory
        read = source.stat() if source else os.fstat(sys.stdin.fileno())
        written = path.stat() if path else os.fstat(sys.stdout.fileno())
        is_two_way = stat.S_ISCHR(read.st_mode) or stat.S_ISSOCK(read.st_mode)
        if os.path.samestat(read, written) and not is_two_way:
            raise ValueError(f"{path or 'standard output'} is the input too; choose another output")


def protect_output(path: Path | None, row: tuple[int, ...], texts: Iterator[str]) -> Iterator[str]:
    """Pass the texts on, unless that replaces a file that we did not write, or any with nothing."""
    is_kept = path and path.is_file() and path.stat().st_size and _descriptor(path) is None
    if path and is_kept and not _holds_results(path, row):
        raise ValueError(f"{path} exists and may not be an earlier output; --force replaces it")
    for text in texts:
        is_kept = is_kept and not text.strip()
        yield text
    if is_kept:
        raise ValueError(f"the input is empty, so {path} is kept; --force replaces it")


def _holds_results(path: Path, row: tuple[int, ...]) -> bool:
    """`row` is the shape of one result: (width,) for an embedding, and () for a score."""
    with path.open("rb") as file, suppress(ValueError, EOFError):
        if is_npy(path):
            array = np.lib.format.open_memmap(path, "r")
            is_ours = file.read(array.offset).endswith(_MARK) or (row and array.shape[1:] == row)
            return bool(is_ours and array.dtype == "<f4" and array.ndim == 1 + len(row))
        pattern = rb'\{"line": \d+, "score": %s, "text": ".*"\}\n' % _FLOAT
        if row:
            pattern = rb"\[%s(?:,%s){%d}\]\n" % (_FLOAT, _FLOAT, row[0] - 1)
        elif path.suffix[1:].lower() in JSON_LINES_SUFFIXES.split():  # else they may be labels
            pattern += rb"|%s\n" % _FLOAT
        lines = iter(lambda: file.readline(1 << 26), b"")  # another file may be one endless line
        return all(map(re.compile(pattern).fullmatch, lines))
    return False


def open_output(path: Path | None) -> AbstractContextManager[BinaryIO]:
    """A stream is written at its end. A file appears whole or not at all."""
    if path is None:
        return nullcontext(sys.stdout.buffer)
    if (suffix := path.suffix[1:].lower()) in _UNWRITTEN_SUFFIXES.split():
        raise ValueError(f"{path}: .{suffix} files are not written; end the name in .npy or .jsonl")
    descriptor = _descriptor(path)
    if descriptor is None and (path.is_file() or not path.exists()):
        return _replacing(path)
    if is_npy(path):
        raise ValueError(f"{path} is not a file of its own, which a .npy array needs")
    return path.open("ab") if descriptor is None else os.fdopen(os.dup(descriptor), "ab")


def _descriptor(path: Path) -> int | None:
    """The open stream that `path` names: /dev/fd/N, or standard output or error by any name."""
    is_numbered = path.parent.resolve() == Path("/dev/fd").resolve()
    for descriptor in [path.name] if is_numbered else ["1", "2"]:
        with suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(int(descriptor))):
                return int(descriptor)
    return None


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    target = path.parent.resolve(strict=True).joinpath(path.name).resolve()
    with TemporaryDirectory(prefix=".fastattn-", dir=target.parent) as folder:
        with Path(folder, target.name).open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, file.name)
        Path(file.name).replace(target)
