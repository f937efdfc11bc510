"""The adapter under PyTorch's compilers, tracers and transforms, and its own checks."""

import inspect
from functools import partial

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import scaled_dot_product_attention as theirs
from torch.testing import assert_close

import fastattn
from fastattn.integrations.torch import (
    paged_attention,
    ragged_attention,
    restricted_attention,
    sequence_softmax,
)
from fastattn.integrations.torch import scaled_dot_product_attention as ours
from fastattn.integrations.torch._operators import dispatch, schemas

pytestmark = pytest.mark.filterwarnings(
    "ignore:::torch", "ignore:.*torch.jit", "ignore::torch.jit.TracerWarning"
)

DENSE, RAGGED = [(2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 3)], [(6, 2, 4), (6, 1, 4), (6, 1, 3)]
BAND, PAGES = [(4, 6), (6, 3), (6, 2)], [(2, 4, 8), (5, 2, 3, 8), (5, 2, 3, 6)]
MASK, TABLE = torch.arange(35).reshape(5, 7) % 3 != 1, torch.tensor([[4, 0], [1, 9]])
LENGTHS, INDEX = torch.tensor([2, 4]), torch.tensor([4, 0, 4, 1, 0, 4])
CALLS = {
    "dense": (partial(ours, attn_mask=MASK, enable_gqa=True), DENSE),
    "broadcast": (partial(ours, is_causal=True, scale=0.3), [(5, 8), (2, 3, 7, 8), (3, 7, 3)]),
    "scores": (
        partial(
            ours, enable_gqa=True, window=(3, None), q_offset="end", alibi_slopes=torch.eye(2, 4)
        ),
        DENSE,
    ),
    "ragged": (partial(ragged_attention, lengths=[2, 4], chunk=3, dropout=0.2, seed=2**63), RAGGED),
    "band": (partial(restricted_attention, output_context=True), BAND),
    "softmax": (partial(sequence_softmax, index=INDEX), [(6, 2)]),
    "paged": (partial(paged_attention, page_table=TABLE, kv_lengths=[5, 2]), PAGES),
}
every_call = pytest.mark.parametrize("name", CALLS)


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()


def operands(shapes, *, grad=False, dtype=torch.float32, batch=()):
    return [torch.randn(*batch, *shape, dtype=dtype, requires_grad=grad) for shape in shapes]


def with_gradients(function, inputs):
    output = function(*inputs)
    return output, output.requires_grad and torch.autograd.grad(output.square().sum(), inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("operator", "shapes", "options"),
    [
        (schemas.ATTENTION, DENSE, {"mask": MASK, "dropout": 0.5, "seed": torch.tensor(-1)}),
        (schemas.ATTENTION_WEIGHTS, DENSE[:2], {"mask": MASK}),
        (schemas.RAGGED_ATTENTION, RAGGED, {"lengths": LENGTHS, "window": [1, 1]}),
        (schemas.PAGED_ATTENTION, PAGES, {"page_table": TABLE, "kv_lengths": LENGTHS - 1}),
        (schemas.RESTRICTED_ATTENTION, BAND, {"output_context": True}),
        (schemas.SEQUENCE_SOFTMAX, [(6, 2)], {"index": INDEX}),
    ],
    ids=lambda x: getattr(x, "name", ""),
)
def test_opcheck(operator, shapes, options, dtype):
    gradient = operator.gradient
    inputs = operands(shapes, grad=gradient is not None, dtype=dtype)
    assert set(torch.library.opcheck(operator.op, inputs, options).values()) == {"SUCCESS"}
    if gradient:
        known = dict(zip(operator.arguments, (x.detach() for x in inputs), strict=False)) | options
        results = operator(known)
        known |= dict(zip(operator.results, results, strict=True), grad=results[0].cos())
        torch.library.opcheck(gradient.op, [known.get(name) for name in gradient.arguments])


