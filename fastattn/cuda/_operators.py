"""Launches for each operator. Shapes and options have passed the same checks as on the CPU."""

import math
from typing import Any

import numpy as np

from fastattn._core import splits
from fastattn._core.checks import Array
from fastattn._core.devices import as_gpu_array, is_on_gpu
from fastattn._core.output import each_out
from fastattn._kernels import Split
from fastattn.cuda._call import BLOCK, WARP, Call, GpuArray, gpu_call, struct, view

Shape = tuple[int, ...]

# Each kernel of sequence.cu that takes whole sequences: its name, team, and longest sequence.
_SPAN = 16 * BLOCK
_TEAMS = ("subwarp", 8, 32), ("warp", WARP, 16 * WARP), ("block", BLOCK, _SPAN)
_NULL = 0  # for None, older CuPy gives the driver no argument at all rather than a null pointer


def on_host(name: str, cuts: Any) -> Any:
    """Lengths or offsets in host memory, where they are checked and the launches are planned."""
    return as_gpu_array(name, cuts).get() if is_on_gpu(cuts) else cuts


def primitive(
    name: str, alpha: float, shape: Shape, out: Any, *accumulate: bool, **given: GpuArray
) -> Array:
    """Each of the band's primitives is given two of a, b and c, and computes the third."""
    with gpu_call("band", out, **given) as call:
        result, (x, y) = call.output(out, shape, accumulate=any(accumulate)), call.inputs
        arguments = alpha, view(x), view(y), x.shape[-1], view(result), *map(np.bool_, accumulate)
        _band(call, name, result, given.get("c", result), given.get("b", result), *arguments)
    return call.results[0]


def band_forward(
    q: GpuArray, k: GpuArray, v: GpuArray, scale: float, shape: Shape, out: Any, accumulate: bool
) -> tuple[Array, Array]:
    dims = k.shape[-1], v.shape[-1]
    with gpu_call("band", out, queries=q, keys=k, values=v) as call:
        y = call.output(out, shape, accumulate=accumulate)
        weights = call.output(None, (*shape[:-1], q.shape[-1] - k.shape[-1]))
        flags = np.bool_(shape[-1] > v.shape[-1]), np.bool_(accumulate)  # the first: has context
        arguments = scale, *map(view, call.inputs), *dims, view(y), view(weights), *flags
        _band(call, "forward", y, weights, k, *arguments)
    return call.results[0], call.results[1]


def band_backward(
    operands: tuple[GpuArray, ...], scale: float, out: Any, accumulate: bool
) -> tuple[Array, Array, Array]:
    named = dict(zip(("grad", "queries", "keys", "values", "weights"), operands, strict=True))
    with gpu_call("band", *each_out(out, 3), **named) as call:
        grad, queries, keys, values, weights = call.inputs
        dq, dk, dv = call.gradients(out, (queries, keys, values), accumulate)
        logit_grad = call.empty(weights.shape)
        dims = keys.shape[-1], values.shape[-1]
        inputs = map(view, (grad, keys, values, weights))
        flags = np.bool_(grad.shape[-1] > values.shape[-1]), np.bool_(accumulate)
        arguments = scale, *inputs, *dims, view(logit_grad), view(dq), *flags
        _band(call, "backward", dq, weights, keys, *arguments)
        for alpha, a, c, b in (scale, queries, logit_grad, dk), (1.0, grad, weights, dv):
            scaled = alpha, view(a), view(c), b.shape[-1], view(b), np.bool_(accumulate)
            _band(call, "scales_to_input", b, c, b, *scaled)
    return call.results[0], call.results[1], call.results[2]


def sequence(kernel: str, split: Split, out: Any, **operands: GpuArray) -> Array:
    """Run "softmax" or "gradient". A sequence's own length alone decides how it is summed."""
    with gpu_call("sequence", out, **operands) as call:
        shape = call.inputs[0].shape
        columns = math.prod(shape[1:])
        result = call.output(out, shape, in_place=True, dense=len(shape) > 2)
        arrays = [x.reshape(len(x), columns) for x in (*call.inputs, result)]
        views = [view(x) for x in arrays]

        def launch(name: str, team: int, bounds: GpuArray, *arguments: object) -> None:
            spans = struct(bounds.data.ptr, len(bounds), columns)
            call.launch(name, len(bounds) * columns, team, spans, *arguments)

        offsets = np.frombuffer(split.buffer, np.int64)
        bounds, lengths = np.column_stack([offsets[:-1], offsets[1:]]), np.diff(offsets)
        taken = 0
        for name, team, longest in _TEAMS:
            chosen = bounds[(taken < lengths) & (lengths <= longest)]
            if len(chosen):
                launch(f"{kernel}_{name}", team, call.upload(chosen), _NULL, *views)
            taken = longest
        if split.longest > _SPAN:
            spans, runs = map(call.upload, _cut(bounds[lengths > _SPAN]))
            summaries = call.empty((len(spans), columns, 2))
            launch(f"{kernel}_summarise", BLOCK, spans, summaries, *views)
            launch("merge", BLOCK, runs, summaries)
            launch(f"{kernel}_finish", BLOCK, spans, summaries, *views)
    return call.results[0]


def padding_mask(
    scores: GpuArray,
    group_rows: int,
    sources: Split,
    ids: GpuArray | None,
    pad_id: int | None,
    value: float,
    out: Any,
) -> tuple[Array, Array]:
    rows, width = scores.shape
    with gpu_call("padding", out, ids, scores=scores) as call:
        masked = call.output(out, scores.shape, in_place=True)
        if ids is None:
            begin = call.upload(np.minimum(splits.lengths_of(sources), width).astype(np.int32))
        else:
            call.expect_device("source_ids", ids)
            ids = ids.astype(np.int64 if ids.dtype.kind in "biu" else np.float64, "C", copy=False)
            begin = call.empty((sources.count,), np.dtype(np.int32))
            name = f"find_pads_{ids.dtype.name}"
            call.launch(name, sources.count, WARP, ids, sources.count, width, pad_id, begin)
        arguments = rows, width, group_rows, begin, sources.count, value, view(masked)
        call.launch("mask", rows, WARP, view(call.inputs[0]), *arguments)
    return call.results[0], begin


def _band(
    call: Call, name: str, result: GpuArray, scales: GpuArray, tapped: GpuArray, *arguments: object
) -> None:
    """Give a warp to each head of each row of `result`, in the band of `scales` over `tapped`."""
    rows, heads, taps = len(scales), math.prod(scales.shape[1:-1]), scales.shape[-1]
    band = struct(rows, heads, taps, (len(tapped) - rows) // (taps - 1))
    call.launch(name, len(result) * heads, WARP, band, *arguments)


def _cut(bounds: Array) -> tuple[Array, Array]:
    """Cut long sequences: the rows of each span, and the spans of each sequence."""
    counts = -((bounds[:, 0] - bounds[:, 1]) // _SPAN)
    ends = np.cumsum(counts)
    owner = np.repeat(np.arange(len(bounds)), counts)
    first = bounds[owner, 0] + (np.arange(ends[-1]) - (ends - counts)[owner]) * _SPAN
    spans = np.column_stack([first, np.minimum(first + _SPAN, bounds[owner, 1])])
    return spans, np.column_stack([ends - counts, ends])
