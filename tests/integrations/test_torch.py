"""The PyTorch adapter, against PyTorch's own attention and numerical gradients."""

import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad, gradcheck
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as theirs
from torch.testing import assert_close

import fastattn
import fastattn.reference
from fastattn.integrations.torch import (
    paged_attention,
    ragged_attention,
    restricted_attention,
    sequence_softmax,
)
from fastattn.integrations.torch import scaled_dot_product_attention as ours

SHAPES = (2, 2, 5, 4), (2, 2, 7, 4), (2, 2, 7, 3)


def leaves(*shapes, dtype=torch.float64):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def assert_agrees(operands, **options):
    actual, expected = ours(*operands, **options), theirs(*operands, **options)
    assert_close(actual, expected)
    with torch.no_grad():
        assert_close(ours(*operands, **options), expected)
    grad = torch.randn_like(expected)
    assert_close(*(torch.autograd.grad(y, operands, grad) for y in (actual, expected)))


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    "shapes",
    [
        SHAPES,
        ((9, 4), (5, 4), (5, 3)),
        ((3, 5, 4), (3, 7, 4), (3, 7, 4)),
        ((2, 3, 2, 5, 4), (3, 2, 7, 4), (1, 1, 2, 7, 3)),
        ((5, 4), (2, 3, 7, 4), (2, 1, 7, 3)),
        ((2, 3, 5, 4), (7, 4), (7, 3)),
    ],
)
def test_ranks_and_broadcasting(shapes, is_causal):
    assert_agrees(leaves(*shapes), is_causal=is_causal, scale=0.3)


@pytest.mark.parametrize(("key_heads", "value_heads"), [(2, 2), (1, 3), (2, 3)])
def test_grouped_heads(key_heads, value_heads):
    operands = leaves((2, 6, 5, 4), (2, key_heads, 7, 4), (2, value_heads, 7, 4))
    assert_agrees(operands, enable_gqa=True)


@pytest.mark.parametrize("boolean", [False, True])
@pytest.mark.parametrize("shape", [(5, 7), (5, 1), (2, 5, 7), (2, 1, 1, 7)])
def test_masks(shape, boolean):
    operands = leaves(*SHAPES)
    mask = torch.randn(shape, dtype=torch.float64)
    assert_agrees(operands, attn_mask=mask > 0 if boolean else mask)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bits_and_autocast(dtype):
    operands = leaves(*SHAPES, dtype=torch.float32)
    with torch.autocast("cpu", dtype):
        actual, expected = ours(*operands), theirs(*operands)
    assert_close(actual, expected, atol=0.03, rtol=0.03)
    grads = (torch.autograd.grad(y.sum(), operands) for y in (actual, expected))
    assert_close(*grads, atol=0.05, rtol=0.05)


def test_dropout_follows_the_global_seed():
    operands = leaves(*SHAPES)

    def seeded(*operands):
        torch.manual_seed(1)
        return ours(*operands, dropout_p=0.4, is_causal=True)

    assert torch.equal(seeded(*operands), seeded(*operands))
    assert not torch.equal(seeded(*operands), ours(*operands, dropout_p=0.4, is_causal=True))
    assert gradcheck(seeded, operands)
    assert not ours(*operands, dropout_p=1.0).any()
    state = torch.get_rng_state()
    ours(*operands)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (ours, SHAPES),
        (
            partial(ragged_attention, lengths=[2, 0, 4], softcap=2.0, dropout=0.3, seed=1),
            [(6, 2, 3), (6, 1, 3), (6, 1, 2)],
        ),
        (
            partial(
                ragged_attention,
                lengths=[2, 4],
                chunk=3,
                alibi_slopes=torch.tensor([0.5, 0.1]),
                relative_bias=torch.eye(2, 3),
                sinks=torch.ones(2),
            ),
            [(6, 2, 3)] * 3,
        ),
        (restricted_attention, [(4, 6), (6, 3), (6, 2)]),
        (partial(restricted_attention, output_context=True), [(4, 6), (6, 3), (6, 2)]),
        (partial(sequence_softmax, offsets=torch.tensor([0, 2, 6])), [(6, 2)]),
        (partial(sequence_softmax, index=torch.tensor([4, 0, 4, 1, 0, 4])), [(6, 2)]),
    ],
)
def test_gradcheck_and_no_double_backward(function, shapes):
    operands = leaves(*shapes)
    assert gradcheck(function, operands)
    with pytest.raises(NotImplementedError, match="double backward"):
        torch.autograd.grad(function(*operands).sum(), operands, create_graph=True)


def test_inference_views_its_operands_and_keeps_nothing(monkeypatch):
    calls, attention = [], fastattn.attention
    monkeypatch.setattr(fastattn, "attention", lambda **kw: calls.append(kw) or attention(**kw))
    q = torch.randn(2, 5, 3, 4).transpose(1, 2)
    assert ours(q, q, q).grad_fn is None
    assert np.shares_memory(calls[0]["q"], q.numpy())
    assert "return_lse" not in calls[0]


@pytest.mark.parametrize("changed", range(5))
def test_changes_to_saved_tensors_are_caught(changed):
    tensors = [x.clone() for x in leaves(*SHAPES)] + [torch.zeros(5, 7)]
    tensors.append(ours(*tensors))
    tensors[changed].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        tensors[-1].sum().backward()


