"""`accelerate` on every architecture of transformers, in tiny random form, against the original.

    python tests/integrations/accelerate_sweep.py RESULTS.jsonl [MODEL_TYPE ...]

Each runs in a process of its own, with limits on its time and memory. Those that RESULTS.jsonl
holds already are not run again, unless they are named.
"""

import inspect
import json
import math
import multiprocessing
import resource
import sys
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers
from torch.utils._pytree import tree_leaves
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from fastattn.integrations import transformers as backend
from fastattn.integrations.torch import accelerate

SECONDS, BYTES, PARAMETERS = 6, 8 * 2**30, 30_000_000
BOUND = 2e-5
SIZES = {  # a value, and the settings that get it
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers depth "
    "num_decoder_layers num_encoder_layers num_experts_per_tok moe_topk moe_k",
    4: "num_attention_heads num_heads n_head n_heads encoder_attention_heads num_key_value_heads "
    "decoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts",
    1: "n_group topk_group first_k_dense_replace",
    16: "head_dim d_kv d_head kv_lora_rank q_lora_rank qk_rope_head_dim qk_nope_head_dim "
    "v_head_dim rotary_dim",
    64: "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size word_embed_proj_dim",
    96: "intermediate_size d_ff d_inner ffn_dim encoder_ffn_dim decoder_ffn_dim hidden_dim "
    "ffn_hidden_size moe_intermediate_size shared_expert_intermediate_size mlp_dim",
    5: "sliding_window",
    300: "vocab_size src_vocab_size tgt_vocab_size entity_vocab_size vocab_size_per_layer_input",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}


def shrunk(config, is_bold):
    """If `is_bold`, also settings whose names only end like those of SIZES, and those per stage."""
    for name, value in list(vars(config).items()):
        endings = (x for x in SMALL if is_bold and "_" in x and name.endswith((x, f"{x}s")))
        size = SMALL.get(name) or SMALL.get(next(endings, None))
        if isinstance(value, transformers.PreTrainedConfig):
            shrunk(value, is_bold)
        elif size and (type(value) is int or (is_bold and name == "head_dim")):
            setattr(config, name, size)
        elif is_bold and size and isinstance(value, list | tuple):
            setattr(config, name, [size] * len(value))
        elif name.endswith("token_id") and type(value) is int and value >= 300:
            setattr(config, name, 299)
        elif name.endswith("layer_types") and value:
            others = [x for x in value if is_bold and x != value[0]]
            setattr(config, name, [value[0], (others or value)[-1]])
        elif name == "depths" and isinstance(value, list | tuple):
            config.depths = [min(depth, 2) for depth in value]
        elif is_bold and name == "rope_parameters" and value and "rope_theta" in value:
            pairs = int(8 * value.get("partial_rotary_factor", 1))
            value["mrope_section"] = [pairs // 2, pairs // 4, pairs // 4]
    return config


def tiny(kind, is_bold=False):
    config = shrunk(transformers.AutoConfig.for_model(kind), is_bold)
    with torch.device("meta"):
        if transformers.AutoModel.from_config(config).num_parameters() > PARAMETERS:
            raise MemoryError("too many parameters")
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config).float().eval()
    for module in model.modules():  # the usual small weights and zero biases would hide faults
        if isinstance(module, torch.nn.Linear):
            module.weight.data.normal_(0, module.in_features**-0.5)
            if module.bias is not None:
                module.bias.data.normal_(0, 0.1)
    return model


