"""Calls with spoiled arguments give the right answer or a clear error, and then write nothing."""

import re
import time
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest

import fastattn
from fastattn import nn, reference

from support import LAYOUTS, assert_close, guarded, normal, results

ROUNDS = 160
HUGE = 2**52  # rows that no address space holds, although a broadcast view can have them
DTYPES = ["f2", "f8", ">f4", "i1", "i4", "u8", "?", "c8", "O", "U3", "g"]
NUMBERS = [0, -1, 1, 2, 3, 2.5, 2**63, -(2**63), 10**400, np.nan, np.inf, "2", 1j, [2, 2], True]
JUNK = ["text", object(), {}, [[1.0], [1.0, 2.0]], 3.0]


def data(*shape):
    return normal(np.random.default_rng(shape), shape)


@dataclass
class Subject:
    """A valid call. With no oracle, the answer is that of the call on plain float copies."""

    name: str
    function: object
    oracle: object
    arguments: dict
    outs: int = 0  # How many of the results `out` takes.


def operator(name, outs=0, /, **arguments):
    return Subject(name, getattr(fastattn, name), getattr(reference, name), arguments, outs)


def gradient(name, **arguments):
    """Backward passes trust `output` and `lse`, so a spoiled call has no reference."""
    output, lse = getattr(fastattn, name)(**arguments, return_lse=True)
    arguments |= {"grad": data(*output.shape), "output": output, "lse": lse}
    return Subject(f"{name}_backward", getattr(fastattn, f"{name}_backward"), None, arguments, 3)


def layer(instance, outs=0, /, **arguments):
    return Subject(type(instance).__name__, instance, None, arguments, outs)


def append(k, v, lengths):
    cache = fastattn.KVCache(2, 2, 4)
    try:
        cache.append(k, v, lengths=lengths)
    except (ValueError, TypeError):
        assert not cache.lengths.any()
        raise
    return cache.lengths


def truncate(lengths):
    cache = fastattn.KVCache(2, 2, 4)
    cache.append(data(2, 2, 5, 4), data(2, 2, 5, 4))
    cache.truncate(lengths)
    return cache.lengths


BAND = {"queries": data(6, 2, 7), "keys": data(10, 2, 4), "values": data(10, 2, 5), "scale": 0.5}
QK = {"q": data(2, 4, 5, 4), "k": data(2, 2, 6, 4), "kv_lengths": [6, 3], "q_offset": 1}
QK |= {"mask": data(5, 6) > -1, "bias": data(2, 1, 5, 6), "window": (3, 1), "softcap": 4.0}
RAGGED = {"q": data(6, 2, 4), "k": data(7, 2, 4), "v": data(7, 2, 3), "scale": 0.5}
RAGGED |= {"lengths": [2, 0, 4], "kv_offsets": [0, 3, 4, 7], "window": (2, 0)}
HEADS = {"queries": data(2, 3, 4), "keys": data(2, 5, 4), "values": data(2, 5, 6), "num_heads": 2}
CUT = {"lengths": [2, 0, 4]}
RESTRICTED = fastattn.RestrictedAttention(2, 3, 4, 2, 1)
FRAMES = {"x": data(6, 2, 28), "lengths": [6, 4], "edges": "zeros"}
TOKENS, MEMORY, MASK = data(2, 3, 8), data(2, 5, 8), data(2, 3, 3) > -1
CROSS = {"encoder_output": MEMORY, "memory_mask": data(2, 3, 5) > -1}

