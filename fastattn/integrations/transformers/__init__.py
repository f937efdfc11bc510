"""fastattn as an attention implementation of Hugging Face transformers."""

from functools import partial, partialmethod
from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from fastattn._core.quantize import Quantize, checked_quantize
from fastattn.integrations.transformers import _backend, _masks

__all__ = ["register"]

adopt = None  # pickles of release 0.2.0 name this, so that opening them registers the backends
_checked_name = PreTrainedModel.get_correct_attn_implementation


def register(*, quantize: Quantize = None) -> None:
    """Make `attn_implementation="fastattn"` available to `from_pretrained` and `from_config`.

    `quantize` allows integer arithmetic, in calls with no gradient, dropout or float64, for the
    models that ask for "fastattn" from here on. Those that have it already do not change.
    "fastattn_float", "fastattn_int16" and "fastattn_int8" choose for one model.
    """
    checked_quantize(quantize)
    _add_backend("fastattn", None)
    # A model passes the name that it asks for through this method, and keeps the answer.
    PreTrainedModel.get_correct_attn_implementation = (
        partialmethod(_name_with, quantize) if quantize else _checked_name
    )


def _add_backend(name: str, quantize: Quantize) -> None:
    AttentionInterface.register(name, partial(_backend.attention, quantize))
    AttentionMaskInterface.register(name, _masks.make_mask)


def _name_with(model: PreTrainedModel, quantize: Quantize, /, *args: Any, **kwargs: Any) -> str:
    name: str = _checked_name(model, *args, **kwargs)
    return _backend.NAMES[quantize] if name == "fastattn" else name


for _quantize, _name in _backend.NAMES.items():
    _add_backend(_name, _quantize)
