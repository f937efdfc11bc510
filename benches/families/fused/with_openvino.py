"""OpenVINO's ScaledDotProductAttention, on shared buffers."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from benches.families.fused.problem import Problem
from benches.peers import load
from benches.spec import Array, Call, Peer

CONFIG = {
    "PERFORMANCE_HINT": "LATENCY",
    "ENABLE_HYPER_THREADING": True,  # or it may use fewer threads than it is given
    "ENABLE_CPU_PINNING": False,  # the other contestants run on the same calling thread
}
FLOAT32 = {"INFERENCE_PRECISION_HINT": "f32"}


def peers(problem: Problem) -> Iterator[Peer]:
    yield Peer("OpenVINO", partial(_compile, problem, FLOAT32), ["openvino"], problem.to_our_layout)


def default_peers(problem: Problem) -> Iterator[Peer]:
    """With no hint it computes in bfloat16 where the CPU can."""
    prepare = partial(_compile, problem, {})
    yield Peer("OpenVINO default", prepare, ["openvino"], problem.to_our_layout)


def _compile(problem: Problem, hint: dict[str, str], threads: int) -> Call:
    ov, ops = load("openvino"), load("openvino.opset13")
    # The operator has no grouped heads; repeating them is not timed.
    arrays = [problem.q, *(x.repeat(problem.group, axis=1) for x in (problem.k, problem.v))]
    if (mask := problem.additive_mask()) is not None:
        arrays.append(mask)
    parameters = [ops.parameter(x.shape, np.float32) for x in arrays]
    model = ov.Model(
        [ops.scaled_dot_product_attention(*parameters, causal=problem.causal)], parameters
    )
    compiled = ov.Core().compile_model(
        model, "CPU", CONFIG | hint | {"INFERENCE_NUM_THREADS": threads}
    )
    request, out = compiled.create_infer_request(), np.empty_like(problem.q)
    request.set_output_tensor(ov.Tensor(out, shared_memory=True))

    def call() -> Array:
        request.infer(arrays, share_inputs=True, share_outputs=True)
        return out

    return call
