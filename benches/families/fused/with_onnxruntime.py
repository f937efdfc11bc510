"""ONNX Runtime's three attention operators, each given its own layout and bound buffers."""

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np

from benches.families.fused.problem import Problem
from benches.peers import load
from benches.spec import Array, Call, Peer

NEEDS = ("onnx", "onnxruntime")
CONTRIB = "com.microsoft"
OPSETS = {"": 23, CONTRIB: 1}
IR_VERSION = 11


def peers(problem: Problem) -> Iterator[Peer]:
    def from_token_major(output: Array) -> Array:
        batch, heads, length, _ = problem.q.shape
        return problem.to_our_layout(output.reshape(batch, length, heads, -1).swapaxes(1, 2))

    yield Peer("ORT Attention", partial(_attention, problem), NEEDS, problem.to_our_layout)
    yield Peer("ORT MHA", partial(_multi_head, problem), NEEDS, from_token_major)
    # GroupQueryAttention is always causal, which hides nothing from a lone last query.
    if problem.causal or problem.q.shape[2] == 1:
        yield Peer("ORT GQA", partial(_group_query, problem), NEEDS, from_token_major)


def _attention(problem: Problem, threads: int) -> Call:
    inputs = {"q": problem.q, "k": problem.k, "v": problem.v}
    if (mask := problem.additive_mask()) is not None:
        # This operator does not broadcast a mask over the queries.
        shape = (*mask.shape[:2], problem.q.shape[2], problem.k.shape[2])
        inputs["mask"] = np.broadcast_to(mask, shape).copy()
    outputs = {"y": np.empty_like(problem.q)}
    return _bind("", "Attention", inputs, outputs, threads, is_causal=int(problem.causal))


def _multi_head(problem: Problem, threads: int) -> Call:
    q, lengths = _token_major(problem.q), problem.kv_lengths
    inputs = {
        "q": q,
        "k": problem.k.repeat(problem.group, axis=1),
        "v": problem.v.repeat(problem.group, axis=1),
        "projection_bias": None,
        "kv_lengths": None if lengths is None else lengths.astype(np.int32),
        "mask": problem.additive_mask(padding=False),
    }
    options = {"num_heads": problem.q.shape[1], "unidirectional": int(problem.causal)}
    return _bind(CONTRIB, "MultiHeadAttention", inputs, {"y": np.empty_like(q)}, threads, **options)


def _group_query(problem: Problem, threads: int) -> Call:
    """Past and present share their buffers, so only the new keys are copied into the cache."""
    batch, heads, queries, _ = problem.q.shape
    _, kv_heads, keys, _ = problem.k.shape
    q, key_cache, value_cache = _token_major(problem.q), problem.k.copy(), problem.v.copy()
    inputs = {
        "q": q,
        "k": _token_major(problem.k[:, :, -queries:]),
        "v": _token_major(problem.v[:, :, -queries:]),
        "past_k": key_cache,
        "past_v": value_cache,
        "last_key": np.full(batch, keys - 1, np.int32),
        "total_keys": np.array([keys], np.int32),
    }
    outputs = {"y": np.empty_like(q), "present_k": key_cache, "present_v": value_cache}
    options = {"num_heads": heads, "kv_num_heads": kv_heads}
    return _bind(CONTRIB, "GroupQueryAttention", inputs, outputs, threads, **options)


def _token_major(x: Array) -> Array:
    """(batch, heads, length, dim) as (batch, length, heads * dim)."""
    return np.ascontiguousarray(x.swapaxes(1, 2)).reshape(len(x), x.shape[2], -1)


def _bind(
    domain: str,
    operator: str,
    inputs: Mapping[str, Array | None],
    outputs: Mapping[str, Array],
    threads: int,
    **attributes: int,
) -> Call:
    """A session of one node that works in the given arrays. An input of None is left out."""
    helper, ort = load("onnx.helper"), load("onnxruntime")
    given = {name: x for name, x in inputs.items() if x is not None}

    def declare(arrays: Mapping[str, Array]) -> list[object]:
        return [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]

    slots = [name if name in given else "" for name in inputs]
    node = helper.make_node(operator, slots, list(outputs), domain=domain, **attributes)
    model = helper.make_model(
        helper.make_graph([node], operator, declare(given), declare(outputs)),
        opset_imports=[helper.make_opsetid(*opset) for opset in OPSETS.items()],
        ir_version=IR_VERSION,
    )
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    ort.disable_telemetry_events()
    session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    binding = session.io_binding()
    for name, x in given.items():
        binding.bind_cpu_input(name, x)
    for name, x in outputs.items():
        binding.bind_output(name, "cpu", 0, x.dtype.type, x.shape, x.ctypes.data)

    def call() -> Array:
        session.run_with_iobinding(binding)
        return outputs["y"]

    return call
