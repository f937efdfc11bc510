"""Transformer layers for inference, in the forms of MindSpore's. Results are float32."""

from fastattn.nn._attention import MultiHeadAttention
from fastattn.nn._convolution import Conv1d
from fastattn.nn._layers import TransformerDecoderLayer, TransformerEncoderLayer
from fastattn.nn._rowwise import FeedForward, LayerNorm, Linear, RMSNorm
from fastattn.nn._stacks import Transformer, TransformerDecoder, TransformerEncoder

__all__ = [
    "Conv1d",
    "FeedForward",
    "LayerNorm",
    "Linear",
    "MultiHeadAttention",
    "RMSNorm",
    "Transformer",
    "TransformerDecoder",
    "TransformerDecoderLayer",
    "TransformerEncoder",
    "TransformerEncoderLayer",
]

# Pickles name a class by its module, so they get the public one, which will not move.
for _name in __all__:
    globals()[_name].__module__ = __name__
