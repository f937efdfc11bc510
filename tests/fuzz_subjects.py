"""A valid call of each function and layer, and what else each argument could validly be."""

import math
from dataclasses import dataclass, field, replace
from functools import partial

import fastattn
from fastattn import nn, reference

from fuzz_cases import (
    ANY_REALS,
    array,
    broadcasts,
    data,
    either,
    integer,
    integers,
    last_level,
    lengths,
    offsets,
    one_of,
    real,
    shaped,
    up_to,
    vector,
)


@dataclass
class Subject:
    """A valid call. With no oracle, the answer is that of the call on plain float copies."""

    name: str
    function: object
    oracle: object
    arguments: dict
    outs: int = 0  # How many of the results `out` takes.
    rules: dict = field(default_factory=dict)

    def allowing(self, **rules):
        return replace(self, rules=rules)

    def accepts(self, name, value):
        """With the other arguments as they are. Without a rule, data must keep its shape."""
        rule = (RULES | self.rules).get(name) or array(self.arguments[name].shape.__eq__)
        return bool(rule(value))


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
EDGES = {"rows": [6, 0, 0, 3, 5, 1], **CUT}
SPARSE = {"q": data(3, 2, 4), "k": data(7, 2, 4), "v": data(7, 2, 3), "bias": data(6, 2), **EDGES}
RESTRICTED = fastattn.RestrictedAttention(2, 3, 4, 2, 1)
FRAMES = {"x": data(6, 2, 28), "lengths": [6, 4], "edges": "zeros"}
TOKENS, MEMORY, MASK = data(2, 3, 8), data(2, 5, 8), data(2, 3, 3) > -1
CROSS = {"encoder_output": MEMORY, "memory_mask": data(2, 3, 5) > -1}


def layer_mask(batch, queries, keys):
    """One for all heads, or with an axis for the two of them."""
    full = {3: (batch, queries, keys), 4: (batch, 2, queries, keys)}
    return array(lambda shape: broadcasts(shape, full[max(3, min(4, len(shape)))]), ANY_REALS)


def is_window(x):
    return isinstance(x, (list, tuple)) and len(x) == 2 and all(map(integer(0), x))


def fits_logits(shape):
    return len(shape) in (2, 4) and broadcasts(shape, (2, 4, 5, 6))


# For the arguments that mean the same wherever they appear above.
RULES = {
    "alpha": real(lambda x: True),
    "mask_value": real(lambda x: True),
    "scale": real(),
    "softcap": real(lambda x: 0 < x < math.inf),
    "window": is_window,
    "q_offset": integers(lambda x: x.shape in [(), (2,)]),
    "mask": array(fits_logits, "?"),
    "bias": array(fits_logits),
    "kv_lengths": up_to(6, 2),
    "lengths": lengths(6),
    "offsets": offsets(lambda x: x[-1] == 6),
    "kv_offsets": offsets(lambda x: len(x) == 4 and x[-1] == 7),
    "memory_offsets": offsets(lambda x: len(x) == 4 and x[-1] == 7),
    "num_heads": one_of(1, 2),
    "edges": one_of("zeros"),
    "attention_mask": layer_mask(2, 3, 3),
    "decoder_mask": layer_mask(2, 3, 3),
    "decoder_masks": layer_mask(2, 3, 3),
    "memory_mask": layer_mask(2, 3, 5),
}
LISTS = {
    "rows": vector(lambda x: min(x) >= 0 and max(x) < 7, 6),
    "lengths": lengths(6, count=3),
    "bias": shaped("[16] [12]"),
}
PADDABLE = ANY_REALS + "g"


def makes_band(rows, key_rows, taps):
    """The taps are a whole number of rows apart."""
    return rows == 0 or (taps > 1 and key_rows > rows and (key_rows - rows) % (taps - 1) == 0)


def band_operands(fits):
    return array(lambda shape: len(shape) == 3 and shape[1] == 2 and fits(shape[0], shape[2]))


def matrix(fits):
    return array(lambda shape: len(shape) == 2 and fits(*shape))