@every_call
def test_one_compiled_graph(name):
    function, shapes = CALLS[name]
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    inputs = operands(shapes, grad=name != "paged")
    assert_close(with_gradients(compiled, inputs), with_gradients(function, inputs))


def test_inductor_and_its_dropout():
    def model(attend, q, k, v, rate=0.0):
        return attend(q.sin(), k.mT.contiguous().mT, v, MASK, rate, enable_gqa=True) + 1

    compiled, inputs = (
        torch.compile(partial(model, ours), fullgraph=True),
        operands(DENSE, grad=True),
    )
    assert_close(with_gradients(compiled, inputs), with_gradients(partial(model, theirs), inputs))
    with torch.no_grad():
        assert not torch.equal(compiled(*inputs, 0.5), compiled(*inputs, 0.5))


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_dynamic_lengths(strict, tmp_path):
    class Model(torch.nn.Module):
        def forward(self, q, k, lengths):
            x = ours(q, k, k, is_causal=True, q_offset="end")[0].transpose(0, 1)
            return ragged_attention(x, x, x, lengths=lengths, window=(None, 1))

    free = torch.export.Dim.DYNAMIC
    example = (*operands([(1, 2, 6, 4), (1, 2, 7, 4)]), LENGTHS)
    shapes = {2: free}, {2: free}, {0: free}
    program = torch.export.export(Model(), example, dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, tmp_path / "model.pt2")
    other = (*operands([(1, 2, 9, 4), (1, 2, 20, 4)]), torch.tensor([1, 5, 3]))
    assert_close(torch.export.load(tmp_path / "model.pt2").module()(*other), Model()(*other))


@every_call
@pytest.mark.parametrize("tracer", ["make_fx", "pre_dispatch", "jit"])
def test_a_trace_follows_its_input(name, tracer):
    function, shapes = CALLS[name]

    def positional(*inputs):
        return function(*inputs)

    if tracer == "jit":
        traced = torch.jit.trace(positional, operands(shapes))
    else:
        traced = make_fx(positional, pre_dispatch=tracer != "make_fx")(*operands(shapes))
    inputs = operands(shapes)
    assert_close(traced(*inputs), function(*inputs))


@every_call
def test_vmap_and_grad(name):
    function, shapes = CALLS[name]
    first, *others = operands(shapes[:1], batch=[3]) + operands(shapes[1:])
    axes = (-1, *[None] * len(others))
    mapped = torch.vmap(function, axes)(first.movedim(0, -1), *others)
    assert_close(mapped, torch.stack([function(x, *others) for x in first]))
    if name == "paged":
        return
    gradient = torch.func.grad(lambda *x: function(*x).square().sum(), tuple(range(len(shapes))))
    got = torch.vmap(gradient, axes)(first.movedim(0, -1), *others)
    leaves = ([x.clone().requires_grad_() for x in (row, *others)] for row in first)
    expected = zip(*(with_gradients(function, inputs)[1] for inputs in leaves), strict=True)
    assert_close(got, tuple(map(torch.stack, expected)))


def test_transforms_agree_with_pytorchs():
    inputs, masks = operands([(2, 5, 4), (2, 7, 4), (2, 7, 3)]), torch.randn(3, 5, 7)
    for transform in (
        lambda f: torch.vmap(lambda mask: f(*inputs, mask))(masks),
        lambda f: torch.func.jacrev(f, (0, 1, 2))(*inputs),
        lambda f: torch.func.grad(lambda q: torch.vmap(f)(q, *inputs[1:]).square().sum())(
            inputs[0]
        ),
    ):
        assert_close(transform(ours), transform(theirs))


def test_transforms_inside_a_compiled_graph():
    def model(q, k, v):
        return torch.vmap(torch.func.grad(lambda *x: ours(*x).square().sum()))(q, k, v)

    inputs = operands([(2, 5, 4), (2, 7, 4), (2, 7, 3)], batch=[3])
    assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(*inputs), model(*inputs))


