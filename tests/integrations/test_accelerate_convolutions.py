"""`accelerate` on convolutions and norms, alone and fused."""

import copy
import pickle

import pytest
import torch
import transformers
from test_accelerate import BOUNDS, error, every_arithmetic
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.testing import assert_close

from fastattn.integrations.torch import accelerate, explain, load, save

LAYERS = {
    "time": lambda: nn.Conv1d(130, 140, 3, stride=2, padding=2, dilation=2),
    "same": lambda: nn.Conv1d(130, 140, 4, padding="same", bias=False),
    "groups": lambda: nn.Conv1d(130, 140, 5, groups=2),
    "depthwise": lambda: nn.Conv1d(130, 130, 7, padding=3, groups=130),
    "image": lambda: nn.Conv2d(130, 140, (2, 3), stride=(2, 1), padding=(0, 2), dilation=(1, 2)),
    "pointwise": lambda: nn.Conv2d(130, 140, 1),
    "same image": lambda: nn.Conv2d(3, 50, (3, 2), padding="same"),
    "normed": lambda: parametrizations.weight_norm(nn.Conv1d(130, 140, 3, groups=2), dim=2),
}
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def input_for(layer):
    return torch.randn(2, layer.in_channels, *(11, 9)[: len(layer.kernel_size)])


def trained(model):
    """Fresh norms change nothing, and so would hide faults."""
    for name, x in model.state_dict().items():
        if x.ndim == 1 and "original" not in name:
            x.uniform_(0.5, 1.5)
    return model.eval()


def operators(model, x):
    model(x)
    with torch.profiler.profile(acc_events=True) as profile:
        model(x)
    return " ".join({event.name for event in profile.events()})


@every_arithmetic
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_gives_pytorchs_values_and_strides(name, quantize):
    model = LAYERS[name]().eval()
    fast, x = accelerate(model, quantize), input_for(model)
    for given in x, x.movedim(1, -1).contiguous().movedim(-1, 1), x[..., :8], x[0], x[:0]:
        got, want = fast(given), model(given)
        assert got.stride() == want.stride() or not want.numel()
        assert not want.numel() or error(got, want) < BOUNDS[quantize and "int16"]
    assert "convolution" not in operators(fast, x)
    assert [(row.kind, bool(row.arithmetic)) for row in explain(fast)] == [("convolution", True)]
    for bad in x[:, 1:], x[..., :0], x.double():
        with pytest.raises(RuntimeError):
            fast(bad)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_copied_saved_loaded_and_differentiated(name, tmp_path):
    model, other = LAYERS[name]().eval(), LAYERS[name]().eval()
    fast, x = accelerate(model, "int16"), input_for(model)
    save(fast, tmp_path / "file")
    twins = [
        copy.deepcopy(fast),
        load(LAYERS[name](), tmp_path / "file"),
        accelerate(fast, "int16"),
    ]
    for twin in twins + ([] if name == "normed" else [pickle.loads(pickle.dumps(fast))]):
        assert torch.equal(twin(x), fast(x))
    assert_close(fast.state_dict(), model.state_dict(), atol=1e-4, rtol=0)
    fast.load_state_dict(other.state_dict())
    assert error(fast(x), other(x)) < BOUNDS["int16"]
    assert error(torch.compile(fast, backend="aot_eager")(x), other(x)) < BOUNDS["int16"]
    gradients = (torch.autograd.grad(m(x.requires_grad_()).sum(), x)[0] for m in (fast, other))
    assert error(*gradients) < BOUNDS["int16"]


def test_later_changes_to_a_layer_are_followed():
    model = LAYERS["normed"]().eval()
    fast, x = accelerate(model), input_for(model)
    for change in (
        lambda m: m.parametrizations.weight.original0.data.mul_(2),
        lambda m: setattr(m, "stride", (2,)),
        lambda m: setattr(m, "padding", (3,)),
        lambda m: vars(m).update(stride=(1,), padding="same"),
        lambda m: vars(m).update(stride=2, padding="valid"),
        lambda m: parametrize.remove_parametrizations(m, "weight"),
    ):
        fast(x), change(fast), change(model)
        assert error(fast(x), model(x)) < BOUNDS[None]


