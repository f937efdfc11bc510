"""`accelerate` on small models, against the models themselves."""

import copy
import gc
import io
import pickle
import subprocess
import sys
import threading
import weakref
from types import FunctionType

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from fastattn.integrations.torch import accelerate, explain
from fastattn.integrations.torch._accelerate import weights as _weights

BOUNDS = {None: 2e-5, "int16": 0.005, "int8": 0.05}
every_arithmetic = pytest.mark.parametrize("quantize", BOUNDS)
SIZES = {"vocab_size": 99, "hidden_size": 128, "intermediate_size": 160, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
OWN_SIZES = {
    "t5": {"d_kv": 16, "d_ff": 64, "decoder_start_token_id": 0, "num_decoder_layers": 2},
    "llama": {"tie_word_embeddings": True},
    "qwen2": {"num_key_value_heads": 1},
}
IDS = torch.randint(3, 99, (2, 9), generator=torch.Generator().manual_seed(0))


def error(got, want):
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    return ((got.double() - want).abs().sum() / want.double().abs().sum()).item()


def mlp(activation=None):
    return nn.Sequential(nn.Linear(130, 200), activation or nn.GELU(), nn.Linear(200, 140)).eval()


def tiny(kind, auto=transformers.AutoModel):
    config = transformers.AutoConfig.for_model(kind, **SIZES | OWN_SIZES.get(kind, {}))
    return auto.from_config(config).eval()


def is_packed(module):
    return repr(module).startswith("Packed")


@pytest.fixture
def never_unpacks(monkeypatch):
    monkeypatch.delattr(_weights.PackedWeight, "unpacked")


@every_arithmetic
@pytest.mark.parametrize("shape", [(130,), (1, 130), (3, 7, 130)])
def test_a_plain_call_runs_on_the_packed_weights(never_unpacks, quantize, shape):
    model, x = mlp(), torch.randn(shape[::-1]).permute(*reversed(range(len(shape))))
    fast = accelerate(model, quantize)
    assert type(fast) is nn.Sequential
    assert repr(fast).count("PackedLinear") == 2
    assert error(fast(x), model(x)) < BOUNDS[quantize]


@every_arithmetic
def test_bad_rows_stay_apart(quantize):
    fast, x = accelerate(mlp(), quantize), torch.randn(5, 130)
    want = fast(x)
    x[1], x[3] = torch.nan, 1e30
    assert torch.equal(fast(x)[::2], want[::2])
    assert fast(x)[1].isnan().all()
    assert fast(x[:0]).shape == (0, 140)
    for bad in torch.randn(5, 131), x.double():
        with pytest.raises(RuntimeError, match=r"mat1 and mat2|m1 and m2"):
            fast(bad)


def test_refusals():
    for model, quantize, message in (
        (mlp().train(), None, "training mode"),
        (mlp().to("meta"), None, "on the CPU"),
        (nn.LazyLinear(3).eval(), None, "not initialised"),
        (mlp(), "int4", "quantize must be"),
    ):
        with pytest.raises(ValueError, match=message):
            accelerate(model, quantize)
    with pytest.raises(TypeError, match=r"torch\.nn\.Module"):
        accelerate(len)


def test_the_original_is_never_changed():
    model, other = tiny("bert"), tiny("bert")
    want, fast = model(IDS)[0], accelerate(model)
    assert fast.config._attn_implementation.startswith("fastattn")
    fast.load_state_dict(other.state_dict())
    assert error(fast(IDS)[0], other(IDS)[0]) < 2e-5
    assert error(accelerate(model).double()(IDS)[0], want.double()) < 2e-5
    assert model.config._attn_implementation == "sdpa"
    assert torch.equal(model(IDS)[0], want)
    assert all(x.requires_grad for x in model.parameters())


def test_training_behind_a_new_head_is_refused():
    model = nn.Sequential(accelerate(mlp()), nn.Linear(140, 1)).train()
    with pytest.raises(RuntimeError, match="is frozen"):
        model(torch.randn(3, 130))


@pytest.mark.parametrize("kind", ["bert", "gpt2"])
def test_attention_weights(kind):
    model = tiny(kind)
    fast = accelerate(model)
    model.set_attn_implementation("eager")
    assert_close(*(m(IDS, output_attentions=True).attentions for m in (fast, model)))


@every_arithmetic
@pytest.mark.parametrize("kind", ["distilbert", "llama"])
def test_nan_in_padding_stays_there(quantize, kind):
    model, x = tiny(kind), torch.randn(2, 9, 128)
    mask = torch.arange(9) >= torch.tensor([[0], [4]])
    want = model(inputs_embeds=x, attention_mask=mask)[0]
    x[~mask] = torch.nan
    got = accelerate(model, quantize)(inputs_embeds=x, attention_mask=mask)[0]
    assert error(got[mask], want[mask]) < BOUNDS[quantize]


def test_an_activation_is_fused_in_a_method_that_forward_names(monkeypatch):
    model = tiny("distilbert")
    want, fast = model(IDS)[0], pickle.loads(pickle.dumps(accelerate(model)))
    fast(IDS)  # traces and tries its blocks
    for layer in fast.transformer.layer:
        monkeypatch.delattr(layer.ffn.activation, "act")
    assert error(fast(IDS)[0], want) < 2e-5


def test_a_converted_weight_is_held_once():
    model = mlp()
    storage, fast = weakref.ref(model[0].weight.untyped_storage()), accelerate(model)
    del model
    gc.collect()
    assert storage() is None
    assert fast[0].weight.shape == (200, 130)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.read, self.hidden, self.own = nn.Linear(8, 8), nn.Linear(8, 8), Doubled(8, 8)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))

    def forward(self, x):
        alias = self.hidden
        x = functional.linear(x.to(self.hidden.weight.dtype), self.read.weight)
        return self.normed(self.own(x @ alias.weight.T[:, :8] + alias.weight.reshape(-1)[9]))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_what_is_unsafe_stays_and_a_hidden_read_is_truthful(mode):
    model, x = Reader().eval(), torch.randn(3, 8)
    with mode():
        fast = accelerate(model)
        assert [row.name for row in explain(fast) if row.arithmetic] == ["read", "hidden"]
        assert_close(fast(x), model(x))


