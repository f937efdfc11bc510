"""The fixed cost of a call: each operator on a few dozen numbers."""

from functools import partial
from typing import Any

import numpy as np

import fastattn
from benches.spec import Case, Row, Target, gaussian
from fastattn import reference

# Band primitives: 4 rows, 3 taps, shift 2, dim 5.
A, B, C, SCORES, X = gaussian((4, 5), (8, 5), (4, 3), (12, 4), (36,))
OFFSETS, SOURCE_OFFSETS = np.arange(0, 13, 3), np.array([0, 4, 6])


def tiny(name: str, operator: str, *args: Any, **options: Any) -> Row:
    def build() -> Case:
        expected = getattr(reference, operator)(*args, **options)
        first = expected[0] if isinstance(expected, tuple) else expected
        out = np.empty(first.shape, np.float32)
        ours = partial(getattr(fastattn, operator), *args, **options, out=out)
        return Case(ours, expected=lambda: expected)

    return Row(f"tiny-{name}", operator, build, Target(seconds=10e-6), threaded=False)


ROWS = [
    tiny("dots", "attention_dot_products", A, B, 3),
    tiny("to-output", "apply_scales_to_output", B, C),
    tiny("to-input", "apply_scales_to_input", A, C, 2),
    tiny("softmax", "sequence_softmax", X, offsets=3 * OFFSETS),
    tiny(
        "mask",
        "attention_padding_mask",
        SCORES,
        offsets=OFFSETS,
        source_offsets=SOURCE_OFFSETS,
        mask_value=-9e7,
    ),
]
