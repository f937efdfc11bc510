"""Print the table of integer accuracy in docs/models.md: `python -m benches.accuracy`."""

import numpy as np

from benches.embedders import MODEL, corpus
from benches.peers import load
from benches.spec import Array

CHECKPOINTS = (
    MODEL,
    "intfloat/e5-small-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "distilbert/distilbert-base-uncased",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "answerdotai/ModernBERT-base",
)


def embeddings(name: str, quantize: str | None) -> Array:
    model = load("fastattn.models").Embedder.from_pretrained(name, quantize=quantize)
    texts = [*corpus("sentences")[:48], " ".join(corpus("paragraphs")[:8])]
    return np.asarray(model.encode(texts, normalize=True), np.float64)


def main() -> None:
    print("| Checkpoint | int16, mean | least | int8, mean | least |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for name in CHECKPOINTS:
        exact, cells = embeddings(name, None), [name.partition("/")[2]]
        for quantize, digits in ("int16", 6), ("int8", 4):
            cosines = (embeddings(name, quantize) * exact).sum(axis=1)
            cells += [f"{cosine:.{digits}f}" for cosine in (cosines.mean(), cosines.min())]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