def test_vmap_follows_its_setting_for_randomness():
    x = torch.randn(2, 9, 4).expand(2, -1, -1, -1)
    for randomness in "same", "different":
        y = torch.vmap(partial(ours, dropout_p=0.5), randomness=randomness)(x, x, x)
        assert torch.equal(*y) == (randomness == "same")


def test_transforms_refuse_what_has_no_derivative():
    x, bias = operands([(2, 3, 4), (3, 3)])
    with pytest.raises(NotImplementedError, match="double backward"):
        torch.func.jacrev(torch.func.grad(lambda x: ours(x, x, x).sum()))(x)
    with pytest.raises(NotImplementedError, match="attn_mask"):
        torch.func.grad(lambda bias: ours(x, x, x, bias).sum())(bias)
    with pytest.raises(NotImplementedError, match="no gradient for bias"):
        torch.ops.fastattn.attention(x, x, x, bias=bias.requires_grad_())[0].sum().backward()
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda x: ours(x, x, x), (x,), (x,))


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(torch.float64, 1e-10), (torch.float32, 1e-4), (torch.float16, 2e-3), (torch.bfloat16, 1e-2)],
)
def test_pytorchs_own_samples(dtype, tolerance):
    from torch.testing._internal.common_methods_invocations import op_db

    (info,) = (op for op in op_db if op.name == "nn.functional.scaled_dot_product_attention")
    samples = list(info.sample_inputs("cpu", dtype, requires_grad=True))
    assert len(samples) > 10
    for sample in samples:
        inputs, options = [sample.input, *sample.args], dict(sample.kwargs)
        if (mask := options.get("attn_mask")) is not None:
            options["attn_mask"] = mask.detach()
        if options.get("dropout_p"):  # which drops other weights
            output, grads = with_gradients(partial(ours, **options), inputs)
            assert output.shape == theirs(*inputs, **options).shape
            assert [grad.shape for grad in grads] == [x.shape for x in inputs]
            options["dropout_p"] = 0.0
        output = ours(*inputs, **options)
        if mask is not None and mask.is_floating_point():
            options["attn_mask"] = mask.detach().double()
        exact = [x.detach().double().requires_grad_() for x in inputs]
        expected, grad = theirs(*exact, **options), torch.randn_like(output)
        got = output, *torch.autograd.grad(output, inputs, grad)
        wanted = expected, *torch.autograd.grad(expected, exact, grad.double())
        for x, y in zip(got, wanted, strict=True):
            assert x.dtype == dtype
            assert_close(
                x.double(), y, rtol=0, atol=tolerance * max([1, *y.abs().flatten().tolist()])
            )


def test_a_symbolic_trace_follows_the_lengths():
    def model(q, k):
        x = ours(q, k, k, is_causal=True, q_offset="end", scale=q.shape[-1] ** -0.5)
        x = ours(x, x, x, window=(x.shape[1] - 3, 0)).transpose(0, 1)
        return ragged_attention(x, x, x, lengths=[2, x.shape[0] - 2])

    traced = make_fx(model, tracing_mode="symbolic")(*operands([(2, 5, 4), (2, 7, 4)]))
    inputs = operands([(2, 9, 4), (2, 12, 4)])
    assert_close(traced(*inputs), model(*inputs))


def test_a_graph_refuses_tangents_too():
    (x,) = operands([(2, 3, 4)])
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jacfwd(make_fx(lambda x: ours(x, x, x))(x))(x)


def test_loose_argument_types_compile():
    def model(x):
        return ragged_attention(x, x, x, lengths=[[2], [2, 4]], scale=1 / np.sqrt(x.shape[-1]))

    (x,) = operands([(6, 2, 4)])
    assert_close(torch.compile(model, backend="aot_eager")(x), model(x))


