"""The optional libraries: finding them, importing them without telemetry, sizing their pools."""

import importlib
import importlib.util
import os
import platform
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import fastattn

LIBRARIES = ("numpy", "torch", "onnxruntime", "openvino", "cupy")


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


def has_vnni() -> bool:
    """Some targets are higher where integer products are one instruction."""
    return fastattn.info()["isa"] not in ("avx2", "baseline", "neon")


def has_avx512() -> bool:
    """Some targets are higher where vectors have 512 bits."""
    return bool(fastattn.info()["isa"] == "avx512")


def setting() -> dict[str, str]:
    """The machine, and the versions of the libraries that have taken part."""
    used = (name for name in LIBRARIES if name in sys.modules)
    versions = {name: sys.modules[name].__version__.partition("-")[0] for name in used}
    gpu = {"gpu": load("torch").cuda.get_device_name()} if "cupy" in versions else {}
    # OPENBLAS_CORETYPE can hold NumPy to the kernels of an older CPU.
    blas = "+".join(library.get("architecture") or "?" for library in _blas().info())
    return {**gpu, "cpu": _cpu_name(), "isa": fastattn.info()["isa"], "blas": blas, **versions}


def _cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def use_threads(threads: int) -> None:
    """Size every process-wide pool. ONNX Runtime and OpenVINO size theirs per session."""
    _blas().limit(limits=threads)
    if "torch" in sys.modules:
        load("torch").set_num_threads(threads)
    fastattn.set_num_threads(threads)


@cache
def _blas() -> Any:
    return load("threadpoolctl").ThreadpoolController().select(user_api="blas")
