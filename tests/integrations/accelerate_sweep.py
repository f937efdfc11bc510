"""`accelerate` on every architecture of transformers, and on common models of timm and PEFT.

Each arithmetic must be within its bound of the original, on a padded batch too, and must convert as
much as tests/data/accelerate_sweep.txt lists. Each model runs in a process of its own.
"""

import argparse
import copy
import gc
import json
import multiprocessing
import os
import resource
import signal
import sys
import tempfile
import time
import warnings
from collections import Counter
from multiprocessing.connection import wait
from pathlib import Path

import numpy as np
import torch
import transformers
from accelerate_subjects import NAMES, build, import_timm
from torch.utils._pytree import tree_leaves

import fastattn
from fastattn.integrations.torch import accelerate, explain

LIST = Path(__file__).parents[1] / "data/accelerate_sweep.txt"
HEADING = """\
# Written by `python tests/integrations/accelerate_sweep.py --store`. For each kind of module: how
# many run in the arithmetic that is asked for, under None/int16/int8. Attention's int8 is int16.
# A model that cannot be built and run in small form, even without fastattn, is "unbuilt".
"""
BOUNDS = {None: 2e-5, "int16": 0.005, "int8": 0.15}
ROUNDING = {None: 3e-7, "int16": 3e-4, "int8": 0.015}  # the error of one linear layer
SECONDS_TO_BUILD, SECONDS, BYTES = 3, 120, 8 * 2**30


def stored():
    """For each name, its counts by kind, or None if it is unbuilt."""
    listed = {}
    for name, *fields in (x.split() for x in LIST.read_text().splitlines() if x[0] != "#"):
        pairs = (field.split("=") for field in fields)
        is_built = fields != ["unbuilt"]
        listed[name] = {k: [*map(int, v.split("/"))] for k, v in pairs} if is_built else None
    return listed


def store(listed):
    def line(name, counts):
        fields = (f"{k}={'/'.join(map(str, v))}" for k, v in sorted((counts or {}).items()))
        return " ".join([name, *(["unbuilt"] if counts is None else fields)]) + "\n"

    LIST.write_text(HEADING + "".join(line(x, listed[x]) for x in NAMES if x in listed))


def run(model, batches):
    leaves = []
    for inputs in batches:
        torch.manual_seed(0)  # some models mask at random
        leaves += tree_leaves(model(**inputs))
    return [
        x.detach() for x in leaves if torch.is_tensor(x) and x.is_floating_point() and x.numel()
    ]


def error(got, want):
    """The largest of the outputs' errors, or NaN if any is."""
    errors = [
        (x - y).abs().sum() / y.abs().sum().clamp(min=1e-30) if x.shape == y.shape else np.inf
        for x, y in zip(got, want, strict=True)
    ]
    return float(np.max(errors))


@torch.no_grad()
def is_as_sensitive(model, batches, rounding, size):
    """Whether noise like the rounding, in the original's matrices, moves it by half of `size`.

    A random model may amplify any rounding, or choose its top k among near ties.
    """
    wanted = run(model, batches)
    for seed in range(8):
        noisy, generator = copy.deepcopy(model), torch.Generator().manual_seed(seed)
        for x in noisy.parameters():
            if x.ndim == 2 and x.is_floating_point():
                scale = rounding * x.square().mean().sqrt()
                x.add_(torch.randn(x.shape, generator=generator) * scale)
        if error(run(noisy, batches), wanted) >= size / 2:
            return True
    return False


def original(name, is_bold=False):
    try:
        model, batches = build(name, is_bold)
        with torch.no_grad():
            wanted = run(model, batches)
        if not wanted or not all(x.isfinite().all() for x in wanted):
            raise ValueError("no finite output")
    except Exception:
        if is_bold:
            raise
        return original(name, is_bold=True)
    return model, batches, wanted