def test_functionalize_and_an_empty_vmap():
    (x,) = operands([(2, 3, 4)])
    assert_close(torch.func.functionalize(ours)(x, x, x), theirs(x, x, x))
    assert torch.vmap(partial(sequence_softmax, lengths=[2, 4]))(torch.ones(0, 6)).shape == (0, 6)


def by_token(*shape):
    return torch.randn(shape).transpose(-3, -2)


LAYOUTS = {
    "by token": lambda n: ([by_token(2, n, 4, 16)] * 3, {}),
    "contiguous": lambda n: ([torch.randn(2, 4, n, 16), *[by_token(2, n, 4, 16)] * 2], {}),
    "length first": lambda n: ([torch.randn(n, 2, 4, 16).permute(1, 2, 0, 3)] * 3, {}),
    "one projection": lambda n: (torch.randn(2, n, 3, 4, 16).permute(2, 0, 3, 1, 4).unbind(), {}),
    "bfloat16": lambda n: ([by_token(2, n, 4, 16).bfloat16()] * 3, {"is_causal": True}),
    "padding": lambda n: ([by_token(2, n, 4, 16)] * 3, {"attn_mask": torch.randn(2, 1, 1, n)}),
    "mask by head": lambda n: ([by_token(2, n, 4, 16)] * 3, {"attn_mask": torch.randn(4, n, n)}),
    "narrow values": lambda n: ([*[by_token(2, n, 4, 16)] * 2, by_token(2, n, 4, 8)], {}),
    "shared keys": lambda n: ([by_token(2, n, 4, 16), *[by_token(1, n, 4, 16)] * 2], {}),
    "no batch": lambda n: ([by_token(n, 4, 16)] * 3, {}),
    "dim first": lambda n: ([torch.randn(2, 4, 16, n).mT] * 3, {}),
    "dropout": lambda n: ([by_token(2, n, 4, 16)] * 3, {"dropout_p": 1e-12}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("mode", ["small", "large", "gradient", "compiled"])
def test_results_have_pytorchs_strides(layout, mode):
    inputs, options = LAYOUTS[layout](300 if mode == "large" else 12)
    inputs = [x.detach().requires_grad_(mode == "gradient") for x in inputs]
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    got = (compiled if mode == "compiled" else ours)(*inputs, **options)
    tolerance = 0.03 if layout == "bfloat16" else 1e-5
    assert_close(got, theirs(*inputs, **options), check_stride=True, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: f,
        lambda f: torch.compile(f, fullgraph=True, dynamic=True),
        lambda f: torch.func.grad(lambda *x: f(*x).square().sum()),
        lambda f: lambda q, k: torch.vmap(f, (None, 0))(q, torch.stack([k, -k])),
    ],
    ids=["eager", "inductor", "grad", "vmap"],
)
def test_heads_are_merged_by_a_view(transform):
    def model(q, k):
        return ours(q, k, k).transpose(1, 2).view(2, -1, 64)

    def expected(q, k):
        return ((q @ k.mT / 4).softmax(-1) @ k).transpose(1, 2).reshape(2, -1, 64)

    q, k = by_token(2, 12, 4, 16), by_token(2, 9, 4, 16)
    got = transform(model)(q, k)
    assert_close(got, transform(expected)(q, k), atol=1e-4, rtol=1e-4)


@every_call
@pytest.mark.parametrize("mode", ["small", "large", "gradient"])
def test_results_and_gradients_can_be_freed(name, mode, monkeypatch):
    function, shapes = CALLS[name]
    inputs = operands(shapes, grad=mode == "gradient" and name != "paged")
    expected = function(*inputs)
    if mode == "large":
        monkeypatch.setattr(dispatch, "_SMALL", 0)
    output, grads = with_gradients(function, inputs)
    assert torch.equal(output, expected)
    for result in output, *(grads or ()):
        assert result.untyped_storage().resize_(0).nbytes() == 0


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (restricted_attention, [(40000, 2), (40002, 5), (40002, 3)]),
        (restricted_attention, [(40000, 6), (), ()]),
        (partial(ragged_attention, lengths=[40000]), [(40000, 1, 2), (40000, 1, 2), ()]),
    ],
)
def test_bad_shapes_are_named_though_the_result_is_allocated_first(function, shapes, grad):
    with pytest.raises(ValueError, match="must"):
        function(*[torch.ones(shape, requires_grad=grad) for shape in shapes])


