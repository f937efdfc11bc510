"""Models from the Hugging Face cache, which tells an absent file from one never asked for."""

import shutil
from types import SimpleNamespace

import pytest
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from numpy.testing import assert_array_equal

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


def test_a_ref_may_end_in_a_newline(snapshot):
    (snapshot.parents[1] / "refs" / "main").write_text(COMMIT + "\n")
    assert_loads_as(snapshot, local_files_only=True)


def test_another_revision_is_not(snapshot):
    with pytest.raises(FileNotFoundError, match="in the cache"):
        Embedder.from_pretrained(NAME, revision="other", local_files_only=True)


@pytest.mark.parametrize("file", SETTINGS)
def test_a_file_never_asked_for_gets_a_warning_offline(snapshot, file):
    (snapshot / file).unlink()
    with pytest.warns(UserWarning, match=f"whether {NAME} has .*{file}"):
        assert_loads_as(snapshot, local_files_only=True)


@pytest.mark.parametrize("offline", [False, True])
def test_a_file_known_to_be_absent_gets_none(snapshot, offline):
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
