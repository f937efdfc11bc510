"""examples/generate.py, against transformers."""

import runpy
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from manual import ROOT

example = SimpleNamespace(**runpy.run_path(str(ROOT / "examples/generate.py")))
QUESTIONS = ["What is the capital of France?", "Hi", "Explain why the sky is blue. " * 12, "Hi"]
TOKENS = 24


@pytest.fixture(scope="module")
def prompts():
    tokenizer = AutoTokenizer.from_pretrained(example.MODEL)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    assert texts == [example.CHAT.format(question) for question in QUESTIONS]
    return tokenizer(texts)["input_ids"]


@pytest.fixture(scope="module")
def answers(prompts):
    model = AutoModelForCausalLM.from_pretrained(example.MODEL, dtype=torch.float32)
    return [
        model.generate(torch.tensor([ids]), max_new_tokens=TOKENS, do_sample=False)[
            0, len(ids) :
        ].tolist()
        for ids in prompts
    ]


def test_greedy_tokens_alone_and_in_any_batch(prompts, answers):
    model = example.Model()
    for prompt, answer in zip(prompts, answers, strict=True):
        assert list(example.generate(model, [prompt], TOKENS)) == [(0, answer)]
    next(example.generate(model, prompts, 1))  # and abandoned
    for every in 0, 1, 5, 100:
        assert dict(example.generate(model, prompts, TOKENS, every)) == dict(enumerate(answers))
    assert not any(layer.cache.nbytes for layer in model.layers)


def test_the_command_answers_in_int8(capsys, monkeypatch):
    monkeypatch.setattr(
        "sys.argv", ["generate.py", "--quantize=int8", "--cache=int8", QUESTIONS[0]]
    )
    example.main()
    assert "Paris" in capsys.readouterr().out
