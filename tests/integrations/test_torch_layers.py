"""The layers against those of torch.nn, through their state dicts."""

import pickle

import numpy as np
import pytest
import torch

from fastattn import nn

pytestmark = pytest.mark.filterwarnings("ignore:enable_nested_tensor")

WIDTH, HEADS, INNER = 24, 3, 40
SOURCE, TARGET = np.random.default_rng(0).standard_normal((2, 2, 9, WIDTH), np.float32)
TARGET = TARGET[:, :6]
REAL = np.arange(9) < np.array([[9], [4]])
FUTURE = torch.ones(6, 6, dtype=torch.bool).triu(1)
PADDING = torch.from_numpy(~REAL)


@pytest.fixture(params=[(first, act) for first in (True, False) for act in ("relu", "gelu")])
def options(request):
    """Ours and theirs."""
    first, act = request.param
    shared = {"norm_first": first, "layer_norm_eps": 1e-3}
    ours = shared | {"hidden_act": "gelu_erf" if act == "gelu" else act, "num_heads": HEADS}
    return ours, shared | {"activation": act, "dim_feedforward": INNER, "batch_first": True}


def share_weights(ours, theirs):
    torch.manual_seed(0)
    for parameter in theirs.eval().parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    ours.load_state_dict(theirs.state_dict(), source="torch")


def assert_agrees(got, expected):
    np.testing.assert_allclose(got, expected.detach().numpy(), rtol=2e-5, atol=2e-5)


def test_transformer(options):
    ours = nn.Transformer(WIDTH, INNER, encoder_layers=2, decoder_layers=2, **options[0])
    theirs = torch.nn.Transformer(WIDTH, HEADS, 2, 2, **options[1])
    share_weights(ours, theirs)
    masks = {"src_key_padding_mask": PADDING, "memory_key_padding_mask": PADDING}
    expected = theirs(torch.tensor(SOURCE), torch.tensor(TARGET), tgt_mask=FUTURE, **masks)
    got = ours(SOURCE, REAL[:, None], TARGET, None, REAL[:, None], causal=True)[0]
    assert_agrees(got, expected)


@pytest.mark.parametrize("form", ["layer", "stack", "stack_with_norm"])
@pytest.mark.parametrize("side", ["Encoder", "Decoder"])
def test_lone_layers_and_stacks(options, side, form):
    name = f"Transformer{side}"
    ours = getattr(nn, name + "Layer")(WIDTH, INNER, **options[0])
    theirs = getattr(torch.nn, name + "Layer")(WIDTH, HEADS, **options[1])
    if form != "layer":
        norm = torch.nn.LayerNorm(WIDTH, 1e-3) if form == "stack_with_norm" else None
        ours = getattr(nn, name)(2, WIDTH, INNER, **options[0])
        theirs = getattr(torch.nn, name)(theirs, 2, norm)
    share_weights(ours, theirs)
    memory = [SOURCE] if side == "Decoder" else []
    expected = theirs(*map(torch.tensor, [TARGET, *memory]), FUTURE)
    assert_agrees(ours(TARGET, ~FUTURE.numpy(), *memory)[0], expected)


def test_attention():
    ours = nn.MultiHeadAttention(WIDTH, HEADS)
    theirs = torch.nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)
    share_weights(ours, theirs)
    expected = theirs(*map(torch.tensor, (TARGET, SOURCE, SOURCE)), PADDING)[0]
    assert_agrees(ours(TARGET, SOURCE, REAL[:, None])[0], expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("name", "sizes"), [("Linear", (WIDTH, 7)), ("LayerNorm", (WIDTH,))])
def test_trainable_parameters_of_any_type(name, sizes, dtype):
    ours, theirs = getattr(nn, name)(*sizes), getattr(torch.nn, name)(*sizes, dtype=dtype)
    ours.load_state_dict(dict(theirs.named_parameters()), source="torch")
    assert_agrees(ours(SOURCE), theirs.float()(torch.tensor(SOURCE)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_linear_map_from_trainable_tensors(dtype):
    theirs = torch.nn.Linear(WIDTH, 7, dtype=dtype)
    ours = nn.Linear.from_weights(theirs.weight, theirs.bias)
    assert_agrees(ours(SOURCE), theirs.float()(torch.tensor(SOURCE)))


STATED = {"hidden_act": "relu", "norm_first": False}


@pytest.mark.parametrize(
    ("make", "missing"),
    [
        (lambda: nn.TransformerEncoder(1, 8, 8, num_heads=2), "hidden_act and norm_first"),
        (lambda: nn.TransformerDecoder(1, 8, 8, num_heads=2, norm_first=True), "hidden_act"),
        (lambda: nn.TransformerEncoderLayer(8, 8, 2, hidden_act="relu"), "norm_first"),
        (lambda: nn.TransformerDecoderLayer(8, 8, 2, None, 0, 0, False, "relu"), "norm_first"),
        (lambda: nn.Transformer(8, 8, **STATED), "num_heads"),
        (lambda: nn.Transformer(8, 8, **STATED).decoder.blocks[1], "num_heads"),
        (lambda: pickle.loads(pickle.dumps(nn.FeedForward(8, 8))), "hidden_act"),
        (lambda: nn.RMSNorm(8), "eps"),
    ],
)
def test_a_setting_whose_default_differs_must_be_stated(make, missing):
    with pytest.raises(ValueError, match=f"built with {missing} stated"):
        make().load_state_dict({}, source="torch")


def test_a_subclass_may_state_the_settings():
    class Block(nn.TransformerEncoderLayer):
        def __init__(self):
            super().__init__(WIDTH, INNER, HEADS, **STATED)

    ours, theirs = Block(), torch.nn.TransformerEncoderLayer(WIDTH, HEADS, INNER, batch_first=True)
    share_weights(ours, theirs)
    assert_agrees(ours(SOURCE)[0], theirs(torch.tensor(SOURCE)))
