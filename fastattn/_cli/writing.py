"""Results as .npy or JSON Lines, at no risk to the input or to what a file already holds."""

import json
import os
import re
import shutil
import stat
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO

import numpy as np

from fastattn._cli.reading import JSON_LINES_SUFFIXES, UNREAD_SUFFIXES, TextWithId

_UNWRITTEN_SUFFIXES = f"{UNREAD_SUFFIXES} csv tsv json gz bin dat raw f32 fvecs faiss pt pth"
# What ends the padding of each command's .npy header. Readers of the format skip white space.
_MARKS = {"embed": b"\t \t\t\n", "rerank": b"\t \t\t\n", "classify": b"\t\t \t\n"}
_STRING = rb'"(?:[^"\\]|\\.)*"'
_ID = rb'"id": (?:-?\d+|%s), ' % _STRING
_FLOAT = rb"-?\d+(?:\.\d+(?:e[-+]\d+)?|e[-+]\d+)"


def is_npy(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() == ".npy"


def write_array(blocks: Iterable[Any], file: BinaryIO, command: str) -> None:
    """Write the blocks as one .npy array. NumPy pads its header so that the row count can grow."""
    rows = 0
    for block in blocks:
        rows += len(block)
        header = {"descr": "<f4", "fortran_order": False, "shape": (rows, *block.shape[1:])}
        file.seek(0)
        np.lib.format.write_array_header_1_0(file, header)
        file.seek(-len(_MARKS[command]), os.SEEK_CUR)
        file.write(_MARKS[command])
        file.seek(0, os.SEEK_END)
        file.write(block.astype("<f4", copy=False).tobytes())


def write_lines(
    texts: list[str], block: Any, file: BinaryIO, command: str, labels: Sequence[str]
) -> None:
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
            line = json.dumps(_id_of(text) | members)
        elif isinstance(text, TextWithId):
            key = "embedding" if command == "embed" else "score"
            line = f'{{"id": {json.dumps(text.id)}, "{key}": {line}}}'
        file.write(f"{line}\n".encode())
    file.flush()


def write_hits(hits: Iterable[Mapping[str, Any]], file: BinaryIO) -> None:
    for hit in hits:
        row = {"line": hit["corpus_id"] + 1, "score": _short(hit["score"]), "text": hit["text"]}
        file.write(f"{json.dumps(_id_of(hit['text']) | row, allow_nan=False)}\n".encode())
    file.flush()


def _short(score: float) -> float:
    return float(str(np.float32(score)))


def _id_of(text: str) -> dict[str, Any]:
    return {"id": text.id} if isinstance(text, TextWithId) else {}


def refuse_input_as_output(source: Path | None, path: Path | None) -> None:
    """A terminal or a socket may be both, since it has two directions."""
    with suppress(OSError):  # the output is new, or a stream is in memory
        read = source.stat() if source else os.fstat(sys.stdin.fileno())
        written = path.stat() if path else os.fstat(sys.stdout.fileno())
        is_two_way = stat.S_ISCHR(read.st_mode) or stat.S_ISSOCK(read.st_mode)
        if os.path.samestat(read, written) and not is_two_way:
            raise ValueError(f"{path or 'standard output'} is the input too; choose another output")


def protect_output(
    path: Path | None, command: str, width: int, texts: Iterator[str]
) -> Iterator[str]:
    """Pass the texts on, unless that replaces a file that we did not write, or any with nothing."""
    is_kept = path and path.is_file() and path.stat().st_size and _descriptor(path) is None
    if path and is_kept and not _holds_results(path, command, width):
        raise ValueError(f"{path} exists and may not be an earlier output; --force replaces it")
    for text in texts:
        is_kept = is_kept and not text.strip()
        yield text
    if is_kept:
        raise ValueError(f"the input is empty, so {path} is kept; --force replaces it")


def _holds_results(path: Path, command: str, width: int) -> bool:
    """`width` is that of the model's embeddings, or 0 if it gives none."""
    with path.open("rb") as file, suppress(ValueError, EOFError):
        if is_npy(path):
            array = np.lib.format.open_memmap(path, "r")
            is_marked = file.read(array.offset).endswith(_MARKS[command])
            is_ours = is_marked or (width > 0 and array.shape[1:] == (width,))
            axes = 1 if command == "rerank" else 2
            return bool(is_ours and array.dtype == "<f4" and array.ndim == axes)
        vector = rb"\[%s(?:,%s){%d}\]" % (_FLOAT, _FLOAT, max(width - 1, 0))
        hit = rb'"line": \d+, "score": %s, "text": ".*"' % _FLOAT
        label = rb'"label": %s, "score": %s, "scores": \{.*\}' % (_STRING, _FLOAT)
        forms = {
            "embed": [vector, rb'\{%s"embedding": %s\}' % (_ID, vector)],
            "rerank": [rb"\{(?:%s)?%s\}" % (_ID, hit), rb'\{%s"score": %s\}' % (_ID, _FLOAT)],
            "classify": [rb"\{(?:%s)?%s\}" % (_ID, label)],
        }[command]
        if command == "rerank" and path.suffix[1:].lower() in JSON_LINES_SUFFIXES.split():
            forms.append(_FLOAT)  # under another name, bare numbers may be someone's labels
        pattern = rb"(?:%s)\n" % b"|".join(forms)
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