SUBJECTS = [
    operator("attention_dot_products", 1, a=data(6, 4), b=data(10, 4), context_dim=3, alpha=2.0),
    operator("apply_scales_to_output", 1, b=data(10, 4), c=data(6, 3), alpha=2.0),
    operator("apply_scales_to_input", 1, a=data(6, 4), c=data(6, 3), row_shift=2),
    operator("restricted_attention", 1, **BAND),
    operator("restricted_attention_backward", 3, grad=data(6, 2, 5), weights=data(6, 2, 3), **BAND),
    operator("sequence_softmax", 1, x=data(6, 3), **CUT),
    operator("sequence_softmax_backward", 1, grad=data(6, 3), y=data(6, 3), offsets=[0, 2, 6]),
    operator("sequence_sum", 1, x=data(6, 3), **CUT),
    operator("sequence_pad", x=data(6, 3), max_length=5, **CUT),
    operator("sequence_unpad", padded=data(3, 4, 2), **CUT),
    operator("sequence_mask", max_length=5, **CUT),
    operator("attention_padding_mask", 1, scores=data(6, 4), offsets=[0, 3, 6],
             source_offsets=[0, 4, 6], mask_value=-8.0),
    operator("attention", 1, v=data(2, 2, 6, 3), **QK),
    operator("attention_weights", 1, **QK),
    operator("ragged_attention", 1, **RAGGED),
    gradient("attention", v=data(2, 2, 6, 3), **QK),
    gradient("ragged_attention", **RAGGED),
    operator("multi_head_attention", **HEADS),
    operator("multi_head_attention_backward", grad=data(2, 3, 6), **HEADS),
    Subject("restricted", RESTRICTED, partial(reference.restricted_attention_layer, RESTRICTED),
            FRAMES),
    Subject("restricted_backward", RESTRICTED.backward,
            partial(reference.restricted_attention_layer_backward, RESTRICTED),
            {"grad": data(6, 2, 16), **FRAMES}),
    Subject("push", lambda frames: RESTRICTED.stream().push(frames), None, {"frames": data(6, 28)}),
    Subject("append", append, None,
            {"k": data(2, 2, 3, 4), "v": data(2, 2, 3, 4), "lengths": [3, 1]}),
    Subject("truncate", truncate, None, {"lengths": [3, 1]}),
    layer(nn.Linear(8, 5), 1, x=data(6, 8), residual=data(6, 5)),
    layer(nn.LayerNorm(8), 1, x=TOKENS),
    layer(nn.FeedForward(8, 12), x=TOKENS),
    layer(nn.MultiHeadAttention(8, 2), from_tensor=TOKENS, to_tensor=MEMORY,
          attention_mask=CROSS["memory_mask"]),
    layer(nn.TransformerEncoderLayer(8, 12, 2), x=data(6, 8), window=(1, 1), **CUT),
    layer(nn.TransformerEncoder(1, 8, 12, num_heads=2), hidden_states=TOKENS, attention_mask=MASK),
    layer(nn.TransformerDecoderLayer(8, 12, 2), hidden_stats=TOKENS, decoder_mask=MASK, **CROSS),
    layer(nn.TransformerDecoder(1, 8, 12, num_heads=2), hidden_states=data(6, 8),
          encoder_output=data(7, 8), memory_offsets=[0, 3, 4, 7], **CUT),
    layer(nn.Transformer(8, 12, encoder_layers=1, decoder_layers=1), encoder_inputs=MEMORY,
          decoder_inputs=TOKENS, decoder_masks=MASK),
]  # fmt: skip

CONSTRUCTORS = [
    (fastattn.KVCache, {"batch": 2, "kv_heads": 2, "dim": 4, "value_dim": 3, "capacity": 2}),
    (fastattn.RestrictedAttention,
     {"num_heads": 2, "key_dim": 3, "value_dim": 4, "left": 1, "right": 1, "dilation": 1}),
    (fastattn.init_projections, {"key_size": 4, "value_size": 4, "seed": 0}),
    (nn.Linear, {"in_features": 4, "out_features": 4, "activation": "relu"}),
    (nn.LayerNorm, {"size": 4, "eps": 0.1}),
    (nn.FeedForward, {"hidden_size": 4, "ffn_hidden_size": 4, "hidden_act": "relu"}),
    (nn.MultiHeadAttention, {"hidden_size": 4, "num_heads": 2}),
    *((kind, {"hidden_size": 4, "ffn_hidden_size": 4, "num_heads": 2, "layer_norm_eps": 0.1})
      for kind in (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer, nn.Transformer)),
    *((kind, {"num_layers": 1, "hidden_size": 4, "ffn_hidden_size": 4, "num_heads": 2})
      for kind in (nn.TransformerEncoder, nn.TransformerDecoder)),
]  # fmt: skip


def each(subjects):
    return pytest.mark.parametrize("subject", subjects, ids=lambda subject: subject.name)


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def spoil_array(rng, x):
    axis = rng.integers(x.ndim)
    resized = np.arange(pick(rng, [0, 1, x.shape[axis] - 1, x.shape[axis] + 1])) % x.shape[axis]
    ways = [
        lambda: np.expand_dims(x, axis),
        lambda: guarded(x.take(0, axis)),
        lambda: guarded(x.take(resized, axis)),
        lambda: x.swapaxes(axis, -1),
        lambda: np.broadcast_to(guarded(x.take([0], axis)), x.shape),
        lambda: np.abs(x).clip(max=9).astype(pick(rng, DTYPES)),
        lambda: pick(rng, list(LAYOUTS.values()))(x),
        lambda: pick(rng, JUNK),
    ]
    return pick(rng, ways)()


