"""Models on which `accelerate` could easily go wrong, through its public names alone."""

import copy
import gc
import pickle
import runpy
import sys
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from accelerate import dispatch_model
from accelerate_cases import (
    IDS,
    OTHER_X,
    SIZES,
    WIDTH,
    CausalLM,
    X,
    arithmetic,
    assert_near,
    assert_same,
    contents,
    copied_or_in_place,
    linear,
    mlp,
    normed,
    reasons,
    tiny,
)
from torch import nn
from torch.nn import functional
from transformers.models.llama.modeling_llama import LlamaMLP

from fastattn.integrations.torch import accelerate

from fresh_process import run_python

# The copy owns what it holds


def test_the_copys_statistics_are_its_own():
    model = normed()
    twin, fast = copy.deepcopy(model), accelerate(model)
    before = copy.deepcopy(model.state_dict())
    with torch.no_grad():
        assert_near(fast.train()(X), twin.train()(X))
    assert_same(model.state_dict(), before)
    assert not any(module.training for module in model.modules())
    assert_near(fast.eval()(X), twin.eval()(X))


def double_through_data(model):
    for x in model.parameters():
        x.data.mul_(2)


def assign_new_weights(model):
    model.load_state_dict(normed().state_dict(), assign=True)


def load_new_weights(model):
    model.load_state_dict(normed().state_dict())


def train_the_biases(model):
    model(X).sum().backward()
    torch.optim.SGD([module.bias for module in model], lr=1).step()


@pytest.mark.parametrize("quantize", [None, "int16"])
@pytest.mark.parametrize(
    "change", [double_through_data, assign_new_weights, load_new_weights, train_the_biases]
)
def test_a_change_to_the_original_does_not_reach_the_copy(change, quantize):
    model = normed()
    fast, old = accelerate(model, quantize), model(X)
    want, state = fast(X), copy.deepcopy(fast.state_dict())
    change(model)
    assert not torch.allclose(model(X), old)
    assert_same(fast(X), want)
    assert_same(fast.state_dict(), state)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = linear()
        self.register_buffer("calls", torch.zeros(()))
        self.calls.step = 3

    def forward(self, x):
        return self.layer(x) + self.calls.add_(self.calls.step)


def test_each_copy_has_its_own_buffer_with_its_attributes():
    model = Counter().eval()
    first, second = accelerate(model), accelerate(model)
    first(X)
    assert [m.calls.item() for m in (model, first, second)] == [0, 3, 0]
    assert_near(second(X), model(X))


def test_a_tensor_with_a_gradient_history_in_a_list():
    model = mlp()
    model.kept = [model(X)]
    fast = accelerate(model)
    assert_near(fast(X), model(X))
    assert_same(fast.kept, model.kept)
    assert fast.kept[0].data_ptr() != model.kept[0].data_ptr()
    assert model.kept[0].grad_fn is not None


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_the_checkpoint_is_unmapped_with_the_original(tmp_path, no_collections, kind):
    tiny(kind).save_pretrained(tmp_path)
    model = transformers.AutoModel.from_pretrained(tmp_path)
    gc.collect()  # what loading left behind
    fast, want = accelerate(model), model(IDS)[0].detach()
    del model
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    assert_near(fast(IDS)[0], want)


@copied_or_in_place
@pytest.mark.parametrize("kind", ["mlp", "encoder", "bert", "gpt2"])
def test_the_copy_is_freed_without_a_collection(no_collections, kind, inplace):
    if kind == "encoder":
        model, x = nn.TransformerEncoderLayer(WIDTH, 2, 160).eval(), X
    else:
        model, x = (mlp(), X) if kind == "mlp" else (tiny(kind), IDS)
    fast = accelerate(model, "int16", inplace=inplace)
    fast(x)
    parts = [weakref.ref(part) for part in (*fast.modules(), *fast.parameters())]
    del fast, model
    assert [type(part()) for part in parts if part() is not None] == []


# Hooks


class Tap:
    def __init__(self):
        self.seen = []

    def record(self, module, args, output):
        self.seen.append(output.detach())

    def record_as(self, name, module, args, output):
        self.record(module, args, output)

    __call__ = record


HOOKS = {
    "method": lambda tap: tap.record,
    "partial": lambda tap: partial(tap.record_as, "first"),
    "object": lambda tap: tap,
}


class Features(nn.Module):
    def __init__(self, make_hook):
        super().__init__()
        self.body, self.tap = mlp(), Tap()
        self.body[0].register_forward_hook(make_hook(self.tap))

    def forward(self, x):
        self.body(x)
        return self.tap.seen[-1]


