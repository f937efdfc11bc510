"""The operators over lists of rows, on tensors, and PyTorch Geometric's layers built on them."""

import runpy
import warnings

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import fastattn
from fastattn.integrations.torch import sequence_softmax, sequence_sum, sparse_attention
from fastattn.integrations.torch._operators import dispatch, list_schemas

from manual import ROOT

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # it calls parts of PyTorch that are deprecated
    from torch_geometric.nn import GATConv, TransformerConv

pytestmark = pytest.mark.filterwarnings("ignore:::torch", "ignore:.*torch.jit")

# Each is four lists over five rows.
ROWS, INDEX = torch.tensor([4, 0, 0, 2, 1, 4]), torch.tensor([3, 0, 0, 1, 3, 0])
FORMS = {
    "lengths": {"rows": ROWS.tolist(), "lengths": [[4], [3, 0, 1, 2]]},
    "offsets": {"rows": ROWS.int(), "offsets": torch.tensor([0, 3, 3, 4, 6])},
    "index": {"rows": ROWS, "index": INDEX},
    "table": {"rows": torch.tensor([[4, 0, 0], [-1, -1, -1], [-1, 2, -1], [1, -1, 4]])},
}
QKV = [(4, 4, 3), (5, 2, 3), (5, 2, 2)]


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()


def leaves(shapes, dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def with_gradients(function, inputs):
    output = function(*inputs)
    return output, torch.autograd.grad(output.sin().sum(), inputs)


def attention(form, has_last):
    edges = FORMS[form]

    def call(q, k, v, bias=None, function=sparse_attention):
        return function(q, k, v, bias=bias, scale=0.7, **edges)

    return call, QKV + [(np.shape(edges["rows"])[-1], 4)] * has_last, fastattn.sparse_attention


def sums(form, has_last):
    edges = FORMS[form] | ({"count": 6} if form == "index" else {})

    def call(x, weights=None, function=sequence_sum):
        return function(x, weights=weights, **edges)

    return call, [(5, 2, 3)] + [(*np.shape(edges["rows"]), 2)] * has_last, fastattn.sequence_sum


@pytest.fixture(params=[attention, sums])
def kind(request):
    return request.param


@pytest.mark.parametrize("has_last", [False, True])
@pytest.mark.parametrize("form", FORMS)
class TestEveryForm:
    def test_each_path_gives_numpys_result(self, kind, form, has_last, monkeypatch):
        call, shapes, on_arrays = kind(form, has_last)
        inputs = leaves(shapes)
        expected = call(*(x.detach().numpy() for x in inputs), function=on_arrays)
        assert np.array_equal(call(*inputs).detach(), expected)
        with torch.no_grad():
            assert np.array_equal(call(*inputs), expected)
            monkeypatch.setattr(dispatch, "_SMALL", 0)
            assert np.array_equal(call(*inputs), expected)

    def test_gradcheck(self, kind, form, has_last):
        call, shapes, _ = kind(form, has_last)
        assert torch.autograd.gradcheck(call, leaves(shapes))

    def test_one_compiled_graph(self, kind, form, has_last):
        call, shapes, _ = kind(form, has_last)
        compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
        inputs = leaves(shapes)
        assert_close(with_gradients(compiled, inputs), with_gradients(call, inputs))

    def test_vmap_of_grad(self, kind, form, has_last):
        call, shapes, _ = kind(form, has_last)
        inputs = leaves([(2, *shape) for shape in shapes])
        gradient = torch.func.grad(lambda *x: call(*x).sin().sum(), tuple(range(len(inputs))))
        assert_close(torch.vmap(gradient)(*inputs), with_gradients(torch.vmap(call), inputs)[1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("operator", "shapes", "options"),
    [
        (list_schemas.SPARSE_ATTENTION, [*QKV, (3, 1)], FORMS["table"]),
        (list_schemas.SPARSE_ATTENTION, QKV, FORMS["index"]),
        (list_schemas.SEQUENCE_SUM, [(5, 2, 3), (6, 2)], FORMS["offsets"]),
        (list_schemas.SEQUENCE_SUM, [(6,)], {"index": INDEX, "count": 5}),
    ],
    ids=lambda x: getattr(x, "name", ""),
)
def test_opcheck(operator, shapes, options, dtype):
    inputs, gradient = leaves(shapes, dtype), operator.gradient
    assert set(torch.library.opcheck(operator.op, inputs, options).values()) == {"SUCCESS"}
    known = dict(zip(operator.arguments, (x.detach() for x in inputs), strict=False)) | options
    known["grad"] = operator(known)[0].cos()
    torch.library.opcheck(gradient.op, [known.get(name) for name in gradient.arguments])


@pytest.mark.parametrize("types", [("float16", "float32"), ("float64", "bfloat16")], ids=str)
def test_a_last_argument_of_another_type_may_be_the_only_one_that_learns(kind, types):
    call, shapes, _ = kind("table", True)
    data = [torch.randn(shape, dtype=getattr(torch, types[0])) for shape in shapes[:-1]]
    (last,) = leaves(shapes[-1:], getattr(torch, types[1]))
    (got,) = torch.autograd.grad(call(*data, last).sum(), last)
    (expected,) = torch.autograd.grad(call(*(x.double() for x in (*data, last))).sum(), last)
    assert_close(got, expected)


def test_fixed_weights_cost_no_gradient(monkeypatch):
    call, shapes, _ = sums("index", True)
    x, weights = leaves(shapes)
    expected = with_gradients(call, [x, weights])[1][0]
    monkeypatch.delattr("fastattn.sequence._lists.Lists.products")

    def loss(x):
        return call(x, weights.detach()).sin().sum()

    for run in loss, torch.compile(loss, fullgraph=True, backend="aot_eager"):
        assert_close(torch.autograd.grad(run(x), x)[0], expected)
    assert_close(torch.vmap(torch.func.grad(loss))(x[None])[0], expected)


def test_the_output_and_the_rows_may_change_before_the_backward_pass():
    inputs, rows = leaves(QKV), ROWS.clone()
    expected = torch.autograd.grad(sparse_attention(*inputs, rows, index=INDEX).sum(), inputs)
    output = sparse_attention(*inputs, rows, index=INDEX).add_(1)
    rows.zero_()
    assert_close(torch.autograd.grad(output.sum(), inputs), expected)


def test_only_an_eager_call_can_do_without_count():
    def call(x):
        return sequence_sum(x, index=INDEX)

    inputs = leaves([(6, 2)])
    expected = with_gradients(lambda x: x.new_zeros(4, 2).index_add(0, INDEX, x), inputs)
    assert_close(with_gradients(call, inputs), expected)
    for traced in torch.compile(call, backend="aot_eager"), torch.func.jacrev(call):
        with pytest.raises(ValueError, match="count must be given"):
            traced(*inputs)
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match="count must be given"):
        torch.compile(call, fullgraph=True, backend="aot_eager")(*inputs)


def test_an_exported_program_follows_the_size_of_the_graph():
    class Model(torch.nn.Module):
        def forward(self, x, edges):
            y = sparse_attention(x, x, x, edges[0], index=edges[1])
            return sequence_sum(y, rows=edges[0], index=edges[1], count=x.shape[0])

    free, example = torch.export.Dim.DYNAMIC, (torch.randn(5, 2, 3), torch.stack([ROWS, INDEX]))
    program = torch.export.export(Model(), example, dynamic_shapes=({0: free}, {1: free}))
    other = torch.randn(9, 2, 3), torch.randint(9, (2, 20))
    assert_close(program.module()(*other), Model()(*other))


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({}, "or else index"),
        ({"lengths": 6}, "lengths must"),
        ({"offsets": []}, "offsets must"),
        ({"index": [-2] * 6}, "index must not be negative"),
        ({"index": INDEX, "count": -1}, "count must"),
        ({"index": INDEX.float()}, "index must hold integers"),
        ({"lengths": [6], "count": 1}, "count needs index"),
        ({"lengths": [1], "rows": [6]}, "rows must name"),
        ({"lengths": [6], "weights": [1.0] * 6}, "weights must be a tensor"),
    ],
)
def test_a_bad_sum_is_named_though_the_result_is_allocated_first(bad, message, grad):
    with pytest.raises((ValueError, TypeError), match=message):
        sequence_sum(torch.ones(6, 2**13, requires_grad=grad), **bad)