@pytest.mark.parametrize("name", ["dense", "ragged", "paged"])
@pytest.mark.parametrize("keyword", ["casual", "out", "return_lse", "mask"])
def test_an_unknown_keyword_is_refused(name, keyword):
    function, shapes = CALLS[name]
    with pytest.raises(TypeError, match=f"unexpected keyword argument '{keyword}'"):
        function(*operands(shapes), **{keyword: True})


@pytest.mark.parametrize("function", [ours, ragged_attention, paged_attention])
def test_help_shows_the_options(function):
    parameters = inspect.signature(function).parameters
    assert {"scale", "softcap", "window", "quantize"} <= parameters.keys()
    assert "out" not in parameters
    assert "softcap: " in function.__doc__


@pytest.mark.parametrize(
    ("operator", "first"),
    [
        (schemas.ATTENTION, "q k v mask bias q_offset"),
        (schemas.RAGGED_ATTENTION, "q k v lengths offsets kv_lengths kv_offsets"),
        (schemas.PAGED_ATTENTION, "q key_pages value_pages page_table kv_lengths lengths offsets"),
    ],
)
def test_arguments_keep_the_places_that_saved_programs_rely_on(operator, first):
    shared = "alibi_slopes relative_bias sinks seed causal window chunk scale softcap dropout"
    names = f"{first} {shared} quantize".split()
    assert [x.name for x in operator.op._schema.arguments][: len(names)] == names


@pytest.mark.parametrize("name", ["relative_keys", "relative_queries"])
def test_relative_tables_reach_the_kernel_and_refuse_gradients(name):
    x, table = operands([(2, 3, 4), (2, 5, 4)])
    options = {name: table}
    want = torch.from_numpy(fastattn.attention(x, x, x, **options))
    assert_close(ours(x, x, x, **options), want)
    assert_close(torch.vmap(lambda y: ours(y, y, y, **options))(x[None])[0], want)
    x.requires_grad_()
    with pytest.raises(NotImplementedError, match=f"a call with {name}"):
        ours(x, x, x, **options)
    with pytest.raises(NotImplementedError, match=f"a call with {name}"):
        torch.ops.fastattn.attention(x, x, x, **options)[0].sum().backward()


@pytest.mark.parametrize("option", ["scale", "softcap"])
def test_a_number_that_needs_a_gradient_is_refused(option):
    (x,), number = operands([(2, 3, 4)], grad=True), torch.tensor(0.5, requires_grad=True)
    with pytest.raises(NotImplementedError, match=f"no gradient for {option}"):
        ours(x, x, x, **{option: number})
    assert_close(ours(x, x, x, **{option: number.detach()}), ours(x, x, x, **{option: 0.5}))


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor", "export"])
def test_gradients_pass_through_a_transposed_result(backend):
    class Model(torch.nn.Module):
        def forward(self, x, attend=ours):
            q = x.transpose(1, 2)
            return attend(q, q, q).transpose(1, 2).view(2, 12, 64)

    inputs = operands([(2, 12, 4, 16)], grad=True)
    if backend == "export":
        model = torch.export.export(Model(), tuple(inputs)).module()
    else:
        model = torch.compile(Model(), fullgraph=True, backend=backend)
    expected = with_gradients(partial(Model(), attend=theirs), inputs)
    assert_close(with_gradients(model, inputs), expected, atol=1e-4, rtol=1e-4)
