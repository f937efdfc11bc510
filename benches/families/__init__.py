"""Every benchmark, under the package's names for its families.

To add a topic, write a module with `ROWS` and name it below. A family, a topic or a row is selected
by its name, which must differ from all the others.
"""

from collections.abc import Sequence
from importlib import import_module

from benches.spec import Benchmark

MODULES = (
    "band",
    *("sequence.softmax", "sequence.mask", "sequence.lists"),
    *("fused.forward", "fused.scores", "fused.gradients", "fused.growth", "fused.integers"),
    "cache",
    "layers",
    *("models.embedding", "models.text", "models.quantized"),
    *("integrations.pipeline", "integrations.accelerate", "integrations.compilers"),
    *("integrations.int8", "integrations.engines"),
    *("runtime.tiny", "runtime.tenfold", "runtime.service", "runtime.cores"),
    "gpu",
)

ROWS: dict[str, Sequence[Benchmark]] = {
    module: import_module(f"{__name__}.{module}").ROWS for module in MODULES
}
GROUPS: dict[str, list[Benchmark]] = {}  # by the name of a family or a topic
for module, rows in ROWS.items():
    for name in module.split("."):
        GROUPS.setdefault(name, []).extend(rows)
