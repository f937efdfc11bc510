"""Print the table of integer accuracy in docs/models.md: `python -m benches.accuracy`."""

import numpy as np

from benches.embedders import MODEL, corpus, fetch
from benches.peers import load
from benches.spec import Array

CHECKPOINTS = (
    MODEL,
    "intfloat/e5-small-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "distilbert/distilbert-base-uncased",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "answerdotai/ModernBERT-base",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
)
# Scripts that most of the checkpoints saw little of, and spell letter by letter.
FOREIGN = (
    "Кошки спят пятнадцать часов в сутки, а собаки лают.",  # noqa: RUF001
    "я не знаю что сказать " * 9,
    "Größe, naïve café, 你好世界, مرحبا",
)


def embeddings(name: str, quantize: str | None) -> Array:
    models = load("fastattn.models")
    texts = [*corpus("sentences")[:48], " ".join(corpus("paragraphs")[:8]), *FOREIGN]
    if "Instruct" not in name:
        rows = models.Embedder(name, quantize=quantize).encode(texts)
    else:  # Embedder refuses a chat template, so take each text's last token here
        tokenizer = load("tokenizers").Tokenizer.from_file(fetch(name, "tokenizer.json"))
        encoder, sequences = models.Encoder(name, quantize=quantize), map(tokenizer.encode, texts)
        rows = [encoder(tokens.ids, lengths=[len(tokens)])[-1] for tokens in sequences]
    rows = np.asarray(rows, np.float64)
    return np.asarray(rows / np.linalg.norm(rows, axis=1, keepdims=True))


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
