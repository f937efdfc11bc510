"""What every ragged operator promises about `lengths` and `offsets`."""

import numpy as np
import pytest

from operator_cases import RAGGED
from support import (
    LAYOUTS,
    Tensor,
    assert_same_bits,
    guarded,
    normal,
)

each_ragged = pytest.mark.parametrize("function", RAGGED.values(), ids=RAGGED)


@each_ragged
def test_every_form_of_a_split_means_the_same(function):
    x = normal(np.random.default_rng(0), 300)
    lengths, offsets = [100, 0, 120, 80], [0, 100, 100, 220, 300]
    cuts = [
        *({"lengths": np.array(lengths, code)} for code in ("i1", "u1", ">i2", "i4", "u8")),
        *({"offsets": np.array(offsets, code)} for code in ("u2", "i4", "u4", ">i8", "u8")),
        {"lengths": tuple(lengths)},
        {"lengths": [lengths]},
        {"lengths": [[1, 3], lengths]},
        {"lengths": [[1, 1, 1, 1], lengths]},
        {"lengths": np.repeat(lengths, 2)[::2]},
        {"lengths": Tensor(np.array(lengths))},
        {"offsets": [[0, 1, 4], offsets]},
        {"offsets": LAYOUTS["unaligned"](np.array(offsets))},
        {"offsets": LAYOUTS["read_only"](np.array(offsets))},
        {"offsets": guarded(np.array(offsets))},
    ]
    for cut in cuts:
        assert_same_bits(function(x, **cut), function(x, lengths=lengths))


@each_ragged
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("offsets", []),
        ("offsets", [0, 2, 1, 3]),
        ("offsets", [0, 9]),
        ("offsets", [-1, 3]),
        ("offsets", [1, 3]),
        ("offsets", [0, 2]),
        ("offsets", np.uint64([0, 2**63, 3])),
        ("offsets", [0, 2**63 - 1, -2, 3]),
        ("lengths", []),
        ("lengths", [1, 1]),
        ("lengths", [4, -1]),
        ("lengths", [2**62] * 4 + [3]),
        ("lengths", np.uint64([2**64 - 1, 4])),
    ],
    ids=str,
)
def test_a_split_that_does_not_cover_the_rows_is_refused(function, name, value):
    with pytest.raises(ValueError, match=name):
        function(np.ones(3), **{name: value})


@each_ragged
@pytest.mark.parametrize(
    "cut",
    [
        {},
        {"lengths": [3], "offsets": [0, 3]},
        {"lengths": 3},
        {"lengths": [1.5, 1.5]},
        {"lengths": np.array([[1, 2]])},
        {"lengths": [2**70]},
    ],
    ids=str,
)
def test_a_split_of_the_wrong_kind_is_refused(function, cut):
    with pytest.raises((ValueError, TypeError), match="lengths"):
        function(np.ones(3), **cut)
