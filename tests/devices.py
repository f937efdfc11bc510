"""Runs tests that are written for NumPy arrays on a GPU, real or emulated."""

import functools
import sys
from contextlib import contextmanager

import numpy as np
import pytest

import fastattn

import emulator

GPUS = ["emulated", "cuda"]
GPU_OPERATORS = [
    *("apply_scales_to_input", "apply_scales_to_output", "attention_dot_products"),
    *("restricted_attention", "restricted_attention_backward"),
    "attention_padding_mask",
    "sequence_softmax",
    "sequence_softmax_backward",
]


def use_gpu(request):
    """Yield the CuPy that `request.param` names, with fastattn set to use it."""
    if request.param == "emulated":
        cupy = request.getfixturevalue("emulated_cupy")
    else:
        cupy = pytest.importorskip("cupy", reason="needs CuPy and a GPU")
        try:
            cupy.cuda.runtime.getDeviceCount()
        except RuntimeError as error:
            pytest.skip(f"needs a GPU: {error}")
        cupy.cuda.set_allocator(None)  # inside a pool, compute-sanitizer cannot see an array's end
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cupy", cupy)
        from fastattn.cuda import _call

        patch.setattr(_call, "cupy", cupy)
        _call._module.cache_clear()
        yield cupy


@contextmanager
def operators_on(cupy, test_module):
    """Make the operators move their data to the GPU, and their results back."""
    with pytest.MonkeyPatch.context() as patch:
        for name in GPU_OPERATORS:
            moved = functools.partial(_call_on, cupy, getattr(fastattn, name))
            patch.setattr(fastattn, name, moved)
            if hasattr(test_module, name):
                patch.setattr(test_module, name, moved)
        yield


def _call_on(cupy, operator, *arguments, **options):
    copies = {}

    def send(value):
        if isinstance(value, tuple):
            return tuple(map(send, value))
        if not isinstance(value, np.ndarray):
            return value
        if id(value) not in copies:
            if cupy.ndarray is emulator.GpuArray and value.dtype.isnative:
                copies[id(value)] = emulator.GpuArray(value)  # keeps strides and guard pages
            else:
                copies[id(value)] = cupy.asarray(value.astype(value.dtype.name))
        return copies[id(value)]

    sent = {name: send(options[name]) for name in ("out", "scores") if name in options}
    if "source_ids" in options:
        sent["source_ids"] = send(np.asarray(options["source_ids"]))
    result = operator(*send(arguments), **options | sent)
    out = options.get("out")
    if out is not None:
        for array in out if isinstance(out, tuple) else [out]:
            array[...] = send(array).get()
    return tuple(x.get() for x in result) if isinstance(result, tuple) else result.get()
