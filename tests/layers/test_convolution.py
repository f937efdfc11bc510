"""`nn.Conv1d`, and the two-axis convolution under `accelerate`, against float64."""

import pickle
import tracemalloc

import numpy as np
import pytest

from fastattn import _kernels, reference
from fastattn.layers.convolution import Axis, Convolution, as_rows, group_norm
from fastattn.nn import Conv1d

from support import (
    BOUNDS,
    LAYOUTS,
    OUT_LAYOUTS,
    assert_close,
    assert_same_bits,
    assert_same_bits_on_any_team,
    guarded,
    normal,
    poisoned,
    relative_error,
    widen,
)

pytestmark = pytest.mark.usefixtures("isa", "small_int16")
every_arithmetic = pytest.mark.parametrize("quantize", [None, *BOUNDS])


def made(rng, inputs, outputs, taps, quantize=None, **options):
    weight = normal(rng, (outputs, inputs // options.get("groups", 1), taps))
    bias = normal(rng, outputs)
    layer = Conv1d.from_weights(weight, bias, quantize=quantize, **options)
    return layer, lambda x: reference.conv1d(*widen(x, weight, bias), **options)


def test_known_values():
    layer = Conv1d.from_weights([[[1.0, 10.0]]], [0.5], padding=(1, 0), stride=2)
    assert layer([[1.0], [2.0], [3.0]]).tolist() == [[10.5], [32.5]]


@every_arithmetic
def test_any_geometry(rng, quantize):
    for _ in range(60):
        groups = int(rng.choice([1, 1, 2, 3, 17, 70]))
        widths = rng.choice([1, 3, 16, 17, 65], 2) if groups < 17 else rng.choice([1, 1, 1, 2], 2)
        taps, stride, dilation, *ends = rng.integers([1, 1, 1, 0, 0], [6, 4, 4, 9, 9]).tolist()
        options = {"stride": stride, "dilation": dilation, "padding": tuple(ends), "groups": groups}
        layer, exact = made(rng, *(groups * widths).tolist(), taps, quantize, **options)
        x = guarded(normal(rng, (rng.integers(1, 4), rng.choice([13, 20, 130]), layer.in_channels)))
        want = exact(x)
        got = layer(x, out=guarded(poisoned(want.shape)))
        assert relative_error(got, want) < BOUNDS.get(quantize, 1e-6), options


@every_arithmetic
@pytest.mark.parametrize("groups", [1, 2, 140])
def test_a_frame_depends_on_its_window_alone(rng, quantize, groups):
    layer, _ = made(rng, 140, 140, 9, quantize, groups=groups)
    whole = layer(x := normal(rng, (3, 120, 140)))
    assert_same_bits(layer(x[1, 40:60]), whole[1, 40:52])
    assert_same_bits_on_any_team(lambda: layer(x))
    assert_same_bits(pickle.loads(pickle.dumps(layer))(x), whole)
    again = Conv1d(140, 140, 9, groups=groups, quantize=quantize)
    again.load_state_dict(layer.state_dict(), source="torch")
    assert_same_bits(again(x), whole)
    x[:, 50] = np.nan
    assert np.isnan(layer(x)).any((0, 2)).nonzero()[0].tolist() == [*range(42, 51)]


def test_layouts_and_empty_batches(rng):
    (layer, _), x = made(rng, 6, 6, 3, padding=1), normal(rng, (2, 9, 6))
    for arrange in LAYOUTS.values():
        assert_same_bits(layer(arrange(x)), layer(x))
    for layout in OUT_LAYOUTS:
        assert_same_bits(layer(x, out=poisoned(x.shape, layout=layout)), layer(x))
    assert layer(x[:0]).shape == (0, 9, 6)
    assert_same_bits(layer(x), layer(x, out=x))


def test_the_windows_are_never_all_in_memory(rng):
    (layer, _), x = made(rng, 64, 1, 64), normal(rng, (20_000, 64))
    tracemalloc.start()
    layer(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Conv1d(4, 6, 3, groups=4), ValueError, "groups must divide"),
        (lambda: Conv1d(4, 6, 3, stride=0), ValueError, "stride"),
        (lambda: Conv1d(4, 6, 3, padding=-1), ValueError, "padding"),
        (lambda: Conv1d(4, 6, 3, padding=(1, 2, 3)), TypeError, "padding"),
        (lambda: Conv1d(4, 6, 3)(np.ones((2, 4))), ValueError, "at least 3 frames"),
        (lambda: Conv1d(4, 6, 3)(np.ones((9, 5))), ValueError, "last axis of 4"),
        (lambda: Conv1d(4, 6, 1)(np.ones(4)), ValueError, "x must"),
        (lambda: Conv1d.from_weights(np.ones((2, 3))), ValueError, "weight must"),
        (lambda: Conv1d.from_weights(np.ones((2, 3, 1)), np.ones(3)), ValueError, "bias must"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()


@every_arithmetic
@pytest.mark.parametrize("groups", [1, 2, 70])
@pytest.mark.parametrize("join", _kernels.JOINS)
def test_two_axes_and_the_epilogue(rng, quantize, groups, join):
    weight, x = normal(rng, (70, 70 // groups, 2, 3)), normal(rng, (2, 9, 21, 70))
    padded = np.pad(x, [(0, 0), (1, 0), (0, 0), (0, 0)]).astype("d")
    sums = sum(
        reference.conv1d(rows.reshape(-1, 21, 70), taps, stride=2, padding=2, groups=groups)
        for rows, taps in [(padded[:, :-3], weight[:, :, 0]), (padded[:, 3:], weight[:, :, 1])]
    ).reshape(2, 7, 12, 70)
    (gains, bias), residual = normal(rng, (2, 70)), normal(rng, sums.shape)
    y = sums * gains + bias
    want = {"add": y.clip(0) + residual, "add_first": (y + residual).clip(0)}
    layer, axes = Convolution(as_rows(weight), (2, 3), groups, quantize), [Axis(2, 1, 3, 1)]
    got = layer.convolve(x, [*axes, Axis(3, 2, 1, 2, 2)], bias, gains, "relu", residual, join)
    assert relative_error(got, want.get(join, y.clip(0) * residual)) < BOUNDS.get(quantize, 1e-6)


@pytest.mark.parametrize(("rows", "channels", "groups"), [(1, 6, 2), (33, 17, 17), (100, 70, 7)])
def test_group_norm_and_transposing(rng, rows, channels, groups):
    x, (weight, bias) = guarded(normal(rng, (2, rows, channels)) + 3), normal(rng, (2, channels))
    _kernels.transpose(x, out := guarded(poisoned((2, channels, rows))))
    assert_same_bits(out, x.swapaxes(1, 2))
    parts = x.reshape(2, rows, groups, -1).astype("d")
    parts -= parts.mean((1, 3), keepdims=True)
    want = (parts / np.sqrt(parts.var((1, 3), keepdims=True) + 0.1)).reshape(x.shape)
    group_norm(x, groups, weight, bias, 0.1, "relu")
    assert_close(x, (want * weight + bias).clip(0))
