"""The backward passes of fused attention."""

from fastattn.fused import attention_backward, ragged_attention_backward

__all__ = ["attention_backward", "ragged_attention_backward"]
