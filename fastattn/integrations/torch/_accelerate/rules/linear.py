"""`nn.Linear`, and transformers' `Conv1D`, which is the same with its weight transposed."""

from typing import Any

import torch
from torch import Tensor

from fastattn.integrations.torch._accelerate import weights
from fastattn.integrations.torch._accelerate.table import Converted, Rule


class Packed(Converted):
    """A call that the kernel cannot take goes to the original `forward`, which reads the weight."""

    def _product(self, x: Tensor, *options: Any) -> Tensor | None:
        """`options` are those of `weights.product`, from `activation` on."""
        self._expect_inference()
        rule, parameters = self._rule, self._parameters
        if (bias := "bias" if rule.weight == "weight" else "in_proj_bias") not in parameters:
            return None
        return weights.product(
            x, parameters.get(rule.weight), parameters[bias], rule.transposed, *options
        )

    def _expect_inference(self) -> None:
        if self.training and torch.is_grad_enabled() and not next(self.parameters()).requires_grad:
            raise RuntimeError(
                "an accelerated model is frozen, and would not learn; keep it in eval() mode, or "
                "train the original and accelerate it again"
            )

    def _get_name(self) -> str:
        return f"Packed{type(self).__name__}"


class PackedLinear(Packed):
    def forward(self, input: Tensor) -> Tensor:  # noqa: A002  # PyTorch's name
        if (y := self._product(input)) is not None:
            return y
        if isinstance(input, Tensor) and input.is_nested and input.layout is torch.strided:
            sequences = input.unbind()  # nn.TransformerEncoder makes these of a padded batch
            return nested(self.forward(torch.cat(sequences)), [len(x) for x in sequences])
        return super().forward(input)


class Linear(Rule, name="linear"):
    types = ("torch.nn.modules.linear.Linear",)
    kind, mixin, weight = "linear", PackedLinear, "weight"


class TransposedLinear(Linear, name="transposed linear"):
    types, transposed = ("transformers.pytorch_utils.Conv1D",), True


def nested(rows: Tensor, lengths: list[int]) -> Tensor:
    return torch.nested.as_nested_tensor(list(rows.split(lengths)))