def test_a_write_is_refused_or_honoured():
    fast, x = accelerate(nn.Linear(8, 8, bias=True).eval()), torch.randn(3, 8)
    for write in (
        lambda w: w.zero_(),
        lambda w: w.data.mul_(2),
        lambda w: w.T[0].zero_(),
        lambda w: w.__setitem__(0, 1.0),
        lambda w: setattr(w, "data", torch.ones(8, 8)),
        lambda w: torch.add(w, 1, out=w),
    ):
        with pytest.raises(RuntimeError, match="cannot be changed in place"):
            write(fast.weight)
    fast.bias.data.fill_(3)
    assert_close(fast(x), x @ fast.weight.T + 3)
    fast.weight = nn.Parameter(torch.eye(8))
    assert_close(fast(x), x + 3)


def test_tied_weights_stay_consistent(tmp_path):
    model = tiny("llama", transformers.AutoModelForCausalLM)
    fast = accelerate(model, "int16")
    assert is_packed(fast.lm_head)
    for same in fast, copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)):
        assert same.lm_head.weight is same.get_input_embeddings().weight
    with pytest.raises(RuntimeError, match="cannot be changed in place"):
        fast.get_input_embeddings().weight.data[50:] *= -1
    assert error(fast(IDS).logits, model(IDS).logits) < 0.005
    fast.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert error(loaded(IDS).logits, model(IDS).logits) < 0.005


class Block(nn.Module):
    __module__ = "timm.layers"  # as if it were a library's, whose blocks are traced

    def __init__(self, activation):
        super().__init__()
        self.up, self.activation = nn.Linear(130, 130), activation

    def forward(self, x):
        x = self.up(x)
        x = self.activation(x)
        return x + 1


class Reused(Block):
    __module__ = Block.__module__

    def forward(self, x):
        y = self.up(x)
        x = self.activation(y)
        return x + y


