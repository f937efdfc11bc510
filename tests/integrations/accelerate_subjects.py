"""The models of accelerate_sweep.py: those of transformers, timm and PEFT, in small random form.

They are 128 wide, which is the least at which int16 runs.
"""

import inspect
import sys
from functools import cache
from pathlib import Path
from unittest.mock import MagicMock

import peft
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

PARAMETERS = 30_000_000
TIMM_FOLDER = Path(sys.prefix, "timm")  # see requirements/timm.txt
SIZES = {  # a value, and the settings that get it
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers depth "
    "num_decoder_layers num_encoder_layers",
    4: "num_attention_heads num_heads n_head n_heads encoder_attention_heads num_key_value_heads "
    "decoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "num_experts_per_tok moe_topk moe_k",  # every expert is chosen, so rounding flips no choice
    1: "n_group topk_group first_k_dense_replace",
    32: "head_dim d_kv d_head kv_lora_rank q_lora_rank qk_rope_head_dim qk_nope_head_dim "
    "v_head_dim rotary_dim",
    128: "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size word_embed_proj_dim "
    "projection_size",
    160: "intermediate_size d_ff d_inner ffn_dim encoder_ffn_dim decoder_ffn_dim hidden_dim "
    "ffn_hidden_size moe_intermediate_size shared_expert_intermediate_size mlp_dim",
    5: "sliding_window",
    300: "vocab_size src_vocab_size tgt_vocab_size entity_vocab_size vocab_size_per_layer_input",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}
MAMBA = {"attn_layer_indices": [1], "mamba_n_heads": 8, "mamba_d_head": 32, "mamba_chunk_size": 8}
SPECIAL = {  # what `shrunk` cannot guess, for common models
    "bamba": MAMBA,
    "deepseek_v2": {"num_experts_per_tok": 4},
    "esm": {"vocab_size": 300, "pad_token_id": 1},
    "falcon_h1": {**MAMBA, "mamba_d_ssm": 256, "mamba_d_state": 16},
    "jamba": {"attn_layer_offset": 1, "attn_layer_period": 2},
    "mamba2": {"num_heads": 8, "n_groups": 1, "chunk_size": 8},
    "nemotron": {"num_key_value_heads": 4, "head_dim": 32},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "lru_width": 128},
    "xmod": {"default_language": "en_XX"},
}

VIT = {"img_size": 64, "embed_dim": 128, "depth": 2, "num_heads": 4}
STAGES = {"depths": (1, 1, 2, 1)}
SWIN = {"img_size": 64, "embed_dim": 128, "depths": (2, 2), "num_heads": (4, 8), "window_size": 4}
TIMM = {  # a model and any variety, and its arguments
    "beit_base_patch16_224": VIT,
    "cait_xxs24_224": VIT,
    "convnext_atto": STAGES,
    "convnext_atto+features": {**STAGES, "features_only": True},
    "convnext_tiny": {**STAGES, "dims": (32, 64, 128, 128)},
    "convnextv2_atto": STAGES,
    "deit3_small_patch16_224": VIT,
    "deit_tiny_distilled_patch16_224": VIT,
    "densenet121": {"block_config": (2, 2, 2, 2)},
    "efficientnet_b0": {},
    "eva02_tiny_patch14_224": {**VIT, "img_size": 56},
    "levit_128s": {"img_size": 64},
    "maxvit_pico_rw_256": {"img_size": 64},
    "mixer_s32_224": {"img_size": 64},
    "mobilenetv2_050": {},
    "mobilenetv3_small_100": {},
    "mobilenetv3_small_100+features": {"features_only": True},
    "mobilenetv4_conv_small": {},
    "mobilevit_xxs": {},
    "pvt_v2_b0": {},
    "regnety_002": {},
    "resnet18": {},
    "resnet18+features": {"features_only": True},
    "resnet50": {"layers": (1, 1, 1, 1)},
    "resnetv2_50x1_bit": {},
    "swin_tiny_patch4_window7_224": SWIN,
    "swinv2_tiny_window8_256": SWIN,
    "tf_efficientnet_lite0": {},
    "vit_base_patch16_clip_224": VIT,
    "vit_base_patch16_siglip_224": VIT,
    "vit_small_patch14_reg4_dinov2": {**VIT, "img_size": 56},
    "vit_tiny_patch16_224": VIT,
    "vit_tiny_patch16_224+features": {**VIT, "features_only": True, "out_indices": 2},
    "xcit_nano_12_p16_224": {"depth": 2},
}

