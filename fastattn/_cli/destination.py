"""Opening the output, at no risk to the input or to what a file already holds."""

import fcntl
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any, BinaryIO

from fastattn._cli.writing import is_npy


def refuse_input_as_output(source: Path | None, output: Path | None) -> None:
    """None is the standard stream. A terminal or a socket may be both: it has two directions."""
    read, written = _status(source or sys.stdin), _status(output or sys.stdout)
    if not read or not written or stat.S_ISCHR(read.st_mode) or stat.S_ISSOCK(read.st_mode):
        return
    if os.path.samestat(read, written):
        raise ValueError(f"{output or 'standard output'} is the input too; choose another --output")


def open_output(path: Path | None) -> AbstractContextManager[BinaryIO]:
    """A stream is written where it stands. A file appears whole or not at all."""
    if path is None:
        return nullcontext(sys.stdout.buffer)
    if not path.exists():
        return _replacing(path)
    if (descriptor := _descriptor_writing_to(path)) is not None:
        if not _names_a_descriptor(path) and _would_overwrite(descriptor):
            raise ValueError(f"{path} is already open in this command; choose another --output")
        stream = os.fdopen(os.dup(descriptor), "wb")
    elif not path.is_file():
        stream = path.open("wb")
    elif _names_a_descriptor(path):
        raise ValueError(f"{path} is not open for writing in this command")
    else:
        return _replacing(path)
    return _spooled(stream) if is_npy(path) else stream


def _status(file: Path | int | IO[Any]) -> os.stat_result | None:
    try:
        if isinstance(file, Path):
            return file.stat()
        return os.fstat(file if isinstance(file, int) else file.fileno())
    except OSError:  # absent, closed, or a stream in memory
        return None


def _descriptor_writing_to(path: Path) -> int | None:
    """Found by the file's identity, since a stream has many names. The safest comes first."""
    wanted = path.stat()
    flags = {
        descriptor: fcntl.fcntl(descriptor, fcntl.F_GETFL)
        for descriptor in [int(link.name) for link in Path("/dev/fd").iterdir()]
        if (status := _status(descriptor)) and os.path.samestat(status, wanted)
    }
    writers = (descriptor for descriptor in flags if flags[descriptor] & (os.O_WRONLY | os.O_RDWR))
    return max(
        writers, key=lambda n: (flags[n] & os.O_APPEND, not _would_overwrite(n)), default=None
    )


def _would_overwrite(descriptor: int) -> bool:
    status = os.fstat(descriptor)
    size = status.st_size if stat.S_ISREG(status.st_mode) else 0
    appends = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_APPEND
    return size > 0 and not appends and os.lseek(descriptor, 0, os.SEEK_CUR) < size


def _names_a_descriptor(path: Path) -> bool:
    """/dev/stdin and /dev/fd/N lead to links in /proc."""
    return path.is_symlink() and (
        path.parent.resolve().is_relative_to("/proc")
        or _names_a_descriptor(path.parent / path.readlink())
    )


@contextmanager
def _spooled(stream: BinaryIO) -> Iterator[BinaryIO]:
    """A .npy header is written last, and a stream must not be rewound for it."""
    with stream, tempfile.TemporaryFile() as spool:
        yield spool
        spool.seek(0)
        shutil.copyfileobj(spool, stream)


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
