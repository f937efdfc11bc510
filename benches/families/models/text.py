"""Classifying texts, and searching an index of embeddings."""

import tracemalloc
from functools import partial
from typing import Any

import numpy as np

from benches.embedders import MODEL, OURS, corpus
from benches.peers import load, missing
from benches.spec import Array, Benchmark, Call, Case, Gauge, Peer, Row, Target, gaussian

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MEASURES = ("cosine", "dot", "euclidean", "manhattan")
INDEX = (200_000, 384)


def classify() -> Case:
    texts, model = corpus("sentences")[:64], load("fastattn.models").Classifier(SENTIMENT)

    def prepare(batch_size: int, threads: int) -> Call:
        load("torch").set_num_threads(threads)
        pipeline = load("transformers").pipeline("text-classification", SENTIMENT, device="cpu")
        return partial(pipeline, texts, top_k=None, batch_size=batch_size)

    def by_label(results: Any) -> Array:
        scores = ({hit["label"]: hit["score"] for hit in hits} for hits in results)
        return np.array([[row[label] for label in model.labels] for row in scores])

    peers = [
        Peer(f"pipeline, batches of {size}", partial(prepare, size), unpack=by_label)
        for size in (1, 8)
    ]
    return Case(partial(model.predict, texts), peers)


def search(measure: str, dtype: str) -> Case:
    query, index = (x.astype(dtype, copy=False) for x in gaussian((1, INDEX[1]), INDEX))
    model = load("fastattn.models").Embedder(MODEL, similarity_fn_name=measure)
    product = Peer("plain product", lambda _: lambda: query @ index.T, unpack=None)
    return Case(partial(model.similarity, query, index), [product])


def search_megabytes(_: int) -> float:
    peaks = []
    for dtype in "float32", "float16":
        query, index = np.ones(INDEX[1], dtype), np.ones(INDEX, dtype)
        for measure in MEASURES:
            model = load("fastattn.models").Embedder(MODEL, similarity_fn_name=measure)
            tracemalloc.start()
            model.similarity(query, index)
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
    return max(peaks) / 1e6


ROWS: list[Benchmark] = []
if not missing(OURS.packages):
    about = "one query against 200,000 x 384"
    ROWS += [
        Row(f"similarity-{x}", about, partial(search, x, "float32"), Target(0.5)) for x in MEASURES
    ]
    ROWS += [
        Row("similarity-float16", about, partial(search, "cosine", "float16"), Target(0.5)),
        Gauge("similarity-memory", f"{about}, the most of any measure", search_megabytes, "MB", 30),
    ]
    if not missing(["torch", "transformers"]):
        ROWS.append(Row("classify", "DistilBERT for SST-2, 64 sentences", classify, Target(2)))
