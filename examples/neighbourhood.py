"""Neighbourhood attention on an image, with a relative bias that is learned by gradient descent.

Run it with `python examples/neighbourhood.py`. Each pixel attends to the square around it, which is
cut off at the image's borders. The task is to copy the pixel above and to the right.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

import fastattn


def neighbours(height: int, width: int, size: int) -> NDArray[np.int64]:
    """(pixels, size * size): the square around each pixel, with -1 outside. `size` is odd."""
    pixels = np.arange(height * width, dtype=np.int64).reshape(height, width)
    squares = sliding_window_view(np.pad(pixels, size // 2, constant_values=-1), (size, size))
    return squares.reshape(height * width, size * size)


def learn_bias(side: int = 16, size: int = 3, heads: int = 2, steps: int = 50) -> None:
    image = np.random.default_rng(0).standard_normal((side, side, heads, 8), np.float32)
    wanted = np.roll(image, (1, -1), (0, 1)).reshape(side * side, heads, -1)
    x, rows = image.reshape(wanted.shape), neighbours(side, side, size)

    # A column of the table is one offset, so a bias for each column is a relative bias.
    bias = np.zeros((size * size, heads), np.float32)
    for step in range(steps + 1):
        y, lse = fastattn.sparse_attention(x, x, x, rows, bias=bias, return_lse=True)
        if step % 10 == 0:
            print(f"step {step}: mean squared error {np.mean((y - wanted) ** 2):.3f}")
        grad = 2 * (y - wanted) / y.size
        *_, dbias = fastattn.sparse_attention_backward(grad, x, x, x, rows, y, lse, bias=bias)
        assert dbias is not None
        bias -= 10 * dbias
    offsets = [
        (best // size - size // 2, best % size - size // 2) for best in bias.argmax(0).tolist()
    ]
    print(f"the heads look (down, right) by {offsets}")


if __name__ == "__main__":
    learn_bias()
