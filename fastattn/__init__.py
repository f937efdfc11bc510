"""Attention for CPU inference pipelines: NumPy arrays in, NumPy arrays out."""

from importlib.util import find_spec as _find_spec

if _find_spec("fastattn._kernels") is None:
    raise ImportError(
        f"fastattn was imported from {__path__[0]}, a source tree whose extension is not built. "
        "Run `pip install -e .` in that checkout or, if fastattn is already installed, start "
        "Python from another directory."
    )

from fastattn import nn, reference
from fastattn.band import RestrictedAttention
from fastattn.band._primitives import (
    apply_scales_to_input,
    apply_scales_to_output,
    attention_dot_products,
    restricted_attention,
    restricted_attention_backward,
)
from fastattn.cache import KVCache, PagedKVCache
from fastattn.fused._backward import attention_backward, ragged_attention_backward
from fastattn.fused._forward import attention, attention_weights, paged_attention, ragged_attention
from fastattn.fused._merge import merge_attention
from fastattn.fused._multihead import (
    init_projections,
    multi_head_attention,
    multi_head_attention_backward,
)
from fastattn.fused._rope import rope
from fastattn.runtime import get_num_threads, info, set_num_threads
from fastattn.sequence._padding import (
    attention_padding_mask,
    sequence_mask,
    sequence_pad,
    sequence_unpad,
)
from fastattn.sequence._sequences import sequence_softmax, sequence_softmax_backward
from fastattn.sequence._sparse import sparse_attention, sparse_attention_backward
from fastattn.sequence._sums import sequence_sum

__version__ = "0.3.0"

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
    "sparse_attention",
    "sparse_attention_backward",
]
