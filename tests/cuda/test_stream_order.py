"""Which stream a call runs on, and who waits for it, with stand-ins for CuPy and PyTorch."""

import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import fastattn

from emulator import Stream
from support import Tensor

pytestmark = pytest.mark.parametrize("cupy", ["emulated"], indirect=True)

MASK = {"offsets": [0, 4], "source_offsets": [0, 2], "mask_value": 0, "pad_id": 0}
# In each, `tensor` makes one array, and `array` makes CuPy's arrays for the rest.
CALLS = {
    "input": lambda tensor, array: fastattn.sequence_softmax(tensor(4), lengths=[4]),
    "out": lambda tensor, array: fastattn.sequence_softmax(array(4), lengths=[4], out=tensor(4)),
    "second input": lambda tensor, array: fastattn.attention_dot_products(
        array(3, 2), tensor(4, 2), 2
    ),
    "one of several outs": lambda tensor, array: fastattn.restricted_attention_backward(
        *(array(*shape) for shape in [(3, 2), (3, 4), (4, 2), (4, 2), (3, 2)]),
        out=(array(3, 4), tensor(4, 2), array(4, 2)),
    ),
    "ids": lambda tensor, array: fastattn.attention_padding_mask(
        array(4, 2), source_ids=tensor(2), **MASK
    ),
}
every_call = pytest.mark.parametrize("name", CALLS)


class TorchTensor(Tensor):
    pass


@pytest.fixture
def pytorchs(monkeypatch):
    """The stream of an enclosing `torch.cuda.stream`."""
    stream = Stream()
    cuda = SimpleNamespace(current_stream=lambda device: SimpleNamespace(cuda_stream=stream.ptr))
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(Tensor=TorchTensor, cuda=cuda))
    return stream


def run(cupy, name, kind):
    def array(*shape):
        return cupy.asarray(np.ones(shape))

    CALLS[name](lambda *shape: kind(array(*shape)), array)


@every_call
@pytest.mark.parametrize("is_cupy_13", [False, True])
def test_a_tensor_runs_on_pytorchs_stream(cupy, pytorchs, name, is_cupy_13, monkeypatch):
    if is_cupy_13:
        monkeypatch.delattr(Stream, "from_external")
        monkeypatch.setattr(cupy.cuda, "ExternalStream", Stream.by_address.get, raising=False)
    with Stream() as cupys:
        earlier = cupys.launch()
        run(cupy, name, TorchTensor)
        assert cupy.cuda.get_current_stream() is cupys
    assert pytorchs.launches
    assert cupys.launches == pytorchs.follows == {earlier}
    assert pytorchs.launches <= cupys.follows
    assert not pytorchs.launches & Stream.finished


@every_call
@pytest.mark.parametrize("is_foreign", [False, True])
def test_the_host_waits_only_for_a_tensor_of_another_library(cupy, pytorchs, name, is_foreign):
    with Stream() as cupys:
        run(cupy, name, Tensor if is_foreign else lambda array: array)
    assert cupys.launches
    assert not pytorchs.record()
    assert (cupys.launches <= Stream.finished) == is_foreign


def test_a_call_keeps_no_tensor_alive(cupy):
    tensor = Tensor(cupy.asarray(np.ones(4)))
    fastattn.sequence_softmax(tensor, lengths=[4])
    alive = weakref.ref(tensor)
    del tensor
    assert alive() is None