@pytest.mark.parametrize("hook", HOOKS)
def test_a_hook_whose_owner_the_model_holds_records_into_the_copy(hook):
    model = Features(HOOKS[hook]).eval()
    model(OTHER_X)
    got = accelerate(model)(X)
    assert len(model.tap.seen) == 1
    assert_near(got, model(X))


@pytest.mark.parametrize("hook", [*HOOKS, "closure"])
def test_a_hook_still_records_into_an_object_outside_the_model(hook):
    model, tap = mlp(), Tap()
    hooks = HOOKS | {"closure": lambda tap: lambda *args: tap.record_as("first", *args)}
    model[0].register_forward_hook(hooks[hook](tap))
    accelerate(model)(X)
    assert_near(tap.seen, [functional.linear(X, model[0].weight, model[0].bias)])


def hook_over_the_model(model):
    model[0].register_forward_hook(lambda module, args, output: output * model.gain)


def hook_over_a_child(model):
    last = model[2]
    model[0].register_forward_pre_hook(lambda module, args: last(args[0]))


def hook_with_the_model_as_a_default(model):
    model[0].register_forward_hook(lambda module, args, output, m=model: output * m.gain)


def attribute_over_the_model(model):
    model.scaled = lambda x: x * model.gain


def forward_over_a_bound_method(model):
    forward = model.forward
    model.forward = lambda x: 2 * forward(x)


@pytest.mark.parametrize(
    "attach",
    [
        hook_over_the_model,
        hook_over_a_child,
        hook_with_the_model_as_a_default,
        attribute_over_the_model,
        forward_over_a_bound_method,
    ],
)
def test_what_closes_over_the_model_is_refused_but_works_in_place(attach):
    model = mlp()
    model.gain = 2
    attach(model)
    want, before = model(X), contents(model)
    with pytest.raises(ValueError, match="inplace=True"):
        accelerate(model)
    assert contents(model) == before
    assert_near(accelerate(model, inplace=True)(X), want)
    assert arithmetic(model) == {"0": "float32", "2": "float32"}


# It follows the code that runs


def test_a_forward_that_is_replaced_on_the_class(monkeypatch):
    model = LlamaMLP(transformers.LlamaConfig(**SIZES)).eval()
    earlier = accelerate(model)
    assert_near(earlier(X), model(X))

    def forward(self, x):
        return self.down_proj(self.act_fn(self.up_proj(x)) - self.gate_proj(x))

    monkeypatch.setattr(LlamaMLP, "forward", forward)
    for fast in accelerate(model), accelerate(earlier), earlier:
        assert_near(fast(X), model(X))


@pytest.mark.filterwarnings("ignore:accelerate converted nothing")
@pytest.mark.parametrize("cls", [nn.Linear, nn.GELU])
def test_a_leaf_whose_class_has_a_replaced_forward(monkeypatch, cls):
    model, forward = nn.Sequential(mlp()).eval(), cls.forward
    monkeypatch.setattr(cls, "forward", lambda self, x: 2 * forward(self, x))
    assert_near(accelerate(model)(X), model(X))


SOURCE = """
from torch import nn

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.activation = nn.Linear(128, 128), nn.ReLU()

    def forward(self, x):
        return self.activation(self.up(x)) + 1
"""


def test_a_file_that_is_edited_after_its_import(tmp_path):
    file = tmp_path / "block.py"
    file.write_text(SOURCE)
    model = runpy.run_path(str(file))["Block"]().eval()
    file.write_text(SOURCE.replace("+ 1", "- 100"))
    assert_near(accelerate(model)(X), model(X))


class Gain(nn.Parameter):
    def doubled(self):
        return 2 * self


class Scaled(nn.Module):
    SCALE = 3

    def __init__(self):
        super().__init__()
        self.up, self.activation, self.gain = linear(), nn.ReLU(), Gain(torch.randn(WIDTH))

    def forward(self, x):
        return self.activation(self.up(x)) * self.__class__.SCALE * self.gain.doubled()


@copied_or_in_place
def test_a_class_attribute_and_a_parameters_own_method(inplace):
    model = Scaled().eval()
    want = model(X)
    assert_near(accelerate(model, inplace=inplace)(X), want)


def test_a_layer_that_is_not_causal():
    model = tiny("llama", initializer_range=0.1)
    causal = model(IDS)[0]
    model.layers[-1].self_attn.is_causal = False
    fast = accelerate(model)
    assert not torch.allclose(model(IDS)[0], causal, atol=0.1)
    assert set(arithmetic(fast, "attention").values()) == {"float32"}
    for mask in None, torch.ones(2, 9), torch.arange(9) < torch.tensor([[9], [5]]):
        assert_near(fast(IDS, attention_mask=mask)[0], model(IDS, attention_mask=mask)[0])


