"""Whisper's encoder, whose convolutions leave the hidden states transposed in memory.

Every residual would keep that layout, and every norm and addition would pay to cross it.
"""

from typing import Any

from torch import Tensor

from fastattn.integrations.torch._accelerate import layouts, table


class ByFrame(table.Converted):
    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        return super().forward(layouts.as_pytorch_would(hidden_states), *args, **kwargs)


class WhisperLayer(table.Rule, name="whisper layer"):
    types, mixin = ("transformers.models.whisper.modeling_whisper.WhisperEncoderLayer",), ByFrame
