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
# The hub's first models have no owner.
_OWNERLESS = re.compile(
    r"(distil|xlm-)?(bert|roberta)-(base|large)"
    r"(-(cased|uncased|chinese|german|multilingual|finetuned|mnli|openai)(-.*)?)?",
    re.IGNORECASE,
)


class Checkpoint:
    """The files of one revision. What the cache knows is never asked of the hub."""

    def __init__(
        self,
        location: Location,
        *,
        default_owner: str,
        revision: str | None,
        subfolder: str | None,
        cache_dir: Location | None,
        token: str | bool | None,
        local_files_only: bool,
    ) -> None:
        _expect("name_or_folder", location, str | os.PathLike, "a str or path")
        _expect("revision", revision, str | None, "a str or None")
        _expect("subfolder", subfolder, str | None, "a str or None")
        _expect("cache_dir", cache_dir, str | os.PathLike | None, "a str, a path or None")
        _expect("token", token, str | bool | None, "a str, a bool or None")
        self._subfolder = subfolder or ""
        self.name = os.fspath(location)
        self._folder = Path(os.path.expanduser(self.name))  # noqa: PTH111 (Path's raises on "~typo")
        self._on_hub = not (self.name and self._folder.is_dir())
        self._unfetched: set[str] = set()
        self._doubts: list[str] = []
        if not self._on_hub:
            return
        if not isinstance(location, str) or not _HUB_NAME.fullmatch(self.name):
            raise FileNotFoundError(f"{self.name!r} is neither a folder nor a Hugging Face name")
        if "/" not in self.name and not _OWNERLESS.fullmatch(self.name):
            self.name = f"{default_owner}/{self.name}"

        from huggingface_hub import constants

        self._offline = local_files_only or constants.HF_HUB_OFFLINE
        self._revision = revision or "main"
        self._cache = Path(cache_dir or constants.HF_HUB_CACHE).expanduser()
        self._token, self._downloading = token, False
        # huggingface_hub takes the newline that ends a hand-written ref for part of the commit.
        cache = self._cache / f"models--{self.name.replace('/', '--')}"
        if (ref := cache / "refs" / self._revision).is_file():
            self._revision = ref.read_text().strip()

    def find(self, file: str, *, rare: bool = False) -> Path | None:
        """Where `file` is, or None if the checkpoint has none, as far as can be known.

        A `rare` file is fetched only along with others, so a cached model needs no network for it.
        """
        file = Path(self._subfolder, file).as_posix()
        if Path(file).is_absolute() or ".." in Path(file).parts:
            raise ValueError(f"{self.name} refers to {file!r}, which is outside it")
        if (self._folder / file).is_file():
            return self._folder / file
        if not self._on_hub:
            return None

        from huggingface_hub import _CACHED_NO_EXIST, try_to_load_from_cache

        cached = try_to_load_from_cache(self.name, file, self._cache, self._revision)
        if isinstance(cached, str):
            return self._pinned(Path(cached), file)
        if cached is _CACHED_NO_EXIST or (rare and not self._downloading):
            return None
        if self._offline:
            self._unfetched.add(file)
            return None
        return self._download(file)

    def require(self, file: str, hint: str = "") -> Path:
        path = self.find(file)
        if path is None:
            raise self.missing(file, hint)
        return path

    def missing(self, file: str, hint: str = "") -> FileNotFoundError:
        cached = " in the cache, and downloads are off" if self._on_hub and self._offline else ""
        return FileNotFoundError(f"{self.name} has no {Path(self._subfolder, file)}{cached}{hint}")

    def damaged(self, path: Path, reason: object) -> ValueError:
        advice = "delete it and fetch it again" if self._on_hub else "correct or replace it"
        return ValueError(f"{path} is cut off or damaged ({reason}); {advice}")

    def doubt(self, message: str) -> None:
        """Note a reason why the result may be wrong, for `warn` to give if loading succeeds."""
        self._doubts.append(message)

    def warn(self) -> None:
        """Give the doubts as warnings at the line that called `from_pretrained`."""
        sharded = Path(self._subfolder, "model.safetensors").as_posix()  # or loading had failed
        if files := ", ".join(sorted(self._unfetched - {sharded})):
            self.doubt(
                f"the cache does not know whether {self.name} has {files}, and downloads are off; "
                "results may be wrong if it does, so load it once with downloads on"
            )
        for message in self._doubts:
            warnings.warn(message, stacklevel=3)

    def values(self, file: str, *, optional: bool = False, rare: bool = False) -> Values:
        contents = self.json(file, optional=optional, rare=rare)
        return Values(str(self._folder / self._subfolder / file), contents)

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
            path = hf_hub_download(
                self.name, file, revision=self._revision, cache_dir=self._cache, token=self._token
            )
        except errors.LocalEntryNotFoundError as error:
            if _status(error.__cause__) == 404:
                return None  # a mirror's answer, which lacks the hub's error code
            if _status(error.__cause__):
                raise self._refused(file, error.__cause__) from error
            raise OSError(
                f"{file} of {self.name} is not in the cache and could not be downloaded; "
                "local_files_only=True loads from the cache alone"
            ) from error
        except errors.EntryNotFoundError:
            return None
        except errors.HfHubHTTPError as error:
            raise self._refused(file, error) from error
        self._downloading = True
        return self._pinned(Path(path), file)

    def _refused(self, file: str, error: BaseException | None) -> OSError:
        advice = (
            "; check the name, or if the model is gated or private, get access and pass a token"
            if _status(error) in (401, 403)
            else ""
        )
        return OSError(
            f"{self.name!r} is not a folder, and the hub answered {_status(error)} "
            f"for its {file}{advice}: {error}"
        )

    def _pinned(self, path: Path, file: str) -> Path:
        self._folder = path.parents[len(Path(file).parts) - 1]
        self._revision = self._folder.name  # the commit, so that all files come from the same one
        return path


def _expect(name: str, value: object, kinds: Any, description: str) -> None:
    if not isinstance(value, kinds):
        raise TypeError(f"{name} must be {description}, got {type(value).__name__}")


def _status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)
