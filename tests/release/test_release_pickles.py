"""The pickles and state dicts that record.py stored give the results that they gave then."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fastattn import nn

from support import BOUNDS, assert_close, relative_error

DATA = Path(__file__).parents[1] / "data"
# Another instruction set may round an activation to the next int16. Weights that were stored in
# int8 without a rotation are rounded again, so the old result and the new each have its error.
TOLERANCES = {None: None, "int16": 1e-3, "int8": 2 * BOUNDS["int8"]}


def cases(*families):
    return [
        pytest.param(case, id=f"{path.parent.name}-{name}")
        for family in families
        for path in sorted(DATA.glob(f"release_*/{family}.pickle"))
        for name, case in pickle.loads(path.read_bytes()).items()
    ]


def quantize_of(case):
    return "int8" if case.get("int8") else case.get("quantize")


def assert_same_result(got, expected, tolerance):
    if isinstance(expected, tuple):
        assert isinstance(got, tuple)
        for one, other in zip(got, expected, strict=True):
            assert_same_result(one, other, tolerance)
    elif expected is None:
        assert got is None
    else:
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
        if expected.dtype.kind == "i":
            assert_array_equal(got, expected)
        else:
            assert_close(got, expected, tolerance)


def assert_behaves_as_recorded(thing, case):
    assert type(thing).__name__ == case["class"]
    # How much memory the same contents take is no part of them.
    attributes = {name: value for name, value in case["attributes"].items() if name != "nbytes"}
    assert {name: getattr(thing, name) for name in attributes} == attributes
    tolerance = TOLERANCES[quantize_of(case)]
    for method, args, kwargs, expected in case["calls"]:
        assert_same_result(getattr(thing, method)(*args, **kwargs), expected, tolerance)


def assert_same_state(layer, expected):
    state = layer.state_dict()
    assert state.keys() == expected.keys()
    for name, array in expected.items():
        if name == "weight" and getattr(layer, "quantize", None) == "int8":
            assert relative_error(state[name], array) < BOUNDS["int8"] / 2
        else:
            assert_array_equal(state[name], array, err_msg=name, strict=True)


@pytest.fixture
def case(request):
    if quantize_of(request.param):
        request.getfixturevalue("int8_isa")
    return request.param


def for_each(*families):
    return pytest.mark.parametrize("case", cases(*families), indirect=True)


@for_each("layers", "caches", "paged_caches", "restricted", "models")
def test_a_pickle_gives_its_results_and_pickles_again(case):
    thing = pickle.loads(case["pickle"])
    again = pickle.loads(pickle.dumps(thing))
    assert_behaves_as_recorded(thing, case)
    assert_behaves_as_recorded(again, case)


@for_each("layers")
def test_a_state_dict_loads_into_a_new_layer_and_is_that_of_the_pickle(case):
    args, kwargs = case["arguments"]
    layer = getattr(nn, case["class"])(*args, **kwargs)
    layer.load_state_dict(case["state_dict"])
    assert_behaves_as_recorded(layer, case)
    assert_same_state(layer, case["state_dict"])
    assert_same_state(pickle.loads(case["pickle"]), case["state_dict"])


@for_each("caches")
def test_a_cache_keeps_its_type_and_entries(case):
    cache = pickle.loads(case["pickle"])
    assert_behaves_as_recorded(cache, case)  # which appends a step
    assert cache.keys.dtype.name == cache.values.dtype.name == case["dtype"]
    for b, (length, (keys, values)) in enumerate(zip(cache.lengths, case["entries"], strict=True)):
        assert_array_equal(cache.keys[b, :, :length].astype(np.float64), keys, strict=True)
        assert_array_equal(cache.values[b, :, :length].astype(np.float64), values, strict=True)


@for_each("decoders")
def test_a_decoder_goes_on_from_its_stored_caches(case):
    decoder, (_, args, kwargs) = pickle.loads(case["pickle"])
    assert_close(decoder(*args, **kwargs)[0], case["result"])