def test_lengths_may_change_before_the_backward_pass():
    (x,), lengths = leaves((6,)), torch.tensor([2, 4])
    y = sequence_softmax(x, lengths=lengths)
    lengths += torch.tensor([1, -1])
    expected = sequence_softmax(x, lengths=[2, 4])
    assert_close(*(torch.autograd.grad(z[0], x) for z in (y, expected)))


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("columns", [1, 8])
def test_index_agrees_with_scatter_ops(columns):
    x, grad = leaves((3000, columns), (3000, columns), dtype=torch.float32)
    index = torch.randint(400, (3000,))
    zeros = torch.zeros(400, columns)
    peaks = zeros.scatter_reduce(0, index[:, None].expand_as(x), x, "amax", include_self=False)
    terms = (x - peaks.detach()[index]).exp()
    expected = terms / zeros.index_add(0, index, terms)[index]
    y = sequence_softmax(x, index=index)
    assert_close(y, expected)
    assert_close(*(torch.autograd.grad(z, x, grad) for z in (y, expected)))
    sums = fastattn.sequence_sum(x.detach(), index=index, count=400)
    assert_close(torch.from_numpy(sums), zeros.index_add(0, index, x))


def test_refusals():
    q, k, v, bias = leaves(*SHAPES, (5, 7))
    with pytest.raises(NotImplementedError, match="attn_mask"):
        ours(q, k, v, bias)
    with pytest.raises(ValueError, match="CPU"):
        ours(q.to("meta"), k, v)
    with pytest.raises(TypeError, match="dtype"):
        ours(q.float(), k, v)
    with pytest.raises(ValueError, match="enable_gqa"):
        ours(q.repeat(1, 2, 1, 1), k, v)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_tangents_are_refused():
    x = torch.ones(3, 4)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        ours(forward_ad.make_dual(x, x), x, x)


def test_importing_fastattn_imports_no_framework():
    code = (
        "import sys, fastattn.integrations; assert not {'torch', 'transformers'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("causal_bias", [causal_upper_left, causal_lower_right])
def test_causal_bias_objects(causal_bias):
    assert_agrees(leaves(*SHAPES), attn_mask=causal_bias(5, 7))
    with pytest.raises(ValueError, match="is_causal must be False"):
        ours(*leaves(*SHAPES), attn_mask=causal_bias(5, 7), is_causal=True)


def test_a_causal_bias_for_other_lengths_is_refused():
    with pytest.raises(ValueError, match="5 queries and 7 keys"):
        ours(*leaves(*SHAPES), attn_mask=causal_lower_right(5, 6))


@pytest.mark.parametrize(
    ("name", "value"),
    [("attn_mask", np.ones((5, 7))), ("dropout_p", "0.1"), ("scale", "1"), ("window", 3)],
)
def test_an_argument_of_the_wrong_type_is_named(name, value):
    with pytest.raises(TypeError, match=f"^{name} must be"):
        ours(*leaves(*SHAPES), **{name: value})


@pytest.mark.parametrize("requires_grad", [False, True])
def test_operands_can_still_be_resized(requires_grad):
    x, mask = torch.ones(2, 3, 4), torch.ones(3, 3, dtype=torch.bool)
    ours(x, x, x.clone().requires_grad_(requires_grad), mask)
    assert (x.resize_(1000).numel(), mask.resize_(1000).numel()) == (1000, 1000)


def test_lazy_signs_and_freed_storage():
    x = torch.randn(2, 3, 4)
    negated = torch.complex(x, x).conj().imag
    assert_close(ours(x, x, negated), -ours(x, x, x))
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage has been freed"):
        ours(x, x, x)


def test_bfloat16_gradients_survive_an_offset_in_the_values():
    q, k, v, grad = (x.detach().bfloat16() for x in leaves(*[(2, 4, 64, 32)] * 4))

    def gradients(function, dtype):
        operands = [x.to(dtype).requires_grad_() for x in (q, k, v + 30)]
        return torch.autograd.grad(function(*operands), operands, grad.to(dtype))

    pairs = zip(gradients(ours, torch.bfloat16), gradients(theirs, torch.float64), strict=True)
    for got, expected in pairs:
        assert (got - expected).abs().sum() < 0.01 * expected.abs().sum()


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"window": (None, 1), "q_offset": "end", "softcap": 2.0},
        {"chunk": (2, None), "q_offset": torch.tensor([0, 2]), "sinks": torch.ones(2)},
        {"alibi_slopes": torch.tensor([0.5, 0.1]), "relative_bias": torch.eye(2, 3), "q_offset": 1},
    ],
)
def test_score_options(options, requires_grad):
    operands = [x.requires_grad_(requires_grad) for x in leaves(*SHAPES)]
    arrays = {name: x.numpy() if torch.is_tensor(x) else x for name, x in options.items()}
    expected = fastattn.reference.attention(*(x.detach().numpy() for x in operands), **arrays)
    assert_close(ours(*operands, **options), torch.from_numpy(expected))


def test_integers_are_asked_for_and_have_no_gradient():
    q, k, v = leaves(*[(1, 2, 512, 64)] * 3, dtype=torch.float32)
    with pytest.raises(NotImplementedError, match="quantize"):
        ours(q, k, v, quantize="int8")
    with torch.no_grad():
        expected = fastattn.attention(*(x.detach().numpy() for x in (q, k, v)), quantize="int16")
        assert torch.equal(ours(q, k, v, quantize="int16"), torch.from_numpy(expected))


def test_paged_attention():
    q, keys, values = leaves((2, 4, 8), (5, 2, 3, 8), (5, 2, 3, 6))
    table, lengths = torch.tensor([[4, 0], [1, -1]]), [5, 2]
    with pytest.raises(NotImplementedError, match="paged_attention"):
        paged_attention(q, keys, values, table, lengths)
    with torch.no_grad():
        k, v = (torch.cat([x[4], x[0]], 1)[:, :5] for x in (keys, values))
        expected = theirs(q[0, :, None], k, v, enable_gqa=True)[:, 0]
        assert_close(paged_attention(q, keys, values, table, lengths)[0], expected)