class Misleading(Block):
    __module__ = Block.__module__

    def forward(self, x):
        return self.activation(self.up(x)) * (2 if isinstance(x, torch.Tensor) else 1)


class Own(Block):
    pass


for _block in Block, Reused, Misleading:
    _block.forward = FunctionType(_block.forward.__code__, {"__name__": "timm", "torch": torch})


def calls_its_activation(model, x, monkeypatch):
    calls, gelu = [], functional.gelu
    with monkeypatch.context() as patch:
        patch.setattr(
            functional, "gelu", lambda x, **options: calls.append(1) or gelu(x, **options)
        )
        model(x)
    return bool(calls)


@pytest.mark.parametrize("name", sorted(set(transformers.activations.ACT2CLS) - {"xielu"}))
def test_an_activation_is_fused_only_as_itself(name):
    activation, x = transformers.activations.ACT2FN[name], 8 * torch.randn(9, 130)
    for block in mlp(activation), Block(activation), Reused(activation), Misleading(activation):
        model = nn.Sequential(block).eval()
        assert error(accelerate(model)(x), model(x)) < 2e-6


@pytest.mark.parametrize("make", [mlp, Block, Reused, Misleading, Own])
def test_which_blocks_are_fused(make, monkeypatch):
    fast, x = accelerate(nn.Sequential(make(nn.GELU())).eval()), torch.randn(3, 130)
    assert calls_its_activation(fast, x, monkeypatch) == (make not in (mlp, Block))


def test_a_fused_block_follows_changes():
    model, x = nn.Sequential(mlp(), Block(nn.GELU())).eval(), torch.randn(3, 130)
    model[0][2] = nn.Linear(200, 130).eval()
    fast = accelerate(model)
    for change in (
        lambda m: m[0].append(nn.Tanh().eval()),
        lambda m: m[0].insert(1, nn.Sigmoid().eval()),
        lambda m: setattr(m[1], "activation", nn.ReLU().eval()),
        lambda m: setattr(m[0][2], "approximate", "tanh"),
        lambda m: m[0].add_module("2", m[0]._modules.pop("2")),
        lambda m: m[0].add_module("in", nn.ReLU().eval()),
    ):
        change(fast), change(model)
        assert error(fast(x), model(x)) < 2e-6
    assert error(fast[0][:2](x), model[0][:2](x)) < 2e-6


class Recorder(list):
    def hook(self, module, args, output):
        self.append(output)


def test_hooks_and_direct_calls_see_the_layer_alone():
    model, x, seen = nn.Sequential(Block(nn.ReLU())).eval(), torch.randn(3, 130), Recorder()
    fast, want = accelerate(model), model[0].up(x)
    assert_close(fast[0].up(x), want)
    fast[0].up.register_forward_hook(seen.hook)
    model[0].up.register_forward_hook(seen.hook)
    assert_close(fast(x), accelerate(model)(x))
    assert_close(list(seen), [want, want])


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_gradients_are_right_or_refused():
    model, x = mlp(), torch.randn(3, 130, requires_grad=True)
    fast = accelerate(model)
    with pytest.raises(RuntimeError, match="does not require grad"):
        fast(x.detach()).sum().backward()
    assert_close(*(torch.autograd.grad(m(x).sum(), x) for m in (fast, model)))
    assert_close(*(torch.func.vmap(m)(x.detach()) for m in (fast, model)))
    assert_close(*(torch.func.jvp(m, (x,), (x,)) for m in (fast, model)))
    for m in fast.requires_grad_(), model:
        m(x.detach()).sum().backward()
    assert_close(fast[0].weight.grad, model[0].weight.grad)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_and_autocast(dtype):
    model, x = mlp(), torch.randn(3, 130)
    want, fast = model(x).to(dtype), accelerate(model)
    with torch.autocast("cpu", dtype):
        assert error(fast(x), want) < 0.01
    for short in fast.to(dtype), accelerate(model.to(dtype)):
        assert error(short(x.to(dtype)), want) < 0.01
        assert type(short[0].weight) is _weights.PackedWeight
        assert_close(short.state_dict(), model.state_dict(), rtol=0, atol=0)


