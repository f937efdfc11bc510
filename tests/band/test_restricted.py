"""The RestrictedAttention layer and its stream."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastattn import RestrictedAttention, reference

from support import (
    Arrays,
    assert_close,
    assert_gradient,
    assert_same_bits,
    assert_same_bits_on_any_team,
    golden,
    normal,
    peak_memory,
    sizes,
    widen,
)

pytestmark = pytest.mark.usefixtures("isa")

EDGES = ["repeat", "zeros", "valid"]
LAYER = RestrictedAttention(3, 5, 9, 2, 1, dilation=2)
SPAN = 6
SWBD = RestrictedAttention(15, 40, 80, 5, 2)

batch_axes = st.sampled_from([(), (1,), (3,)])


@st.composite
def layers(draw):
    taps = draw(sizes(2, 24))
    left = draw(st.integers(0, taps - 1))
    return RestrictedAttention(
        draw(st.integers(1, 4)),
        draw(sizes(1, 70)),
        draw(sizes(1, 100)),
        left,
        taps - 1 - left,
        dilation=draw(st.integers(1, 3)),
        output_context=draw(st.booleans()),
        scale=draw(st.sampled_from([None, 0.25])),
    )


def kaldi_layer(case, frame_step=1):
    """The layer and the edge rule for a recorded Kaldi configuration."""
    layer = RestrictedAttention(
        case.num_heads,
        case.key_dim,
        case.value_dim,
        case.num_left_inputs,
        case.num_right_inputs,
        dilation=case.time_stride // frame_step,
        output_context=case.output_context,
        scale=case.key_scale,
    )
    return layer, "repeat" if case.num_left_inputs_required else "zeros"


def frames(*shape, layer=LAYER, dtype=np.float32):
    return normal(np.random.default_rng(0), (*shape, layer.input_dim), dtype)


def streamed(stream, chunks):
    return np.concatenate([*map(stream.push, chunks), stream.flush()])


@pytest.mark.parametrize("case", golden("kaldi_component", "kaldi_component_recipe"))
def test_matches_kaldi_component(case):
    layer, edges = kaldi_layer(case, int(case.input_times[1] - case.input_times[0]))
    if len(case.input_times) > len(case.output_times):
        edges = "valid"
    assert_close(layer(case.input, edges=edges), case.expect_output)
    dx = layer.backward(case.output_deriv, case.input, edges=edges)
    assert_close(dx, case.expect_input_deriv)


@pytest.mark.parametrize("case", golden("kaldi_nnet3_compute", skip=["zero_padded_chunked"]))
def test_matches_kaldi_on_whole_utterances(case):
    layer, edges = kaldi_layer(case)
    if hasattr(case, "affine_weight"):
        y = np.maximum(layer(case.input @ case.affine_weight.T + case.affine_bias), 0)
        y *= case.target_rms / np.sqrt(np.mean(y**2, axis=1, keepdims=True))
    else:
        y = layer(case.input, edges=edges)
    assert_close(y[:: case.frame_subsampling_factor], case.expect_output)


@given(st.data(), layers(), st.integers(0, 80), batch_axes, st.sampled_from(EDGES))
def test_matches_reference(data, layer, time, batch, edges):
    arrays = Arrays(data)
    count = batch[0] if batch else 1
    lengths = st.lists(st.integers(0, time), min_size=count, max_size=count)
    options = {"edges": edges, "lengths": data.draw(st.none() | lengths, label="lengths")}
    x = arrays.input(time, *batch, layer.input_dim)
    y = layer(x, **options)
    assert_close(y, reference.restricted_attention_layer(layer, *widen(x), **options))
    grad = arrays.input(*y.shape)
    dx = layer.backward(grad, x, **options)
    assert_close(
        dx, reference.restricted_attention_layer_backward(layer, *widen(grad, x), **options)
    )
    assert y.dtype == dx.dtype == arrays.dtype


@pytest.mark.parametrize("edges", EDGES)
def test_gradient_along_random_directions(edges):
    rng = np.random.default_rng(1)
    options = {"edges": edges, "lengths": [12, 1, 0, 8]}
    x = frames(12, 4, dtype=np.float64)
    grad = rng.standard_normal(LAYER(x, **options).shape)
    dx = LAYER.backward(grad, x, **options)
    assert_gradient(lambda x: LAYER(x, **options), x, grad, dx, rng)


@pytest.mark.parametrize(
    ("edges", "expected"), [("repeat", [4, 6, 8]), ("zeros", [3, 6, 5]), ("valid", [6])]
)
def test_edge_rules_on_a_moving_average(edges, expected):
    x = np.zeros((3, 6))
    x[:, 1] = 3, 6, 9
    layer = RestrictedAttention(1, 1, 1, 1, 1, output_context=False)
    assert layer(x, edges=edges).ravel() == pytest.approx(expected)


@pytest.mark.parametrize("edges", EDGES)
def test_each_entry_has_the_same_bits_as_alone_and_ignores_its_padding(edges):
    lengths, lost = [40, 0, 1, SPAN, SPAN + 1, 23], SPAN * (edges == "valid")
    x = frames(40, len(lengths))
    grad = normal(np.random.default_rng(1), (40 - lost, len(lengths), LAYER.output_dim))
    for b, length in enumerate(lengths):
        x[length:, b] = grad[max(0, length - lost) :, b] = np.nan
    y = LAYER(x, edges=edges, lengths=lengths)
    dx = LAYER.backward(grad, x, edges=edges, lengths=lengths)
    for b, length in enumerate(lengths):
        rows, alone = max(0, length - lost), x[:length, b].copy()
        assert_same_bits(y[:rows, b], LAYER(alone, edges=edges))
        assert_same_bits(dx[:length, b], LAYER.backward(grad[:rows, b], alone, edges=edges))
        assert not y[rows:, b].any()
        assert not dx[length:, b].any()


@given(st.data(), layers(), st.lists(sizes(0, 150), max_size=6), st.sampled_from(EDGES))
def test_packed_utterances_match_the_reference_and_have_the_same_bits_as_alone(
    data, layer, lengths, edges
):
    arrays, options = Arrays(data), {"edges": edges, "lengths": lengths}
    x = arrays.input(sum(lengths), layer.input_dim)
    y = layer(x, **options)
    grad = arrays.input(*y.shape)
    dx = layer.backward(grad, x, **options)
    assert_close(y, reference.restricted_attention_layer(layer, *widen(x), **options))
    assert_close(
        dx, reference.restricted_attention_layer_backward(layer, *widen(grad, x), **options)
    )
    for length in lengths:
        alone = layer(x[:length], edges=edges)
        assert_same_bits(y[: len(alone)], alone)
        assert_same_bits(dx[:length], layer.backward(grad[: len(alone)], x[:length], edges=edges))
        x, dx, y, grad = x[length:], dx[length:], y[len(alone) :], grad[len(alone) :]


@pytest.mark.parametrize("edges", EDGES)
def test_nan_stays_in_its_packed_utterance(edges):
    x, options = frames(30), {"edges": edges, "lengths": [10, 11, 9]}
    x[10:21] = np.nan
    dx = LAYER.backward(LAYER(x, **options), x, **options)
    assert np.isnan(dx).any(axis=1).tolist() == [False] * 10 + [True] * 11 + [False] * 9


@pytest.mark.parametrize("lengths", [[], [9], [3, 4], [4, 5], [9, -1]], ids=str)
def test_packed_lengths_must_sum_to_the_frames(lengths):
    with pytest.raises(ValueError, match="lengths"):
        LAYER(frames(8), lengths=lengths)


@pytest.mark.parametrize("edges", EDGES)
@pytest.mark.parametrize(
    ("shape", "lengths"),
    [((300,), None), ((40, 7), [40, 3, 0, 39, 17, 40, 25]), ((300,), [3, 0, 200, *[8] * 12, 1])],
)
def test_same_bits_for_any_thread_count(shape, lengths, edges):
    x, options = frames(*shape, layer=SWBD), {"edges": edges, "lengths": lengths}

    def both():
        y = SWBD(x, **options)
        return y, SWBD.backward(y, x, **options)

    assert_same_bits_on_any_team(both)


def test_threads_may_share_a_layer():
    x = frames(130, 4, layer=SWBD)
    with ThreadPoolExecutor(4) as pool:
        ys = list(pool.map(SWBD, x.swapaxes(0, 1)))
    assert_same_bits(np.stack(ys, axis=1), SWBD(x))


@pytest.mark.parametrize("edges", EDGES)
def test_packed_input_is_not_copied(edges):
    x = frames(400, layer=SWBD)
    output_bytes = len(x) * SWBD.output_dim * x.itemsize
    assert peak_memory(lambda: SWBD(x, edges=edges)) < output_bytes + x.nbytes // 4


def test_nan_reaches_only_the_rows_whose_taps_see_it():
    x = frames(30, 2)
    x[12, 1, 0] = np.nan
    spoiled = np.isnan(LAYER(x)).reshape(30, 2, LAYER.num_heads, -1).any(axis=-1)
    assert np.argwhere(spoiled).tolist() == [[time, 1, 0] for time in (10, 12, 14, 16)]


def test_an_empty_batch():
    x = frames(5, 0)
    y = LAYER(x, lengths=[])
    assert y.shape == (5, 0, LAYER.output_dim)
    assert LAYER.backward(y, x).shape == x.shape


@given(
    st.data(),
    layers(),
    st.lists(st.integers(0, 2) | st.integers(0, 40), min_size=1, max_size=8),
    batch_axes,
    st.sampled_from(EDGES),
)
def test_stream_joins_to_the_same_bits(data, layer, counts, batch, edges):
    arrays = Arrays(data)
    x = normal(arrays.rng, (sum(counts), *batch, layer.input_dim), arrays.dtype)
    chunks = map(arrays.arrange, np.split(x, np.cumsum(counts)[:-1]))
    assert_same_bits(streamed(layer.stream(edges=edges), chunks), layer(x, edges=edges))


@pytest.mark.parametrize("edges", EDGES)
def test_stream_returns_each_row_as_soon_as_it_is_finished(edges):
    stream = LAYER.stream(edges=edges)
    delay = SPAN if edges == "valid" else LAYER.right * LAYER.dilation
    assert [len(stream.push(x)) for x in frames(10, 1)] == [0] * delay + [1] * (10 - delay)
    assert len(stream.flush()) == (0 if edges == "valid" else delay)


def test_stream_copies_what_it_keeps():
    x, stream, parts = frames(20), LAYER.stream(), []
    for chunk in np.split(x.copy(), [1, 3, 15]):
        parts.append(stream.push(chunk))
        chunk[...] = np.nan
    assert_same_bits(np.concatenate([*parts, stream.flush()]), LAYER(x))


def test_flush_resets_the_stream():
    stream = LAYER.stream()
    assert stream.flush().shape == (0, LAYER.output_dim)
    for x in (frames(9), frames(2, 3, dtype=np.float64), frames(14)[3:]):
        assert_same_bits(streamed(stream, [x[:1], x[1:]]), LAYER(x))


def test_stream_memory_is_bounded():
    chunk, stream = frames(50), LAYER.stream()

    def run():
        for _ in range(200):
            stream.push(chunk)

    assert peak_memory(run) < 20 * chunk.nbytes


@pytest.mark.parametrize("bad", [frames(4), frames(4, 3), frames(4, 2)[..., 1:]], ids=np.shape)
def test_a_refused_chunk_leaves_the_stream_as_it_was(bad):
    x, stream = frames(12, 2), LAYER.stream()
    first = stream.push(x[:5])
    with pytest.raises(ValueError, match="frames"):
        stream.push(bad)
    assert_same_bits(np.concatenate([first, streamed(stream, [x[5:]])]), LAYER(x))


@pytest.mark.parametrize(
    "bad",
    [
        {"num_heads": 0},
        {"num_heads": 1.5},
        {"key_dim": 0},
        {"value_dim": 0},
        {"left": -1},
        {"right": -1},
        {"left": 0, "right": 0},
        {"dilation": 0},
        {"scale": 0},
        {"scale": -1},
        {"scale": np.nan},
    ],
    ids=str,
)
def test_bad_options_are_refused(bad):
    options = {"num_heads": 2, "key_dim": 3, "value_dim": 4, "left": 2, "right": 2}
    with pytest.raises((ValueError, TypeError), match=next(iter(bad))):
        RestrictedAttention(**options | bad)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("x", frames(8, 2)[..., 1:]),
        ("x", frames()),
        ("x", frames(8, 2, 1)),
        ("edges", "reflect"),
        ("lengths", [8]),
        ("lengths", [8, 9]),
        ("lengths", [8, -1]),
        ("lengths", [8, 2.5]),
    ],
)
def test_bad_calls_are_refused(name, value):
    arguments = {"x": frames(8, 2), name: value}
    with pytest.raises((ValueError, TypeError), match=rf"\b{name}\b"):
        LAYER(**arguments)
    with pytest.raises((ValueError, TypeError), match=rf"\b{name}\b"):
        LAYER.backward(np.zeros((8, 2, LAYER.output_dim), np.float32), **arguments)


def test_grad_must_fit_the_edge_rule():
    x = frames(10)
    with pytest.raises(ValueError, match="grad"):
        LAYER.backward(LAYER(x, edges="valid"), x)


def test_stream_refuses_an_unknown_edge_rule():
    with pytest.raises(ValueError, match="edges"):
        LAYER.stream(edges="reflect")