def inputs_for(model, lengths):
    """A batch of two. The second is padded if `lengths` differ."""
    config, takes = model.config, inspect.signature(model.forward).parameters
    main, inputs = model.main_input_name, {}
    if "input_values" in main:
        inputs["input_values"] = torch.randn(2, 4000)
    elif "input_features" in main:
        bins = getattr(config, "num_mel_bins", 80)
        inputs["input_features"] = (
            torch.randn(2, bins, 3000)
            if "whisper" in config.model_type
            else (torch.randn(2, 64, getattr(config, "feature_projection_input_dim", bins)))
        )
    elif "input_ids" in takes:
        inputs["input_ids"] = torch.randint(3, 30, (2, 12))
    if inputs and "attention_mask" in takes:
        length = next(iter(inputs.values())).shape[1]
        inputs["attention_mask"] = (torch.arange(length) < length * lengths[:, None]).long()
    # A language model with an optional image would need the image's tokens in its text.
    has_image = "pixel_values" in main or hasattr(model, "get_text_features")
    if "pixel_values" in takes and (has_image or not inputs):
        vision = getattr(config, "vision_config", config)
        size = getattr(vision, "image_size", None) or 64
        frames = [vision.num_frames] if hasattr(vision, "num_frames") else []
        size = [size, size] if isinstance(size, int) else size
        inputs["pixel_values"] = torch.randn(2, *frames, getattr(vision, "num_channels", 3), *size)
    if "decoder_input_ids" in takes:
        inputs["decoder_input_ids"] = torch.randint(3, 30, (2, 7))
    return inputs


def run(model, inputs):
    torch.manual_seed(0)  # some models mask at random
    leaves = tree_leaves(model(**inputs))
    return [x for x in leaves if torch.is_tensor(x) and x.is_floating_point() and x.numel()]


def error(got, want):
    """The largest of the outputs' errors."""
    errors = [
        (x - y).abs().sum() / y.abs().sum().clamp(min=1e-30) for x, y in zip(got, want, strict=True)
    ]
    return torch.stack(errors).max().item()


def check(kind, is_bold=False):
    """The verdict is "right", "wrong", "raised", or "unbuilt" if the original itself cannot run."""
    try:
        model = tiny(kind, is_bold)
        batches = [inputs_for(model, torch.tensor([1, share])) for share in (1, 0.6)]
        batches = batches[: 1 + ("attention_mask" in batches[0])]
        with torch.no_grad():
            wanted = [run(model, inputs) for inputs in batches]
        if not wanted[0] or not all(x.isfinite().all() for x in tree_leaves(wanted)):
            raise ValueError("no finite output")
    except Exception as fault:
        return {"verdict": "unbuilt", "why": repr(fault)[:200]} if is_bold else check(kind, True)
    try:
        fast = accelerate(model)
        worst = error(tree_leaves([run(fast, inputs) for inputs in batches]), tree_leaves(wanted))
        int8 = error(run(accelerate(model, "int8"), batches[-1]), wanted[-1])
    except Exception as fault:
        return {"verdict": "raised", "why": repr(fault)[:200]}
    return {
        "verdict": "right" if worst <= BOUND and math.isfinite(int8) else "wrong",
        "error": worst,
        "int8": int8,
        "packed": sum(type(x).__name__.startswith("Packed") for x in fast.modules()),
        "attention": any(vars(x).get("_adopted_by") is backend.adopt for x in fast.modules()),
    }


def record(kind, path, result=None):
    if result is None:
        resource.setrlimit(resource.RLIMIT_AS, (BYTES, BYTES))
        resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS))
        result = check(kind)
    with path.open("a") as file:
        print(json.dumps({"kind": kind, **result}), file=file)


def results_in(path):
    return {result["kind"]: result for result in map(json.loads, path.read_text().splitlines())}


def main(path, *kinds):
    path = Path(path)
    path.parent.mkdir(exist_ok=True)
    path.touch()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    check("bert")  # imports what every child needs
    for kind in kinds or sorted(MODEL_MAPPING_NAMES.keys() - results_in(path)):
        child = multiprocessing.get_context("fork").Process(target=record, args=(kind, path))
        child.start()
        child.join(10 * SECONDS)
        if child.exitcode != 0:
            child.kill()
            verdict = "over a limit" if child.exitcode in (None, -9) else "crashed"
            record(kind, path, {"verdict": verdict})
    results = results_in(path).values()
    faults = [x for x in results if x["verdict"] in ("wrong", "raised", "crashed")]
    print(*faults, dict(Counter(x["verdict"] for x in results)), sep="\n")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
