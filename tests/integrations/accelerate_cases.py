"""Small models and checks for the tests that use only the public names of `accelerate`."""

from functools import partial

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

from fastattn.integrations.torch import explain

WIDTH = 128  # a narrower weight is not quantised
SIZES = {"vocab_size": 130, "hidden_size": WIDTH, "intermediate_size": 160, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
IDS = torch.randint(3, 99, (2, 9), generator=torch.Generator().manual_seed(0))
X, OTHER_X = torch.randn(2, 5, WIDTH, generator=torch.Generator().manual_seed(0))
CausalLM = transformers.AutoModelForCausalLM
linear = partial(nn.Linear, WIDTH, WIDTH)
assert_near = partial(assert_close, rtol=1e-4, atol=2e-5)
assert_same = partial(assert_close, rtol=0, atol=0)
copied_or_in_place = pytest.mark.parametrize("inplace", [False, True])


def mlp():
    return nn.Sequential(linear(), nn.GELU(), linear()).eval()


def normed():
    return nn.Sequential(linear(), nn.BatchNorm1d(WIDTH), linear()).eval()


def tiny(kind, auto=transformers.AutoModel, **options):
    return auto.from_config(transformers.AutoConfig.for_model(kind, **SIZES | options)).eval()


def arithmetic(model, kind="linear"):
    return {row.name: row.arithmetic for row in explain(model) if row.kind == kind}


def reasons(model, kind="linear"):
    return {row.name: row.reason for row in explain(model) if row.kind == kind}


def contents(model):
    """The identity of all that a model holds, which changes if any part is swapped or added."""

    def identity(x):
        return {key: id(value) for key, value in x.items()} if isinstance(x, dict) else id(x)

    modules = [
        (name, type(module), {key: identity(value) for key, value in vars(module).items()})
        for name, module in model.named_modules()
    ]
    return modules, [(type(x), x.requires_grad, x.data_ptr()) for x in model.parameters()]
