"""`accelerate` on real checkpoints, against PyTorch's own ways to speed up a model.

Errors are of the last hidden state, against the float32 model.
"""

import sys
import time
import warnings
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from benches.embedders import corpus
from benches.peers import has_vnni, load, missing, use_threads
from benches.spec import Benchmark, Call, Case, Gauge, Peer, Row, Target

NER, SENTIMENT = "dslim/bert-base-NER", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MODELS = {
    "ner": (NER, "BERT-base, 4 x 128 padded tokens"),
    "sentence": (SENTIMENT, "DistilBERT, one sentence of 16 tokens"),
    "vit": ("google/vit-base-patch16-224", "ViT-base, one image"),
    "whisper": ("openai/whisper-tiny", "Whisper-tiny's encoder, 30 seconds"),
    "prompt": ("HuggingFaceTB/SmolLM2-135M-Instruct", "SmolLM2-135M, a prompt of 128 tokens"),
}
TASKS = {"ner": "AutoModelForTokenClassification", "sentence": "AutoModelForSequenceClassification"}
SENTENCES = {"ner": 128, "sentence": 256}  # whose labels are compared, cut to 48 tokens
Prepare = Callable[[Any], Any]  # from a model to its faster form


@lru_cache(maxsize=1)
def workload(kind: str) -> tuple[Any, dict[str, Any]]:
    """A model whose first output is its last hidden state, and its inputs."""
    torch, transformers, name = load("torch"), load("transformers"), MODELS[kind][0]
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).eval()
    if kind == "vit":  # smooth, as a photograph is
        image = torch.nn.functional.interpolate(torch.rand(1, 3, 20, 20), 224, mode="bicubic")
        return model, {"pixel_values": 2 * image - 1}
    if kind == "whisper":  # a tone that rises and falls, over noise
        seconds = np.arange(30 * 16000) / 16000
        sound = (
            np.sin(2000 * seconds + 300 * np.sin(3 * seconds)) + torch.rand(len(seconds)).numpy()
        )
        extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
        return model.encoder, dict(extractor(sound / 4, sampling_rate=16000, return_tensors="pt"))
    tokenizer, texts = transformers.AutoTokenizer.from_pretrained(name), corpus("paragraphs")
    texts = [" ".join(texts), *texts[:3]] if kind == "ner" else [" ".join(texts)]
    cut = {"truncation": True, "max_length": 16 if kind == "sentence" else 128}
    return model, dict(tokenizer(texts, padding=True, return_tensors="pt", **cut))


def ours(quantize: str | None) -> Prepare:
    return lambda model: load("fastattn.integrations.torch").accelerate(model, quantize)


def quantize_dynamic(model: Any) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it is deprecated
        return load("torch.ao.quantization").quantize_dynamic(model, {load("torch").nn.Linear})


def runner(kind: str, prepare: Prepare) -> Call:
    model, inputs = workload(kind)
    model = prepare(model)

    def call() -> Any:
        with load("torch").no_grad():
            return model(**inputs)[0].numpy()

    return call


def eager(model: Any) -> Any:
    return model


def prepared(kind: str, rival: Prepare, threads: int) -> Call:
    use_threads(threads)
    return runner(kind, rival)


def race(kind: str, quantize: str | None, rival: Prepare) -> Case:
    peer = Peer(rival.__name__, partial(prepared, kind, rival))
    return Case(runner(kind, ours(quantize)), [peer], exact=runner(kind, eager))


def preparation(quantize: str | None, threads: int) -> float:
    use_threads(threads)
    model, times = workload("ner")[0], []
    for _ in range(2):
        start = time.perf_counter()
        ours(quantize)(model)
        times.append(time.perf_counter() - start)
    return min(times)


@cache
def changed_predictions(kind: str) -> dict[str, float]:
    """The percentage of labels, of tokens or of sentences, that differ from float32's."""
    torch, transformers, name = load("torch"), load("transformers"), MODELS[kind][0]
    transformers.logging.set_verbosity_error()
    model = getattr(transformers, TASKS[kind]).from_pretrained(name).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = sorted(corpus("sentences")[: SENTENCES[kind]], key=len)
    batches = [
        tokenizer(
            texts[i : i + 16], padding=True, truncation=True, max_length=48, return_tensors="pt"
        )
        for i in range(0, len(texts), 16)
    ]

    def labels(model: Any) -> Any:
        with torch.no_grad():
            found = [(model(**x).logits.argmax(-1), x.attention_mask.bool()) for x in batches]
        return torch.cat([y[is_token] if y.ndim == 2 else y for y, is_token in found])

    exact = labels(model)
    forms = {"int16": ours("int16"), "int8": ours("int8"), "quantize_dynamic": quantize_dynamic}
    changed = {x: 100 * (labels(forms[x](model)) != exact).float().mean().item() for x in forms}
    listed = ", ".join(f"{form} {100 - share:.2f}%" for form, share in changed.items())
    print(f"    of {len(exact)} predictions, equal to float32's: {listed}", file=sys.stderr)
    return changed


def excess_changes(kind: str, threads: int) -> float:
    use_threads(threads)
    changed = changed_predictions(kind)
    return changed["int8"] - changed["quantize_dynamic"]


def rows() -> list[Benchmark]:
    int16, int8 = (Target(1.7), Target(1.25)) if has_vnni() else (Target(1.4), Target(1.3))
    found: list[Benchmark] = []
    for kind, (_, about) in MODELS.items():
        name, case = f"accelerate-{kind}", partial(race, kind)
        found += [
            Row(name, about, partial(case, None, eager), Target(1)),
            Row(f"{name}-int16", f"{about}, int16", partial(case, "int16", eager), int16),
            Row(f"{name}-int8", f"{about}, int8", partial(case, "int8", quantize_dynamic), int8),
        ]
    for quantize in None, "int16", "int8":
        name, read = f"accelerate-time-{quantize or 'float32'}", partial(preparation, quantize)
        found.append(Gauge(name, "to accelerate BERT-base", read, "s", ceiling=1))
    for kind in TASKS:
        about = "predictions that int8 changes, less those that quantize_dynamic changes"
        read = partial(excess_changes, kind)
        found.append(Gauge(f"accelerate-labels-{kind}", about, read, "%", ceiling=0))
    return found


ROWS = [] if missing(["torch", "transformers"]) else rows()
