"""The stream that a call runs on, and its order with the other work on the same memory."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from fastattn._core.devices import as_given, import_cupy, is_on_gpu


@contextmanager
def on_stream_of(arrays: Iterable[Any], device_id: int) -> Iterator[None]:
    """Run on PyTorch's current stream if any array is its tensor, and otherwise on CuPy's.

    DLPack orders a call after the work that wrote its tensors. This orders later work after it.
    """
    cupy, torch = import_cupy(), sys.modules.get("torch")
    tensors = [x for x in map(as_given, arrays) if is_on_gpu(x) and not isinstance(x, cupy.ndarray)]
    of_pytorch = [torch is not None and isinstance(x, torch.Tensor) for x in tensors]
    stream = cupys = cupy.cuda.get_current_stream()
    if torch is not None and any(of_pytorch):
        stream = _stream_at(cupy, torch.cuda.current_stream(device_id).cuda_stream)
    # CuPy's stream may be writing other operands, and is where the results will be read.
    _wait(stream, cupys)
    try:
        with stream:
            yield
    finally:
        _wait(cupys, stream)
        if not all(of_pytorch):  # another library's stream is unknown, so it cannot be made to wait
            stream.synchronize()


def _stream_at(cupy: Any, address: int) -> Any:
    if not hasattr(cupy.cuda.Stream, "from_external"):  # before CuPy 14
        return cupy.cuda.ExternalStream(address)
    return cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, address)))


def _wait(later: Any, earlier: Any) -> None:
    """Hold one stream, but not the host, until the other has done what is queued on it."""
    if later.ptr != earlier.ptr:
        later.wait_event(earlier.record())
