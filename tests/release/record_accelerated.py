"""Records accelerated PyTorch models, for tests/integrations/test_accelerate_release.py.

Run once for each release, after record.py, with a build of that release first on the path:

    PYTHONPATH=RELEASE python tests/release/record_accelerated.py tests/data/release_NAME
"""

import io
import lzma
import pickle
import sys
from pathlib import Path

import torch
import transformers
from torch import nn

import fastattn
from fastattn.integrations.torch import accelerate, save

WIDTH = 128  # the least at which int16 runs
TOKENS = {"vocab_size": 128, "max_position_embeddings": 8, "bos_token_id": 1, "eos_token_id": 2}


def sequential():
    layers = nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, 5, bias=False), nn.Tanh()
    return nn.Sequential(*layers), {"input": torch.randn(2, 3, WIDTH)}


def bfloat16():
    model, inputs = sequential()
    return model.bfloat16(), {"input": inputs["input"].bfloat16()}


def shared():
    """One layer in two places, and another layer with the same weight."""
    first, second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
    second.weight = first.weight
    return nn.Sequential(first, nn.ReLU(), second, first), {"input": torch.randn(3, WIDTH)}


def attention():
    x, memory = torch.randn(3, 2, WIDTH), torch.randn(5, 2, WIDTH)
    inputs = {"query": x, "key": memory, "value": memory, "need_weights": False}
    return nn.MultiheadAttention(WIDTH, 2), inputs


def encoder():
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 16, batch_first=True)
    model = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)
    return model, {"src": torch.randn(2, 5, WIDTH), "src_key_padding_mask": ~mask()}


def bert():
    config = transformers.BertConfig(
        hidden_size=WIDTH, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    config.update(TOKENS)
    return transformers.BertModel(config), tokens()


def distilbert():
    config = transformers.DistilBertConfig(dim=WIDTH, hidden_dim=16, n_layers=1, n_heads=2)
    config.update(TOKENS)
    return transformers.DistilBertModel(config), tokens()


def gpt2():
    """Its output layer is tied to its embedding."""
    config = transformers.GPT2Config(n_embd=WIDTH, n_inner=16, n_layer=1, n_head=2, **TOKENS)
    return transformers.GPT2LMHeadModel(config), tokens()


def convolutions():
    block = nn.Sequential(nn.Conv1d(WIDTH, WIDTH, 2), nn.GroupNorm(2, WIDTH), nn.ReLU())
    return nn.Sequential(block, nn.LayerNorm(4)), {"input": torch.randn(2, WIDTH, 5)}


def mask():
    return torch.arange(5) < torch.tensor([[5], [3]])


def tokens():
    return {"input_ids": torch.randint(3, 128, (2, 5)), "attention_mask": mask().long()}


@torch.no_grad()
def randomised(model):
    """A matrix repeats seven rows, so that it compresses."""
    for name, x in model.named_parameters():
        if x.ndim > 1:
            rows = torch.randn(7, *x.shape[1:]) / x.shape[1] ** 0.5
            x.copy_(rows[torch.randint(7, x.shape[:1])])
        else:
            x.normal_(name.endswith("weight"), 0.1)
    return model.eval()


@torch.no_grad()
def output(model, inputs):
    result = model(**inputs)
    return result if torch.is_tensor(result) else result[0]


def case(build, quantize, is_saved=False):
    torch.manual_seed(0)
    model, inputs = build()
    fast = accelerate(randomised(model), quantize)
    if is_saved:
        torch.save(fast, file := io.BytesIO())
    return {
        "torch.save" if is_saved else "pickle": lzma.compress(
            file.getvalue() if is_saved else pickle.dumps(fast, 4)
        ),
        "class": type(model).__name__,
        "quantize": quantize,
        "shapes": {name: tuple(x.shape) for name, x in model.state_dict().items()},
        "inputs": inputs,
        "output": output(fast, inputs),
        "original": output(model, inputs),
    }


OF_PYTORCH = sequential, bfloat16, shared, attention, encoder, convolutions


def main(folder):
    cases = {
        f"{build.__name__}-{quantize or 'float32'}": case(build, quantize)
        for build in (*OF_PYTORCH, bert, distilbert, gpt2)
        for quantize in (None, "int16", "int8")
    }
    cases["gpt2-int8-saved"] = case(gpt2, "int8", is_saved=True)
    with (folder / "accelerated.pickle").open("xb") as file:  # a record is never replaced
        pickle.dump(cases, file, 4)
    for build, quantize in (sequential, "int8"), (convolutions, "int16"):
        torch.manual_seed(0)  # so that it is the model of the case of that name
        fast = accelerate(randomised(build()[0]), quantize)
        save(fast, folder / f"{build.__name__}-{quantize}.safetensors")
    print("recorded", fastattn.__file__)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
