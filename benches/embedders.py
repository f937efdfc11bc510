"""all-MiniLM-L6-v2 in each engine, as a function from texts to normalised embeddings.

`python -m benches.embedders ENGINE THREADS` prints what one engine costs a fresh process.
"""

import json
import re
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

import fastattn
from benches.memory import resident_bytes
from benches.peers import load
from benches.spec import Array

MODEL, ONNX_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
BATCH, MAX_LENGTH = 32, 256
ROOT = Path(__file__).parents[1]

Embed = Callable[[list[str]], Array]
Forward = Callable[[dict[str, Array]], Array]  # a padded batch's inputs to its hidden states


@cache
def corpus(kind: str) -> list[str]:
    """A fixed sample of the prose in Python's own help topics."""
    blocks = "\n\n".join(load("pydoc_data.topics").topics.values()).split("\n\n")
    prose = (" ".join(block.split()) for block in blocks if block[:1].isalpha())
    paragraphs = list(dict.fromkeys(text for text in prose if text.endswith(".")))
    if kind == "paragraphs":
        texts, count = [text for text in paragraphs if len(text) > 60], 96
    else:
        sentences = re.split(r"(?<=\.) (?=[A-Z])", " ".join(paragraphs))
        texts, count = [text for text in sentences if len(text) > 20], 256
    if kind == "query":
        return [next(text for text in texts if len(text.split()) == 10)]
    return [texts[i] for i in np.random.default_rng(0).permutation(len(texts))[:count]]


def fetch(repository: str, file: str) -> str:
    """From the cache if it is there, so that load times hold no network request."""
    hub = load("huggingface_hub")
    path = hub.try_to_load_from_cache(repository, file)
    return path if isinstance(path, str) else str(hub.hf_hub_download(repository, file))


def in_sorted_batches(forward: Forward) -> Embed:
    """Tokenise, sort by token count, pad each batch to its longest, pool and normalise."""
    tokenizer = load("tokenizers").Tokenizer.from_file(fetch(MODEL, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(MAX_LENGTH)

    def embed(texts: list[str]) -> Array:
        tokens = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
        lengths = np.array([len(ids) for ids in tokens])
        order = np.argsort(-lengths, kind="stable")
        sums = []
        for start in range(0, len(texts), BATCH):
            batch = order[start : start + BATCH]
            valid = np.arange(lengths[batch[0]]) < lengths[batch, None]
            ids = np.zeros(valid.shape, np.int64)
            ids[valid] = np.concatenate([tokens[i] for i in batch])
            mask, types = valid.astype(np.int64), np.zeros_like(ids)
            hidden = forward({"input_ids": ids, "attention_mask": mask, "token_type_ids": types})
            sums.append(np.einsum("bt,bth->bh", valid.astype(np.float32), hidden))
        pooled = np.concatenate(sums)[np.argsort(order)]
        return np.asarray(pooled / np.linalg.norm(pooled, axis=1, keepdims=True))

    return embed


def onnx_file(int8: bool) -> str:
    return fetch(ONNX_MODEL, "onnx/model_quantized.onnx" if int8 else "onnx/model.onnx")


def ours(threads: int, int8: bool) -> Embed:
    fastattn.set_num_threads(threads)
    quantize = "int8" if int8 else None
    embed: Embed = load("fastattn.models").Embedder.from_pretrained(MODEL, quantize=quantize).encode
    return embed


def sentence_transformers(threads: int, _int8: bool) -> Embed:
    load("torch").set_num_threads(threads)
    model = load("sentence_transformers").SentenceTransformer(MODEL, device="cpu")
    return lambda texts: model.encode(texts, batch_size=BATCH, show_progress_bar=False)


def onnx_runtime(threads: int, int8: bool) -> Embed:
    ort = load("onnxruntime")
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    session = ort.InferenceSession(onnx_file(int8), options, providers=["CPUExecutionProvider"])
    return in_sorted_batches(lambda inputs: session.run(None, inputs)[0])


def openvino(threads: int, int8: bool, as_it_comes: bool = False) -> Embed:
    config = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    if not int8 and not as_it_comes:  # left alone, it computes in bfloat16 where the CPU can
        config["INFERENCE_PRECISION_HINT"] = "f32"
    model = load("openvino").Core().compile_model(onnx_file(int8), "CPU", config)
    request = model.create_infer_request()
    return in_sorted_batches(
        lambda inputs: request.infer(inputs, share_inputs=True, share_outputs=True)[0]
    )


def ctranslate2(threads: int, int8: bool) -> Embed:
    folder = ROOT / "build/benches/all-MiniLM-L6-v2-ctranslate2"
    if not folder.exists():
        partial = folder.with_suffix(".tmp")
        converter = load("ctranslate2.converters").TransformersConverter(MODEL)
        converter.convert(str(partial), force=True)
        partial.rename(folder)
    encoder = load("ctranslate2").Encoder(
        str(folder), compute_type="int8" if int8 else "float32", intra_threads=threads
    )

    def forward(inputs: dict[str, Array]) -> Array:
        rows = zip(inputs["input_ids"], inputs["attention_mask"].sum(1), strict=True)
        output = encoder.forward_batch([ids[:length].tolist() for ids, length in rows])
        return np.asarray(output.last_hidden_state)

    return in_sorted_batches(forward)


@dataclass(frozen=True)
class Engine:
    """`start(threads, int8)` loads the model. `packages` are what a user would install."""

    start: Callable[[int, bool], Embed]
    packages: tuple[str, ...]
    has_int8: bool = True


TEXT = ("tokenizers", "huggingface_hub")
OURS = Engine(ours, ("numpy", "threadpoolctl", "safetensors", "tqdm", *TEXT))
PEERS = {
    "sentence-transformers": Engine(sentence_transformers, ("sentence_transformers",), False),
    "ONNX Runtime": Engine(onnx_runtime, ("onnxruntime", *TEXT)),
    "OpenVINO": Engine(openvino, ("openvino", *TEXT)),
    "CTranslate2": Engine(ctranslate2, ("ctranslate2", *TEXT)),
}
ENGINES = {"fastattn": OURS, **PEERS}


def main(name: str, threads: str) -> None:
    if name == "CTranslate2":  # it imports these if it can, but needs them only to convert
        sys.modules.update(dict.fromkeys(["torch", "transformers"]))  # type: ignore[arg-type]
    start = time.perf_counter()
    embed = ENGINES[name].start(int(threads), False)
    costs = {"load": time.perf_counter() - start}
    embed(["How long does the first embedding take?"])
    costs["first"] = time.time()
    embed(corpus("paragraphs")[:BATCH])
    costs["memory"] = resident_bytes("VmHWM") / 1e6
    print(json.dumps(costs))


if __name__ == "__main__":
    main(*sys.argv[1:])
