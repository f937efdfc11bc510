"""Text in, embeddings out: real checkpoints against the inference engines.

The gauges that compare with peers read ours over the best peer's, and print every engine's own
figure to standard error.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

import fastattn
from benches.embedders import ENGINES, OURS, PEERS, ROOT, Engine, corpus
from benches.families.integrations import pipeline
from benches.harness import DisagreementError
from benches.memory import STATUS
from benches.peers import has_vnni, load, missing
from benches.spec import Array, Benchmark, Call, Case, Gauge, Peer, Row, Target

INT8_AGREEMENT = 0.97  # the least mean cosine between two int8 results of the same model
INSTALLED = [name for name, engine in ENGINES.items() if not missing(engine.packages)]


def mean_cosine(a: Array, b: Array) -> float:
    """Of rows that are normalised already."""
    return float(np.sum(a * b, axis=1, dtype=np.float64).mean())


def minilm(kind: str, int8: bool) -> Case:
    texts = corpus(kind)
    ours = partial(OURS.start(fastattn.get_num_threads(), int8), texts)

    def prepare(engine: Engine, threads: int) -> Call:
        embed = engine.start(threads, int8)

        def call() -> Array:
            # The tokenizer's pool can be turned off, but not resized.
            os.environ["TOKENIZERS_PARALLELISM"] = str(threads > 1).lower()
            return embed(texts)

        return call

    def by_cosine(name: str, theirs: Array) -> Array:
        """Engines quantise differently, so this stands in for the check of each element."""
        result = ours()
        if not (cosine := mean_cosine(result, theirs)) >= INT8_AGREEMENT:
            raise DisagreementError(f"{name} and fastattn have a mean cosine of {cosine:.4f}")
        return result

    peers = [
        Peer(
            name,
            partial(prepare, engine),
            engine.packages,
            partial(by_cosine, name) if int8 else np.asarray,
        )
        for name, engine in PEERS.items()
        if engine.has_int8 or not int8
    ]
    return Case(ours, peers)


def mpnet(quantize: str | None) -> Case:
    name, texts = "sentence-transformers/all-mpnet-base-v2", corpus("paragraphs")
    embedder = load("fastattn.models").Embedder

    def prepare(threads: int) -> Call:
        load("torch").set_num_threads(threads)
        # Its default batch of 32 takes three times as long, in padding and page faults.
        model = load("sentence_transformers").SentenceTransformer(name)
        return partial(model.encode, texts, batch_size=4)

    exact = partial(embedder.from_pretrained(name).encode, texts) if quantize else None
    ours = embedder.from_pretrained(name, quantize=quantize)
    return Case(partial(ours.encode, texts), [Peer("sentence-transformers", prepare)], exact=exact)


def modernbert() -> Case:
    """Rounding grows through 22 layers, so both sides give the mean over tokens."""
    text = pipeline.long_text()
    encoder = load("fastattn.models").Encoder.from_pretrained(pipeline.MODEL)
    tokenizer = load("transformers").AutoTokenizer.from_pretrained(pipeline.MODEL)
    ids = np.array(tokenizer(text, truncation=True, max_length=pipeline.TOKENS)["input_ids"])

    def prepare(_: int) -> Call:
        theirs = pipeline.encoder("sdpa")
        return lambda: theirs()[0].mean(0)

    return Case(lambda: encoder(ids, lengths=[len(ids)]).mean(0), [Peer("transformers", prepare)])


def over_best_peer(title: str, figure: Callable[[str], float], names: Iterable[str]) -> float:
    figures = {name: figure(name) for name in names}
    listed = ", ".join(f"{name} {value:.4g}" for name, value in figures.items())
    print(f"    {title}: {listed}", file=sys.stderr)
    return figures.pop("fastattn") / min(figures.values())


def int8_error(threads: int) -> float:
    texts = corpus("sentences")
    exact = OURS.start(threads, False)(texts)
    return over_best_peer(
        "1 - mean cosine with float32",
        lambda name: 1 - mean_cosine(exact, ENGINES[name].start(threads, True)(texts)),
        [name for name in INSTALLED if ENGINES[name].has_int8],
    )


@cache
def fresh_process(name: str, threads: int) -> dict[str, float]:
    """Seconds to import and load, seconds from launch to an embedding, and peak megabytes."""
    ENGINES[name].start(threads, False)  # downloads, converts and warms the page cache
    command = [sys.executable, "-m", "benches.embedders", name, str(threads)]
    launch = time.time()
    costs = json.loads(subprocess.check_output(command, cwd=ROOT).splitlines()[-1])
    return {**costs, "first": costs["first"] - launch}


def first_embedding(threads: int) -> float:
    return fresh_process("fastattn", threads)["first"]


def fresh_cost(key: str, title: str, threads: int) -> float:
    return over_best_peer(title, lambda name: fresh_process(name, threads)[key], INSTALLED)


def installed_files(package: str, seen: set[str]) -> list[Any]:
    """The files of a distribution, and of those that it requires and that are installed."""
    try:
        distribution = metadata.distribution(package)
    except metadata.PackageNotFoundError:
        return []
    if distribution.name in seen:
        return []
    seen.add(distribution.name)
    files = [file.locate() for file in distribution.files or []]
    for needed in map(load("packaging.requirements").Requirement, distribution.requires or []):
        if not needed.marker or needed.marker.evaluate({"extra": ""}):
            files += installed_files(needed.name, seen)
    return files


@cache
def installed_megabytes(name: str) -> float:
    seen: set[str] = set()
    files = [file for package in ENGINES[name].packages for file in installed_files(package, seen)]
    if name == "fastattn":
        files += Path(fastattn.__file__).parent.rglob("*")
    return sum(path.stat().st_size for path in map(Path, files) if path.is_file()) / 1e6


def installed_size(_: int) -> float:
    return over_best_peer("installed MB", installed_megabytes, INSTALLED)


def relative(name: str, about: str, read: Callable[[int], float]) -> Gauge:
    return Gauge(name, f"{about}, over the best peer's", read, "times", ceiling=1)


WORK = {  # what is embedded, and the float32 and int8 targets
    "query": ("one sentence", 1.3, 1.3),
    "sentences": ("256 sentences", 1.1, 1.3),
    "paragraphs": ("96 paragraphs", 1.6, 1.8),
}

INT8_WITHOUT_VNNI = {"query": 1.3, "sentences": 1.6}

ROWS: list[Benchmark] = []
if "fastattn" in INSTALLED:
    for kind, (work, float_target, int8_target) in WORK.items():
        about = f"all-MiniLM-L6-v2, {work}"
        int8_ratio = int8_target if has_vnni() else INT8_WITHOUT_VNNI.get(kind, int8_target)
        ROWS += [
            Row(kind, about, partial(minilm, kind, False), Target(float_target)),
            Row(f"{kind}-int8", f"{about}, int8", partial(minilm, kind, True), Target(int8_ratio)),
        ]
    if not missing(["torch", "transformers"]):
        about = f"ModernBERT-base, {pipeline.TOKENS:,} tokens"
        ROWS.append(Row("modernbert", about, modernbert, Target(1.5)))
    if "sentence-transformers" in INSTALLED:
        about = "all-mpnet-base-v2, 96 paragraphs"
        ROWS += [
            Row("mpnet", about, partial(mpnet, None), Target(1.5)),
            Row("mpnet-int16", f"{about}, int16", partial(mpnet, "int16"), Target(2.5)),
        ]
    if any(PEERS[name].has_int8 for name in INSTALLED[1:]):
        ROWS.append(relative("int8-cosine", "1 - mean cosine with float32", int8_error))
    if STATUS.exists():
        about = "from launching Python to a MiniLM embedding, the model cached"
        ROWS.append(Gauge("first-embedding", about, first_embedding, "s", ceiling=1))
    if STATUS.exists() and INSTALLED[1:]:
        load_time = partial(fresh_cost, "load", "seconds to import and load")
        peak_memory = partial(fresh_cost, "memory", "peak MB")
        ROWS += [
            relative("load-time", "importing the engine and loading MiniLM", load_time),
            relative("peak-memory", "of a process that embeds 32 paragraphs", peak_memory),
            relative("installed-size", "with required packages", installed_size),
        ]
