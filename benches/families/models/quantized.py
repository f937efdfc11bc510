"""Text models in integer arithmetic, with the error of each against float32."""

from functools import partial

from benches import embedders
from benches.families.fused.integers import WIDTHS, Width
from benches.families.integrations import pipeline
from benches.families.models import embedding
from benches.peers import load, missing
from benches.spec import Benchmark, Call, Case, Peer, Row, Target


def minilm(kind: str) -> Case:
    plain, texts = embedding.minilm(kind, int8=False), embedders.corpus(kind)
    model = load("fastattn.models").Embedder.from_pretrained(embedders.MODEL, quantize="int16")

    def as_it_comes(threads: int) -> Call:
        return partial(embedders.openvino(threads, int8=False, as_it_comes=True), texts)

    default = Peer("OpenVINO default", as_it_comes, embedders.PEERS["OpenVINO"].packages)
    peers = [*plain.peers, default]
    return Case(partial(model.encode, texts), peers, exact=plain.ours, plain=plain.ours)


def modernbert(quantize: Width) -> Case:
    text, embedder = pipeline.long_text(), load("fastattn.models").Embedder
    plain, rounded = (
        partial(
            embedder.from_pretrained(
                pipeline.MODEL, max_length=pipeline.TOKENS, quantize=width
            ).encode,
            [text],
        )
        for width in (None, quantize)
    )
    return Case(rounded, exact=plain, plain=plain)


ROWS: list[Benchmark] = []
if not missing(embedders.OURS.packages):
    ROWS += [
        Row(
            f"{kind}-int16",
            f"all-MiniLM-L6-v2, {embedding.WORK[kind][0]}, int16",
            partial(minilm, kind),
            Target(ratio),
        )
        for kind, ratio in {"query": 1.25, "sentences": 1.25, "paragraphs": 1.6}.items()
    ]
    ROWS += [
        Row(
            f"modernbert-{width}",
            f"ModernBERT-base, {pipeline.TOKENS:,} tokens, {width}",
            partial(modernbert, width),
            Target(gain=gain),
        )
        for width, gain in zip(WIDTHS, (1.5, 2.5), strict=True)
    ]
