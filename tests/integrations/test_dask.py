"""The Dask example gives the bits of one process."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from fastattn.models import Embedder

from checkpoints import tiny_embedder

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/dask_embed.py"


def test_a_cluster_gives_the_bits_of_one_process(tmp_path):
    (model := tmp_path / "model").mkdir()
    tiny_embedder(model)
    texts = ["the cat sat " * (n % 7) + "café\u2028" * (n % 3) for n in range(60)]
    partitions = [texts[:1], texts[1:25], [], texts[25:]]
    files = [tmp_path / f"part-{n}.txt" for n in range(len(partitions))]
    for file, partition in zip(files, partitions, strict=True):
        file.write_text("".join(f"{text}\n" for text in partition), encoding="utf-8")

    printed = subprocess.check_output(
        [sys.executable, EXAMPLE, model, *files, "--output", tmp_path / "out", "--workers", "2"],
        env={**os.environ, "OMP_NUM_THREADS": "4", "PYTHONPATH": str(ROOT)},
        text=True,
        timeout=120,
    )

    assert printed == "60 texts in 4 files; threads per worker: 2\n"
    parts = [np.load(tmp_path / "out" / f"{file.stem}.npy") for file in files]
    expected = Embedder.from_pretrained(model).encode(texts)
    np.testing.assert_array_equal(np.concatenate(parts), expected, strict=True)


@pytest.mark.parametrize(("name", "message"), [("a.txt", "a.npy exists"), ("a.csv", "not a .txt")])
def test_records_and_existing_files_are_refused(tmp_path, name, message):
    (tmp_path / "a.npy").write_text("mine")
    result = subprocess.run(
        [sys.executable, EXAMPLE, tmp_path / "absent", tmp_path / name, "--output", tmp_path],
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    assert message in result.stderr
    assert (result.returncode, (tmp_path / "a.npy").read_text()) == (2, "mine")
