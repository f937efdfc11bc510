"""Files that appear whole or not at all."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory


@contextmanager
def drafted(path: Path, check: Callable[[Path], None] = lambda target: None) -> Iterator[Path]:
    """A new file to write, which takes the place and the mode of `path` if the block ends well.

    `check` may raise to keep what is there. It runs at the start, and again before replacing.
    """
    target = path.parent.resolve(strict=True).joinpath(path.name).resolve()
    check(target)
    with TemporaryDirectory(prefix=".fastattn-", dir=target.parent) as folder:
        draft = Path(folder, target.name)
        draft.touch()
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        try:
            os.link(draft, target)  # unlike a rename, it fails if the name is taken by now
        except OSError:  # it is, or the file system has no links
            check(target)
            if target.exists():
                draft.chmod(target.stat().st_mode)
            draft.replace(target)
