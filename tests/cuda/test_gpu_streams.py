"""What the emulator cannot stand in for: PyTorch's tensors, and more than one stream."""

import numpy as np
import pytest

import fastattn
from fastattn import reference

from support import assert_close, normal

pytestmark = pytest.mark.parametrize("cupy", ["cuda"], indirect=True)

LENGTHS = [3, 0, 40, 600, 9000]  # one for each kernel
X = normal(np.random.default_rng(0), (sum(LENGTHS),))
DELAY = 10**8  # cycles, for which a stream stays busy after the host has moved on


@pytest.fixture
def torch(cupy):
    module = pytest.importorskip("torch")
    return module if module.cuda.is_available() else pytest.skip("needs a GPU that PyTorch can use")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_tensors_in_and_out(cupy, torch, dtype):
    x = torch.tensor(X, device="cuda").to(getattr(torch, dtype))
    out = torch.empty_like(x)
    fastattn.sequence_softmax(x, lengths=LENGTHS, out=out)
    expected = reference.sequence_softmax(x.double().cpu().numpy(), lengths=LENGTHS)
    torch.testing.assert_close(out.cpu(), torch.from_numpy(expected).to(x.dtype))


def test_a_kernel_waits_for_the_stream_that_writes_its_tensor(cupy, torch):
    source = torch.tensor(X, device="cuda")
    x = torch.zeros_like(source)
    pool = cupy.cuda.using_allocator(cupy.cuda.MemoryPool().malloc)
    with pool, torch.cuda.stream(torch.cuda.Stream()), cupy.cuda.Stream(non_blocking=True):
        # Compiling, or asking the driver for memory, could hide a missing wait.
        fastattn.sequence_softmax(x, lengths=LENGTHS)
        torch.cuda.synchronize()
        torch.cuda._sleep(DELAY)
        x.copy_(source)
        y = fastattn.sequence_softmax(x, lengths=LENGTHS).get()
    assert_close(y, reference.sequence_softmax(X, lengths=LENGTHS))


def test_later_work_on_pytorchs_stream_waits_for_the_kernel(cupy, torch):
    x = torch.tensor(X, device="cuda")
    out = torch.empty_like(x)
    fastattn.sequence_softmax(x, lengths=LENGTHS, out=out)  # compiles
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        out.zero_()
        torch.cuda._sleep(DELAY)
        fastattn.sequence_softmax(x, lengths=LENGTHS, out=out)
        x.zero_()
        y = out.clone().cpu().numpy()
    assert_close(y, reference.sequence_softmax(X, lengths=LENGTHS))