def spoil_integers(rng, values):
    changed = list(values)
    changed[rng.integers(len(values))] = pick(rng, [*NUMBERS, 2**62, 2**63 - 1])
    wrapping = [2**63 - 1, 2**63 - 1, sum(values) + 2]  # the right sum, modulo 2**64
    unsigned = np.array([2**64 - 1, *values[1:-1], values[-1] + values[0] + 1], np.uint64)
    typed = np.array(values).astype(pick(rng, DTYPES))
    shapes = [values[:-1], values[::-1], [*values, 0], [], np.array([values]), values[-1]]
    others = [wrapping, [*values, *[2**62] * 4], unsigned, typed, *shapes, *JUNK]
    return pick(rng, [changed, pick(rng, others)])


def spoil(rng, value):
    if isinstance(value, np.ndarray):
        return spoil_array(rng, value)
    return spoil_integers(rng, value) if isinstance(value, (list, tuple)) else pick(rng, NUMBERS)


def is_data(value):
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def arrays_in(value):
    if isinstance(value, tuple):
        return [array for item in value for array in arrays_in(item)]
    return [] if value is None else [np.asarray(value)]


def answer(subject, arguments):
    """What an accepted call should give."""
    if subject.oracle is None:
        plain = {n: x.astype(x.dtype.name) for n, x in arguments.items() if is_data(x)}
        return arrays_in(subject.function(**arguments | plain))
    wide = {n: x.astype(np.float64) for n, x in arguments.items() if is_data(x)}
    lengths = arguments.get("lengths")
    if isinstance(lengths, list) and lengths and isinstance(lengths[-1], list):  # a nested LoD
        wide["lengths"] = lengths[-1]
    with np.errstate(all="ignore"):
        return arrays_in(subject.oracle(**arguments | wide))


def assert_clear(error, names):
    """The message starts with what is wrong, unlike that of some NumPy call on the way."""
    subjects = [*names, "queries and keys", "array is too big"]
    assert re.match(rf"({'|'.join(subjects)})\b", str(error)), repr(error)


def check(subject, arguments, outs=()):
    """Whether the call was accepted."""
    before = {n: x.copy() for n, x in arguments.items() if isinstance(x, np.ndarray)}
    targets = [(out, out.tobytes()) for out in outs if isinstance(out, np.ndarray)]
    extra = {"out": outs[0] if len(outs) == 1 else tuple(outs)} if outs else {}
    try:
        got = arrays_in(subject.function(**arguments, **extra))
    except (ValueError, TypeError) as error:
        assert_clear(error, [*arguments, "out"])
        assert all(out.tobytes() == contents for out, contents in targets)
        return False
    for one, other in zip(got, answer(subject, arguments | before), strict=True):
        if is_data(one):
            assert_close(one, other, 2e-3 if one.itemsize == 2 else 1e-4)
        else:
            np.testing.assert_array_equal(one, other.astype(one.dtype))
    assert all(one is out for one, out in zip(got, outs, strict=False))
    return True


def fresh_outs(subject):
    valid = results(subject.function(**subject.arguments))[: subject.outs]
    return [guarded(np.full_like(x, 7)) for x in valid]


@each(SUBJECTS)
def test_any_layout_is_accepted(subject):
    for layout in LAYOUTS.values():
        moved = {name: layout(x) for name, x in subject.arguments.items() if is_data(x)}
        assert check(subject, subject.arguments | moved, fresh_outs(subject))


@each(SUBJECTS)
def test_spoiled_arguments(subject):
    rng = np.random.default_rng(0)
    for _ in range(ROUNDS):
        names = rng.choice(list(subject.arguments), pick(rng, [1, 1, 1, 2])).tolist()
        spoiled = {name: spoil(rng, subject.arguments[name]) for name in names}
        check(
            subject, subject.arguments | spoiled, fresh_outs(subject) if rng.random() < 0.5 else ()
        )


