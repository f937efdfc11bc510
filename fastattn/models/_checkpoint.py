"""Finding a checkpoint's files: in a folder, in the Hugging Face cache, or on the hub."""

from __future__ import annotations

import json
import os
import re
import warnings
from pathlib import Path
from typing import Any, TypeAlias

from fastattn.models._values import Values

Location: TypeAlias = "str | os.PathLike[str]"

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


class Checkpoint:
    """The files of one revision. What the cache knows is never asked of the hub."""

    def __init__(self, location: Location, revision: str | None, local_files_only: bool) -> None:
        if not isinstance(location, (str, os.PathLike)):
            raise TypeError(f"name_or_folder must be a str or path, got {type(location).__name__}")
        if not isinstance(revision, str | None):
            raise TypeError(f"revision must be a str or None, got {type(revision).__name__}")
        self.name = os.fspath(location)
        self._folder = Path(os.path.expanduser(self.name))  # noqa: PTH111 (Path's raises on "~typo")
        self._on_hub = not (self.name and self._folder.is_dir())
        self._unfetched: set[str] = set()
        self._doubts: list[str] = []
        if not self._on_hub:
            return
        if not isinstance(location, str) or not _HUB_NAME.fullmatch(self.name):
            raise FileNotFoundError(f"{self.name!r} is neither a folder nor a Hugging Face name")

        from huggingface_hub import constants

        self._offline = local_files_only or constants.HF_HUB_OFFLINE
        self._revision = revision or "main"
        self._downloading = False
        # huggingface_hub takes the newline that ends a hand-written ref for part of the commit.
        cache = Path(constants.HF_HUB_CACHE, "models--" + self.name.replace("/", "--"))
        if (ref := cache / "refs" / self._revision).is_file():
            self._revision = ref.read_text().strip()

    def find(self, file: str, *, rare: bool = False) -> Path | None:
        """Where `file` is, or None if the checkpoint has none, as far as can be known.

        A `rare` file is fetched only along with others, so a cached model needs no network for it.
        """
        if Path(file).is_absolute() or ".." in Path(file).parts:
            raise ValueError(f"{self.name} refers to {file!r}, which is outside it")
        if (self._folder / file).is_file():
            return self._folder / file
        if not self._on_hub:
            return None

        from huggingface_hub import _CACHED_NO_EXIST, try_to_load_from_cache

        cached = try_to_load_from_cache(self.name, file, revision=self._revision)
        if isinstance(cached, str):
            return self._pinned(Path(cached), file)
        if cached is _CACHED_NO_EXIST or (rare and not self._downloading):
            return None
        if self._offline:
            self._unfetched.add(file)
            return None
        return self._download(file)

    def require(self, file: str) -> Path:
        path = self.find(file)
        if path is None:
            raise self.missing(file)
        return path

    def missing(self, file: str, hint: str = "") -> FileNotFoundError:
        cached = " in the cache, and downloads are off" if self._on_hub and self._offline else ""
        return FileNotFoundError(f"{self.name} has no {file}{cached}{hint}")

    def damaged(self, path: Path, reason: object) -> ValueError:
        advice = "delete it and fetch it again" if self._on_hub else "correct or replace it"
        return ValueError(f"{path} is cut off or damaged ({reason}); {advice}")

    def doubt(self, message: str) -> None:
        """Note a reason why the result may be wrong, for `warn` to give if loading succeeds."""
        self._doubts.append(message)

    def warn(self) -> None:
        """Give the doubts as warnings at the line that called `from_pretrained`."""
        if files := ", ".join(sorted(self._unfetched - {"model.safetensors"})):  # shards serve
            self.doubt(
                f"the cache does not know whether {self.name} has {files}, and downloads are off; "
                "results may be wrong if it does, so load it once with downloads on"
            )
        for message in self._doubts:
            warnings.warn(message, stacklevel=3)

    def values(self, file: str, *, optional: bool = False, rare: bool = False) -> Values:
        contents = self.json(file, optional=optional, rare=rare)
        return Values(str(self._folder / file), contents)

    def json(
        self, file: str, kind: type = dict, *, optional: bool = False, rare: bool = False
    ) -> Any:
        """The contents of a JSON file. An optional or rare one that is absent counts as empty."""
        path = self.find(file, rare=rare) if optional or rare else self.require(file)
        if path is None:
            return kind()
        try:
            value = json.loads(path.read_bytes())
        except json.JSONDecodeError as error:
            where = f"line {error.lineno}, column {error.colno}"
            raise self.damaged(path, f"JSON syntax error at {where}: {error.msg}") from error
        except (ValueError, RecursionError) as error:
            raise self.damaged(path, error) from error
        if not isinstance(value, kind):
            raise self.damaged(path, f"expected a {kind.__name__}, got a {type(value).__name__}")
        return value

    def _download(self, file: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        try:
            path = Path(hf_hub_download(self.name, file, revision=self._revision))
        except errors.LocalEntryNotFoundError as error:
            response = getattr(error.__cause__, "response", None)
            if getattr(response, "status_code", None) == 404:
                return None  # a mirror's answer, which lacks the hub's error code
            raise OSError(
                f"{file} of {self.name} is not in the cache and could not be downloaded; "
                "local_files_only=True loads from the cache alone"
            ) from error
        except errors.EntryNotFoundError:
            return None
        except errors.HfHubHTTPError as error:
            raise OSError(
                f"{self.name!r} is not a folder, and the hub did not give its {file}: {error}"
            ) from error
        self._downloading = True
        return self._pinned(path, file)

    def _pinned(self, path: Path, file: str) -> Path:
        self._folder = path.parents[len(Path(file).parts) - 1]
        self._revision = self._folder.name  # the commit, so that all files come from the same one
        return path
