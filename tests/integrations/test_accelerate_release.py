"""The accelerated models that record_accelerated.py stored still open, and give their results."""

import copy
import io
import lzma
import pickle
from pathlib import Path

import pytest
import torch
from release import record_accelerated

from fastattn.integrations.torch import accelerate, explain, load

DATA = Path(__file__).parents[1] / "data"
CASES = {
    f"{path.parent.name}-{name}": case | {"is_numbered": path.parent.name != "release_970cba5"}
    for path in sorted(DATA.glob("release_*/accelerated.pickle"))
    for name, case in pickle.loads(path.read_bytes()).items()
}
BOUNDS = {None: 2e-5, "int16": 0.005, "int8": 0.03}  # against the original
INTEGER_TOLERANCE = 1e-3  # another instruction set may round an activation to the next integer
BFLOAT16_TOLERANCE = 2**-7


@pytest.fixture(params=CASES)
def case(request):
    if CASES[request.param]["quantize"]:
        request.getfixturevalue("int8_isa")
    return CASES[request.param]


@pytest.fixture
def fast(case):
    if "pickle" in case:
        return pickle.loads(lzma.decompress(case["pickle"]))
    return torch.load(io.BytesIO(lzma.decompress(case["torch.save"])), weights_only=False)


def output(model, case):
    result = model(**case["inputs"])
    return result if torch.is_tensor(result) else result[0]


def error(got, want):
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    return ((got.float() - want.float()).abs().sum() / want.float().abs().sum()).item()


def assert_near(got, want, bound):
    assert error(got, want) <= bound + BFLOAT16_TOLERANCE * (want.dtype is torch.bfloat16)


def assert_gives_its_result(model, case):
    got = output(model, case)
    if case["quantize"] == "int8":  # whose rounding depends on the CPU, and once had no rotation
        assert_near(got, case["original"], BOUNDS["int8"])
    elif case["quantize"] and case["class"] == "GPT2LMHeadModel" and not case["is_numbered"]:
        # Its tied output layer was stored whole, and now runs in float32.
        assert error(got, case["original"]) <= error(case["output"], case["original"])
    else:
        assert_near(got, case["output"], INTEGER_TOLERANCE if case["quantize"] else BOUNDS[None])


def test_it_gives_its_result_and_copies_again(fast, case):
    assert case["class"] in [cls.__name__ for cls in type(fast).__mro__]
    assert_gives_its_result(fast, case)
    for again in pickle.loads(pickle.dumps(fast)), copy.deepcopy(fast):
        assert torch.equal(output(again, case), output(fast, case))


def test_its_state_dict_is_ordinary_and_loads(fast, case):
    state = {name: x.clone() for name, x in fast.state_dict().items()}
    assert {type(x) for x in fast.state_dict().values()} == {torch.Tensor}
    assert {name: tuple(x.shape) for name, x in state.items()} == case["shapes"]
    fast.load_state_dict({name: torch.zeros_like(x) for name, x in state.items()})
    assert not output(fast, case).any()
    fast.load_state_dict(state)
    assert_near(output(fast, case), case["original"], BOUNDS[case["quantize"]])


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_it_can_be_accelerated_again(fast, case, quantize):
    again = accelerate(fast, quantize)
    assert_near(output(again, case), case["original"], BOUNDS[quantize or case["quantize"]])
    assert_gives_its_result(fast, case)


def test_it_is_explained(fast, case):
    asked = case["quantize"] or "float32"
    has_linear = any(row.kind == "linear" for row in explain(fast))  # convolutions stop at int16
    assert (asked if has_linear or asked != "int8" else "int16") in {
        row.arithmetic for row in explain(fast)
    }


@pytest.mark.parametrize("path", sorted(DATA.glob("release_*/*.safetensors")), ids=lambda x: x.stem)
def test_a_saved_file_loads(path, int8_isa):
    model, _ = getattr(record_accelerated, path.stem.partition("-")[0])()
    assert_gives_its_result(load(model, path), CASES[f"{path.parent.name}-{path.stem}"])
