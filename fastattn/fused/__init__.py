"""Fused attention, dense and ragged: no score matrix is stored, and hidden keys cost nothing."""

from fastattn.fused._backward import attention_backward, ragged_attention_backward
from fastattn.fused._forward import attention, attention_weights, ragged_attention
from fastattn.fused._merge import merge_attention
from fastattn.fused._paged import paged_attention

__all__ = [
    "attention",
    "attention_backward",
    "attention_weights",
    "merge_attention",
    "paged_attention",
    "ragged_attention",
    "ragged_attention_backward",
]

# The paths that pickles record.
attention.__module__ = attention_weights.__module__ = ragged_attention.__module__ = __name__
merge_attention.__module__ = paged_attention.__module__ = __name__
attention_backward.__module__ = ragged_attention_backward.__module__ = "fastattn.gradients"
