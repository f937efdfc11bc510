"""A valid call of each operator, for the tests of what they all promise."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest

import fastattn

from support import (
    normal,
    poisoned,
    results,
)

LAYER = fastattn.RestrictedAttention(2, 3, 4, 2, 1)
CUT = {"lengths": [5, 0, 1, 6]}
LISTS = {**CUT, "rows": np.arange(12) % 7}
BAND = {"queries": (12, 2, 9), "keys": (18, 2, 5), "values": (18, 2, 11)}


@dataclass
class Operator:
    function: object
    shapes: dict
    options: dict
    outs: int = 1  # How many of the results `out` takes.

    def __str__(self):
        return getattr(self.function, "__name__", "layer")

    def __call__(self, arrays, outs=None, **options):
        if outs is not None:
            options["out"] = outs[0] if self.outs == 1 else tuple(outs)
        return results(self.function(**arrays, **self.options, **options))

    def arrays(self, dtype=np.float32):
        rng = np.random.default_rng(0)
        return {name: normal(rng, shape, dtype) for name, shape in self.shapes.items()}

    def poisoned(self, layout="page_end"):
        return [poisoned(x.shape, layout=layout) for x in self(self.arrays())[: self.outs]]


ACCUMULATING = [
    Operator(fastattn.apply_scales_to_output, {"b": (18, 5), "c": (12, 4)}, {}),
    Operator(fastattn.apply_scales_to_input, {"a": (12, 5), "c": (12, 4)}, {"row_shift": 2}),
    Operator(fastattn.restricted_attention, BAND, {}),
    Operator(
        fastattn.restricted_attention_backward,
        {"grad": (12, 2, 11), **BAND, "weights": (12, 2, 4)},
        {},
        outs=3,
    ),
]
MASK = Operator(
    fastattn.attention_padding_mask,
    {"scores": (12, 5)},
    {"offsets": [0, 6, 12], "source_offsets": [0, 4, 6], "mask_value": -8},
)
WITH_OUT = [
    *ACCUMULATING,
    Operator(fastattn.attention_dot_products, {"a": (12, 5), "b": (18, 5)}, {"context_dim": 4}),
    Operator(fastattn.sequence_softmax, {"x": (12, 5)}, CUT),
    Operator(fastattn.sequence_softmax_backward, {"grad": (12, 5), "y": (12, 5)}, CUT),
    Operator(fastattn.sequence_sum, {"x": (12, 5)}, CUT),
    Operator(fastattn.sequence_sum, {"x": (7, 5), "weights": (12, 5)}, LISTS),
    Operator(fastattn.sparse_attention, {"q": (4, 2, 5), "k": (7, 2, 5), "v": (7, 2, 3)}, LISTS),
    MASK,
]
ARITHMETIC = [
    *WITH_OUT[:-1],
    Operator(LAYER, {"x": (12, 2, 28)}, {}, outs=0),
    Operator(LAYER.backward, {"grad": (12, 2, 16), "x": (12, 2, 28)}, {}, outs=0),
]
OPERATORS = [
    *ARITHMETIC,
    MASK,
    Operator(fastattn.sequence_pad, {"x": (12, 5)}, CUT, outs=0),
    Operator(fastattn.sequence_unpad, {"padded": (4, 7, 5)}, CUT, outs=0),
]
RAGGED = {
    "softmax": fastattn.sequence_softmax,
    "backward": lambda x, **cut: fastattn.sequence_softmax_backward(x, x, **cut),
    "sum": fastattn.sequence_sum,
    "pad": fastattn.sequence_pad,
}

each = partial(pytest.mark.parametrize, "operator", ids=str)
