"""What the `fastattn` command computes, on tiny generated checkpoints."""

import gzip
import json
from pathlib import Path

import numpy as np
import pytest

import fastattn
from fastattn.models import Classifier, Embedder, Reranker

from checkpoints import tiny_reranker
from cli_cases import PLAIN, TEXTS


def test_info(run):
    status, [record], _ = run("info")
    assert record.keys() >= {"version", "isa", "available_isas", "threads", "openmp"}
    assert (status, record["isa"]) == (0, fastattn.info()["isa"])


def test_both_formats_hold_the_bits_of_the_library(run, embedder):
    expected = Embedder.from_pretrained(embedder).encode(TEXTS)
    np.testing.assert_array_equal(np.float32(run("embed", embedder)[1]), expected)
    Path("in.txt").write_bytes(PLAIN.encode("utf-16"))
    files = "--input", "in.txt", "--encoding", "utf-16", "--output", "out.npy"
    assert run("embed", embedder, *files) == (0, [], "")
    np.testing.assert_array_equal(np.load("out.npy"), expected, strict=True)
    run("embed", embedder, "-o", "new.npy", stdin=b"")
    assert np.load("new.npy").shape == (0, expected.shape[1])


def test_options_reach_the_model(run, embedder):
    model = Embedder.from_pretrained(embedder, quantize="int8", max_length=4)
    _, rows, _ = run("embed", embedder, "--quantize", "int8", "--max-length", "4", "--prompt", "a ")
    np.testing.assert_array_equal(np.float32(rows), model.encode(TEXTS, prompt="a "))


def test_prompt_names_threads_and_dashes(run, embedder, set_threads):
    _, rows, _ = run("embed", embedder, "--prompt-name=query", "--threads=1", "-i", "-", "-o", "-")
    assert fastattn.get_num_threads() == 1
    expected = Embedder.from_pretrained(embedder).encode(TEXTS, prompt="query: ")
    np.testing.assert_array_equal(np.float32(rows), expected)


@pytest.mark.parametrize(("kind", "words"), [(Embedder, ["embed"]), (Reranker, ["rerank", "cat"])])
def test_the_revision_reaches_the_loader(run, monkeypatch, kind, words):
    def from_pretrained(name, revision, **_):
        raise OSError(f"{name} at {revision}")

    monkeypatch.setattr(kind, "from_pretrained", from_pretrained)
    assert "a/b at old" in run(words[0], "a/b", *words[1:], "--revision", "old")[2]


def test_rerank(run, reranker):
    scores = Reranker.from_pretrained(reranker).predict([("cat", text) for text in TEXTS])
    np.testing.assert_array_equal(np.float32(run("rerank", reranker, "cat")[1]), scores)
    _, best, _ = run("rerank", reranker, "cat", "--top", "3")
    assert [(r["line"] - 1, np.float32(r["score"]), r["text"]) for r in best] == [
        (i, scores[i], TEXTS[i]) for i in np.argsort(-scores, kind="stable")[:3]
    ]


@pytest.mark.parametrize("command", ["embed", "rerank"])
def test_records_give_the_rows_of_their_texts(run, embedder, reranker, command):
    words = ["embed", embedder] if command == "embed" else ["rerank", reranker, "cat"]
    corpus = "".join(f"{json.dumps({'id': n, 'text': text})}\n\n" for n, text in enumerate(TEXTS))
    Path("in.jsonl.gz").write_bytes(gzip.compress(corpus.encode()))
    table = "id,body\n" + "".join(f'{n},"{text}"\n' for n, text in enumerate(TEXTS))
    expected = run(*words)
    assert len(expected[1]) == len(TEXTS)
    assert run(*words, "-i", "in.jsonl.gz") == expected
    assert run(*words, stdin=corpus.encode()) == expected
    assert run(*words, "--format", "csv", "--field", "body", stdin=table.encode()) == expected


def test_top_counts_records(run, reranker):
    table = b'id,text\n\n7,"a\ncat"\n8,dog\n'
    _, best, _ = run("rerank", reranker, "cat", "--top", "2", "--format", "csv", stdin=table)
    assert {record["line"]: record["text"] for record in best} == {1: "a\ncat", 2: "dog"}


def test_no_quoting(run, embedder):
    text = b'"Up" is a film\n'
    flags = "--format", "tsv", "--no-quoting"
    expected = run("embed", embedder, stdin=text)
    assert run("embed", embedder, *flags, stdin=b"id\ttext\n1\t" + text) == expected


def test_classify(run, tmp_path):
    folder = str(tiny_reranker(tmp_path / "model", labels=3))
    expected = Classifier(folder).predict(TEXTS)
    for row, scores in zip(run("classify", folder)[1], expected, strict=True):
        assert (row["label"], np.float32(row["score"])) == (f"LABEL_{scores.argmax()}", max(scores))
        assert [np.float32(row["scores"][f"LABEL_{i}"]) for i in range(3)] == list(scores)
    assert run("classify", folder, "-o", "out.npy") == (0, [], "")
    np.testing.assert_array_equal(np.load("out.npy"), expected, strict=True)


IDS = ["007", 'é "x"\\', 2**70, -3, "e", "f"]
BEIR = "".join(
    f"{json.dumps({'_id': key, 'title': 'On' * (n % 2), 'text': text})}\n"
    for n, (key, text) in enumerate(zip(IDS, TEXTS, strict=True))
).encode()
BEIR_FLAGS = "--id-field", "_id", "--field", "title", "--field", "text"


@pytest.fixture
def commands(embedder, reranker):
    rerank = ["rerank", reranker, "cat"]
    return [["embed", embedder], ["classify", reranker], rerank, [*rerank, "--top=9"]]


def test_ids_are_carried_and_fields_are_joined(run, commands):
    joined = "".join(f"{'On ' * (n % 2)}{text}\n" for n, text in enumerate(TEXTS))
    for words, key in zip(commands, ["embedding", None, "score", None], strict=True):
        rows = run(*words, stdin=joined.replace("On \n", "On\n").encode())[1]
        ids = [IDS[row["line"] - 1] for row in rows] if "--top=9" in words else IDS
        expected = [{"id": x} | ({key: y} if key else y) for x, y in zip(ids, rows, strict=True)]
        assert run(*words, *BEIR_FLAGS, stdin=BEIR) == (0, expected, "")
    assert (
        run(*commands[0], "--id-field=n", "--format=csv", stdin=b"n;text\n007;a\n")[1][0]["id"]
        == "007"
    )


def test_several_scores_with_an_id_are_not_called_an_embedding(run, tmp_path):
    words = "rerank", str(tiny_reranker(tmp_path / "model", labels=3)), "cat", "--id-field", "id"
    [row] = run(*words, stdin=b'{"id": 0, "text": "a"}')[1]
    assert (list(row), row["id"], len(row["score"])) == (["id", "score"], 0, 3)


@pytest.mark.parametrize(
    ("flags", "stdin", "message"),
    [
        (["-o", "out.npy"], BEIR, "--id-field writes JSON Lines"),
        (["--format", "lines"], BEIR, "--id-field needs records"),
        ([], b'{"text": "a"}', "no field '_id'"),
        *(([], b'{"_id": %s, "text": "a"}' % x, "no id in") for x in (b"null", b'""', b"true")),
    ],
)
def test_no_id_is_lost(run, embedder, flags, stdin, message):
    status, rows, error = run("embed", embedder, "--id-field", "_id", *flags, stdin=stdin)
    assert (status, rows, message in error, Path("out.npy").exists()) == (1, [], True, False)
