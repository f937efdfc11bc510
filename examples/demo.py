"""Run band attention, sequence softmax and the padding mask at the sizes of real recipes.

Each result is checked against `fastattn.reference`, the same operator in plain NumPy, and both are
timed. The exit status is 1 if any result differs.
"""

import sys
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import fastattn
from fastattn import reference

# A title, and a call that takes the library to use: fastattn or its reference.
Example = tuple[str, Callable[[Any], Any]]

rng = np.random.default_rng(0)


def gaussian(shape: tuple[int, ...]) -> NDArray[np.float32]:
    return rng.standard_normal(shape, dtype=np.float32)


def band_attention() -> Iterator[Example]:
    """Kaldi's Switchboard layer: 128 utterances of 50 frames, each seeing 5 back and 2 ahead."""
    batch, frames, heads, key_dim, value_dim, taps = 128, 50, 15, 40, 80, 8
    rows, input_rows = frames * batch, (frames + taps - 1) * batch
    q = gaussian((rows, heads, key_dim + taps))  # the last columns are a bias for each tap
    k = gaussian((input_rows, heads, key_dim))
    v = gaussian((input_rows, heads, value_dim))
    yield "band attention, 6,400 rows x 15 heads", lambda lib: lib.restricted_attention(q, k, v)

    output, weights = fastattn.restricted_attention(q, k, v)
    grad = gaussian(output.shape)
    yield "  its gradients", lambda lib: lib.restricted_attention_backward(grad, q, k, v, weights)


def sequence_softmax() -> Iterator[Example]:
    """Paddle's softmax within each sequence of a batch that has no padding."""
    lengths = rng.integers(1, 33, 60_000)
    x = gaussian((int(lengths.sum()),))
    yield "sequence softmax, 60,000 sequences", lambda lib: lib.sequence_softmax(x, lengths=lengths)

    y, grad = fastattn.sequence_softmax(x, lengths=lengths), gaussian(x.shape)
    yield "  its gradient", lambda lib: lib.sequence_softmax_backward(grad, y, lengths=lengths)


def padding_mask() -> Iterator[Example]:
    """Paddle-Lite's mask over the scores that lie past the end of each source."""
    sources, heads, width = 32, 8, 128
    scores = gaussian((heads * sources * width, width))
    options = {
        "offsets": np.arange(0, len(scores) + 1, width),
        "source_offsets": np.cumsum([0, *rng.integers(1, width + 1, sources)]),
        "mask_value": -9e7,
    }
    title = "padding mask, 32 sources x 8 heads"
    yield title, lambda lib: lib.attention_padding_mask(scores, **options)


def agree(ours: Any, expected: Any) -> bool:
    if isinstance(ours, tuple):
        return all(agree(a, b) for a, b in zip(ours, expected, strict=True))
    return bool(ours.shape == expected.shape and np.allclose(ours, expected, rtol=1e-4, atol=1e-4))


def best_milliseconds(call: Callable[[], object], repeat: int) -> float:
    return 1e3 * min(timeit.repeat(call, number=1, repeat=repeat))


def main() -> int:
    info = fastattn.info()
    print(f"fastattn on {info['isa']}, threads: {info['threads']}\n")
    print(f"{'':<40}{'fastattn':>11}{'reference':>12}{'speed-up':>10}  result")
    failed = False
    for family in (band_attention, sequence_softmax, padding_mask):
        for title, call in family():
            same = agree(call(fastattn), call(reference))
            ours = best_milliseconds(partial(call, fastattn), repeat=10)
            plain = best_milliseconds(partial(call, reference), repeat=2)
            verdict = "matches" if same else "DIFFERS"
            print(f"{title:<40}{ours:8.2f} ms{plain:9.1f} ms{plain / ours:9.1f}x  {verdict}")
            failed |= not same
    print("\nThe reference is written to be read. `python -m benches` compares with tuned peers.")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
