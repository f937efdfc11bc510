"""Embed a corpus that is split into UTF-8 .txt files, on a Dask cluster.

Each line is a text. Each file becomes a .npy file of the same name, with the bits that one process
would give. No existing file is replaced.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from distributed import Client, LocalCluster, WorkerPlugin, get_worker

import fastattn
from fastattn.models import Embedder


class Model(WorkerPlugin):  # type: ignore[misc]
    """Loads the model once on each worker, those that join or restart later included."""

    name = "embedder"

    def __init__(self, checkpoint: str, threads: int) -> None:
        self.checkpoint, self.threads = checkpoint, threads

    def setup(self, worker: Any) -> None:
        fastattn.set_num_threads(self.threads)
        self.embedder = Embedder.from_pretrained(self.checkpoint)


def embed_file(source: Path, target: Path) -> int:
    with source.open(encoding="utf-8-sig", newline="\n") as file:
        texts = [line.rstrip("\r\n") for line in file]
    if any("\r" in text or "\0" in text for text in texts):
        raise ValueError(f"{source} holds a lone CR or a NUL; save it as UTF-8 with LF or CRLF")
    vectors = get_worker().plugins[Model.name].embedder.encode(texts)
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:  # so that it appears whole
        np.save(partial := Path(folder, target.name), vectors)
        target.touch(exist_ok=False)  # fails if a file has appeared since the start
        partial.replace(target)
    return len(texts)


def local_cluster(workers: int) -> Any:
    """One task at a time on each worker, since fastattn brings its own threads."""
    return LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",  # Dask serves its health checks here regardless
        scheduler_kwargs={"dashboard": False},
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hugging Face name, or a folder")
    parser.add_argument("files", nargs="+", type=Path, help="the corpus, one partition a file")
    parser.add_argument("--output", type=Path, required=True, help="a folder for the .npy files")
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    targets = [args.output / f"{file.stem}.npy" for file in args.files]
    if len(set(targets)) < len(targets):
        parser.error("two files have the same name, so one's embeddings would replace the other's")
    for file, target in zip(args.files, targets, strict=True):
        if file.suffix.lower() != ".txt":
            parser.error(f"{file} is not a .txt file; `fastattn embed` reads records")
        if target.exists():
            parser.error(f"{target} exists; delete it, or choose another --output")
    if args.workers < 1:
        parser.error("--workers starts at 1")
    args.output.mkdir(parents=True, exist_ok=True)

    threads = max(1, fastattn.get_num_threads() // args.workers)
    with local_cluster(args.workers) as cluster, Client(cluster) as client:
        client.register_plugin(Model(args.model, threads))
        counts = client.gather(client.map(embed_file, args.files, targets))
    print(f"{sum(counts)} texts in {len(counts)} files; threads per worker: {threads}")


if __name__ == "__main__":
    main()