@pytest.mark.parametrize("hidden", [-torch.inf, -1.0])
def test_an_encoder_with_a_float_padding_mask_and_gradients_on(hidden):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 160, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(3, 7, WIDTH)
    real = torch.arange(7) < torch.tensor([[7], [2], [5]])
    mask = torch.where(real, 0, hidden)
    assert_near(*(m(x, src_key_padding_mask=mask)[real] for m in (accelerate(model), model)))


def test_a_model_that_rescales_its_weights_in_its_first_call():
    model = tiny("rwkv", rescale_every=1)
    with pytest.raises(RuntimeError, match=r"(?s)blocks\.0\.attention\.output.*skip"):
        accelerate(model)(IDS)
    written = [name for name, _ in model.named_modules() if name.endswith(("output", "d.value"))]
    skipping = accelerate(model, skip=written)
    want = model(IDS)[0]
    for fast in skipping, accelerate(model):
        assert_near(fast(IDS)[0], want)


# Beside other libraries


@copied_or_in_place
def test_a_dispatched_model_is_converted_or_warned_of(inplace):
    model = dispatch_model(mlp(), {"": "cpu"}, force_hooks=True)
    want = model(X)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fast = accelerate(model, inplace=inplace)
    assert_near(fast(X), want)
    if any(arithmetic(fast).values()):
        assert not caught
    else:
        assert [warning.category for warning in caught] == [UserWarning]
        assert reasons(fast)["0"] in str(caught[0].message)


def test_converting_nothing_is_warned_of_with_the_reason():
    model = mlp().double()
    with pytest.warns(UserWarning, match="float64") as caught:
        fast = accelerate(model)
    assert [warning.filename for warning in caught] == [__file__]
    assert_same(fast(X.double()), model(X.double()))
    with pytest.warns(UserWarning, match=r"(?i)nothing"):
        accelerate(nn.ReLU().eval())


@copied_or_in_place
@pytest.mark.parametrize("kind", ["bert", "llama"])
@pytest.mark.filterwarnings("ignore:.*checkpointing_enable.* is deprecated")
def test_gradient_checkpointing_asks_for_no_gradient(kind, inplace):
    """An activation that requires one would send every later layer down PyTorch's slow path."""
    model = tiny(kind)
    model.gradient_checkpointing_enable()
    want = model(IDS)[0]
    got = accelerate(model, inplace=inplace)(IDS)[0]
    assert not got.requires_grad
    assert_near(got, want)
    if not inplace:
        assert model.requires_grad_(False)(IDS)[0].requires_grad


def test_a_config_that_asks_for_attention_weights(tmp_path):
    model = tiny("bert", output_attentions=True, attn_implementation="eager")
    fast = accelerate(model)
    assert_near(fast(IDS).attentions, model(IDS).attentions)
    fast.save_pretrained(tmp_path)
    assert_same(transformers.AutoModel.from_pretrained(tmp_path).state_dict(), model.state_dict())


def test_a_hook_that_reads_attention_weights():
    model, seen = tiny("bert", attn_implementation="eager"), []
    attention = model.encoder.layer[0].attention.self
    attention.register_forward_hook(lambda module, args, output: seen.append(output[1]))
    accelerate(model)(IDS)
    model(IDS)
    assert seen[0].shape == (2, 2, 9, 9)
    assert_near(*seen)


def test_whisper_after_its_timestamps():
    sizes = {"d_model": WIDTH, "vocab_size": 130, "num_mel_bins": 8, "max_source_positions": 20}
    for side in "encoder", "decoder":
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": WIDTH}
    sizes |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = transformers.WhisperConfig(**sizes, begin_suppress_tokens=None)
    model = transformers.WhisperForConditionalGeneration(config).eval()
    model.generation_config.alignment_heads = [[0, 0], [0, 1]]
    fast, features = accelerate(model), torch.randn(1, 8, 40)
    assert list(arithmetic(fast, "attention").values()) == ["float32"] * 3

    options = {"return_token_timestamps": True, "max_new_tokens": 4}
    options["attention_mask"] = torch.ones(1, 40, dtype=torch.long)
    got = fast.generate(features, **options)
    assert model.config._attn_implementation == "sdpa"
    want = model.generate(features, **options)
    for key in "sequences", "token_timestamps":
        assert_near(got[key], want[key])
    assert list(arithmetic(fast, "attention").values()) == [None] * 3
    assert all("eager" in reason for reason in reasons(fast, "attention").values())

    fast.set_attn_implementation("fastattn_sdpa")
    assert list(arithmetic(fast, "attention").values()) == ["float32"] * 3
    assert_near(*(m(features, decoder_input_ids=IDS[:1]).logits for m in (fast, model)))


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_threads_that_move_the_model_as_they_call_it(quantize):
    fast, interval = accelerate(mlp(), quantize), sys.getswitchinterval()
    want = fast(X)
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(lambda _: fast.to("cpu")(X), range(200)))
    finally:
        sys.setswitchinterval(interval)
    assert all(torch.equal(got, want) for got in results)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_that_is_made_in_inference_mode(duplicate):
    fast = accelerate(tiny("gpt2", CausalLM), "int8")
    want = fast(IDS).logits
    with torch.inference_mode():
        same = duplicate(fast)
        assert_same(same(IDS).logits, want)
    assert_same(same(IDS).logits, want)