SUBJECTS = [
    operator("attention_dot_products", 1, a=data(6, 4), b=data(10, 4), context_dim=3, alpha=2.0)
    .allowing(a=matrix(lambda rows, dim: dim == 4 and makes_band(rows, 10, 3)),
              context_dim=one_of(2, 3, 5)),
    operator("apply_scales_to_output", 1, b=data(10, 4), c=data(6, 3), alpha=2.0)
    .allowing(b=shaped("10 *"), c=matrix(lambda rows, taps: makes_band(rows, 10, taps))),
    operator("apply_scales_to_input", 1, a=data(6, 4), c=data(6, 3), row_shift=2)
    .allowing(a=shaped("6 *"), c=matrix(lambda rows, taps: rows == 6 and taps > 1),
              row_shift=integer(1)),
    operator("restricted_attention", 1, **BAND)
    .allowing(queries=band_operands(lambda rows, dim: makes_band(rows, 10, dim - 4)),
              keys=band_operands(lambda rows, dim: rows == 10 and makes_band(6, 10, 7 - dim)),
              values=shaped("10 2 *")),
    operator("restricted_attention_backward", 3, grad=data(6, 2, 5), weights=data(6, 2, 3), **BAND),
    operator("sequence_softmax", 1, x=data(6, 3), **CUT).allowing(x=shaped("6 ...")),
    operator("sequence_softmax_backward", 1, grad=data(6, 3), y=data(6, 3), offsets=[0, 2, 6]),
    operator("sequence_sum", 1, x=data(6, 3), **CUT).allowing(x=shaped("6 ...")),
    operator("sequence_sum", 1, x=data(7, 2, 3), weights=data(6, 2), **EDGES)
    .allowing(x=shaped("[7-9] 2 ..."), weights=either(shaped("6"), shaped("6 2")),
              rows=LISTS["rows"]),
    operator("sparse_attention", 1, scale=0.5, **SPARSE).allowing(v=shaped("7 2 *"), **LISTS),
    gradient("sparse_attention", **SPARSE).allowing(**LISTS),
    operator("sequence_pad", x=data(6, 3), max_length=5, **CUT)
    .allowing(x=shaped("6 ...", PADDABLE), max_length=either(one_of(-1), integer(4))),
    operator("sequence_unpad", padded=data(3, 4, 2), **CUT)
    .allowing(padded=shaped("3 [4-9] ...", PADDABLE), lengths=up_to(4, 3)),
    operator("sequence_mask", max_length=5, **CUT)
    .allowing(max_length=integer(-1), lengths=integers(lambda x: True)),
    operator("attention_padding_mask", 1, scores=data(6, 4), offsets=[0, 3, 6],
             source_offsets=[0, 4, 6], mask_value=-8.0)
    .allowing(scores=shaped("6 *"), offsets=offsets(lambda x: x == [0, 3, 6]),
              source_offsets=offsets(lambda x: len(x) in (2, 3))),
    operator("attention", 1, v=data(2, 2, 6, 3), **QK)
    .allowing(q=shaped("2 [024] 5 4"), v=shaped("2 2 6 *")),
    operator("attention_weights", 1, **QK)
    .allowing(q=shaped("2 [024] 5 4"), k=shaped("2 [124] 6 4")),
    operator("ragged_attention", 1, **RAGGED)
    .allowing(q=shaped("6 [024] 4"), v=shaped("7 2 *"), lengths=lengths(6, count=3)),
    gradient("attention", v=data(2, 2, 6, 3), **QK),
    gradient("ragged_attention", **RAGGED).allowing(lengths=lengths(6, count=3)),
    operator("multi_head_attention", **HEADS)
    .allowing(queries=shaped("2 * 4"), values=shaped("2 5 [0246]")),
    operator("multi_head_attention_backward", grad=data(2, 3, 6), **HEADS),
    Subject("restricted", RESTRICTED, partial(reference.restricted_attention_layer, RESTRICTED),
            FRAMES)
    .allowing(x=shaped("[6-9] 2 28"), lengths=last_level(up_to(6, 2))),
    Subject("restricted_backward", RESTRICTED.backward,
            partial(reference.restricted_attention_layer_backward, RESTRICTED),
            {"grad": data(6, 2, 16), **FRAMES})
    .allowing(lengths=last_level(up_to(6, 2))),
    Subject("packed", RESTRICTED, partial(reference.restricted_attention_layer, RESTRICTED),
            {"x": data(6, 28), **CUT})
    .allowing(lengths=either(lengths(6), up_to(6, 1))),
    Subject("push", lambda frames: RESTRICTED.stream().push(frames), None, {"frames": data(6, 28)})
    .allowing(frames=either(shaped("* 28"), shaped("* * 28"))),
    Subject("append", append, None,
            {"k": data(2, 2, 3, 4), "v": data(2, 2, 3, 4), "lengths": [3, 1]})
    .allowing(lengths=either(integer(0, 3), up_to(3, 2))),
    Subject("truncate", truncate, None, {"lengths": [3, 1]})
    .allowing(lengths=either(integer(0, 5), up_to(5, 2))),
    layer(nn.Linear(8, 5), 1, x=data(6, 8), residual=data(6, 5)),
    layer(nn.LayerNorm(8), 1, x=TOKENS).allowing(x=shaped("... 8")),
    layer(nn.FeedForward(8, 12), x=TOKENS).allowing(x=shaped("... 8")),
    layer(nn.MultiHeadAttention(8, 2), from_tensor=TOKENS, to_tensor=MEMORY,
          attention_mask=CROSS["memory_mask"])
    .allowing(attention_mask=RULES["memory_mask"]),
    layer(nn.TransformerEncoderLayer(8, 12, 2), x=data(6, 8), window=(1, 1), **CUT),
    layer(nn.TransformerEncoder(1, 8, 12, num_heads=2), hidden_states=TOKENS, attention_mask=MASK),
    layer(nn.TransformerDecoderLayer(8, 12, 2), hidden_stats=TOKENS, decoder_mask=MASK, **CROSS),
    layer(nn.TransformerDecoder(1, 8, 12, num_heads=2), hidden_states=data(6, 8),
          encoder_output=data(7, 8), memory_offsets=[0, 3, 4, 7], **CUT)
    .allowing(lengths=lengths(6, count=3)),
    layer(nn.Transformer(8, 12, encoder_layers=1, decoder_layers=1), encoder_inputs=MEMORY,
          decoder_inputs=TOKENS, decoder_masks=MASK)
    .allowing(encoder_inputs=shaped("2 * 8")),
]  # fmt: skip