def test_what_pytorch_keeps_has_a_reason():
    kept = [nn.Conv1d(8, 8, 3, padding_mode="reflect"), nn.Conv2d(8, 8, 3, groups=2)]
    kept += [nn.Conv3d(2, 2, 1), nn.ConvTranspose1d(2, 2, 1)]
    rows = explain(accelerate(nn.ModuleList([*kept, nn.Linear(2, 2)]).eval()))[:-1]
    assert [(row.kind, row.arithmetic) for row in rows] == [("convolution", None)] * 4
    assert all(
        map(str.__contains__, [x.reason for x in rows], ["reflect", "faster", "three", "three"])
    )


class Viewer(nn.Module):
    def forward(self, x):
        return x.view(len(x), -1).view(x.shape)


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, lambda n: nn.GroupNorm(4, n)])
def test_a_norm_is_folded_in_and_other_code_can_still_view(norm):
    first = nn.Conv2d(3, 52, 3), norm(52), nn.ReLU(inplace=True)
    model = trained(nn.Sequential(nn.Sequential(*first, Viewer(), nn.Conv2d(52, 48, 1)), Viewer()))
    fast, x = accelerate(model), torch.randn(2, 3, 9, 8)
    assert not any(name in operators(fast, x) for name in ("convolution", "_norm", "relu"))
    seen = []
    for change in (
        lambda m: m[0][1].weight.data.mul_(2),
        lambda m: setattr(m[0][1], "eps", 0.5),
        lambda m: m[0][1]._buffers.update(running_mean=None, running_var=None),
        lambda m: m[0][1].train(),
        lambda m: m[0][0].register_forward_hook(lambda *y: seen.append(y[2].view(-1).clone())),
    ):
        change(fast), change(model)
        assert error(fast(x), model(x)) < BOUNDS[None]
    assert_close(*seen)


@every_arithmetic
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("resnet", {"depths": [1, 2], "hidden_sizes": [256, 512]}),
        ("resnet", {"depths": [2], "hidden_sizes": [128], "layer_type": "basic"}),
        ("wav2vec2", {"feat_extract_norm": "group"}),
        ("wav2vec2", {"feat_extract_norm": "layer", "conv_bias": True}),
        ("wav2vec2-conformer", {}),
    ],
)
def test_a_whole_model_runs_no_convolution_in_pytorch(kind, options, quantize):
    x = torch.randn(2, 3, 33, 40) if kind == "resnet" else torch.randn(2, 3000)
    if kind != "resnet":
        options = options | {"hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
        options |= {"conv_dim": [128] * 7, "num_conv_pos_embedding_groups": 2}
    model = trained(
        transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **options))
    )
    fast = accelerate(model, quantize)
    assert error(fast(x)[0], model(x)[0]) < BOUNDS[quantize]
    assert fast(x)[0].stride() == model(x)[0].stride()
    assert not any(
        name in operators(fast, x) for name in ("convolution", "batch_norm", "group_norm")
    )


def test_norms_run_on_the_kernel_unless_they_are_another_function():
    families = transformers.models
    norms = [nn.LayerNorm(33), nn.RMSNorm(33, eps=0.1), nn.LayerNorm((4, 33))]
    norms += [
        families.llama.modeling_llama.LlamaRMSNorm(33),
        families.gemma.modeling_gemma.GemmaRMSNorm(33),
    ]
    model, x = trained(nn.Sequential(*norms, nn.Linear(33, 2))), torch.randn(2, 4, 33)
    fast = accelerate(model)
    for given in x, x.mT.contiguous().mT:
        assert_close([norm(given) for norm in fast[:-1]], [norm(given) for norm in norms])
    on_kernel = [not any(y in operators(z, x) for y in ("norm", "rsqrt")) for z in fast[:-1]]
    assert on_kernel == [True, True, False, True, False]


@pytest.mark.filterwarnings("ignore")
def test_a_jit_trace_follows_its_input_or_is_refused():
    model, x = nn.Sequential(nn.Conv1d(8, 64, 3), nn.ReLU()).eval(), torch.randn(2, 8, 20)
    fast = accelerate(model)
    assert_close(torch.jit.trace(fast, x)(2 * x), model(2 * x))
    with pytest.raises(RuntimeError):
        torch.jit.trace(lambda y: torch.conv1d(y, fast[0].weight).relu() + y.sum(), x)


def test_crops_and_tuples_keep_pytorchs_layout():
    pool = nn.MaxPool2d(2, return_indices=True)
    model = nn.Sequential(nn.Sequential(nn.Conv2d(8, 64, 3), pool)).eval()
    x = torch.randn(2, 8, 9, 9)
    for given in x, x.contiguous(memory_format=torch.channels_last)[:, :, 1:]:
        assert accelerate(model)(given)[0].stride() == model(given)[0].stride()
