"""The manual's pages with examples that need PyTorch, transformers or the hub."""

import gzip
import json
import os
import sys

import numpy as np
import pytest

from commands import run
from manual import HEAVY_PAGES, ROOT, each_page, examples_in, run_examples


@each_page(HEAVY_PAGES, examples_in)
@pytest.mark.usefixtures("set_threads")
def test_examples_run(examples, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(examples)


def test_the_shell_examples_of_the_command(tmp_path):
    texts = ["Cats sleep a lot.", "Use sorted() to sort a list."]
    (tmp_path / "corpus").mkdir()
    for name in "corpus.txt", "corpus/part.txt":
        (tmp_path / name).write_text("\n".join(texts))
    records = "\n".join(json.dumps({"body": text}) for text in texts)
    (tmp_path / "corpus.jsonl.gz").write_bytes(gzip.compress(records.encode()))
    beir = ({"_id": f"d{n}", "title": "A title", "text": text} for n, text in enumerate(texts))
    (tmp_path / "beir.jsonl").write_text("\n".join(map(json.dumps, beir)))
    (tmp_path / "examples").symlink_to(ROOT / "examples")

    commands = 'python() { "$0" "$@"; }; fastattn() { python -m fastattn "$@"; }\n'
    script = commands + "".join(x.code for x in examples_in(ROOT / "docs/command.md", "sh"))
    printed = run("bash", "-ec", script, sys.executable, cwd=tmp_path, PYTHONPATH=os.fspath(ROOT))
    assert json.loads(printed.splitlines()[1])["text"] == texts[1]
    assert json.loads(printed.splitlines()[3])["scores"].keys() == {"NEGATIVE", "POSITIVE"}
    rows = map(json.loads, (tmp_path / "beir.out.jsonl").read_text().splitlines())
    assert [(row["id"], len(row["embedding"])) for row in rows] == [("d0", 384), ("d1", 384)]
    assert np.array_equal(np.load(tmp_path / "corpus.npy"), np.load(tmp_path / "vectors/part.npy"))
