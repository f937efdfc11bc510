"""Launches for each operator. Shapes and options have passed the same checks as on the CPU."""

import math
from typing import Any

import numpy as np

from fastattn._core import splits
from fastattn._core.checks import Array
from fastattn._core.output import check_disjoint, check_tuple
from fastattn._kernels import Split
from fastattn.cuda._call import (
    BLOCK,
    WARP,
    Call,
    GpuArray,
    expect_device,
    gpu_call,
    outline,
    struct,
    view,
)
from fastattn.cuda._devices import as_gpu_array, is_on_gpu

# Each kernel of sequence.cu that takes whole sequences: its name, team, and longest sequence.
_SPAN = 16 * BLOCK
_TEAMS = ("subwarp", 8, 32), ("warp", WARP, 16 * WARP), ("block", BLOCK, _SPAN)
_NULL = 0  # for None, older CuPy gives the driver no argument at all rather than a null pointer


def on_host(name: str, cuts: Any) -> Any:
    """Lengths or offsets, fetched if need be: they are validated, and plan the launches."""
    return as_gpu_array(name, cuts).get() if is_on_gpu(cuts) else cuts


def dot_products(a: GpuArray, b: GpuArray, taps: int, alpha: float, out: Any) -> Array:
    with gpu_call("band", out, a=a, b=b) as call:
        c = call.output(out, (*a.shape[:-1], taps))
        a, b = call.inputs
        _band(call, "dot_products", c, c, b, alpha, view(a), view(b), a.shape[-1], view(c))
    return _first(call)


def scales_to_output(b: GpuArray, c: GpuArray, alpha: float, out: Any, accumulate: bool) -> Array:
    with gpu_call("band", out, b=b, c=c) as call:
        a = call.output(out, (len(c), *b.shape[1:]), accumulate=accumulate)
        b, c = call.inputs
        arguments = alpha, view(b), view(c), b.shape[-1], view(a), np.bool_(accumulate)
        _band(call, "scales_to_output", a, c, b, *arguments)
    return _first(call)


def scales_to_input(
    a: GpuArray, c: GpuArray, shape: tuple[int, ...], alpha: float, out: Any, accumulate: bool
) -> Array:
    with gpu_call("band", out, a=a, c=c) as call:
        b = call.output(out, shape, accumulate=accumulate)
        a, c = call.inputs
        _gather(call, alpha, a, c, b, accumulate)
    return _first(call)


def band_forward(
    queries: GpuArray,
    keys: GpuArray,
    values: GpuArray,
    scale: float,
    context: bool,
    out: Any,
    accumulate: bool,
) -> tuple[Array, Array]:
    rows, key_dim, value_dim = queries.shape[:-1], keys.shape[-1], values.shape[-1]
    taps = queries.shape[-1] - key_dim
    with gpu_call("band", out, queries=queries, keys=keys, values=values) as call:
        y = call.output(out, (*rows, value_dim + (taps if context else 0)), accumulate=accumulate)
        weights = call.output(None, (*rows, taps))
        arguments = scale, *map(view, call.inputs), key_dim, value_dim, view(y), view(weights)
        _band(
            call, "forward", y, weights, keys, *arguments, np.bool_(context), np.bool_(accumulate)
        )
    return call.results[0], call.results[1]


def band_backward(
    scale: float, out: Any, accumulate: bool, **operands: GpuArray
) -> tuple[Array, Array, Array]:
    if out is not None:
        check_tuple(out, 3)
    with gpu_call("band", *(out or ()), **operands) as call:
        grad, queries, keys, values, weights = call.inputs
        dq, dk, dv = (
            call.output(out and out[i], x.shape, accumulate=accumulate, name=f"out[{i}]")
            for i, x in enumerate((queries, keys, values))
        )
        check_disjoint([outline(x) for x in call.results])
        logit_grad = call.empty(weights.shape)
        dims = keys.shape[-1], values.shape[-1]
        inputs = map(view, (grad, keys, values, weights))
        flags = np.bool_(grad.shape[-1] > values.shape[-1]), np.bool_(accumulate)
        arguments = scale, *inputs, *dims, view(logit_grad), view(dq), *flags
        _band(call, "backward", dq, weights, keys, *arguments)
        _gather(call, scale, queries, logit_grad, dk, accumulate)
        _gather(call, 1.0, grad, weights, dv, accumulate)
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
    return _first(call)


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
            expect_device("source_ids", ids, call.device)
            ids = ids.astype(np.int64 if ids.dtype.kind in "biu" else np.float64, "C", copy=False)
            begin = call.empty((sources.count,), np.dtype(np.int32))
            name = f"find_pads_{ids.dtype.name}"
            call.launch(name, sources.count, WARP, ids, sources.count, width, pad_id, begin)
        arguments = rows, width, group_rows, begin, sources.count, value, view(masked)
        call.launch("mask", rows, WARP, view(call.inputs[0]), *arguments)
    return _first(call), begin


def _first(call: Call) -> Array:
    result: Array = call.results[0]
    return result


def _band(
    call: Call, name: str, result: GpuArray, scales: GpuArray, tapped: GpuArray, *arguments: object
) -> None:
    """Give a warp to each head of each row of `result`, in the band of `scales` over `tapped`."""
    rows, heads, taps = len(scales), math.prod(scales.shape[1:-1]), scales.shape[-1]
    band = struct(rows, heads, taps, (len(tapped) - rows) // (taps - 1))
    call.launch(name, len(result) * heads, WARP, band, *arguments)


def _gather(
    call: Call, alpha: float, a: GpuArray, c: GpuArray, b: GpuArray, accumulate: bool
) -> None:
    arguments = alpha, view(a), view(c), b.shape[-1], view(b), np.bool_(accumulate)
    _band(call, "scales_to_input", b, c, b, *arguments)


def _cut(bounds: Array) -> tuple[Array, Array]:
    """Cut long sequences: the rows of each span, and the spans of each sequence."""
    counts = -((bounds[:, 0] - bounds[:, 1]) // _SPAN)
    ends = np.cumsum(counts)
    owner = np.repeat(np.arange(len(bounds)), counts)
    first = bounds[owner, 0] + (np.arange(ends[-1]) - (ends - counts)[owner]) * _SPAN
    spans = np.column_stack([first, np.minimum(first + _SPAN, bounds[owner, 1])])
    return spans, np.column_stack([ends - counts, ends])