HEADS = {
    "CAUSAL_LM": transformers.AutoModelForCausalLM,
    "SEQ_2_SEQ_LM": transformers.AutoModelForSeq2SeqLM,
    "SEQ_CLS": transformers.AutoModelForSequenceClassification,
}
LLAMA, BERT, T5 = ("llama", "CAUSAL_LM"), ("bert", "SEQ_CLS"), ("t5", "SEQ_2_SEQ_LM")
RANDOM, PROMPT = {"init_lora_weights": False}, {"num_virtual_tokens": 3}
QV = {"target_modules": ["q_proj", "v_proj"]}
PEFT = {  # the base model, its task, and the adapter's config
    "adalora": (*LLAMA, peft.AdaLoraConfig, {**RANDOM, "total_step": 1}),
    "dora": (*LLAMA, peft.LoraConfig, {**RANDOM, "use_dora": True}),
    "ia3": (*LLAMA, peft.IA3Config, {"init_ia3_weights": False}),
    "ia3+t5": (*T5, peft.IA3Config, {"init_ia3_weights": False}),
    "layer_norm_tuning": (*LLAMA, peft.LNTuningConfig, {}),
    "loha": (*LLAMA, peft.LoHaConfig, {**QV, "init_weights": False}),
    "lokr": (*LLAMA, peft.LoKrConfig, {**QV, "init_weights": False}),
    "lora": (*LLAMA, peft.LoraConfig, RANDOM),
    "lora+all_linear": (*LLAMA, peft.LoraConfig, {**RANDOM, "target_modules": "all-linear"}),
    "lora+classifier": (*BERT, peft.LoraConfig, RANDOM),
    "lora+embedding": (*LLAMA, peft.LoraConfig, {**RANDOM, "target_modules": ["embed_tokens"]}),
    "lora+gpt2": ("gpt2", "CAUSAL_LM", peft.LoraConfig, {**RANDOM, "fan_in_fan_out": True}),
    "lora+modules_to_save": (*LLAMA, peft.LoraConfig, {**RANDOM, "modules_to_save": ["lm_head"]}),
    "lora+t5": (*T5, peft.LoraConfig, RANDOM),
    "lora+trainable_tokens": (*LLAMA, peft.LoraConfig, {"trainable_token_indices": [3, 4]}),
    "oft": (*LLAMA, peft.OFTConfig, {**QV, "init_weights": False}),
    "p_tuning": (*BERT, peft.PromptEncoderConfig, {**PROMPT, "encoder_hidden_size": 128}),
    "prefix_tuning": (*LLAMA, peft.PrefixTuningConfig, PROMPT),
    "prefix_tuning+t5": (*T5, peft.PrefixTuningConfig, PROMPT),
    "prompt_tuning": (*LLAMA, peft.PromptTuningConfig, PROMPT),
    "vera": (*LLAMA, peft.VeraConfig, {"init_weights": False}),
}
NAMES = [*sorted(MODEL_MAPPING_NAMES), *(f"peft/{x}" for x in PEFT), *(f"timm/{x}" for x in TIMM)]


