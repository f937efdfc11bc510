"""Fused attention, dense and ragged: no score matrix is stored, and hidden keys cost nothing."""

from fastattn.fused._backward import attention_backward, ragged_attention_backward
from fastattn.fused._forward import attention, attention_weights, ragged_attention

__all__ = [
    "attention",
    "attention_backward",
    "attention_weights",
    "ragged_attention",
    "ragged_attention_backward",
]