@every_arithmetic
@pytest.mark.parametrize("kind", ["bert", "gpt2"])
def test_copies_give_the_same_bits(quantize, kind):
    fast, file = accelerate(tiny(kind), quantize), io.BytesIO()
    torch.save(fast, file)
    loaded, restored = torch.load(io.BytesIO(file.getvalue()), weights_only=False), tiny(kind)
    restored.load_state_dict(fast.state_dict())
    again = accelerate(restored, quantize), accelerate(fast, quantize)
    for same in loaded, copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)), *again:
        assert torch.equal(same(IDS)[0], fast(IDS)[0])
    assert torch.equal(fast(IDS)[0], fast.to("cpu").float()(IDS)[0])


def test_a_pickle_opens_in_a_new_process():
    fast = accelerate(tiny("bert"), "int8")
    code = "import pickle, sys; m, x, y = pickle.load(sys.stdin.buffer); assert m(x)[0].equal(y)"
    given = pickle.dumps((fast, IDS, fast(IDS)[0]))
    subprocess.run([sys.executable, "-c", code], input=given, check=True)


@pytest.mark.parametrize("kind", ["bert", "distilbert", "llama", "t5"])
def test_it_compiles_to_one_graph(kind):
    autos = {
        "llama": transformers.AutoModelForCausalLM,
        "t5": transformers.AutoModelForTextEncoding,
    }
    fast = accelerate(tiny(kind, autos.get(kind, transformers.AutoModel)), "int16")
    compiled = torch.compile(fast, fullgraph=True, backend="aot_eager")
    assert error(compiled(IDS)[0], fast(IDS)[0]) < 0.001


@pytest.mark.filterwarnings("ignore:.*deprecated")
@every_arithmetic
def test_huge_key_biases(quantize):
    model, ids = tiny("qwen2").requires_grad_(False), torch.randint(99, (1, 300))
    for layer in model.layers:
        layer.self_attn.k_proj.bias.normal_(0, 300)
    want, bound = model(ids)[0], BOUNDS[quantize]
    if quantize == "int8":
        bound = error(torch.ao.quantization.quantize_dynamic(model, {nn.Linear})(ids)[0], want)
    assert error(accelerate(model, quantize)(ids)[0], want) < bound


def test_a_huge_key_bias_without_rope_stays_in_int16():
    model, ids = tiny("bert").requires_grad_(False), torch.randint(99, (2, 300))
    mask = (torch.arange(300) < torch.tensor([[300], [200]])).long()
    usual = str(explain(accelerate(model, "int16")))
    for layer in model.encoder.layer:
        layer.attention.self.key.bias.normal_(0, 3000)
        layer.attention.self.query.weight.mul_(10)
        layer.attention.output.dense.weight.mul_(30)
    fast = accelerate(model, "int16")
    assert str(explain(fast)) == usual
    assert error(fast(ids, mask)[0], model(ids, mask)[0]) < BOUNDS["int16"]


def test_a_huge_key_bias_under_rope_leaves_int16():
    model = tiny("qwen2").requires_grad_(False)
    model.layers[0].self_attn.k_proj.bias.normal_(0, 300)
    assert "would blur its keys" in str(explain(accelerate(model, "int16")))


@pytest.mark.parametrize("kind", ["gpt2", "llama", "t5"])
def test_generate_with_beams(never_unpacks, kind):
    auto = transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForCausalLM
    model, mask = tiny(kind, auto), torch.arange(9) >= torch.tensor([[0], [4]])
    options = {"attention_mask": mask.long(), "num_beams": 3, "max_new_tokens": 6}
    assert torch.equal(accelerate(model).generate(IDS, **options), model.generate(IDS, **options))