def test_beside_a_transformers_too_old_for_the_backend(tmp_path):
    package = tmp_path / "transformers"
    (package / "utils").mkdir(parents=True)
    (package / "utils" / "__init__.py").touch()
    (package / "modeling_utils.py").write_text(
        "import torch\nclass PreTrainedModel(torch.nn.Module): pass\nclass AttentionInterface: pass"
    )
    (package / "__init__.py").write_text(
        "from .modeling_utils import AttentionInterface, PreTrainedModel\n__version__ = '4.57.1'"
    )
    code = """
        import torch, transformers.modeling_utils
        from fastattn.integrations.torch import accelerate, explain

        model, x = torch.nn.Linear(4, 4).eval(), torch.ones(4)
        fast = accelerate(model)
        torch.testing.assert_close(fast(x), model(x))
        print(transformers.__version__, *(row.arithmetic for row in explain(fast)))
    """
    assert run_python(code, PYTHONPATH=str(tmp_path)) == "4.57.1 float32"


def test_nothing_outside_the_model_is_patched_or_hooked():
    """In a new process, since a patch may be made once, at import or by the first call."""
    code = f"""
        import sys, torch, transformers
        from torch.optim import optimizer

        models = [
            transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **{SIZES}))
            for kind in ("bert", "llama", "gpt2")
        ]
        ids, layer = torch.ones(1, 3, dtype=int), torch.nn.TransformerEncoderLayer(128, 2).eval()
        for model in models:
            model.eval()(ids)
        classes = {{c for m in (*models, layer) for x in m.modules() for c in type(x).__mro__}}
        classes |= {{c for m in models for c in type(m.config).__mro__}}
        owners = {{*classes, torch.Tensor, torch.nn.Parameter, optimizer.Optimizer, optimizer}}
        owners |= {{sys.modules[c.__module__] for c in classes - {{object}}}}
        owners |= {{torch, torch.nn.functional, transformers.masking_utils}}

        def is_hooks(name, x):
            return name.startswith("_global_") and isinstance(x, dict)

        def state():
            found = {{(x, name): value for x in owners for name, value in vars(x).items()}}
            hooks = {{key: len(x) for key, x in found.items() if is_hooks(key[1], x)}}
            tables = transformers.AttentionInterface(), transformers.AttentionMaskInterface()
            backends = [table["sdpa"] for table in tables]
            return found, hooks, backends, torch.backends.mha.get_fastpath_enabled()

        before, *settings = state()
        from fastattn.integrations.torch import accelerate

        for model in models:
            accelerate(model, "int16")(ids)
        accelerate(layer, inplace=True)(torch.ones(3, 128))
        after, *new_settings = state()
        assert new_settings == settings, (new_settings, settings)
        changed = [key for key in before if after[key] is not before[key]]
        added = [key for key in after.keys() - before.keys() if key[0] in classes]
        cached_by_python = "__slotnames__", "__annotations__"
        print(changed + [key for key in added if key[1] not in cached_by_python])
    """
    assert run_python(code) == "[]"


@pytest.mark.parametrize("kind", ["bert", "llama", "gpt2"])
def test_the_original_is_neither_changed_nor_hooked(kind):
    model = tiny(kind, CausalLM, is_decoder=True, tie_word_embeddings=True)
    before, config = contents(model), copy.deepcopy(vars(model.config))
    fast = accelerate(model, "int16")
    fast(IDS)
    assert contents(model) == before
    assert vars(model.config) == config
    assert fast.config._attn_implementation == "fastattn_sdpa"
    assert not any(x.requires_grad for x in fast.parameters())
