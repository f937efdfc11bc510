"""Linear layers on BERT's shapes, and a whole encoder."""

from functools import partial
from typing import Any

import numpy as np

from benches.peers import load, missing
from benches.spec import Array, Call, Case, Peer, Row, Target, gaussian
from fastattn import nn

SHAPES = {"square": (768, 768), "up": (768, 3072), "down": (3072, 768)}
RATIOS = {1: 1.0, 4: 1.4, 16: 1.4, 128: 1.0, 4096: 1.0}  # by the number of rows
LAYERS, WIDTH, HEADS, INNER = 6, 512, 8, 2048


def with_numpy(x: Array, matrix: Array, bias: Array, out: Array, threads: int) -> Call:
    return lambda: np.add(np.matmul(x, matrix, out=out), bias, out=out)


def with_torch(x: Array, matrix: Array, bias: Array, out: Array, threads: int) -> Call:
    torch = load("torch")
    return partial(
        torch.addmm, *map(torch.from_numpy, (bias, x, matrix)), out=torch.from_numpy(out)
    )


def linear(rows: int, depth: int, width: int) -> Case:
    x, weight, bias = gaussian((rows, depth), (width, depth), (width,))
    layer = nn.Linear(depth, width)
    layer.load_state_dict({"weight": weight, "bias": bias})
    out, theirs = np.empty((rows, width), np.float32), np.empty((rows, width), np.float32)
    peers = []
    # Which layout a BLAS prefers depends on the number of rows, so both take part.
    for layout, matrix in (("(out, in)", weight.T), ("(in, out)", weight.T.copy())):
        operands = x, matrix, bias, theirs
        peers.append(Peer(f"NumPy {layout}", partial(with_numpy, *operands)))
        peers.append(Peer(f"PyTorch {layout}", partial(with_torch, *operands), ["torch"]))
    return Case(lambda: layer(x, out=out), peers)


def encoder() -> Case:
    torch = load("torch")
    torch.manual_seed(0)
    block = torch.nn.TransformerEncoderLayer(WIDTH, HEADS, INNER, batch_first=True)
    theirs = torch.nn.TransformerEncoder(block, LAYERS).eval()
    ours = nn.TransformerEncoder(
        LAYERS, WIDTH, INNER, num_heads=HEADS, hidden_act="relu", norm_first=False
    )
    ours.load_state_dict(theirs.state_dict(), source="torch")
    (x,) = gaussian((8, 128, WIDTH))

    def call(fused: bool) -> Any:
        before = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(fused)
        try:
            with torch.inference_mode():
                return theirs(torch.from_numpy(x))
        finally:
            torch.backends.mha.set_fastpath_enabled(before)

    peers = [
        Peer("PyTorch fast path", lambda _: partial(call, True)),
        Peer("PyTorch sdpa", lambda _: partial(call, False)),
    ]
    return Case(lambda: ours(x)[0], peers)


ROWS = [
    Row(
        f"linear-{name}-{rows}",
        f"{rows:,} x {depth:,} to {width:,} features, with a bias",
        partial(linear, rows, depth, width),
        Target(ratio),
    )
    for name, (depth, width) in SHAPES.items()
    for rows, ratio in RATIOS.items()
]
if not missing(["torch"]):
    about = f"{LAYERS} layers, hidden {WIDTH}, {HEADS} heads, ffn {INNER:,}, batch 8 x 128"
    ROWS.append(Row("encoder", about, encoder, Target(1.15)))
