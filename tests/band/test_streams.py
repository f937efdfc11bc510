"""Streams that start, advance and end independently."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastattn import RestrictedAttention

from support import Arrays, assert_same_bits, assert_same_bits_on_any_team, normal, peak_memory

pytestmark = pytest.mark.usefixtures("isa")

LAYER = RestrictedAttention(3, 5, 9, 2, 1, dilation=2)
layers = st.builds(
    RestrictedAttention,
    st.integers(1, 3),
    st.integers(1, 40),
    st.integers(1, 40),
    st.integers(1, 18),
    st.integers(0, 4),
    dilation=st.integers(1, 3),
    output_context=st.booleans(),
)
ids = st.sampled_from(["a", "b", 7, (1, 2)])
pushes = st.dictionaries(ids, st.integers(0, 2) | st.integers(0, 40))
events = st.lists(pushes | pushes | ids | st.just(pickle), min_size=4, max_size=16)


def frames(rows, layer=LAYER):
    return normal(np.random.default_rng(rows), (rows, layer.input_dim))


def pieces(packed, lengths):
    return np.split(packed, np.cumsum(lengths, dtype=int))[:-1]


@pytest.mark.parametrize("edges", ["repeat", "zeros", "valid"])
@given(st.data(), layers, events)
def test_any_pace_gives_the_bits_of_the_offline_layer(edges, data, layer, events):
    arrays, streams, history = Arrays(data), layer.streams(edges), {}

    def end(name):
        inputs, outputs = zip(*history.pop(name), strict=True)
        joined = np.concatenate([*outputs, streams.flush(name)])
        assert_same_bits(joined, layer(np.concatenate(inputs), edges=edges))

    for event in events:
        if event is pickle:
            streams = pickle.loads(pickle.dumps(streams))
        elif isinstance(event, dict):
            lengths = list(event.values())
            x = arrays.input(sum(lengths), layer.input_dim)
            y, counts = streams.push(list(event), x, lengths=lengths)
            assert counts.sum() == len(y)
            for name, *step in zip(event, pieces(x, lengths), pieces(y, counts), strict=True):
                history.setdefault(name, []).append(step)
        elif event in history:
            end(event)
        else:
            assert streams.flush(event).shape == (0, layer.output_dim)
    for name in list(history):
        end(name)


def test_len_in_and_iteration_are_over_the_open_ids():
    streams = LAYER.streams()
    streams.push(["a", 3], frames(6), lengths=[0, 6])
    assert (len(streams), list(streams)) == (2, ["a", 3])
    assert (np.array(3) in streams, "b" in streams) == (True, False)
    assert [len(streams.flush(name)) for name in streams] == [0, 2]
    assert len(streams) == 0


def test_rows_come_as_soon_as_they_are_finished():
    streams = LAYER.streams()
    assert streams.push(["a", "b"], frames(6), lengths=[1, 5])[1].tolist() == [0, 3]
    assert streams.push(["b", "a"], frames(3), lengths=[1, 2])[1].tolist() == [1, 1]


def test_same_bits_for_any_thread_count():
    layer, lengths = RestrictedAttention(12, 40, 60, 5, 2), [300, *range(30)]
    x = frames(sum(lengths), layer)

    def two_pushes():
        streams = layer.streams()
        return tuple(streams.push(range(31), x, lengths=lengths)[0] for _ in range(2))

    assert_same_bits_on_any_team(two_pushes)


def test_memory_follows_the_open_streams_alone():
    x, streams = frames(50), LAYER.streams()

    def run():
        for name in range(1, 300):
            streams.push([0, name], x, lengths=[25, 25])
            streams.flush(name)

    assert peak_memory(run) < 10 * x.nbytes


def test_a_span_far_longer_than_the_utterance_is_not_allocated():
    layer = RestrictedAttention(3, 5, 9, 2, 1, dilation=2**30)
    x, streams = frames(9), layer.streams()
    for chunk in np.split(x, 3):
        streams.push([0], chunk, lengths=[3])
    assert_same_bits(streams.flush(0), layer(x))


def test_a_push_of_nothing_does_not_fix_the_type():
    streams = LAYER.streams()
    streams.push(["a"], np.empty((0, LAYER.input_dim)), lengths=[0])
    assert streams.push(["a"], frames(3), lengths=[3])[0].dtype == np.float32


def test_an_id_from_an_array_is_its_value():
    streams = LAYER.streams()
    streams.push(np.array([4, 5]), frames(3), lengths=[2, 1])
    assert [len(streams.flush(name)) for name in (4, np.array(5))] == [2, 1]


@pytest.mark.parametrize(
    ("ids", "x", "lengths", "error", "message"),
    [
        (["new", "a", "a"], frames(3), [1, 1, 1], ValueError, "'a' more than once"),
        ("a", frames(3), [3], TypeError, "ids"),
        ({"new", "a"}, frames(3), [2, 1], TypeError, "ids"),
        ([["a"]], frames(3), [3], TypeError, "hashable"),
        (["new", "a"], frames(3), [3], ValueError, "lengths"),
        (["new", "a"], frames(3), [1, 1], ValueError, "lengths"),
        (["new", "a"], frames(3), [4, -1], ValueError, "negative"),
        (["new", "a"], frames(3)[:, 1:], [2, 1], ValueError, "frames"),
        (["new", "a"], frames(3).astype(float), [2, 1], TypeError, "float32, .* stream 'a'"),
    ],
)
def test_a_refused_push_changes_nothing(ids, x, lengths, error, message):
    streams = LAYER.streams()
    streams.push(["a"], frames(4), lengths=[4])
    before = pickle.dumps(streams)
    with pytest.raises(error, match=message):
        streams.push(ids, x, lengths=lengths)
    assert pickle.dumps(streams) == before
