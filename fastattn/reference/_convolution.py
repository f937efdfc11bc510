"""The convolution of `nn.Conv1d`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def conv1d(
    x: NDArray[Any],
    weight: NDArray[Any],
    bias: NDArray[Any] | None = None,
    *,
    stride: int = 1,
    padding: int | tuple[int, int] = 0,
    dilation: int = 1,
    groups: int = 1,
) -> NDArray[Any]:
    """y[b, t, o] = bias[o] + sum of weight[o, i, k] * padded x[b, t * stride + k * dilation, i]."""
    outputs, inputs, taps = weight.shape
    padded = np.pad(x, [(0, 0), np.broadcast_to(padding, 2).tolist(), (0, 0)])
    reach = (taps - 1) * dilation + 1
    windows = np.lib.stride_tricks.sliding_window_view(padded, reach, 1)[:, ::stride, :, ::dilation]
    by_group = windows.reshape(*windows.shape[:2], groups, inputs, taps)
    y = np.einsum("btgik,goik->btgo", by_group, weight.reshape(groups, -1, inputs, taps))
    return np.asarray(y.reshape(*y.shape[:2], outputs) + (0 if bias is None else bias))
