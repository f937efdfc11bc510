"""Results as .npy or JSON Lines, at no risk to the input or to what a file already holds."""

import json
import os
import re
import stat
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from fastattn._cli.reading import UNREAD_SUFFIXES
from fastattn._core.files import drafted

_UNWRITTEN_SUFFIXES = f"{UNREAD_SUFFIXES} csv tsv json gz bin dat raw f32 fvecs faiss pt pth"
_STREAMS = {"/dev/stdout": "/dev/fd/1", "/dev/stderr": "/dev/fd/2"}


def write_array(blocks: Iterable[Any], file: BinaryIO) -> None:
    """Write the blocks as one .npy array. NumPy pads its header so that the row count can grow."""
    rows = 0
    for block in blocks:
        rows += len(block)
        header = {"descr": "<f4", "fortran_order": False, "shape": (rows, *block.shape[1:])}
        file.seek(0)
        np.lib.format.write_array_header_1_0(file, header)
        file.seek(0, os.SEEK_END)
        file.write(block.astype("<f4", copy=False).tobytes())


def write_lines(texts: list[Any], block: Any, file: BinaryIO, key: str, labels: list[str]) -> None:
    """A line of JSON for each text. str() gives the fewest digits that keep a float32."""
    if not np.isfinite(block).all():
        raise ValueError("the model gave NaN or infinity, which JSON cannot hold")
    if len(set(labels)) < len(labels):
        raise ValueError("two of the model's labels have one name; write a .npy file instead")
    for text, row in zip(texts, block, strict=True):
        line = f"[{','.join(map(str, row))}]" if row.ndim else str(row)
        if labels:
            scores, best = dict(zip(labels, map(_short, row), strict=True)), row.argmax()
            members = {"label": labels[best], "score": _short(row[best]), "scores": scores}
            line = json.dumps(text.id | members)
        elif text.id:
            line = f'{{"id": {json.dumps(text.id["id"])}, "{key}": {line}}}'
        file.write(f"{line}\n".encode())
    file.flush()


def write_hits(hits: Iterable[Mapping[str, Any]], file: BinaryIO) -> None:
    for hit in hits:
        row = {"line": hit["corpus_id"] + 1, "score": _short(hit["score"]), "text": hit["text"]}
        file.write(f"{json.dumps(hit['text'].id | row, allow_nan=False)}\n".encode())


def _short(score: float) -> float:
    return float(str(np.float32(score)))


def refuse_input_as_output(source: Path | None, path: Path | None) -> None:
    """A terminal or a socket may be both, having two directions. Windows' pipes have no inode."""
    with suppress(OSError):  # the output is new, or a stream is in memory
        read = source.stat() if source else os.fstat(sys.stdin.fileno())
        written = path.stat() if path else os.fstat(sys.stdout.fileno())
        is_two_way = stat.S_ISCHR(read.st_mode) or stat.S_ISSOCK(read.st_mode)
        if read.st_ino and os.path.samestat(read, written) and not is_two_way:
            raise ValueError(f"{path or 'standard output'} is the input too; choose another output")


def open_output(path: Path | None, force: bool) -> AbstractContextManager[BinaryIO]:
    """A stream is written at its end. A file appears whole or not at all."""
    if path is None:  # our own buffer finishes a short write, even under PYTHONUNBUFFERED
        is_real = sys.stdout is sys.__stdout__
        return os.fdopen(os.dup(1), "wb") if is_real else nullcontext(sys.stdout.buffer)
    if (suffix := path.suffix[1:].lower()) in _UNWRITTEN_SUFFIXES.split():
        raise ValueError(f"{path}: .{suffix} files are not written; end the name in .npy or .jsonl")
    name = path.as_posix()
    numbered = re.fullmatch(r"/(?:dev|proc/self)/fd/(\d+)", _STREAMS.get(name, name))
    if not numbered and (path.is_file() or not path.exists()):
        return _replacing(path, force)
    if suffix == "npy":
        raise ValueError(f"{path} is not a file of its own, which a .npy array needs")
    return os.fdopen(os.dup(int(numbered[1])), "ab") if numbered else path.open("ab")


@contextmanager
def _replacing(path: Path, force: bool) -> Iterator[BinaryIO]:
    def refuse_to_replace(target: Path) -> None:
        if not force and target.exists() and target.stat().st_size:
            raise ValueError(f"{path} exists and is not empty; --force replaces it")

    with drafted(path, refuse_to_replace) as draft, draft.open("wb") as file:
        yield file
