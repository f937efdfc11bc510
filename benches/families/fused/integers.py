"""Integer arithmetic, against the peers as they come and held to float32, with each one's error.

We take float32 arrays and pay for the rounding inside the call.
"""

from functools import partial
from typing import Literal

import numpy as np

import fastattn
from benches.families.fused import with_openvino, with_torch
from benches.families.fused.forward import Shape, dense, float32_peers, with_fastattn
from benches.spec import Array, Benchmark, Case, Row, Target
from fastattn import _kernels

Width = Literal["int16", "int8"]


def attention(shape: Shape, causal: bool, quantize: Width) -> Case:
    problem = dense(shape, causal=causal)
    operands = problem.q, problem.k, problem.v
    peers = [
        *float32_peers(problem),
        *with_openvino.default_peers(problem),
        *with_torch.bfloat16_peers(problem),
    ]
    return Case(
        partial(with_fastattn(problem), quantize=quantize),
        peers,
        exact=lambda: fastattn.attention(*(x.astype(np.float64) for x in operands), causal=causal),
        plain=with_fastattn(problem),
    )


def vnni_over_avx2(shape: Shape) -> Case:
    case = attention(shape, False, "int8")

    def on(isa: str) -> Array:
        before = fastattn.info()["isa"]
        _kernels.select_isa(isa)
        try:
            return np.asarray(case.ours())
        finally:
            _kernels.select_isa(before)

    return Case(partial(on, "avxvnni"), exact=case.exact, plain=partial(on, "avx2"))


SHAPES: dict[str, tuple[Shape, float, float]] = {  # with the int16 and int8 targets
    "minilm": ((8, 12, 128, 32), 1.25, 1.7),
    "vit": ((8, 12, 197, 64), 1.1, 1.7),
    "bert": ((2, 12, 512, 64), 1.1, 1.7),
    "long": ((1, 4, 2048, 64), 1.1, 1.7),
    "causal": ((1, 8, 1024, 128), 1.9, 3),
}
WIDTHS: tuple[Width, ...] = "int16", "int8"

ROWS: list[Benchmark] = [
    Row(
        f"{name}-{width}",
        f"{shape}, {width}",
        partial(attention, shape, name == "causal", width),
        Target(ratio),
    )
    for name, (shape, *ratios) in SHAPES.items()
    for width, ratio in zip(WIDTHS, ratios, strict=True)
]
if "avxvnni" in fastattn.info()["available_isas"]:
    bert = SHAPES["bert"][0]
    about = f"{bert}, int8, on avxvnni against avx2"
    ROWS.append(Row("bert-avxvnni", about, partial(vnni_over_avx2, bert), Target(gain=1.6)))