def test_a_peft_adapter():
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(target_modules=["query", "value"], init_lora_weights=False)
    model = peft.get_peft_model(tiny("bert"), lora).eval()
    fast = accelerate(model)
    assert error(fast(IDS)[0], model(IDS)[0]) < 2e-5
    with fast.disable_adapter(), model.disable_adapter():
        assert error(fast(IDS)[0], model(IDS)[0]) < 2e-5
    with pytest.raises(RuntimeError, match="cannot be changed in place"):
        fast.merge_and_unload()


@pytest.mark.filterwarnings("ignore:.*nested.tensor")
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("norm_first", [False, True])
@torch.no_grad()
def test_pytorchs_transformer(never_unpacks, batch_first, norm_first):
    model = nn.Transformer(40, 4, 2, 2, 50, batch_first=batch_first, norm_first=norm_first).eval()
    source, target = (torch.randn(3, n, 40).transpose(0, 1 - batch_first) for n in (7, 5))
    padding = torch.arange(7) >= torch.tensor([[7], [2], [5]])
    causal = {"tgt_mask": model.generate_square_subsequent_mask(5)}
    fast = accelerate(model)
    for masks in {}, causal, {"src_key_padding_mask": padding}:
        assert error(fast(source, target, **masks), model(source, target, **masks)) < 2e-5


@pytest.mark.filterwarnings("ignore:accelerate converted nothing")
@pytest.mark.parametrize("options", [{}, {"bias": False}, {"add_bias_kv": True}, {"kdim": 9}])
def test_multihead_attention(options):
    model = nn.MultiheadAttention(72, 4, **options).eval()
    q, k, v = torch.randn(5, 3, 72), torch.randn(7, 3, model.kdim), torch.randn(7, 3, 72)
    masks = {"attn_mask": torch.rand(12, 5, 7) < 0.1, "key_padding_mask": torch.eye(3, 7).bool()}
    fast = accelerate(model)
    for call in {}, masks, {"average_attn_weights": False}:
        assert_close(fast(q, k, v, **call), model(q, k, v, **call))
    assert_close(fast(q[:, 0], k[:, 0], v[:, 0]), model(q[:, 0], k[:, 0], v[:, 0]))


@pytest.mark.filterwarnings("ignore:.*nested.tensor")
@pytest.mark.parametrize("skip", ["0", "0.layers.0", "0.layers.0.self_attn"])
def test_a_skipped_encoder_still_reads_a_float_mask(skip):
    layer = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)
    model = nn.ModuleList([nn.TransformerEncoder(layer, 2), nn.Linear(2, 2)]).eval()
    x, mask = torch.randn(2, 5, 16), torch.tensor([[0.0] * 5, [0, 0, 0, -0.5, -1]])
    fast = accelerate(model, skip=[skip])
    assert_close(*(m[0](x, src_key_padding_mask=mask) for m in (fast, model)))


class Tap:
    def __init__(self, features):
        self.features = features

    def __call__(self, module, args, output):
        self.features["last"] = output


def test_a_callable_hook_that_holds_a_part_of_the_model_is_refused():
    model = mlp()
    model.features = {}
    model[0].register_forward_hook(Tap(model.features))
    with pytest.raises(ValueError, match="inplace=True"):
        accelerate(model)


def test_a_parametrisation_is_the_copys_own():
    model, x = mlp(), torch.randn(3, 130)
    nn.utils.parametrizations.weight_norm(model[0]).eval()
    fast = accelerate(model)
    nn.utils.parametrize.remove_parametrizations(fast[0], "weight")
    assert_close(fast(x), model(x))


def test_a_packed_weight_is_not_exported_by_address():
    with pytest.raises(BufferError, match="clone it"):
        torch.from_dlpack(accelerate(mlp())[0].weight)


def test_a_trial_that_fails_concerns_one_module_only():
    broken, locked, healthy = (nn.MultiheadAttention(44, 2).eval() for _ in range(3))
    broken.in_proj_weight.data[0], locked.lock = torch.nan, threading.Lock()
    rows = explain(accelerate(nn.ModuleList([broken, locked, healthy]).eval(), inplace=True))
    assert [row.arithmetic for row in rows if row.kind == "attention"] == [None, None, "float32"]