def graph(dtype):
    """Unsorted edges with duplicates. Node 0 has no edge, and the last two have none coming in."""
    edges = torch.stack([torch.randint(1, 30, (200,)), torch.randint(1, 28, (200,))])
    return leaves([(30, 7)], dtype)[0], torch.cat([edges, edges[:, :20]], 1)


def gat(conv, x, edges):
    sources, targets = edges
    values = conv.lin(x).view(len(x), conv.heads, -1)
    logits = (values * conv.att_src).sum(-1)[sources] + (values * conv.att_dst).sum(-1)[targets]
    weights = sequence_softmax(torch.nn.functional.leaky_relu(logits, 0.2), index=targets)
    y = sequence_sum(values, rows=sources, weights=weights, index=targets, count=x.shape[0])
    return y.flatten(1) + conv.bias


def transformer(conv, x, edges):
    maps = conv.lin_query, conv.lin_key, conv.lin_value
    q, k, v = (linear(x).view(len(x), conv.heads, -1) for linear in maps)
    return sparse_attention(q, k, v, edges[0], index=edges[1]).flatten(1) + conv.lin_skip(x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("port", "layer", "options"),
    [(gat, GATConv, {"add_self_loops": False}), (transformer, TransformerConv, {})],
    ids=["GATConv", "TransformerConv"],
)
def test_ports_match_pytorch_geometric(port, layer, options, dtype):
    conv, (x, edges) = layer(7, 5, heads=3, **options).to(dtype), graph(dtype)
    inputs = [x, *conv.parameters()]
    got = with_gradients(lambda *_: port(conv, x, edges), inputs)
    assert_close(got, with_gradients(lambda *_: conv(x, edges), inputs))


@torch.no_grad()
def test_the_example_is_gatconv():
    conv, (x, edges) = GATConv(7, 5, 3, add_self_loops=False, bias=False), graph(torch.float32)
    arguments = x, edges, conv.lin.weight, torch.cat([conv.att_src, conv.att_dst])
    example = runpy.run_path(str(ROOT / "examples/gat.py"))["gat"]
    got = example(*(tensor.detach().numpy() for tensor in arguments))
    assert_close(torch.from_numpy(got), conv(x, edges))
