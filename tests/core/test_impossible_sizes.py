"""A call whose result cannot exist fails before any kernel starts on it."""

import numpy as np
import pytest

import fastattn
from fastattn import _kernels, nn

from fuzz_cases import data

HUGE = 2**52  # rows that no address space holds, although a broadcast view can have them
CUT = {"lengths": [2, 0, 4]}
RESTRICTED = fastattn.RestrictedAttention(2, 3, 4, 2, 1)


def huge(*shape):
    return np.broadcast_to(np.float32(1), shape)


BEYOND_MEMORY = {
    "dot_products": lambda: fastattn.attention_dot_products(huge(HUGE, 2), huge(HUGE + 2, 2), 3),
    "restricted": lambda: RESTRICTED(huge(HUGE, 28)),
    "push": lambda: RESTRICTED.stream().push(huge(HUGE, 28)),
    "softmax": lambda: fastattn.sequence_softmax(huge(HUGE, 3), lengths=[HUGE]),
    "sum": lambda: fastattn.sequence_sum(huge(2, HUGE), lengths=[2]),
    "many_lengths": lambda: fastattn.sequence_sum(data(0), lengths=np.broadcast_to(0, HUGE)),
    "unpad": lambda: fastattn.sequence_unpad(huge(1, HUGE, 2), [HUGE]),
    "attention_batch": lambda: fastattn.attention(*[huge(HUGE, 1, 2, 4)] * 3),
    "attention_length": lambda: fastattn.attention(*[huge(1, 1, HUGE, 4)] * 3),
    "ragged": lambda: fastattn.ragged_attention(*[huge(HUGE, 1, 4)] * 3, lengths=[HUGE]),
    "backward": lambda: fastattn.attention_backward(*[huge(1, HUGE, 4)] * 5, huge(1, HUGE)),
    "multi_head": lambda: fastattn.multi_head_attention(*[huge(1, HUGE, 4)] * 3),
    "append": lambda: fastattn.KVCache(1, 1, 4).append(*[huge(1, 1, HUGE, 4)] * 2),
    "linear": lambda: nn.Linear(8, 5)(huge(HUGE, 8)),
    "layer_norm": lambda: nn.LayerNorm(8)(huge(HUGE, 8)),
    "feed_forward": lambda: nn.FeedForward(8, 4096)(huge(HUGE, 8)),
    "encoder": lambda: nn.TransformerEncoderLayer(8, 12, 2)(huge(HUGE, 8), lengths=[HUGE]),
}
# The bytes of these do not fit a signed 64-bit count.
BEYOND_COUNTING = {
    "row_shift": lambda: fastattn.apply_scales_to_input(data(6, 4), data(6, 5), 2**62),
    "pad": lambda: fastattn.sequence_pad(data(6, 4), max_length=2**62, **CUT),
    "mask": lambda: fastattn.sequence_mask([HUGE, 2**62]),
    "weights": lambda: fastattn.attention_weights(*[huge(1, 1, 2**32, 4)] * 2),
    "projections": lambda: fastattn.init_projections(2**31, 2**31),
    "cache": lambda: fastattn.KVCache(2, 2, 4, capacity=2**62),
}


@pytest.mark.parametrize(
    ("call", "error"),
    [
        pytest.param(call, error, id=name)
        for calls, error in [(BEYOND_MEMORY, MemoryError), (BEYOND_COUNTING, ValueError)]
        for name, call in calls.items()
    ],
)
def test_impossible_sizes_fail_at_once(call, error):
    def refused():
        with pytest.raises(error):
            call()

    assert _kernels.count_tasks(refused) == []
