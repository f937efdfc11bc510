"""Search Python's help topics: embed them, find the nearest paragraphs, and rerank those.

    python examples/retrieve.py "How do I re-raise an exception?"

`search` runs unchanged on sentence-transformers' SentenceTransformer and CrossEncoder.
"""

import sys
from collections.abc import Iterator
from pydoc_data.topics import topics

import numpy as np

from fastattn.models import Embedder, Reranker

EMBEDDER, RERANKER = "all-MiniLM-L6-v2", "ms-marco-MiniLM-L6-v2"


def paragraphs() -> list[str]:
    blocks = (block.split() for topic in topics.values() for block in topic.split("\n\n"))
    return sorted({" ".join(words) for words in blocks if len(words) > 20 and words[0].isalpha()})


def search(
    embedder: Embedder, reranker: Reranker, corpus: list[str], queries: list[str]
) -> Iterator[list[tuple[float, str]]]:
    """For each query, the best three paragraphs and their scores."""
    embedder.max_seq_length = 128
    index = embedder.encode_document(corpus, batch_size=64, normalize_embeddings=True)
    similarities = np.asarray(embedder.similarity(embedder.encode_query(queries), index))
    for query, row in zip(queries, similarities, strict=True):
        nearest = [corpus[i] for i in np.argsort(-row)[:20]]
        hits = reranker.rank(query, nearest, top_k=3, return_documents=True)
        yield [(hit["score"], hit["text"]) for hit in hits]


def main() -> None:
    queries = sys.argv[1:] or ["How do I re-raise an exception?"]
    embedder, reranker = Embedder(EMBEDDER), Reranker(RERANKER)
    for query, hits in zip(queries, search(embedder, reranker, paragraphs(), queries), strict=True):
        print(query, *(f"{score:6.2f}  {text[:90]}" for score, text in hits), sep="\n")


if __name__ == "__main__":
    main()
