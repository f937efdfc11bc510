"""Every benchmark, by family. To add a family, write a module with `ROWS` and name it below.

A row is selected by its name, which must differ from those of all other rows and families.
"""

from collections.abc import Sequence
from importlib import import_module

from benches.spec import Benchmark

MODULES = (
    "band",
    "softmax",
    "mask",
    "lists",
    "tiny",
    "fused",
    "scores",
    "decoding",
    "gradients",
    "growth",
    "tenfold",
    "layers",
    "pipeline",
    "models",
    "text",
    "accelerate",
    "compilers",
    "integers",
    "service",
    "cores",
    "gpu",
)

FAMILIES: dict[str, Sequence[Benchmark]] = {
    name: import_module(f"{__name__}.{name}").ROWS for name in MODULES
}
