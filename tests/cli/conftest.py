"""Tiny checkpoints, and the command run in this process."""

import io
import json
import sys

import pytest

from fastattn._cli import main, reading

from checkpoints import tiny_embedder, tiny_reranker
from cli_cases import PLAIN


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
    monkeypatch.setattr(reading, "_BATCH_TEXTS", 4)

    def run(*arguments, stdin=None):
        data = PLAIN.encode() if stdin is None else stdin
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        status = main(arguments)
        out, err = capsys.readouterr()
        return status, [json.loads(line) for line in out.splitlines()], err

    return run
