"""`explain`: what runs where in an accelerated model, and why."""

from collections import defaultdict
from typing import NamedTuple

from torch import nn

from fastattn.integrations.torch._accelerate import table
from fastattn.integrations.torch._accelerate.table import kind_of
from fastattn.integrations.torch._accelerate.weights import PackedWeight


class Row(NamedTuple):
    name: str  # as in `named_modules`
    kind: str  # "linear", "convolution" or "attention"
    arithmetic: str | None  # "float32", "int16" or "int8", or None if PyTorch runs it
    reason: str  # why that is not what was asked, or else empty


class Report(tuple[Row, ...]):
    """The rows, which print as a table with a line for each group of like ones."""

    packed_share = 0.0

    def __repr__(self) -> str:
        groups = defaultdict(list)
        for row in self:
            groups[row[1:]].append(row.name or "(the model)")
        lines = [("kind", "count", "runs in", "first", "reason")]
        for (kind, arithmetic, reason), names in groups.items():
            lines.append((kind, str(len(names)), arithmetic or "PyTorch", names[0], reason))
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        text = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
        return "\n".join([*text, f"{self.packed_share:.0%} of the weights are converted."])


def explain(model: nn.Module) -> Report:
    """A row for each linear layer, convolution and attention of `model`, converted or not.

    Each has `name`, `kind`, `arithmetic` and `reason`. `arithmetic` is what really runs, or None if
    PyTorch runs it. `reason` says why that is not what was asked, and is otherwise empty.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    rows = []
    for name, module in model.named_modules():
        rule = module._rule if isinstance(module, table.Converted) else None
        if rule and rule.kind:
            rows.append(Row(name, rule.kind, *rule.status(module)))
        elif (kind := kind_of(module)) and not _only_wraps_attention(module):
            rows.append(Row(name, kind, None, vars(module).get("_declined", "not accelerated")))
    report, weights = Report(rows), [x for x in model.parameters() if x.ndim > 1]
    packed = sum(x.numel() for x in weights if type(x) is PackedWeight)
    report.packed_share = packed / max(sum(x.numel() for x in weights), 1)
    return report


def _only_wraps_attention(module: nn.Module) -> bool:
    own, *inner = map(kind_of, module.modules())
    return own == "attention" and "attention" in inner
