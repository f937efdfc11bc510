"""Checks each operator family of the installed package, then prints info() as JSON."""

import json
import sys

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import fastattn

assert fastattn.__file__.startswith(sys.prefix), fastattn.__file__
fastattn.set_num_threads(2)

for dtype in (np.float16, np.float32, np.float64):
    # Equal logits make every weight 1 / count.
    y = fastattn.sequence_softmax(np.ones(400_000, dtype), lengths=[100] * 4000)
    assert_allclose(y, 0.01, rtol=1e-3)

    # Three taps over 20 columns; a query is [key-sized part | a bias per tap].
    values = np.arange(12 * 20, dtype=dtype).reshape(12, 20)
    output, _ = fastattn.restricted_attention(np.ones((10, 23), dtype), values * 0, values)
    assert_allclose(output, values[1:-1], rtol=1e-3)

    masked, _ = fastattn.attention_padding_mask(
        np.zeros((2, 3), dtype), offsets=[0, 1, 2], source_offsets=[0, 3, 5], mask_value=-9
    )
    assert_array_equal(masked, [[0, 0, 0], [0, 0, -9]])

print(json.dumps(fastattn.info()))
