"""Finding a checkpoint's files: in a folder, in the Hugging Face cache, or on the hub."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

import huggingface_hub as hub  # which imports its functions only when they are used
from huggingface_hub import constants

from fastattn._core.options import Options
from fastattn.models._values import Values

Location: TypeAlias = str | os.PathLike[str]

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
# The hub's first models have no owner.
_OWNERLESS = re.compile(
    r"(distil|xlm-)?(bert|roberta)-(base|large)"
    r"(-(cased|uncased|chinese|german|multilingual|finetuned|mnli|openai)(-.*)?)?",
    re.IGNORECASE,
)


class Checkpoint:
    """The files of one revision.

    The cache holds only the files that some program asked for, so one that it lacks may still
    exist. It is read directly, as importing the hub's client adds 0.2 s to every start. For each
    model, `refs/BRANCH` holds a commit, `snapshots/COMMIT/` its fetched files, `.no_exist/COMMIT/`
    those that the hub denied, and `trees/COMMIT.json` a list of them all.
    """

    def __init__(self, location: Location, default_owner: str, options: Options) -> None:
        """`options` are the checked keywords of a model's constructor."""
        if not isinstance(location, str | os.PathLike):
            raise TypeError(f"name_or_folder must be a str or path, got {type(location).__name__}")
        if "cache_dir" in options and "cache_folder" in options:
            raise ValueError("at most one of cache_dir and cache_folder may be given, got both")
        self.name, self._subfolder = os.fspath(location), Path(options.get("subfolder", ""))
        self._root = Path(os.path.expanduser(self.name))  # noqa: PTH111 (Path's raises on "~typo")
        self._in_cache, self._offline, self._has_asked_hub = False, True, False
        if self.name and self._root.is_dir():
            folder = self._root.resolve()
            for root in folder, *folder.parents:
                if root.match("models--*/snapshots/*"):
                    self._in_cache, self._root = True, root
                    self._subfolder = folder.relative_to(root) / self._subfolder
            return

        if not isinstance(location, str) or not _HUB_NAME.fullmatch(self.name):
            raise FileNotFoundError(f"{self.name!r} is neither a folder nor a Hugging Face name")
        if default_owner and "/" not in self.name and not _OWNERLESS.fullmatch(self.name):
            self.name = f"{default_owner}/{self.name}"
        self._in_cache = True
        self._offline = options.get("local_files_only") or constants.HF_HUB_OFFLINE
        cache_dir = options.get("cache_dir", options.get("cache_folder"))
        home = os.getenv("SENTENCE_TRANSFORMERS_HOME")
        cache = Path(cache_dir or home or constants.HF_HUB_CACHE).expanduser()
        revision, token = options.get("revision"), options.get("token")
        model = cache / f"models--{self.name.replace('/', '--')}"
        # What hub.resolve_revision gives is a branch's name, with the commit as an attribute.
        revision = str(getattr(revision, "resolved", revision or "main"))
        if (ref := model / "refs" / revision).is_file():
            revision = ref.read_text().strip()
        self._root = model / "snapshots" / revision
        self._request: dict[str, Any] = {"revision": revision, "cache_dir": cache, "token": token}

    def holds(self, file: str) -> bool:
        """Whether `file` is on this disk."""
        return (self._root / self._subfolder / file).is_file()

    def find(self, file: str, *, rare: bool = False) -> Path | None:
        """Where `file` is, or None if the checkpoint has none.

        Few checkpoints have a `rare` file, and every library that uses one downloads it together
        with the usual files. So if those were all cached, and the cache has no record of this one,
        it is taken to be absent, and the hub is not asked.
        """
        file = (self._subfolder / file).as_posix()
        if Path(file).anchor or ".." in Path(file).parts:
            raise ValueError(f"{self.name} refers to {file!r}, which is outside it")
        if (self._root / file).is_file():
            return self._root / file
        exists = self._exists_on_hub(file) if self._in_cache else False
        if exists is False or (exists is None and rare and not self._has_asked_hub):
            return None
        if self._offline:
            raise FileNotFoundError(
                f"{self.name} {'has' if exists else 'may have'} a {file} that is not in the cache; "
                "load the model once by its name with downloads on, or `hf download` all of it. "
                f"With no network, if you know that nothing is missing, copy {self._root} to a "
                "plain folder (`cp -rL`) and load that"
            )
        return self._download(file)

    def require(self, file: str, hint: str = "") -> Path:
        if path := self.find(file):
            return path
        raise FileNotFoundError(f"{self.name} has no {self._subfolder / file}{hint}")

    def damaged(self, path: Path, reason: object) -> ValueError:
        advice = "delete it and fetch it again" if self._in_cache else "correct or replace it"
        return ValueError(f"{path} is cut off or damaged ({reason}); {advice}")

    def values(self, file: str, *, optional: bool = False, rare: bool = False) -> Values:
        contents = self.json(file, dict, optional=optional, rare=rare)
        return Values(str(self._root / self._subfolder / file), contents)

    def json(self, file: str, kind: type, *, optional: bool, rare: bool = False) -> Any:
        """The contents of a JSON file. An optional or rare one that is absent counts as empty."""
        path = self.find(file, rare=rare) if optional or rare else self.require(file)
        if path is None:
            return kind()
        try:
            value = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise self.damaged(path, error) from error
        if not isinstance(value, kind):
            raise self.damaged(path, f"expected a {kind.__name__}, got a {type(value).__name__}")
        return value

    def _exists_on_hub(self, file: str) -> bool | None:
        """What the cache has recorded, or None if it has no record."""
        model, commit = self._root.parents[1], self._root.name
        with suppress(OSError, ValueError, KeyError):
            return file in json.loads((model / "trees" / f"{commit}.json").read_bytes())["files"]
        return False if (model / ".no_exist" / commit / file).is_file() else None

    def _download(self, file: str) -> Path | None:
        from huggingface_hub import errors

        try:
            path = Path(hub.hf_hub_download(self.name, file, **self._request))
        except errors.LocalEntryNotFoundError as error:
            if _status(error.__cause__) == 404 and self._root.is_dir():
                # A mirror's 404 lacks the hub's error code, so the client does not record it.
                # Where the mirror can list files, this puts the list in the cache instead.
                with suppress(Exception):
                    hub.snapshot_download(self.name, allow_patterns="config.json", **self._request)
                if not self._exists_on_hub(file):
                    return None
            raise self._failed(file, error.__cause__ or error) from error
        except errors.EntryNotFoundError:
            self._has_asked_hub = True
            return None
        except Exception as error:  # the client lets its HTTP library's own classes through
            raise self._failed(file, error) from error
        self._has_asked_hub = True
        # Later files are asked for by commit, in case the branch moves meanwhile.
        self._root = path.parents[len(Path(file).parts) - 1]
        self._request["revision"] = self._root.name
        return path

    def _failed(self, file: str, error: BaseException) -> OSError:
        reason = f"the hub answered {_status(error)}" if _status(error) else "the download failed"
        if _status(error) in (401, 403):
            reason += " (check the name; a gated or private model needs access and a token)"
        return OSError(f"{file} of {self.name} is not in the cache, and {reason}: {error}")


def _status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)
