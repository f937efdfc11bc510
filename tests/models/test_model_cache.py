"""Models from the Hugging Face cache, which tells an absent file from one never asked for."""

import json
import re
import shutil
import sys
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file, save_file

from fastattn.models import Embedder, Reranker

from checkpoints import edit, tiny_embedder

NAME, COMMIT = "tiny/model", "a" * 40
SETTINGS = [
    *("modules.json", "sentence_bert_config.json"),
    *("config_sentence_transformers.json", "tokenizer_config.json"),
]


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """A cached model. A download fails the test."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.delenv("SENTENCE_TRANSFORMERS_HOME", raising=False)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda _, file, **__: pytest.fail(file))
    cache = tmp_path / "models--tiny--model"
    folder = tiny_embedder(cache / "snapshots" / COMMIT)
    edit(folder / "tokenizer_config.json")
    (cache / "refs").mkdir()
    (cache / "refs" / "main").write_text(COMMIT)
    return folder


def assert_loads_as(folder, **options):
    expected = Embedder.from_pretrained(folder).encode("text")
    assert_array_equal(Embedder.from_pretrained(NAME, **options).encode("text"), expected)


@pytest.mark.parametrize("revision", [None, COMMIT])
@pytest.mark.parametrize("offline", [False, True])
def test_a_name_is_found_in_the_cache(snapshot, offline, revision):
    assert_loads_as(snapshot, local_files_only=offline, revision=revision)


def test_sentence_transformers_home_is_the_default_cache(snapshot, tmp_path, monkeypatch):
    monkeypatch.setenv("SENTENCE_TRANSFORMERS_HOME", str(tmp_path / "empty"))
    assert_loads_as(snapshot, local_files_only=True, cache_folder=tmp_path)
    monkeypatch.setenv("SENTENCE_TRANSFORMERS_HOME", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
    assert_loads_as(snapshot, local_files_only=True)


def test_a_ref_may_end_in_a_newline(snapshot):
    (snapshot.parents[1] / "refs" / "main").write_text(COMMIT + "\n")
    assert_loads_as(snapshot, local_files_only=True)


def test_another_revision_is_not(snapshot):
    with pytest.raises(FileNotFoundError, match="in the cache"):
        Embedder.from_pretrained(NAME, revision="other", local_files_only=True)


def test_a_resolved_revision_is_its_commit_and_not_the_cached_branch(snapshot):
    pinned = shutil.copytree(snapshot, snapshot.with_name("b" * 40))
    edit(pinned / "1_Pooling/config.json", pooling_mode="cls")
    assert_loads_as(pinned, revision=huggingface_hub.ResolvedRevision(pinned.name, "main"))


@pytest.mark.parametrize("file", SETTINGS)
def test_a_file_never_asked_for_is_not_taken_for_absent(snapshot, tmp_path, file):
    (snapshot / file).unlink()
    locations = [NAME, snapshot]
    if sys.platform != "win32":  # where a link takes a privilege
        (tmp_path / "link").symlink_to(snapshot)
        locations.append(tmp_path / "link")
    for location in locations:
        with pytest.raises(FileNotFoundError, match=f"may have a {file} that is not in the cache"):
            Embedder.from_pretrained(location, local_files_only=True)


def test_the_refusal_offers_a_remedy_that_needs_no_network(snapshot, tmp_path):
    expected = Embedder.from_pretrained(snapshot).encode("text")
    (snapshot / "tokenizer_config.json").unlink()
    with pytest.raises(FileNotFoundError, match=re.escape(f"copy {snapshot} to a plain folder")):
        Embedder.from_pretrained(NAME, local_files_only=True)
    copy = shutil.copytree(snapshot, tmp_path / "plain")
    assert_array_equal(Embedder.from_pretrained(copy).encode("text"), expected)


def test_cached_shards_need_no_word_on_a_single_file(snapshot):
    weights = load_file(snapshot / "model.safetensors")
    save_file(weights, snapshot / "part.safetensors")
    (snapshot / "model.safetensors").unlink()
    places = dict.fromkeys(weights, "part.safetensors")
    edit(snapshot / "model.safetensors.index.json", weight_map=places)
    assert_loads_as(snapshot, local_files_only=True)


class Mirror(BaseHTTPRequestHandler):
    """Serves the folder `server.model` as NAME. Like many mirrors, its 404 has no error code."""

    def do_HEAD(self):
        route, root = self.path.partition("?")[0], self.server.model
        files = {p.relative_to(root).as_posix(): p.read_bytes() for p in root.rglob("*.[js]*")}
        if "/resolve/" in route:
            body = files.get(route.split("/", 5)[5])
        elif "/tree/" in route:
            listed = [{"type": "file", "path": p, "size": len(files[p]), "oid": p} for p in files]
            body = json.dumps(listed).encode()
        else:
            body = json.dumps({"id": NAME, "sha": COMMIT}).encode()
        self.send_response(404 if body is None else 200)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", sha1(body or b"").hexdigest())
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        return body or b""

    def do_GET(self):
        body = self.do_HEAD()
        if not (self.server.drops and self.path.endswith("model.safetensors")):
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """The hub's real client, with an empty cache, in front of a Mirror on this machine."""
    monkeypatch.delenv("SENTENCE_TRANSFORMERS_HOME", raising=False)
    with HTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.model, server.drops = tiny_embedder(tmp_path / "model"), False
        url = f"http://127.0.0.1:{server.server_port}"
        settings = {"ENDPOINT": url, "HF_HUB_CACHE": str(tmp_path / "cache")}
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = url + "/{repo_id}/resolve/{revision}/{filename}"
        settings |= {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_TELEMETRY": True}
        for name, value in (settings | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": True}).items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_a_whole_download_shows_what_is_absent(mirror):
    (mirror.model / "modules.json").unlink()
    folder = huggingface_hub.snapshot_download(NAME)
    assert_loads_as(mirror.model, local_files_only=True)
    assert_loads_as(folder, local_files_only=True)


@pytest.mark.parametrize("file", ["modules.json", "2_Normalize/config.json"])
def test_a_partial_download_shows_what_is_missing(mirror, file):
    edit(mirror.model / "2_Normalize/config.json")
    folder = huggingface_hub.snapshot_download(NAME, ignore_patterns=file)
    for location in NAME, folder:
        with pytest.raises(FileNotFoundError, match=f"has a {file} that is not in the cache"):
            Embedder.from_pretrained(location, local_files_only=True)
    assert_loads_as(mirror.model)


def test_one_load_from_a_mirror_is_enough_to_load_offline(mirror):
    (mirror.model / "modules.json").unlink()
    assert_loads_as(mirror.model)
    assert_loads_as(mirror.model, local_files_only=True)


def test_a_download_that_drops_is_an_os_error(mirror, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)  # between the client's attempts
    mirror.drops = True
    with pytest.raises(OSError, match=r"model\.safetensors .* the download failed"):
        Embedder.from_pretrained(NAME)
    mirror.drops = False
    assert_loads_as(mirror.model)


@pytest.mark.parametrize("offline", [False, True])
def test_a_file_known_to_be_absent_is_not_asked_for(snapshot, offline):
    absent = snapshot.parents[1] / ".no_exist" / COMMIT
    absent.mkdir(parents=True)
    (absent / "modules.json").touch()
    (snapshot / "modules.json").unlink()
    assert_loads_as(snapshot, local_files_only=offline)


def test_a_download_brings_the_rare_files_too(snapshot, tmp_path, monkeypatch):
    hub = snapshot.rename(tmp_path / "hub")
    edit(hub / "2_Normalize/config.json", module_input_name="token_embeddings")

    def download(name, file, **_):
        if not (hub / file).exists():
            raise EntryNotFoundError(file)
        (snapshot / file).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(hub / file, snapshot / file)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    with pytest.raises(ValueError, match="module_input_name"):
        Embedder.from_pretrained(NAME)


@pytest.mark.parametrize(
    ("kind", "name", "asked"),
    [
        (Embedder, "all-MiniLM-L6-v2", "sentence-transformers/all-MiniLM-L6-v2"),
        (Embedder, "bert-base-nli-mean-tokens", "sentence-transformers/bert-base-nli-mean-tokens"),
        (Embedder, "bert-base-uncased", "bert-base-uncased"),
        (Embedder, "xlm-roberta-base", "xlm-roberta-base"),
        (Reranker, "ms-marco-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"),
    ],
)
def test_short_names_and_a_refusal_by_the_hub(snapshot, tmp_path, monkeypatch, kind, name, asked):
    calls, forbidden = [], OSError("Forbidden")
    forbidden.response = SimpleNamespace(status_code=403)

    def download(name, file, **options):
        calls.append((name, file, options["token"], options["cache_dir"]))
        raise LocalEntryNotFoundError("check your connection") from forbidden

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    with pytest.raises(OSError, match=r"hub answered 403 .* gated or private"):
        kind.from_pretrained(name, token="secret", cache_dir=tmp_path / "own", subfolder="part")
    assert calls == [(asked, "part/config.json", "secret", tmp_path / "own")]


def test_a_subfolder_in_a_cache_of_ones_own(snapshot, tmp_path):
    expected = Embedder.from_pretrained(snapshot).encode("text")
    moved = snapshot.rename(tmp_path / "moved")
    snapshot.mkdir()
    moved.rename(snapshot / "part")
    assert_array_equal(
        Embedder.from_pretrained(snapshot, subfolder="part").encode("text"), expected
    )
    (tmp_path / "own").mkdir()
    snapshot.parents[1].rename(tmp_path / "own/models--tiny--model")
    model = Embedder.from_pretrained(NAME, cache_dir=tmp_path / "own", subfolder="part")
    assert_array_equal(model.encode("text"), expected)