def shrunk(config, is_bold):
    """If `is_bold`, also settings whose names only end like those of SIZES, and those per stage."""
    for name, value in list(vars(config).items()):
        endings = (x for x in SMALL if is_bold and "_" in x and name.endswith((x, f"{x}s")))
        size = SMALL.get(name) or SMALL.get(next(endings, None))
        if isinstance(value, transformers.PreTrainedConfig):
            shrunk(value, is_bold)
        elif name == "embed_dim" and hasattr(config, "depths") and type(value) is int:
            config.embed_dim = 32  # it doubles at each stage
        elif name == "num_heads" and hasattr(config, "depths") and isinstance(value, list | tuple):
            config.num_heads = [4] * len(value)
        elif size and (type(value) is int or (is_bold and name == "head_dim")):
            setattr(config, name, size)
        elif is_bold and size and isinstance(value, list | tuple):
            setattr(config, name, [size] * len(value))
        elif name.endswith("token_id") and type(value) is int and value >= 300:
            setattr(config, name, 299)
        elif name.endswith("layer_types") and value:
            others = [x for x in value if is_bold and x != value[0]]
            setattr(config, name, [value[0], (others or value)[-1]])
        elif name == "max_source_positions" and "whisper" in config.model_type:
            config.max_source_positions = 32
        elif name == "image_size" and not is_bold and isinstance(value, int):
            patch = getattr(config, "patch_size", 16)
            config.image_size = min(value, max(64, 4 * patch)) if type(patch) is int else value
        elif name == "depths" and isinstance(value, list | tuple):
            config.depths = [min(depth, 2) for depth in value]
        elif is_bold and name == "rope_parameters" and value and "rope_theta" in value:
            pairs = int(16 * value.get("partial_rotary_factor", 1))
            value["mrope_section"] = [pairs // 2, pairs // 4, pairs // 4]
    return config


def tiny(kind, is_bold=False, auto=transformers.AutoModel):
    config = shrunk(transformers.AutoConfig.for_model(kind), is_bold)
    config.update(SPECIAL.get(kind, {}))
    with torch.device("meta"):
        if auto.from_config(config).num_parameters() > PARAMETERS:
            raise MemoryError("too many parameters")
    torch.manual_seed(0)
    return randomised(auto.from_config(config))


def randomised(model):
    """The usual small weights and zero biases would hide faults."""
    for module in model.modules():
        if isinstance(module, torch.nn.Linear | transformers.Conv1D):
            inputs = getattr(module, "in_features", None) or len(module.weight)
            module.weight.data.normal_(0, inputs**-0.5)
            if module.bias is not None:
                module.bias.data.normal_(0, 0.1)
    return model.float().eval()


def inputs_for(model, lengths):
    """A batch of two. The second is padded if `lengths` differ."""
    config, takes = model.config, inspect.signature(model.forward).parameters
    main, inputs = model.main_input_name, {}
    if "input_values" in main:
        inputs["input_values"] = torch.randn(2, 4000)
    elif "input_features" in main:
        bins = getattr(config, "num_mel_bins", 80)
        inputs["input_features"] = (
            torch.randn(2, bins, 64)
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


def batches_for(model):
    """A full batch, and a padded one if the model takes a mask."""
    batches = [inputs_for(model, torch.tensor([1, share])) for share in (1, 0.6)]
    return batches[: 1 + ("attention_mask" in batches[0])]


@cache
def import_timm():
    """It imports torchvision for data sets, transforms and one class that no model here holds."""
    parts = ["", ".datasets", ".ops", ".ops.misc", ".transforms", ".transforms.functional"]
    stand_ins = {f"torchvision{part}": MagicMock() for part in parts}
    stand_ins["torchvision.ops.misc"].FrozenBatchNorm2d = type("Absent", (torch.nn.Module,), {})
    stand_ins = {name: x for name, x in stand_ins.items() if name not in sys.modules}
    sys.modules.update(stand_ins)
    sys.path.insert(0, str(TIMM_FOLDER))
    try:
        import timm
    finally:
        sys.path.remove(str(TIMM_FOLDER))
        for name in stand_ins:
            del sys.modules[name]
    return timm


def of_timm(name):
    model = import_timm().create_model(name.partition("+")[0], num_classes=128, **TIMM[name])
    for key, x in model.named_parameters():  # a gain near zero would hide its whole block
        if x.ndim == 1 and not key.endswith("bias") and x.abs().max() < 1e-3:
            x.data.fill_(0.5)
    size = TIMM[name].get("img_size", 64)
    images = torch.randn(2, 3, size, size)
    if norms := [x for x in randomised(model).modules() if isinstance(x, torch.nn.BatchNorm2d)]:
        for norm in norms:
            norm.train().momentum = 0.5  # statistics that are not 0 and 1, and keep the signal
        with torch.no_grad():
            model(images)
    return model.eval(), [{"x": images}]


def of_peft(name):
    kind, task, config, options = PEFT[name]
    base = tiny(kind, auto=HEADS[task])
    batches = batches_for(base)
    return peft.get_peft_model(base, config(task_type=task, **options)).eval(), batches


def build(name, is_bold=False):
    """The model, and the keyword arguments of each of its batches."""
    torch.manual_seed(0)
    library, _, rest = name.partition("/")
    if rest:
        return {"timm": of_timm, "peft": of_peft}[library](rest)
    model = tiny(name, is_bold)
    return model, batches_for(model)
