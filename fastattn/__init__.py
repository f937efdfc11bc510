"""Attention for CPU inference pipelines: NumPy arrays in, NumPy arrays out."""

from importlib.util import find_spec as _find_spec

if _find_spec("fastattn._kernels") is None:
    raise ImportError(
        f"fastattn was imported from {__path__[0]}, a source tree whose extension is not built. "
        "Run `pip install -e .` in that checkout or, if fastattn is already installed, start "
        "Python from another directory."
    )

from fastattn import nn, reference
from fastattn.banded import (
    apply_scales_to_input,
    apply_scales_to_output,
    attention_dot_products,
    restricted_attention,
    restricted_attention_backward,
)
from fastattn.cache import KVCache, PagedKVCache
from fastattn.fused import (
    attention,
    attention_weights,
    merge_attention,
    paged_attention,
    ragged_attention,
)
from fastattn.gradients import attention_backward, ragged_attention_backward
from fastattn.multihead import init_projections, multi_head_attention, multi_head_attention_backward
from fastattn.padding import attention_padding_mask, sequence_mask, sequence_pad, sequence_unpad
from fastattn.restricted import RestrictedAttention
from fastattn.rotary import rope
from fastattn.runtime import get_num_threads, info, set_num_threads
from fastattn.sequence import sequence_softmax, sequence_softmax_backward, sequence_sum

__version__ = "0.1.0"

__all__ = [
    "KVCache",
    "PagedKVCache",
    "RestrictedAttention",
    "apply_scales_to_input",
    "apply_scales_to_output",
    "attention",
    "attention_backward",
    "attention_dot_products",
    "attention_padding_mask",
    "attention_weights",
    "get_num_threads",
    "info",
    "init_projections",
    "merge_attention",
    "multi_head_attention",
    "multi_head_attention_backward",
    "nn",
    "paged_attention",
    "ragged_attention",
    "ragged_attention_backward",
    "reference",
    "restricted_attention",
    "restricted_attention_backward",
    "rope",
    "sequence_mask",
    "sequence_pad",
    "sequence_softmax",
    "sequence_softmax_backward",
    "sequence_sum",
    "sequence_unpad",
    "set_num_threads",
]
