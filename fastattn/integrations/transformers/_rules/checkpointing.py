"""Gradient checkpointing makes the embeddings require a gradient, and so slows every call."""

from torch import nn

from fastattn.integrations.torch._accelerate.table import Rule


class InputGradients(Rule, name="input gradients"):
    types = ("transformers.modeling_utils.PreTrainedModel",)

    def prepare(self, module: nn.Module) -> None:
        module.disable_input_require_grads()
