"""fastattn in PyTorch: `accelerate` for whole models, and the operators on CPU tensors."""

from fastattn.integrations.torch._accelerate import accelerate
from fastattn.integrations.torch._accelerate.pickles import _unpickle  # noqa: F401
from fastattn.integrations.torch._accelerate.report import explain
from fastattn.integrations.torch._accelerate.saving import load, save
from fastattn.integrations.torch._operators.functions import (
    paged_attention,
    ragged_attention,
    restricted_attention,
    scaled_dot_product_attention,
    sequence_softmax,
    sequence_sum,
    sparse_attention,
)

__all__ = [
    "accelerate",
    "explain",
    "load",
    "paged_attention",
    "ragged_attention",
    "restricted_attention",
    "save",
    "scaled_dot_product_attention",
    "sequence_softmax",
    "sequence_sum",
    "sparse_attention",
]
