"""Every subcommand and flag of 0.1.0 is still accepted, and still has its effect."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from fastattn.models import Embedder, Reranker

from checkpoints import tiny_embedder, tiny_reranker
from support import assert_close

TEXTS = ["a café", "a text that is longer than the limit", "dog"]
LINES = "".join(f"{text}\n" for text in TEXTS)
MODEL_FLAGS = "--revision", "old", "--quantize", "int8", "--max-length", "20", "--threads", "1"
MODEL_OPTIONS = {"quantize": "int8", "max_length": 20}
COMMANDS = {"embed": (tiny_embedder, []), "rerank": (tiny_reranker, ["cat"])}


def run(*arguments, stdin="", **variables):
    """The JSON lines that the command prints."""
    result = subprocess.run(
        [sys.executable, "-m", "fastattn", *arguments],
        input=stdin,
        env=os.environ | variables,
        capture_output=True,
        encoding="utf-8",
        check=False,
    )
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def from_python(command, folder, **options):
    if command == "embed":
        return Embedder.from_pretrained(folder, **options).encode(TEXTS)
    return Reranker.from_pretrained(folder, **options).predict([("cat", text) for text in TEXTS])


def test_info():
    (info,) = run("info")
    assert info.keys() >= {"version", "isa", "available_isas", "threads", "openmp"}


@pytest.mark.parametrize("command", COMMANDS)
def test_long_flags(command, tmp_path):
    write, query = COMMANDS[command]
    cached, commit = tmp_path / "hub/models--tiny--model", "a" * 40
    folder = write(cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs/old").write_text(commit)
    # The marks that the hub's client leaves for optional files that a model lacks.
    absent = cached / ".no_exist" / commit
    absent.mkdir(parents=True)
    for name in ("modules.json", "tokenizer_config.json", "special_tokens_map.json"):
        if not (folder / name).exists():
            (absent / name).touch()
    source, target = tmp_path / "in.txt", tmp_path / "out.npy"
    source.write_text(LINES, encoding="latin-1")
    files = "--input", source, "--output", target, "--encoding", "latin-1"
    offline = {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    run(command, "tiny/model", *query, *MODEL_FLAGS, *files, **offline)
    assert_close(np.load(target), from_python(command, folder, **MODEL_OPTIONS))


@pytest.mark.parametrize("command", COMMANDS)
def test_short_flags_and_defaults(command, tmp_path):
    write, query = COMMANDS[command]
    folder, source, target = write(tmp_path / "model"), tmp_path / "in.txt", tmp_path / "out.jsonl"
    source.write_text(LINES, encoding="utf-8")
    run(command, folder, *query, "-i", source, "-o", target)
    rows = [json.loads(line) for line in target.read_text().splitlines()]
    assert_close(np.float32(rows), from_python(command, folder))


@pytest.mark.parametrize("flag", [("--prompt", "query: "), ("--prompt-name", "query")])
def test_prompts_on_the_standard_streams(flag, tmp_path):
    folder = tiny_embedder(tmp_path)
    rows = run("embed", folder, *flag, stdin=LINES)
    assert_close(np.float32(rows), Embedder.from_pretrained(folder).encode(TEXTS, prompt="query: "))


def test_top_with_dashes_for_the_standard_streams(tmp_path):
    folder = tiny_reranker(tmp_path)
    best = run("rerank", folder, "cat", "--top", "2", "-i", "-", "-o", "-", stdin=LINES)
    scores = from_python("rerank", folder)
    order = np.argsort(-scores)[:2]
    assert [(row["line"], row["text"]) for row in best] == [(i + 1, TEXTS[i]) for i in order]
    assert_close(np.float32([row["score"] for row in best]), scores[order])