def compare(model, batches, wanted):
    """The errors, the counts, and the faults. `sensitive` has what only its sensitivity excuses."""
    result = {"errors": [], "counts": {}, "faults": [], "sensitive": []}
    for i, (quantize, bound) in enumerate(BOUNDS.items()):
        asked = quantize or "float32"
        try:
            fast = accelerate(model, quantize)
            for row in explain(fast):
                best = "int16" if quantize and row.kind == "attention" else asked
                result["counts"].setdefault(row.kind, [0, 0, 0])[i] += row.arithmetic == best
            result["errors"].append(size := error(run(fast, batches), wanted))
        except Exception as fault:
            result["faults"].append(f"{asked} raised {fault!r:.300}")
            continue
        if not size <= bound:
            is_excused = is_as_sensitive(model, batches, ROUNDING[quantize], size)
            result["sensitive" if is_excused else "faults"].append(f"{asked} is off by {size:.2g}")
    return result


def losses(counts, listed):
    return [
        f"{kind} has {now} converted, and {before} listed"
        for kind, before in (listed or {}).items()
        if np.less(now := counts.get(kind, [0, 0, 0]), before).any()
    ]


def work(name, is_listed, path):
    """Only a model that was never built is hurried, so a slow machine fails nothing."""
    resource.setrlimit(resource.RLIMIT_AS, (BYTES, BYTES))
    signal.setitimer(signal.ITIMER_PROF, SECONDS if is_listed else SECONDS_TO_BUILD)
    signal.alarm(5 * SECONDS)
    try:
        subject = original(name)
    except Exception as fault:
        path.write_text(json.dumps({"unbuilt": f"{fault!r:.300}"}))
        return
    signal.setitimer(signal.ITIMER_PROF, SECONDS)
    path.write_text(json.dumps({"faults": ["its process died"]}))
    result = compare(*subject)
    path.write_text(json.dumps({**result, "seconds": round(time.process_time(), 1)}))


def results(names, listed, jobs):
    waiting, running = names[::-1], {}
    with tempfile.TemporaryDirectory() as folder:
        while waiting or running:
            while waiting and len(running) < jobs:
                name, path = waiting.pop(), Path(folder, str(len(waiting)))
                if name.startswith("timm/"):  # these come last, so transformers never sees it
                    import_timm()
                path.write_text(json.dumps({"unbuilt": "it took too much time or memory"}))
                arguments = name, listed.get(name) is not None or "/" in name, path
                child = multiprocessing.get_context("fork").Process(target=work, args=arguments)
                child.start()
                running[child.sentinel] = child, name, path
            for child, name, path in map(running.pop, wait(running)):
                child.join()
                yield name, json.loads(path.read_text())


def prepare():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    fastattn.set_num_threads(1)
    for isa in reversed(fastattn.info()["available_isas"]):
        fastattn._kernels.select_isa(isa)
        if fastattn._kernels.has_tiles(np.dtype("int8")):
            break
    else:
        sys.exit("the sweep needs a CPU on which int8 runs")
    compare(*original("bert"))  # imports what every child needs
    gc.freeze()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="such as bert, timm/resnet18 or peft/lora")
    parser.add_argument("--store", action="store_true", help="list what is converted now")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count(), 4))
    parser.add_argument("--verbose", action="store_true", help="print every result")
    options, listed = parser.parse_args(), stored()
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"unknown models: {sorted(unknown)}")
    usual = [x for x in NAMES if options.store or listed.get(x, {}) is not None]
    names, tally = sorted(options.names, key=NAMES.index) or usual, Counter()
    prepare()
    for name, result in results(names, listed, options.jobs):
        faults, counts = result.get("faults", []), result.get("counts")
        if "unbuilt" in result and ("/" in name or not (options.store or listed.get(name) is None)):
            faults.append(f"it is unbuilt: {result['unbuilt']}")
        if options.store:
            listed.update({} if faults else {name: counts})
        elif name not in listed:
            faults.append("it is not listed: run with --store")
        elif counts is not None:
            faults += losses(counts, listed[name])
        verdict = next((x for x in ("unbuilt", "sensitive") if result.get(x)), "right")
        tally[verdict := "FAILED" if faults else verdict] += 1
        if notes := [result] if options.verbose else faults or result.get("sensitive"):
            print(f"{name}: {verdict}:", *notes, sep="  ", flush=True)
    if options.store:
        store(listed)
    print(dict(tally))
    return bool(tally["FAILED"])


if __name__ == "__main__":
    sys.exit(main())
