"""The `fastattn` command, on tiny generated checkpoints."""

import codecs
import io
import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import fastattn
from fastattn._cli import main, reading
from fastattn.models import Embedder, Reranker

from checkpoints import tiny_embedder, tiny_reranker

TEXTS = ["the cat sat", "", "café 東京 🙂", "one\u2028two\x0cthree\x85four\rfive", " a dog ", ""]
PLAIN = "".join(f"{text}\n" for text in TEXTS)
COMMAND = [sys.executable, "-m", "fastattn"]


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    tiny_embedder(folder := tmp_path_factory.mktemp("embedder"))
    return str(folder)


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    tiny_reranker(folder := tmp_path_factory.mktemp("reranker"))
    return str(folder)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run in an empty folder, in small batches. Returns the status, JSON output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(reading, "_BATCH_LINES", 2)

    def run(*arguments, stdin=None):
        data = PLAIN.encode() if stdin is None else stdin
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        status = main(arguments)
        out, err = capsys.readouterr()
        return status, [json.loads(line) for line in out.splitlines()], err

    return run


def lines_of(data, encoding="utf-8"):
    return list(reading.read_lines(io.BytesIO(data), "input", encoding))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_marks_and_line_endings_do_not_change_the_lines(encoding, ending, monkeypatch):
    monkeypatch.setattr(reading, "_READ_BYTES", 3)
    text = PLAIN.replace("\n", ending)
    assert lines_of(f"\ufeff{text}".encode(encoding)) == TEXTS
    assert lines_of(text.encode(encoding), encoding) == TEXTS


@pytest.mark.parametrize(
    ("data", "lines"), [(b"", []), (codecs.BOM_UTF8, []), (b"\n", [""]), (b"a\nb", ["a", "b"])]
)
def test_the_end_of_the_input(data, lines):
    assert lines_of(data) == lines


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"a\nb\ncaf\xe9\n", "line 3: not valid utf-8"),
        ("a\nb".encode("utf-16")[:-1], "line 2: not valid utf-16"),
        ("a\nb".encode("utf-16-le"), "line 1: holds a NUL"),
        (b"a\rb\r", "CR alone"),
    ],
)
def test_bad_input_names_its_line(data, message):
    with pytest.raises(ValueError, match=message):
        lines_of(data)


def test_info(run):
    status, [record], _ = run("info")
    assert (status, record["isa"]) == (0, fastattn.info()["isa"])


def test_both_formats_hold_the_bits_of_the_library(run, embedder):
    expected = Embedder.from_pretrained(embedder).encode(TEXTS)
    np.testing.assert_array_equal(np.float32(run("embed", embedder)[1]), expected)
    Path("in.txt").write_bytes(PLAIN.encode("utf-16"))
    assert run("embed", embedder, "-i", "in.txt", "-o", "out.npy") == (0, [], "")
    np.testing.assert_array_equal(np.load("out.npy"), expected, strict=True)
    run("embed", embedder, "-o", "out.npy", stdin=b"")
    assert np.load("out.npy").shape == (0, expected.shape[1])


def test_options_reach_the_model(run, embedder):
    model = Embedder.from_pretrained(embedder, quantize="int8", max_length=4)
    _, rows, _ = run("embed", embedder, "--quantize", "int8", "--max-length", "4", "--prompt", "a ")
    np.testing.assert_array_equal(np.float32(rows), model.encode(TEXTS, prompt="a "))


def test_rerank(run, reranker):
    scores = Reranker.from_pretrained(reranker).predict([("cat", text) for text in TEXTS])
    np.testing.assert_array_equal(np.float32(run("rerank", reranker, "cat")[1]), scores)
    _, best, _ = run("rerank", reranker, "cat", "--top", "3")
    assert [(r["line"] - 1, np.float32(r["score"]), r["text"]) for r in best] == [
        (i, scores[i], TEXTS[i]) for i in np.argsort(-scores, kind="stable")[:3]
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "old.npy"], "standard input, line 4"),
        (["-i", "absent.txt", "-o", "old.npy"], "absent.txt: No such file"),
        (["-o", "absent/new.npy"], "absent/new.npy: No such file"),
        (["-i", "old.npy", "-o", "old.npy"], "is the input too"),
        (["--prompt-name", "unheard", "-o", "new.jsonl"], "unheard"),
    ],
)
def test_a_failure_is_one_line_and_changes_no_file(run, embedder, arguments, message):
    Path("old.npy").write_text("old")
    status, _, error = run("embed", embedder, *arguments, stdin=b"a\nb\nc\n\xff\n")
    assert (status, error.count("\n")) == (1, 1)
    assert message in error
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"old.npy": "old"}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_no_file(embedder, tmp_path, number):
    with subprocess.Popen(
        [*COMMAND, "embed", embedder, "-o", tmp_path / "out.npy"],
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # noqa: PLW1509
    ) as process:
        process.stdin.write(b"a\n" * 40_000)
        process.stdin.flush()
        while process.poll() is None and not any(p.stat().st_size for p in tmp_path.iterdir()):
            time.sleep(0.01)
        process.send_signal(number)
        assert (process.wait(60), process.stderr.read()) == (128 + number, b"")
    assert not list(tmp_path.iterdir())


def test_a_closed_pipe_is_quiet(embedder):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([*COMMAND, "embed", embedder], **pipes) as process:
        process.stdout.close()
        _, error = process.communicate(b"a\n", timeout=60)
    assert (process.returncode, error) == (141, b"")
