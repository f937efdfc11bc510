"""The parts of a transformer, which `nn` and `models` are both written over.

A block is made from its weights and never changes, so threads may share it. It takes and gives
float32 matrices with a row for each token, and trusts its caller to have checked their shapes.
"""

from fastattn.layers.attention import Attention, Heads, Workspace
from fastattn.layers.linear import Linear, Mlp, expect_shape
from fastattn.layers.rowwise import Norm, Rope

__all__ = ["Attention", "Heads", "Linear", "Mlp", "Norm", "Rope", "Workspace", "expect_shape"]