@each([subject for subject in SUBJECTS if subject.outs])
def test_spoiled_outputs(subject):
    rng = np.random.default_rng(0)
    for _ in range(ROUNDS // 4):
        outs, which = fresh_outs(subject), rng.integers(subject.outs)
        if rng.random() < 0.2:  # rows that overlap one another
            out = outs[which]
            outs[which] = np.lib.stride_tricks.as_strided(out, strides=(4,) * out.ndim)
        else:
            outs[which] = spoil_array(rng, outs[which])
        check(subject, subject.arguments, outs)


@each([subject for subject in SUBJECTS if subject.outs])
def test_outputs_that_overlap_inputs(subject):
    rng = np.random.default_rng(0)
    names = [name for name, value in subject.arguments.items() if is_data(value)]
    for _ in range(ROUNDS // 4):
        outs, name, pool = fresh_outs(subject), pick(rng, names), np.zeros(1024, np.float32)

        def place(x, pool=pool):
            start = pick(rng, [0, 0, 1, x.shape[-1], rng.integers(x.size)])
            return pool[start : start + x.size].reshape(x.shape)[:: pick(rng, [1, 1, -1])]

        for which in rng.integers(subject.outs, size=2):
            outs[which] = place(outs[which])
        moved = place(subject.arguments[name])
        moved[...] = subject.arguments[name]
        check(subject, subject.arguments | {name: moved}, outs)


@pytest.mark.parametrize(
    ("kind", "arguments"), CONSTRUCTORS, ids=[k.__name__ for k, _ in CONSTRUCTORS]
)
def test_spoiled_constructors(kind, arguments):
    for name in arguments:
        for value in [*NUMBERS, *JUNK]:
            try:
                kind(**arguments | {name: value})
            except (ValueError, TypeError) as error:  # noqa: PERF203
                assert_clear(error, [name, f"num_heads must divide {name}"])


def huge(*shape):
    return np.broadcast_to(np.float32(1), shape)


IMPOSSIBLE = {
    "dot_products": lambda: fastattn.attention_dot_products(huge(HUGE, 2), huge(HUGE + 2, 2), 3),
    "row_shift": lambda: fastattn.apply_scales_to_input(data(6, 4), data(6, 5), 2**62),
    "restricted": lambda: RESTRICTED(huge(HUGE, 28)),
    "push": lambda: RESTRICTED.stream().push(huge(HUGE, 28)),
    "softmax": lambda: fastattn.sequence_softmax(huge(HUGE, 3), lengths=[HUGE]),
    "sum": lambda: fastattn.sequence_sum(huge(2, HUGE), lengths=[2]),
    "many_lengths": lambda: fastattn.sequence_sum(data(0), lengths=np.broadcast_to(0, HUGE)),
    "pad": lambda: fastattn.sequence_pad(data(6, 4), max_length=2**62, **CUT),
    "unpad": lambda: fastattn.sequence_unpad(huge(1, HUGE, 2), [HUGE]),
    "mask": lambda: fastattn.sequence_mask([HUGE, 2**62]),
    "attention_batch": lambda: fastattn.attention(*[huge(HUGE, 1, 2, 4)] * 3),
    "attention_length": lambda: fastattn.attention(*[huge(1, 1, HUGE, 4)] * 3),
    "weights": lambda: fastattn.attention_weights(*[huge(1, 1, 2**32, 4)] * 2),
    "ragged": lambda: fastattn.ragged_attention(*[huge(HUGE, 1, 4)] * 3, lengths=[HUGE]),
    "backward": lambda: fastattn.attention_backward(*[huge(1, HUGE, 4)] * 5, huge(1, HUGE)),
    "multi_head": lambda: fastattn.multi_head_attention(*[huge(1, HUGE, 4)] * 3),
    "projections": lambda: fastattn.init_projections(2**31, 2**31),
    "cache": lambda: fastattn.KVCache(2, 2, 4, capacity=2**62),
    "append": lambda: fastattn.KVCache(1, 1, 4).append(*[huge(1, 1, HUGE, 4)] * 2),
    "linear": lambda: nn.Linear(8, 5)(huge(HUGE, 8)),
    "layer_norm": lambda: nn.LayerNorm(8)(huge(HUGE, 8)),
    "feed_forward": lambda: nn.FeedForward(8, 4096)(huge(HUGE, 8)),
    "encoder": lambda: nn.TransformerEncoderLayer(8, 12, 2)(huge(HUGE, 8), lengths=[HUGE]),
}


@pytest.mark.parametrize("call", IMPOSSIBLE.values(), ids=IMPOSSIBLE)
def test_impossible_sizes_fail_at_once(call):
    start = time.process_time()
    with pytest.raises((MemoryError, ValueError)):
        call()
    assert time.process_time() - start < 1
