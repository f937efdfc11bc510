"""Checks the installed package: its files, and every kernel family on every target it has.

Needs nothing but the package's own dependencies. Run it from outside the checkout. A build
without threads fails, unless the argument is --serial.
"""

import pickle
import sys
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose

import fastattn
from fastattn import _kernels, nn, reference

FORMAT_1 = Path(__file__).parents[1] / "data/layers_format_1.pickle"
FILES = "py.typed _kernels.pyi cuda/band.cu cuda/common.cuh cuda/padding.cu cuda/sequence.cu"
TOLERANCES = {np.float16: 2**-9, np.float32: 1e-5, np.float64: 1e-12}

rng = np.random.default_rng(0)


def normal(dtype, *shape):
    return rng.standard_normal(shape).astype(dtype)


def assert_close(got, expected, tolerance):
    if not isinstance(got, tuple):
        got, expected = (got,), (expected,)
    for one, other in zip(got, expected, strict=True):
        assert one.shape == other.shape
        assert_allclose(one, other, rtol=0, atol=tolerance * np.abs(other).max(initial=1))


def check(name, *arrays, saved=(), **options):
    """Compare an operator with its reference, which does without the `saved` forward results."""
    got = getattr(fastattn, name)(*arrays, *saved, **options)
    expected = getattr(reference, name)(*(x.astype(np.float64) for x in arrays), **options)
    assert_close(got, expected, TOLERANCES[arrays[0].dtype.type])
    return got


def check_band(dtype):
    # Five taps; a query is [key-sized part | a bias per tap].
    inputs = normal(dtype, 10, 25), normal(dtype, 14, 20), normal(dtype, 14, 19)
    output, weights = check("restricted_attention", *inputs)
    check("restricted_attention_backward", normal(dtype, *output.shape), *inputs, weights)


def check_softmax(dtype):
    lengths = [100] * 4000  # enough to start the threads
    y = check("sequence_softmax", normal(dtype, sum(lengths)), lengths=lengths)
    check("sequence_softmax_backward", normal(dtype, 110), y[:110], lengths=[100, 0, 10])


def check_mask(dtype):
    options = {"offsets": [0, 2, 4], "source_offsets": [0, 21, 26], "mask_value": -9}
    check("attention_padding_mask", normal(dtype, 4, 21), **options)


def check_attention(dtype):
    causal = {"causal": True, "q_offset": "end"}
    k, v = normal(dtype, 2, 1, 2, 70, 24)
    for queries in (1, 37):  # decoding has its own tiles
        q, grad = normal(dtype, 2, 1, 4, queries, 24)
        saved = check("attention", q, k, v, return_lse=True, **causal)
        check("attention_backward", grad, q, k, v, saved=saved, **causal)


def check_linear():
    x, weight, bias = normal(np.float32, 13, 70), normal(np.float32, 37, 70), normal(np.float32, 37)
    expected = np.maximum(np.einsum("ik,jk->ij", x, weight, dtype=np.float64) + bias, 0)
    layer = nn.Linear(70, 37, activation="relu")
    layer.load_state_dict({"weight": weight, "bias": bias})
    exact = layer(x)
    assert_close(exact, expected, 1e-5)

    layer = nn.Linear(70, 37, activation="relu", quantize="int8")
    layer.load_state_dict({"weight": weight, "bias": bias})
    rounded = layer(x)
    assert_close(rounded, expected, 2e-2)
    assert (np.abs(rounded - exact).max() > 1e-3) == _kernels.has_tiles(np.dtype("int8"))


def check_old_pickle():
    transformer, x, expected = pickle.loads(FORMAT_1.read_bytes())
    assert_close(transformer(x, None, x)[0], expected, 1e-5)


def check_threads():
    assert fastattn.info()["openmp"], "this build has no OpenMP, and so runs on one thread"
    x = normal(np.float32, 8, 256, 32)
    fastattn.set_num_threads(1)
    alone = fastattn.attention(x, x, x)
    fastattn.set_num_threads(2)
    assert (fastattn.attention(x, x, x) == alone).all()


def main():
    package = Path(fastattn.__file__).parent.resolve()
    assert package.is_relative_to(Path(sys.prefix).resolve()), package
    for name in FILES.split():
        assert (package / name).is_file(), name

    if sys.argv[1:] != ["--serial"]:
        check_threads()
    fastattn.set_num_threads(2)
    for target in fastattn.info()["available_isas"]:
        print(target, flush=True)
        _kernels.select_isa(target)
        for family in (check_band, check_softmax, check_mask, check_attention):
            for dtype in TOLERANCES:
                family(dtype)
        check_linear()
        check_old_pickle()


if __name__ == "__main__":
    main()
