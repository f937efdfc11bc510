"""Whatever is done to a model or to its accelerated copy, each gives what its own history implies.

Every model has a twin in plain PyTorch, which goes through the same steps, less `accelerate`.
"""

import copy
import io
import pickle
import random
import warnings
from dataclasses import dataclass, replace
from functools import cache, partial

import pytest
import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from fastattn.integrations.torch import accelerate, explain

SEEDS, STEPS, MOST_MODELS = 6, 12, 3
WIDTH = 128  # a narrower weight is not quantised
BOUNDS = {None: 2e-5, "int16": 0.005}
ROUNDING = {torch.float64: 0, torch.float32: 0, torch.float16: 0.01, torch.bfloat16: 0.05}
IDS = torch.randint(3, WIDTH, (2, 7), generator=torch.Generator().manual_seed(0))
X = torch.randn(2, 7, WIDTH, generator=torch.Generator().manual_seed(0))
MASK = torch.arange(7) < torch.tensor([[7], [4]])


@pytest.fixture(autouse=True)
def one_thread(set_threads):
    """On a busy machine, threads that wait for each other make these tiny calls slow."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    set_threads(1)
    yield
    torch.set_num_threads(before)


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        linear = partial(nn.Linear, WIDTH, WIDTH)
        self.first = nn.Sequential(linear(), nn.BatchNorm1d(WIDTH), nn.ReLU(), linear())
        self.second = nn.Sequential(linear(), nn.GELU(), linear(), nn.LayerNorm(WIDTH))

    def forward(self, x):
        x = self.first(x.flatten(0, 1))
        return x + self.second(x)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WIDTH, WIDTH)
        self.up, self.down, self.head = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.activation = nn.SiLU()
        self.head.weight, self.down.weight = self.embedding.weight, self.up.weight

    def forward(self, ids):
        return self.head(self.down(self.activation(self.up(self.embedding(ids)))))


def encoder():
    layer = nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, dropout=0, batch_first=True)
    return nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)


def tiny(kind, auto):
    sizes = {"vocab_size": WIDTH, "hidden_size": WIDTH, "intermediate_size": WIDTH}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 16}
    sizes |= {"bos_token_id": 1, "eos_token_id": 2, "tie_word_embeddings": True}
    config = transformers.AutoConfig.for_model(kind, initializer_range=0.08, **sizes)
    config.update({name: 0.0 for name in vars(config) if name.endswith(("pdrop", "dropout_prob"))})
    return auto.from_config(config)


MODELS = {
    "blocks": Blocks,
    "tied": Tied,
    "encoder": encoder,
    "bert": lambda: tiny("bert", transformers.AutoModel),
    "llama": lambda: tiny("llama", transformers.AutoModelForCausalLM),
    "gpt2": lambda: tiny("gpt2", transformers.AutoModelForCausalLM),
}


@cache
def built(kind):
    torch.manual_seed(0)
    return MODELS[kind]().eval()


def dtype_of(model):
    return next(model.parameters()).dtype


def output(model, dtype):
    if isinstance(model, transformers.PreTrainedModel):
        return model(IDS, attention_mask=MASK)[0][MASK]
    if isinstance(model, nn.TransformerEncoder):
        return model(X.to(dtype), src_key_padding_mask=~MASK)[MASK]
    return model(IDS if isinstance(model, Tied) else X.to(dtype))


def assert_within(got, want, bound, name):
    assert (got.shape, got.dtype) == (want.shape, want.dtype), name
    if not torch.equal(got, want):
        error = ((got.double() - want).abs().sum() / want.double().abs().sum()).item()
        assert error < bound, name


@dataclass
class Pair:
    model: nn.Module
    twin: nn.Module
    bound: float = 0  # zero until the model is accelerated

    def apply(self, change):
        change(self.model)
        change(self.twin)

    def check(self, label):
        dtype = dtype_of(self.twin)
        bound = self.bound and max(self.bound, ROUNDING[dtype])
        if self.twin.training and isinstance(self.twin, Blocks):
            self.bound = bound  # the running statistics keep this call's rounding
        assert_within(output(self.model, dtype), output(self.twin, dtype), bound, label)
        got, want = self.model.state_dict(), self.twin.state_dict()
        assert list(got) == list(want)
        for name in want:
            assert_within(got[name], want[name], bound, f"{name} of {label}")


def through_a_file(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


COPIES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "torch.save": through_a_file,
}
WRITES = {
    "copy_": lambda x, values: x.copy_(values),
    "a slice": lambda x, values: x.__setitem__(slice(0, 64), values[:64]),
    "out=": lambda x, values: torch.neg(values, out=x),
    "detach().add_": lambda x, values: x.detach().add_(values),
    "data.lerp_": lambda x, values: x.data.lerp_(values, 0.5),
    "data =": lambda x, values: setattr(x, "data", values.clone()),
}
ATTRIBUTES = {
    "eps": 0.5,
    "variance_epsilon": 0.5,
    "momentum": 0.9,
    "approximate": "tanh",
    "scaling": 0.4,
    "norm_first": True,
}


def halve_the_output(module, args, result):
    return result / 2 if isinstance(result, torch.Tensor) else None


def negate_the_input(module, args):
    return (-args[0], *args[1:]) if args and args[0].is_floating_point() else None


class History:
    """Each step takes a pair, and logs what it is about to do to it."""

    def __init__(self, kind, quantize, seed):
        self.pairs = [Pair(copy.deepcopy(built(kind)), copy.deepcopy(built(kind)))]
        self.quantize, self.random, self.log = quantize, random.Random(f"{kind} {seed}"), []
        torch.manual_seed(seed)
        self.add(self.accelerated(self.pairs[0], quantize, inplace=False))
        assert any(
            row.arithmetic == (quantize or "float32") for row in explain(self.pairs[1].model)
        )

    def step(self):
        steps = [self.duplicate, self.load, self.cast, self.switch_mode, self.hook, self.write]
        steps += [self.write, self.replace_parameter, self.replace_child, self.set_attribute]
        step = self.random.choice([*steps, self.accelerate_again])
        index = self.random.choice([0, *2 * list(range(1, len(self.pairs)))])
        self.log.append(f"model {index}: {step.__name__}")
        step(self.pairs[index])
        for index, pair in enumerate(self.pairs):
            pair.check(f"model {index}")

    def choose(self, options):
        choice = self.random.choice(list(options))
        self.log[-1] += f", {choice}"
        return choice

    def choose_module(self, pair, wanted):
        names = [name for name, module in pair.twin.named_modules() if wanted(module)]
        return self.choose(names) if names else None

    def choose_parameter(self, pair):
        """Its name, and new values of about its size."""
        name = self.choose(dict(pair.twin.named_parameters(remove_duplicate=False)))
        old = pair.twin.get_parameter(name)
        return name, torch.randn_like(old) * old.square().mean().sqrt().clamp(min=0.05)

    def add(self, pair):
        if len(self.pairs) == MOST_MODELS:
            del self.pairs[1]
            self.log[-1] += " (model 1 is dropped)"
        self.pairs.append(pair)

    def accelerated(self, pair, quantize, inplace):
        with warnings.catch_warnings():
            if dtype_of(pair.twin) is torch.float64:
                warnings.simplefilter("ignore", UserWarning)  # nothing can be converted
            model = accelerate(pair.model, quantize, inplace=inplace)
        return Pair(model, copy.deepcopy(pair.twin), max(pair.bound, BOUNDS[quantize]))

    def accelerate_again(self, pair):
        quantize, inplace = self.choose([None, self.quantize]), self.choose([False, False, True])
        if pair.twin.training:
            with pytest.raises(ValueError, match="training mode"):
                accelerate(pair.model, quantize, inplace=inplace)
        elif inplace:
            pair.bound = self.accelerated(pair, quantize, inplace).bound
        else:
            self.add(self.accelerated(pair, quantize, inplace))

    def duplicate(self, pair):
        model = COPIES[self.choose(COPIES)](pair.model)
        self.add(replace(pair, model=model, twin=copy.deepcopy(pair.twin)))

    def load(self, pair):
        state = self.pairs[self.choose(range(len(self.pairs)))].model.state_dict()
        # Tied weights get different values, and `assign` then unties them.
        state = {k: x.roll(i, 0) if x.ndim == 2 else x for i, (k, x) in enumerate(state.items())}
        assign = self.choose(["copy", "assign"]) == "assign"
        pair.apply(lambda model: model.load_state_dict(copy.deepcopy(state), assign=assign))

    def cast(self, pair):
        target = self.choose([*ROUNDING, torch.float32, "cpu"])
        pair.apply(lambda model: model.to(target))

    def switch_mode(self, pair):
        training = self.choose(["train", "eval"]) == "train"
        pair.apply(lambda model: model.train(training))

    def hook(self, pair):
        """A module keeps its hook's handle, so that each copy can remove its own."""
        action = self.choose(["before", "after", "remove"])
        name = self.choose_module(pair, lambda m: hasattr(m, "handle") == (action == "remove"))
        if name is None:
            return
        for module in pair.model.get_submodule(name), pair.twin.get_submodule(name):
            if action == "before":
                module.handle = module.register_forward_pre_hook(negate_the_input)
            elif action == "after":
                module.handle = module.register_forward_hook(halve_the_output)
            else:
                vars(module).pop("handle").remove()

    def write(self, pair):
        name, values = self.choose_parameter(pair)
        write, refusal = WRITES[self.choose(WRITES)], None
        try:
            write(pair.model.get_parameter(name), values)
        except RuntimeError as error:
            refusal = str(error)
        if refusal is None:
            write(pair.twin.get_parameter(name), values)
        else:
            self.log[-1] += " (refused)"
            assert pair.bound, f"a plain model refused a write: {refusal}"
            assert values.ndim == 2, f"only a matrix may be read-only: {refusal}"
            assert "skip" in refusal

    def replace_parameter(self, pair):
        name, values = self.choose_parameter(pair)
        owner, _, name = name.rpartition(".")
        pair.apply(lambda m: setattr(m.get_submodule(owner), name, nn.Parameter(values.clone())))

    def replace_child(self, pair):
        activations = nn.ReLU, nn.GELU, nn.SiLU, nn.Tanh
        activations += tuple(type(transformers.activations.ACT2FN[n]) for n in ("gelu", "gelu_new"))
        activations += (type(transformers.activations.ACT2FN["silu"]),)
        name = self.choose_module(pair, lambda m: isinstance(m, (nn.Linear, Conv1D, *activations)))
        old = pair.twin.get_submodule(name)
        if isinstance(old, nn.Linear):
            new = nn.Linear(old.in_features, old.out_features, bias=old.bias is not None)
        else:
            new = Conv1D(old.nf, old.nx) if isinstance(old, Conv1D) else self.choose(activations)()
        new.to(dtype_of(pair.twin)).train(old.training)
        pair.apply(lambda model: model.set_submodule(name, copy.deepcopy(new)))

    def set_attribute(self, pair):
        name = self.choose_module(pair, lambda module: vars(module).keys() & ATTRIBUTES.keys())
        if name is not None:
            key = self.choose(
                key for key in ATTRIBUTES if key in vars(pair.twin.get_submodule(name))
            )
            pair.apply(lambda model: setattr(model.get_submodule(name), key, ATTRIBUTES[key]))


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("quantize", BOUNDS)
@pytest.mark.parametrize("kind", MODELS)
@torch.no_grad()
def test_each_model_gives_what_its_history_implies(kind, quantize, seed):
    history = History(kind, quantize, seed + SEEDS * bool(quantize))
    try:
        for _ in range(STEPS):
            history.step()
    finally:
        print(*history.log, sep="\n")  # pytest shows it after a failure
