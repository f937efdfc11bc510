"""Where host and GPU arrays meet. The operators' own tests check the GPU's results."""

import traceback
from unittest.mock import Mock

import numpy as np
import pytest

import fastattn

from fresh_process import run_python
from support import Tensor, assert_close

X = np.arange(8.0).reshape(4, 2)
MASK = {"offsets": [0, 4], "source_offsets": [0, 2], "mask_value": 0, "pad_id": 0}


def test_tensors_and_gpu_lengths(cupy):
    y = fastattn.sequence_softmax(Tensor(cupy.asarray(X)), lengths=cupy.asarray([1, 3]))
    assert isinstance(y, cupy.ndarray)
    assert_close(y.get(), fastattn.sequence_softmax(X, lengths=[1, 3]))


@pytest.mark.parametrize(
    ("refusal", "message"),
    [
        (
            NotImplementedError("CuPy does not support bfloat16 yet"),
            "x is bfloat16.* CuPy 14 .*NumPy 2.1.2 .*ml_dtypes",
        ),
        (TypeError("float8 is not supported"), "x cannot be read as an array: float8"),
    ],
)
def test_a_type_that_cupy_refuses(cupy, monkeypatch, refusal, message):
    monkeypatch.setattr(cupy, "from_dlpack", Mock(side_effect=refusal))
    with pytest.raises(TypeError, match=message):
        fastattn.sequence_softmax(Tensor(cupy.asarray(X)), lengths=[4])


def test_out_may_overlap_an_input(cupy):
    x = cupy.asarray(X)
    fastattn.sequence_softmax(x[:3], lengths=[1, 2], out=x[1:])
    assert_close(x.get()[1:], fastattn.sequence_softmax(X[:3], lengths=[1, 2]))


def test_printing_a_traceback_does_not_read_gpu_memory(cupy):
    x = cupy.asarray(X)
    with pytest.raises(ValueError, match="shape") as caught:
        fastattn.sequence_softmax(x, lengths=[4], out=x[1:])
    *_, (frame, _) = traceback.walk_tb(caught.tb)
    out = frame.f_locals["out"]
    assert repr(out) == str(out) == "<GPU memory of shape (3, 2) and type float64>"


@pytest.mark.parametrize(
    "call",
    [
        lambda x: fastattn.attention_dot_products(X[:3], x, 2),
        lambda x: fastattn.attention_dot_products(x[:3], X, 2),
        lambda x: fastattn.sequence_softmax(X, lengths=[4], out=x),
        lambda x: fastattn.sequence_softmax(x, lengths=[4], out=X),
        lambda x: fastattn.attention_padding_mask(x, source_ids=[1, 0], **MASK),
        lambda x: fastattn.attention_padding_mask(X, source_ids=x[0], **MASK),
        lambda x: fastattn.attention(*[x.reshape(1, 4, 2)] * 3),
        lambda x: fastattn.ragged_attention(*[x.reshape(4, 1, 2)] * 3, lengths=[4]),
        lambda x: fastattn.multi_head_attention(*[x.reshape(1, 4, 2)] * 3),
        lambda x: fastattn.sequence_sum(x, lengths=[4]),
        lambda x: fastattn.sequence_softmax(x, index=[0, 1, 0, 1]),
        lambda x: fastattn.sequence_softmax_backward(x, x, index=[0, 1, 0, 1]),
        lambda x: fastattn.sequence_softmax(X, index=x[:, 0]),
        lambda x: fastattn.sequence_pad(x, lengths=[4]),
        lambda x: fastattn.sequence_pad(X, lengths=[4], pad_value=x[0]),
        lambda x: fastattn.sequence_unpad(x, [1] * 4),
        lambda x: fastattn.attention(*[X.reshape(1, 4, 2)] * 3, out=x.reshape(1, 4, 2)),
        fastattn.sequence_mask,
        fastattn.RestrictedAttention(1, 1, 1, 1, 1),
        fastattn.nn.LayerNorm(2),
    ],
)
def test_nothing_is_copied_between_devices(cupy, call):
    with pytest.raises(TypeError, match="GPU"):
        call(cupy.asarray(X))


def test_host_calls_leave_the_gpu_path_unimported():
    run_python("""
        import sys, fastattn
        fastattn.sequence_softmax([1.0], lengths=[1])
        assert not {"cupy", "fastattn.cuda._operators"} & set(sys.modules)
    """)
