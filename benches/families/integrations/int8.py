"""What int8 costs and saves: a linear layer without VNNI, a model's file, and a perplexity."""

import sys
import time
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import fastattn
from benches.embedders import corpus
from benches.families.integrations import accelerate
from benches.memory import in_fresh_process, resident_bytes
from benches.peers import load, missing, use_threads
from benches.spec import Benchmark, Case, Gauge, Row, Target, gaussian
from fastattn import _kernels, nn

SHAPES = {"up": (480, 768, 3072), "small": (480, 384, 384), "short": (18, 768, 3072)}


def over_int16(rows: int, depth: int, width: int) -> Case:
    """A layer keeps the instruction set for which it was packed."""
    x, weight = gaussian((rows, depth), (width, depth))
    before = fastattn.info()["isa"]
    _kernels.select_isa("avx2")
    int16, int8 = (nn.Linear.from_weights(weight, quantize=x) for x in ("int16", "int8"))
    _kernels.select_isa(before)
    out = int16(x)
    return Case(
        lambda: int8(x, out=out), exact=lambda: x @ weight.T, plain=lambda: int16(x, out=out)
    )


def loading(path: Path, quantity: str) -> float:
    torch, transformers = load("torch"), load("transformers")
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(
            transformers.AutoConfig.from_pretrained(accelerate.NER)
        )
    integration = load("fastattn.integrations.torch")
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before, start = resident_bytes("VmRSS"), time.perf_counter()
    integration.load(model, path)
    seconds = time.perf_counter() - start
    return seconds if quantity == "time" else (resident_bytes("VmHWM") - before) / 1e6


def stored(quantity: str, threads: int) -> float:
    with TemporaryDirectory() as folder:
        path, fast = Path(folder, "bert"), accelerate.ours("int8")(accelerate.workload("ner")[0])
        load("fastattn.integrations.torch").save(fast, path)
        if quantity == "size":
            return path.stat().st_size / 1e6
        return in_fresh_process(loading, path, quantity)


@cache
def perplexities() -> dict[str, float]:
    torch, transformers, name = load("torch"), load("transformers"), accelerate.MODELS["prompt"][0]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    ids = transformers.AutoTokenizer.from_pretrained(name)(" ".join(corpus("paragraphs")[:40]))
    ids = torch.tensor(ids.input_ids[:1024]).view(4, -1)
    forms = {x: accelerate.ours(x) for x in ("int16", "int8")}
    forms |= {"float32": accelerate.eager, "quantize_dynamic": accelerate.quantize_dynamic}
    with torch.no_grad():
        found = {x: forms[x](model)(ids, labels=ids).loss.exp().item() for x in forms}
    print("    " + ", ".join(f"{x} {value:.2f}" for x, value in found.items()), file=sys.stderr)
    return found


def perplexity_gained(threads: int) -> float:
    use_threads(threads)
    return 100 * (perplexities()["int8"] / perplexities()["float32"] - 1)


ROWS: list[Benchmark] = []
if "avx2" in fastattn.info()["available_isas"]:
    for name, shape in SHAPES.items():
        about = "{} x {} x {} with AVX2, in int8 against int16".format(*shape)
        ROWS.append(Row(f"int8-{name}", about, partial(over_int16, *shape), Target(gain=1.5)))
if not missing(["torch", "transformers"]):
    ROWS += [
        Gauge("int8-file", "BERT-base, as `save` writes it", partial(stored, "size"), "MB", 185),
        Gauge("int8-load-memory", "what `load` adds at most", partial(stored, "memory"), "MB", 230),
        Gauge("int8-load-time", "to load that file", partial(stored, "time"), "s", 0.4),
        Gauge("int8-perplexity", "SmolLM2-135M's, over float32's", perplexity_gained, "%", 2),
    ]
