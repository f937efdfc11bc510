"""`accelerate` against the peers that take long to prepare a model.

Each one's time to prepare, or the reason why it is left out, goes to standard error.
"""

import copy
import sys
import time
from functools import cache, partial
from typing import Any

import fastattn
from benches.families.integrations.accelerate import (
    MODELS,
    Prepare,
    eager,
    ours,
    prepared,
    runner,
    workload,
)
from benches.peers import load, missing
from benches.spec import Call, Case, Peer, Row, Target


def torchao(model: Any) -> Any:
    quantization, model = load("torchao.quantization"), copy.deepcopy(model)
    quantization.quantize_(model, quantization.Int8DynamicActivationInt8WeightConfig())
    return model


def compiled(model: Any, **options: Any) -> Any:
    return load("torch").compile(copy.deepcopy(model), dynamic=False, **options)


def inductor(model: Any) -> Any:
    load("torch._inductor.config").freezing = True  # lets it pack the weights
    return compiled(model)


def openvino(model: Any) -> Any:
    load("openvino.torch")
    config = {"INFERENCE_NUM_THREADS": str(fastattn.get_num_threads())}
    return compiled(model, backend="openvino", options={"config": config})


def timed(kind: str, name: str, rival: Prepare, threads: int) -> Call:
    start = time.perf_counter()
    call = prepared(kind, rival, threads)
    call()  # a compiler works during the first call
    seconds = time.perf_counter() - start
    print(f"    {name}, threads={threads}: ready in {seconds:.1f} s", file=sys.stderr)
    return call


def race(kind: str, quantize: str, *rivals: Prepare) -> Case:
    workload(kind)  # so that no one's time includes loading
    load("torch.compiler").reset()  # past its limit of graphs for a function, it would run eagerly
    peers, threads = [], fastattn.get_num_threads()
    fast = timed(kind, "fastattn", ours(quantize), threads)
    for rival in rivals:
        prepare = cache(partial(timed, kind, rival.__name__, rival))
        try:
            prepare(threads)
        except Exception as fault:  # each compiler has errors of its own
            print(f"    {rival.__name__} is left out: {fault!r:.200}", file=sys.stderr)
        else:
            peers.append(Peer(rival.__name__, prepare))
    return Case(fast, peers, exact=runner(kind, eager))


def rows() -> list[Row]:
    found = []
    for kind, (_, about) in MODELS.items():
        name, case = f"compilers-{kind}", partial(race, kind)
        found += [
            Row(name, f"{about}, int16", partial(case, "int16", inductor, openvino), Target(1)),
            Row(f"{name}-int8", f"{about}, int8", partial(case, "int8", torchao), Target(1)),
        ]
    return found


ROWS = [] if missing(["torch", "transformers"]) else rows()
