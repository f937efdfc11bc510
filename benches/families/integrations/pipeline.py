"""fastattn inside a PyTorch program: a whole model, and the two libraries taking turns."""

from functools import partial
from typing import Any

import numpy as np

import fastattn
from benches.peers import load, missing
from benches.spec import Benchmark, Call, Case, Gauge, Peer, Row, Target, gaussian
from benches.timing import Runner, race

MODEL, TOKENS = "answerdotai/ModernBERT-base", 2048
TURNS, SECONDS = 10, 3.0  # calls in a timed run, and the length of the race


def long_text() -> str:
    """The start of Python's own help topics: more than enough for `TOKENS` tokens."""
    return " ".join(load("pydoc_data.topics").topics.values())[: 20 * TOKENS]


def encoder(implementation: str) -> Call:
    """The model's last hidden states, on the long text."""
    torch, transformers = load("torch"), load("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    inputs = tokenizer(long_text(), truncation=True, max_length=TOKENS, return_tensors="pt")
    model = transformers.AutoModel.from_pretrained(
        MODEL, attn_implementation=implementation, dtype=torch.float32
    )

    def call() -> Any:
        with torch.inference_mode():
            return model(**inputs).last_hidden_state.numpy()

    return call


def modernbert() -> Case:
    load("fastattn.integrations.transformers").register()
    ours, theirs = encoder("fastattn"), encoder("sdpa")

    # Rounding grows through 22 layers, so compare the mean over tokens, as an embedding would.
    def pooled(call: Call) -> Call:
        return lambda: call().mean(1)

    return Case(pooled(ours), [Peer("transformers sdpa", lambda _: pooled(theirs))])


def small_model(name: str, batch: int, tokens: int) -> Case:
    """One forward pass on random tokens and, for Whisper, 30 seconds of noise."""
    torch, transformers = load("torch"), load("transformers")
    load("fastattn.integrations.transformers").register()
    ids = torch.from_numpy(np.random.default_rng(0).integers(1000, 2000, (batch, tokens)))
    inputs = {"input_ids": ids}
    if "whisper" in name:
        audio = torch.from_numpy(gaussian((batch, 80, 3000))[0]) / 4
        inputs = {"input_features": audio, "decoder_input_ids": ids}

    def prepare(implementation: str, _: int = 0) -> Call:
        model = transformers.AutoModel.from_pretrained(
            name, attn_implementation=implementation, dtype=torch.float32
        )

        def call() -> Any:
            with torch.inference_mode():
                return model(**inputs).last_hidden_state.numpy()

        return call

    peer = Peer("transformers sdpa", partial(prepare, "sdpa"))
    return Case(prepare("fastattn"), [peer], exact=prepare("eager"))


def taking_turns(threads: int) -> float:
    """Above 1, one library's idle workers are spinning on cores that the other needs."""
    torch = load("torch")
    q, k, v = gaussian(*[(8, 12, 128, 32)] * 3)
    x, weight = map(torch.from_numpy, gaussian((1024, 384), (384, 384)))
    attend = partial(fastattn.attention, q, k, v, out=np.empty_like(q))
    multiply = partial(torch.mm, x, weight, out=torch.empty_like(x))

    def repeat(*calls: Call) -> None:
        for call in calls * TURNS:
            call()

    programs: list[list[Call]] = [[multiply, attend], [multiply], [attend]]
    together, *alone = runners = [Runner(partial(repeat, *calls), threads) for calls in programs]
    race(runners, SECONDS)
    return together.best / sum(runner.best for runner in alone)


SMALL_MODELS = {  # with the batch and its tokens
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", 8, 256),
    "smollm": ("HuggingFaceTB/SmolLM2-135M-Instruct", 1, 256),
    "whisper": ("openai/whisper-tiny", 1, 32),
}

ROWS: list[Benchmark] = []
if not missing(["torch", "transformers"]):
    about = f"ModernBERT-base in transformers, {TOKENS:,} tokens"
    ROWS.append(Row("transformers-modernbert", about, modernbert, Target(1.0)))
    ROWS += [
        Row(
            f"transformers-{key}",
            "{}, {} x {} tokens".format(*x),
            partial(small_model, *x),
            Target(1.0),
        )
        for key, x in SMALL_MODELS.items()
    ]
if not missing(["torch"]):
    about = "a PyTorch product and our attention alternating, over the sum of each alone"
    ROWS.append(Gauge("taking-turns", about, taking_turns, "times", ceiling=1.1))
