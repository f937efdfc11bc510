"""The CuPy kernels against PyTorch, eager and compiled, and PyTorch Geometric.

Data is far larger than L2. Both libraries launch on the default stream, whose events time a call:
any wait for the host's planning counts too.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import fastattn
from benches.families.band import RECIPES, Recipe
from benches.families.sequence.mask import MASK_VALUE, problem
from benches.peers import load, missing
from benches.spec import Array, Call, Case, Device, Limit, Peer, Row, Target, gaussian, offsets_of

TORCH_DEVICE = "cuda"
SCORES = 32_000_000


def event_time(call: Call, repeats: int) -> float:
    cuda = load("cupy").cuda
    start, end = cuda.Event(), cuda.Event()
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return float(cuda.get_elapsed_time(start, end)) / 1e3


GPU = Device(event_time, fetch=lambda array: array.get())


def copy_of(*arrays: Array) -> Limit:
    """A copy on the device, with the same traffic as reading or writing each of `arrays` once."""
    size = sum(array.size for array in arrays) // 2

    def prepare(_: int) -> tuple[Call, float]:
        cupy = load("cupy")
        return partial(cupy.copyto, *(cupy.empty(size, np.float32) for _ in range(2))), 1.0

    return Limit("copy", prepare)


def to_host(tensor: Any) -> Array:
    return np.asarray(tensor.cpu())


def peer(name: str, function: Callable[..., Any], *arrays: Array, needs: str = "torch") -> Peer:
    """`function` takes `arrays` as tensors."""

    def prepare(_: int) -> Call:
        return partial(function, *(load("torch").tensor(x, device=TORCH_DEVICE) for x in arrays))

    return Peer(name, prepare, [needs], unpack=to_host)


def torch_peers(name: str, function: Callable[..., Any], *arrays: Array) -> list[Peer]:
    compiled = load("torch").compile(function, dynamic=False)
    return [peer(name, function, *arrays), peer(f"{name}, compiled", compiled, *arrays)]


def softmax(scores: int, shortest: int, longest: int, giant: int = 0) -> Case:
    count = 2 * (scores - giant) // (shortest + longest)
    lengths = np.random.default_rng(0).integers(shortest, longest + 1, count)
    lengths[count // 2] += giant
    offsets, owners = offsets_of(lengths), np.arange(count).repeat(lengths)
    (x,) = gaussian((offsets[-1],))
    cupy, torch = load("cupy"), load("torch")

    def by_segments(x: Any, offsets: Any, owners: Any) -> Any:
        reduced = partial(torch.segment_reduce, offsets=offsets, unsafe=True)
        terms = (x - reduced(x, "max")[owners]).exp()
        return terms / reduced(terms, "sum")[owners]

    def by_scatter(x: Any, owners: Any) -> Any:
        peaks = x.new_full([count], -np.inf).scatter_reduce(0, owners, x, "amax")
        terms = (x - peaks[owners]).exp()
        return terms / x.new_zeros(count).scatter_add(0, owners, terms)[owners]

    def geometric(x: Any, offsets: Any) -> Any:
        return load("torch_geometric.utils").softmax(x, ptr=offsets)

    peers = [
        *torch_peers("PyTorch segments", by_segments, x, offsets, owners),
        peer("PyTorch Geometric", geometric, x, offsets, needs="torch_geometric"),
    ]
    if not giant:  # whose total would lose most terms, added one by one in float32
        peers += torch_peers("PyTorch scatter", by_scatter, x, owners)

    def levelled(weights: Array) -> Array:
        """With a mean of 1 in every sequence, or any tolerance would pass a long one's weights."""
        return np.asarray(weights * lengths[owners])

    peers = [replace(rival, unpack=lambda y: levelled(to_host(y))) for rival in peers]
    on_gpu, out = cupy.asarray(x), cupy.empty(x.shape, x.dtype)
    ours = partial(fastattn.sequence_softmax, on_gpu, offsets=offsets, out=out)
    return Case(ours, peers, copy_of(x, x), device=replace(GPU, fetch=lambda y: levelled(y.get())))


def mask(sources: int, length: int) -> Case:
    grouped, hidden, options = problem(sources, length)
    cupy, scores = load("cupy"), grouped.reshape(-1, length)
    out = cupy.empty(scores.shape, scores.dtype)
    masked = partial(fastattn.attention_padding_mask, cupy.asarray(scores), **options, out=out)

    def filled(x: Any, hidden: Any) -> Any:
        return x.masked_fill(hidden, MASK_VALUE).view(-1, length)

    peers = torch_peers("PyTorch", filled, grouped, hidden)
    return Case(lambda: masked()[0], peers, copy_of(scores, scores), device=GPU)


def band(recipe: Recipe) -> Case:
    *operands, output = recipe.arrays()
    cupy, torch = load("cupy"), load("torch")
    taps = [slice(j * recipe.shift, j * recipe.shift + recipe.rows) for j in range(recipe.taps)]

    def by_taps(queries: Any, keys: Any, values: Any) -> Any:
        q, bias = queries.split([recipe.key_dim, recipe.taps], -1)
        dots = torch.stack([(q * keys[tap]).sum(-1) for tap in taps], -1)
        weights = (dots * recipe.key_dim**-0.5 + bias).softmax(-1)
        return sum(weights[..., j, None] * values[tap] for j, tap in enumerate(taps))

    out = cupy.empty(output.shape, output.dtype)
    attend = partial(fastattn.restricted_attention, *map(cupy.asarray, operands), out=out)
    limit = copy_of(*operands, output, operands[0][..., recipe.key_dim :])  # the last for weights
    return Case(lambda: attend()[0], torch_peers("PyTorch", by_taps, *operands), limit, device=GPU)


def row(name: str, about: str, target: Target, build: Callable[..., Case], *sizes: object) -> Row:
    return Row(f"gpu-{name}", about, partial(build, *sizes), target, threaded=False)


ROWS: list[Row] = []
if not missing(["cupy", "torch"]) and load("torch").cuda.is_available():
    about, swbd = "32 million scores in sequences of", replace(RECIPES[0][1], rows=19_200)
    ROWS = [
        row("short", f"{about} 0 to 32", Target(share=0.6), softmax, SCORES, 0, 32),
        row("mixed", f"{about} 1 to 512", Target(share=0.6), softmax, SCORES, 1, 512),
        row(
            "skewed",
            f"{about} 0 to 32, and of 24 million",
            Target(share=0.4),
            softmax,
            SCORES,
            0,
            32,
            24_000_000,
        ),
        row("mask", "131,072 x 256", Target(share=0.85), mask, 64, 256),
        row("swbd", str(swbd), Target(2), band, swbd),
    ]
