"""Continuous batching of a Llama-style chat model, from fastattn's public parts.

    pip install 'fastattn[models]' ml_dtypes
    python examples/generate.py --quantize int8 "What is the capital of France?" "Name a bird."

A request arrives every few steps, and its prompt joins the batch beside the others' next tokens.
All of them share the cached pages of the system prompt.
"""

import argparse
import json
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal

import ml_dtypes  # noqa: F401, so that safetensors can read bfloat16
import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import fastattn
from fastattn import nn

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = (
    "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face"
    "<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)
Array = NDArray[Any]
Quantize = Literal["int16", "int8"] | None


def linear(weight: Array, quantize: Quantize, activation: str | None = None) -> nn.Linear:
    outputs = len(weight) // 2 if activation else len(weight)  # a gate has two rows for each
    layer = nn.Linear(
        weight.shape[1], outputs, bias=False, activation=activation, quantize=quantize
    )
    layer.load_state_dict({"weight": weight})
    return layer


def norm(weight: Array, config: Mapping[str, Any]) -> nn.RMSNorm:
    layer = nn.RMSNorm(len(weight), eps=config["rms_norm_eps"])
    layer.load_state_dict({"weight": weight}, source="torch")
    return layer


class Layer:
    def __init__(
        self,
        weights: Mapping[str, Array],
        prefix: str,
        config: Mapping[str, Any],
        quantize: Quantize,
        cache: str,
    ) -> None:
        def joined(*names: str) -> Array:
            return np.concatenate([weights[f"{prefix}{name}.weight"] for name in names])

        self.heads, self.kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        self.dim, self.theta = config["hidden_size"] // self.heads, config["rope_theta"]
        self.attention_norm = norm(joined("input_layernorm"), config)
        self.qkv = linear(joined(*(f"self_attn.{x}_proj" for x in "qkv")), quantize)
        self.output = linear(joined("self_attn.o_proj"), quantize)
        self.mlp_norm = norm(joined("post_attention_layernorm"), config)
        self.up = linear(joined("mlp.gate_proj", "mlp.up_proj"), quantize, "swiglu")
        self.down = linear(joined("mlp.down_proj"), quantize)
        self.cache = fastattn.PagedKVCache(self.kv_heads, self.dim, dtype=cache)

    def __call__(self, x: Array, ids: list[Hashable], lengths: Array, positions: Array) -> Array:
        qkv = self.qkv(self.attention_norm(x)).reshape(len(x), -1, self.dim)
        qk = fastattn.rope(qkv[:, : -self.kv_heads], positions, theta=self.theta)
        self.cache.append(ids, qk[:, self.heads :], qkv[:, -self.kv_heads :], lengths=lengths)
        mixed = self.cache.attend(ids, qk[:, : self.heads], lengths=lengths)
        x = self.output(mixed.reshape(len(x), -1), residual=x)
        return self.down(self.up(self.mlp_norm(x)), residual=x)


class Model:
    def __init__(self, quantize: Quantize = None, cache: str = "float32") -> None:
        config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_bytes())
        weights = load_file(hf_hub_download(MODEL, "model.safetensors"))
        self.tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
        self.end_token = config["eos_token_id"]
        self.embeddings = weights["model.embed_tokens.weight"]
        self.layers = [
            Layer(weights, f"model.layers.{i}.", config, quantize, cache)
            for i in range(config["num_hidden_layers"])
        ]
        self.norm = norm(weights["model.norm.weight"], config)
        self.head = linear(self.embeddings, quantize)
        self.lengths: dict[Hashable, int] = {}

    def advance(self, batch: Mapping[Hashable, Sequence[int]]) -> Array:
        """Give each sequence its next tokens, and return the hidden states of all of them."""
        ids, lengths = list(batch), np.array([len(tokens) for tokens in batch.values()])
        starts = [self.lengths.get(name, 0) for name in ids]
        positions = np.concatenate(
            [start + np.arange(n) for start, n in zip(starts, lengths, strict=True)]
        )
        x = self.embeddings[np.concatenate(list(batch.values()))].astype(np.float32)
        for layer in self.layers:
            x = layer(x, ids, lengths, positions)
        self.lengths.update(zip(ids, starts + lengths, strict=True))
        return self.norm(x)

    def fork(self, source: Hashable, name: Hashable) -> None:
        for layer in self.layers:
            layer.cache.fork(source, name)
        self.lengths[name] = self.lengths[source]

    def free(self, name: Hashable) -> None:
        for layer in self.layers:
            layer.cache.free(name)
        del self.lengths[name]


def generate(
    model: Model, prompts: Sequence[list[int]], most_tokens: int, every: int = 3
) -> Iterator[tuple[int, list[int]]]:
    """Decode greedily, and give each prompt's number and answer as it ends."""
    for name in list(model.lengths):  # left by a call that was not run to its end
        model.free(name)
    columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
    shared = len(list(takewhile(lambda tokens: len(set(tokens)) == 1, columns)))
    if shared:
        model.advance({"prefix": prompts[0][:shared]})
    batch: dict[Any, list[int]] = {}
    answers: list[list[int]] = []
    step = 0
    while batch or len(answers) < len(prompts):
        while len(answers) < len(prompts) and (step >= every * len(answers) or not batch):
            if shared:
                model.fork("prefix", len(answers))
            batch[len(answers)] = prompts[len(answers)][shared:]
            answers.append([])
        last_rows = np.cumsum([len(tokens) for tokens in batch.values()]) - 1
        tokens = model.head(model.advance(batch)[last_rows]).argmax(-1).tolist()
        for number, token in zip(list(batch), tokens, strict=True):
            answers[number].append(token)
            batch[number] = [token]
            if token == model.end_token or len(answers[number]) >= most_tokens:
                model.free(number)
                del batch[number]
                yield number, answers[number]
        step += 1
    if shared:
        model.free("prefix")


def main() -> None:
    parser = argparse.ArgumentParser(description="Answer questions with " + MODEL)
    parser.add_argument("questions", nargs="*", default=["What is gravity?", "Name three birds."])
    parser.add_argument("--quantize", choices=["int16", "int8"], help="the weights")
    parser.add_argument(
        "--cache", default="float32", choices=["float32", "float16", "bfloat16", "int8"]
    )
    parser.add_argument("--tokens", type=int, default=60, help="the most in an answer")
    options = parser.parse_args()
    model = Model(options.quantize, options.cache)
    prompts = [model.tokenizer.encode(CHAT.format(text)).ids for text in options.questions]
    for number, answer in generate(model, prompts, options.tokens):
        print(f"{options.questions[number]}\n{model.tokenizer.decode(answer)}\n")


if __name__ == "__main__":
    main()
