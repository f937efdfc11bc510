"""A constructor takes each valid value, and refuses any other by name."""

import pytest

import fastattn
from fastattn import nn

from fuzz_cases import JUNK, NUMBERS, assert_clear, integer, one_of, real

SIZE, COUNT = (4, integer(1)), (2, integer(0))
EPS, ACTIVATION = (0.1, real(lambda x: 0 <= x < 1e30)), ("relu", one_of("relu"))
HEADS = {"hidden_size": (4, one_of(2, 4)), "num_heads": (2, one_of(1, 2, 4))}
LAYER = HEADS | {"ffn_hidden_size": SIZE}

# For each argument, a valid value and the rule for others.
CONSTRUCTORS = {
    fastattn.KVCache: {
        "kv_heads": SIZE,
        **dict.fromkeys(["batch", "dim", "value_dim", "capacity"], COUNT),
    },
    fastattn.RestrictedAttention: {
        "left": COUNT,
        "right": COUNT,
        **dict.fromkeys(["num_heads", "key_dim", "value_dim", "dilation"], SIZE),
    },
    fastattn.init_projections: {
        "key_size": SIZE,
        "value_size": SIZE,
        "seed": (0, integer(0, 2**64 - 1)),
    },
    nn.Linear: {"in_features": SIZE, "out_features": SIZE, "activation": ACTIVATION},
    nn.LayerNorm: {"size": SIZE, "eps": EPS},
    nn.FeedForward: {"hidden_size": SIZE, "ffn_hidden_size": SIZE, "hidden_act": ACTIVATION},
    nn.MultiHeadAttention: HEADS,
    nn.TransformerEncoderLayer: LAYER | {"layer_norm_eps": EPS},
    nn.TransformerDecoderLayer: LAYER | {"layer_norm_eps": EPS},
    nn.Transformer: LAYER | {"layer_norm_eps": EPS},
    nn.TransformerEncoder: LAYER | {"num_layers": (1, integer(1))},
    nn.TransformerDecoder: LAYER | {"num_layers": (1, integer(1))},
}


@pytest.mark.parametrize("kind", CONSTRUCTORS, ids=lambda kind: kind.__name__)
def test_spoiled_constructors(kind):
    valid = {name: value for name, (value, _) in CONSTRUCTORS[kind].items()}
    for name, (_, is_valid) in CONSTRUCTORS[kind].items():
        for value in [*NUMBERS, *JUNK]:
            if is_valid(value):
                kind(**valid | {name: value})
            else:
                with pytest.raises((ValueError, TypeError)) as caught:
                    kind(**valid | {name: value})
                assert_clear(caught.value, [name, f"num_heads must divide {name}"])
