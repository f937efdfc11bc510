"""Index arithmetic beyond 32 bits, on a 9 GB array whose pages are mostly never written."""

import mmap

import numpy as np

import fastattn
from fastattn import reference

from support import assert_close, normal

WIDTH, LENGTH = 2**16, 16
ROWS = 2**31 // WIDTH + 2 * LENGTH
TAIL = 4 * LENGTH  # rows with data: half before element 2**31, and half after it


def sparse_zeros():
    memory = mmap.mmap(-1, 4 * ROWS * WIDTH, mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_NOHUGEPAGE"):
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.ndarray((ROWS, WIDTH), np.float32, memory)


def test_more_than_two_to_the_31_elements():
    x, tail = sparse_zeros(), normal(np.random.default_rng(0), (TAIL, WIDTH))
    x[-TAIL:] = tail
    cut, tail_cut = ({"lengths": [LENGTH] * (rows // LENGTH)} for rows in (ROWS, TAIL))

    sums = fastattn.sequence_sum(x, lengths=[ROWS - TAIL, *tail_cut["lengths"]])
    assert not sums[0].any()
    assert_close(sums[1:], reference.sequence_sum(tail, **tail_cut))

    last = [[-1, *range(ROWS - TAIL, ROWS)]]
    assert_close(fastattn.sequence_sum(x, rows=last), tail.sum(0, float)[None])
    wide, whole = x.reshape(ROWS, 4, -1), tail.reshape(TAIL, 4, -1).astype(float)
    expected = reference.sparse_attention(whole[:1] / 100, whole, whole, [range(TAIL)])
    assert_close(fastattn.sparse_attention(wide[-TAIL:][:1] / 100, wide, wide, last), expected)

    # The other kernels read and write as far, through a few columns of every row.
    far, near, out = x[:, None, :4], tail[:, None, :4], x[:, None, 4:8]
    fastattn.sequence_softmax(far, out=out, **cut)
    assert_close(out[-TAIL:], reference.sequence_softmax(near, **tail_cut))
    assert (out[:-TAIL] == 1 / LENGTH).all()
    fastattn.ragged_attention(far, far, far, out=out, **cut)
    assert_close(out[-TAIL:], reference.ragged_attention(near, near, near, **tail_cut))
    fastattn.attention_dot_products(far[:-3], far, 4, out=out[3:])
    assert_close(out[3 - TAIL :], reference.attention_dot_products(near[:-3], near, 4))
    for layer in (fastattn.nn.Linear(4, 4), fastattn.nn.LayerNorm(4)):
        layer(far[:, 0], out=out[:, 0])
        assert_close(out[-TAIL:, 0], layer(near[:, 0].copy()))
