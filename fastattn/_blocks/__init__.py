"""The parts of a transformer, which `nn` and `models` are both written over.

A block is made from its weights and never changes, so threads may share it. It takes and gives
float32 matrices with a row for each token, and trusts its caller to have checked their shapes.
"""

from fastattn._blocks.attention import Attention
from fastattn._blocks.heads import Heads
from fastattn._blocks.linear import Linear
from fastattn._blocks.mlp import Mlp
from fastattn._blocks.norm import Norm
from fastattn._blocks.rope import Rope
from fastattn._blocks.workspace import Workspace

__all__ = ["Attention", "Heads", "Linear", "Mlp", "Norm", "Rope", "Workspace"]
