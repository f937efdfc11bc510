"""The optional libraries: finding them, importing them without telemetry, sizing their pools."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Iterable
from functools import cache
from typing import Any

import fastattn

LIBRARIES = ("numpy", "torch", "onnxruntime", "openvino")


def missing(packages: Iterable[str]) -> list[str]:
    return [name for name in packages if importlib.util.find_spec(name) is None]


@cache
def load(name: str) -> Any:
    """Import on first use, so that the benchmarks run and type-check without the library."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    # A None entry makes the import fail, and OpenVINO then falls back to a silent stub.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    if not name.startswith("ctranslate2") or not hasattr(os, "RTLD_DEEPBIND"):
        return importlib.import_module(name)
    # It must keep to the libgomp it ships. Bound to PyTorch's, it adds a second team there, and
    # libgomp then stops every team from spinning, which slows all contestants.
    flags = sys.getdlopenflags()
    sys.setdlopenflags(flags | os.RTLD_DEEPBIND)
    try:
        return importlib.import_module(name)
    finally:
        sys.setdlopenflags(flags)


def versions() -> dict[str, str]:
    """The versions of the libraries that took part."""
    used = (name for name in LIBRARIES if name in sys.modules)
    return {name: sys.modules[name].__version__.partition("-")[0] for name in used}


def use_threads(threads: int) -> None:
    """Size every process-wide pool. ONNX Runtime and OpenVINO size theirs per session."""
    _blas().limit(limits=threads)
    if "torch" in sys.modules:
        load("torch").set_num_threads(threads)
    fastattn.set_num_threads(threads)


@cache
def _blas() -> Any:
    return load("threadpoolctl").ThreadpoolController().select(user_api="blas")
