"""Each operator as a few lines of NumPy: the definition that the kernels are tested against.

The functions take the arguments of their namesakes in `fastattn`, less `out`, `accumulate`
and dropout. They compute in the type of their input, check nothing, and are slow.
"""

from fastattn.reference._attention import (
    attention,
    attention_backward,
    attention_weights,
    merge_attention,
    paged_attention,
    ragged_attention,
    ragged_attention_backward,
)
from fastattn.reference._band import (
    apply_scales_to_input,
    apply_scales_to_output,
    attention_dot_products,
    restricted_attention,
    restricted_attention_backward,
)
from fastattn.reference._convolution import conv1d
from fastattn.reference._multihead import multi_head_attention, multi_head_attention_backward
from fastattn.reference._restricted import (
    restricted_attention_layer,
    restricted_attention_layer_backward,
)
from fastattn.reference._rotary import rope
from fastattn.reference._sequence import (
    attention_padding_mask,
    sequence_mask,
    sequence_pad,
    sequence_softmax,
    sequence_softmax_backward,
    sequence_sum,
    sequence_unpad,
)
from fastattn.reference._sparse import sparse_attention, sparse_attention_backward

__all__ = [
    "apply_scales_to_input",
    "apply_scales_to_output",
    "attention",
    "attention_backward",
    "attention_dot_products",
    "attention_padding_mask",
    "attention_weights",
    "conv1d",
    "merge_attention",
    "multi_head_attention",
    "multi_head_attention_backward",
    "paged_attention",
    "ragged_attention",
    "ragged_attention_backward",
    "restricted_attention",
    "restricted_attention_backward",
    "restricted_attention_layer",
    "restricted_attention_layer_backward",
    "rope",
    "sequence_mask",
    "sequence_pad",
    "sequence_softmax",
    "sequence_softmax_backward",
    "sequence_sum",
    "sequence_unpad",
    "sparse_attention",
    "sparse_attention_backward",
]
