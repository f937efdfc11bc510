"""Fused attention, forward and then backward, against PyTorch's autograd."""

from typing import Any

import numpy as np

import fastattn
from benches.families.fused.forward import Shape
from benches.limits import fma_peak
from benches.peers import load
from benches.spec import Array, Call, Case, Peer, Row, Target, gaussian

PRODUCTS = 7  # two forward, five backward


def with_autograd(grad: Array, inputs: list[Array], causal: bool) -> Peer:
    def prepare(_: int) -> Call:
        torch = load("torch")
        attend = torch.nn.functional.scaled_dot_product_attention
        leaves = [torch.from_numpy(x).requires_grad_() for x in inputs]
        upstream = torch.from_numpy(grad)
        return lambda: torch.autograd.grad(attend(*leaves, is_causal=causal), leaves, upstream)

    return Peer("PyTorch autograd", prepare, ["torch"], lambda dxs: tuple(map(np.asarray, dxs)))


def row(name: str, shape: Shape, ratio: float, causal: bool = False) -> Row:
    def build() -> Case:
        grad, q, k, v = gaussian(*[shape] * 4)
        output, dq, dk, dv = (np.empty_like(q) for _ in range(4))

        def ours() -> Any:
            _, lse = fastattn.attention(q, k, v, causal=causal, return_lse=True, out=output)
            return fastattn.attention_backward(
                grad, q, k, v, output, lse, causal=causal, out=(dq, dk, dv)
            )

        batch, heads, length, dim = shape
        pairs = length * (length + 1) / 2 if causal else length**2
        flops = 2.0 * PRODUCTS * batch * heads * pairs * dim
        return Case(ours, [with_autograd(grad, [q, k, v], causal)], fma_peak(flops))

    about = f"forward + backward {shape}" + (", causal" if causal else "")
    return Row(f"{name}-backward", about, build, Target(ratio))


ROWS = [
    row("minilm", (8, 12, 128, 32), 1.3),
    row("bert", (2, 12, 512, 64), 1.15),
    row("causal", (1, 8, 1024, 128), 1.5, causal=True),
]
