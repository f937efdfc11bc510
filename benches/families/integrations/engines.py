"""Whole models through `accelerate`, each beside the engine that its users would otherwise pick.

`WORKLOADS[name]()` gives a row's model and inputs, for `model(**inputs)` or, if the inputs have
`max_new_tokens`, for `model.generate(**inputs)`. Exports are kept in build/benches.

Errors are of the last hidden state, against the float32 model. That of generated tokens is the mean
of 1 - p(chosen token) / p(likeliest token), as the float32 model sees each step.
"""

import logging
import re
import warnings
import wave
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from benches.embedders import ROOT, corpus, fetch
from benches.families.integrations.accelerate import Prepare, eager, ours, quantize_dynamic
from benches.peers import load, missing, use_threads
from benches.spec import Array, Call, Case, Device, Peer, Row, Target

WAV2VEC2, WHISPER = "facebook/wav2vec2-base-960h", "openai/whisper-base"
DETR, MPNET = "facebook/detr-resnet-50", "sentence-transformers/all-mpnet-base-v2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
RATE = 16000
DEBERTA_V3_BASE = {
    "vocab_size": 128100,
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "relative_attention": True,
    "position_buckets": 256,
    "share_att_key": True,
    "pos_att_type": "p2c|c2p",
    "norm_rel_ebd": "layer_norm",
    "position_biased_input": False,
}
# DETR's checkpoint names its backbone's tensors as timm does. The same ResNet is in transformers.
RESNET_NAMES: dict[str, Any] = {
    r"^conv1": "embedder.embedder.convolution",
    r"^bn1": "embedder.embedder.normalization",
    r"^layer(\d)": lambda x: f"encoder.stages.{int(x[1]) - 1}.layers",
    r"conv(\d)": lambda x: f"layer.{int(x[1]) - 1}.convolution",
    r"bn(\d)": lambda x: f"layer.{int(x[1]) - 1}.normalization",
    r"downsample\.0": "shortcut.convolution",
    r"downsample\.1": "shortcut.normalization",
}

Inputs = dict[str, Any]
Workload = tuple[Any, Inputs]
Rival = Callable[[str, Any, Inputs], Peer]  # from a workload's name, model and inputs


def seeded_transformers() -> Any:
    load("transformers").logging.set_verbosity_error()
    load("torch").manual_seed(0)
    return load("transformers")


def pretrained(name: str, kind: str = "AutoModel", **options: Any) -> Any:
    reader = getattr(seeded_transformers(), kind)
    return reader.from_pretrained(name, dtype=load("torch").float32, **options).eval()


def untrained(kind: str, **settings: Any) -> Any:
    transformers = seeded_transformers()
    config = transformers.AutoConfig.for_model(kind, **settings)
    return transformers.AutoModel.from_config(config).eval()


def speech(extractor: str, seconds: int) -> Inputs:
    """The features of one spoken sentence, said again and again."""
    with wave.open(str(ROOT / "tests/data/speech.wav")) as file:
        sound = np.frombuffer(file.readframes(file.getnframes()), "<i2") / 2**15
    extract = load("transformers").AutoFeatureExtractor.from_pretrained(extractor)
    return dict(extract(np.resize(sound, seconds * RATE), sampling_rate=RATE, return_tensors="pt"))


def wav2vec2() -> Workload:
    return pretrained(WAV2VEC2), speech(WAV2VEC2, 10)


def conformer() -> Workload:
    return untrained("wav2vec2-conformer"), speech(WAV2VEC2, 10)


def wavlm() -> Workload:
    return untrained("wavlm"), speech(WAV2VEC2, 10)


def parakeet() -> Workload:
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 17}
    model = untrained("parakeet_encoder", **sizes)
    return model, {"input_features": load("torch").randn(1, 2000, model.config.num_mel_bins)}


def whisper_encoder() -> Workload:
    return pretrained(WHISPER).encoder, speech(WHISPER, 30)


def whisper_decoder() -> Workload:
    model = pretrained(WHISPER, "AutoModelForSpeechSeq2Seq")
    with load("torch").no_grad():
        encoded = model.model.encoder(**speech(WHISPER, 30))
    return model, {"encoder_outputs": encoded, "language": "en", "task": "transcribe", **greedy(60)}


def deberta(tokens: int) -> Workload:
    model = untrained("deberta-v2", **DEBERTA_V3_BASE)
    ids = load("torch").randint(model.config.vocab_size, (1, tokens))
    return model, {"input_ids": ids, "attention_mask": ids.new_ones(ids.shape)}


def mpnet() -> Workload:
    model, tokenizer = pretrained(MPNET), load("transformers").AutoTokenizer.from_pretrained(MPNET)
    texts = [" ".join(corpus("paragraphs")[i::4]) for i in range(4)]
    return model, dict(tokenizer(texts, truncation=True, max_length=128, return_tensors="pt"))


def detr() -> Workload:
    torch, transformers = load("torch"), load("transformers")
    resnet = transformers.ResNetConfig(out_features=["stage4"])
    model = pretrained(DETR, config=transformers.DetrConfig(backbone_config=resnet))
    tensors = {}
    for key, x in load("safetensors.torch").load_file(fetch(DETR, "model.safetensors")).items():
        if (name := key.partition("conv_encoder.model.")[2]) and "num_batches" not in name:
            for pattern, replacement in RESNET_NAMES.items():
                name = re.sub(pattern, replacement, name)
            tensors[name] = x
    model.backbone.model.load_state_dict(tensors)
    image = torch.nn.functional.interpolate(torch.rand(1, 3, 30, 40), (480, 640), mode="bicubic")
    return model, {"pixel_values": 4 * image - 2}


def smollm() -> Workload:
    model = pretrained(SMOLLM, "AutoModelForCausalLM")
    tokenizer = load("transformers").AutoTokenizer.from_pretrained(SMOLLM)
    chat = [{"role": "user", "content": "Explain why the sky is blue."}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    return model, {**prompt, **greedy(48)}


def greedy(tokens: int) -> Inputs:
    return {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False}


def runner(model: Any, inputs: Inputs) -> Call:
    def call() -> Any:
        with load("torch").inference_mode():
            if tokens := inputs.get("max_new_tokens"):
                return model.generate(**inputs)[0, -tokens:].tolist()
            return model(**inputs)[0].numpy()

    return call


def whisper_prompt(model: Any) -> list[int]:
    config = model.generation_config
    language, task = config.lang_to_id["<|en|>"], config.task_to_id["transcribe"]
    return [config.decoder_start_token_id, language, task, config.no_timestamps_token_id]


def likelihoods(model: Any, inputs: Inputs, tokens: list[int]) -> Array:
    """p(token) / p(likeliest token) at each step. One early change does not spoil all the rest."""
    torch, config = load("torch"), model.generation_config
    with torch.inference_mode():
        if encoded := inputs.get("encoder_outputs"):
            ids = torch.tensor([whisper_prompt(model) + tokens])
            logits = model(decoder_input_ids=ids, encoder_outputs=encoded).logits
        else:
            logits = model(torch.tensor([inputs["input_ids"][0].tolist() + tokens])).logits
    scores = logits[0, -len(tokens) - 1 : -1].numpy()
    scores[:, [config.eos_token_id, *(config.suppress_tokens or ())]] = -np.inf
    return np.asarray(np.exp(scores[np.arange(len(tokens)), tokens] - scores.max(1)))


def cached(name: str, write: Callable[[Path], object]) -> str:
    """Random weights and exported graphs both follow the libraries' versions."""
    versions = "-".join(load(x).__version__ for x in ("torch", "transformers"))
    path = ROOT / "build/benches" / versions / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=path.parent) as folder:
            write(draft := Path(folder, name))
            draft.rename(path)
    return str(path)


def export(model: Any, inputs: Inputs, int8: bool, path: Path) -> None:
    """With fixed shapes, which let ONNX Runtime fold all that does not depend on the input."""
    torch = load("torch")

    def forward(self: Any, *tensors: Any) -> Any:
        return self.model(**dict(zip(inputs, tensors, strict=True)))[0]

    wrapper = type("HiddenState", (torch.nn.Module,), {"forward": forward})().eval()
    wrapper.model, floats = model, path.with_suffix(".float32") if int8 else path
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # about the shapes being fixed
        torch.onnx.export(wrapper, (*inputs.values(),), floats, input_names=[*inputs], dynamo=False)
    if int8:
        logging.disable(logging.WARNING)  # its advice to fold first, which a session does anyway
        load("onnxruntime.quantization").quantize_dynamic(
            floats, path, op_types_to_quantize=["MatMul"], per_channel=True
        )
        logging.disable(logging.NOTSET)


def onnx_runtime(name: str, model: Any, inputs: Inputs, int8: bool = True) -> Peer:
    arithmetic = "int8" if int8 else "float32"

    def prepare(threads: int) -> Call:
        ort = load("onnxruntime")
        path = cached(f"{name}-{arithmetic}.onnx", partial(export, model, inputs, int8))
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        arrays = {x.name: inputs[x.name].numpy() for x in session.get_inputs()}
        return lambda: session.run(None, arrays)[0]

    return Peer(f"ONNX Runtime {arithmetic}", prepare, ("onnx", "onnxruntime"))


def converted(checkpoint: str) -> str:
    ct2 = load("ctranslate2")
    converter = ct2.converters.TransformersConverter(checkpoint)
    name = f"{checkpoint.partition('/')[2]}-ctranslate2-{ct2.__version__}"
    return cached(name, lambda path: converter.convert(str(path), quantization="int8"))


def whisper_in_ctranslate2(model: Any, inputs: Inputs, threads: int) -> Call:
    ct2 = load("ctranslate2")
    engine = ct2.models.Whisper(converted(WHISPER), compute_type="int8", intra_threads=threads)
    if "input_features" in inputs:
        features = ct2.StorageView.from_array(inputs["input_features"].contiguous().numpy())
        return lambda: engine.encode(features)
    encoded = ct2.StorageView.from_array(inputs["encoder_outputs"][0].contiguous().numpy())
    config, prompts = model.generation_config, [whisper_prompt(model)]
    options = {
        "beam_size": 1,
        "max_length": 2 * inputs["max_new_tokens"],  # it keeps half for a prompt
        "suppress_tokens": [config.eos_token_id, *config.suppress_tokens],
    }
    return lambda: engine.generate(encoded, prompts, **options)[0].sequences_ids[0]


def smollm_in_ctranslate2(inputs: Inputs, threads: int) -> Call:
    ct2, tokenizer = load("ctranslate2"), load("transformers").AutoTokenizer.from_pretrained(SMOLLM)
    engine = ct2.Generator(converted(SMOLLM), compute_type="int8", intra_threads=threads)
    prompts = [tokenizer.convert_ids_to_tokens(inputs["input_ids"][0].tolist())]
    count = inputs["max_new_tokens"]
    options = {"min_length": count, "max_length": count, "include_prompt_in_result": False}
    return lambda: engine.generate_batch(prompts, **options)[0].sequences_ids[0]


def ctranslate2(name: str, model: Any, inputs: Inputs) -> Peer:
    whisper = partial(whisper_in_ctranslate2, model, inputs)
    prepare = partial(smollm_in_ctranslate2, inputs) if name == "smollm" else whisper
    return Peer("CTranslate2 int8", prepare, ("ctranslate2",))


def in_torch(form: Prepare) -> Rival:
    def prepare(model: Any, inputs: Inputs, threads: int) -> Call:
        use_threads(threads)
        return runner(form(model), inputs)

    return lambda _, model, inputs: Peer(form.__name__, partial(prepare, model, inputs))


def race(name: str, quantize: str, rival: Rival) -> Case:
    model, inputs = WORKLOADS[name]()
    fast, peer = runner(ours(quantize)(model), inputs), rival(name, model, inputs)
    if not (count := inputs.get("max_new_tokens")):
        return Case(fast, [peer], exact=runner(model, inputs))
    judge = partial(likelihoods, model, inputs)
    peer = replace(peer, unpack=judge)
    return Case(fast, [peer], exact=lambda: np.ones(count), device=Device(fetch=judge))


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "wav2vec2": wav2vec2,
    "conformer": conformer,
    "wavlm": wavlm,
    "parakeet": parakeet,
    "whisper-encoder": whisper_encoder,
    "whisper-decoder": whisper_decoder,
    "deberta-128": partial(deberta, 128),
    "deberta-512": partial(deberta, 512),
    "mpnet": mpnet,
    "detr": detr,
    "smollm": smollm,
}
RACES: list[tuple[str, str, str, Rival, float]] = [
    ("wav2vec2", "wav2vec2-base, 10 seconds", "int8", onnx_runtime, 1.5),
    ("conformer", "Wav2Vec2-Conformer, 10 seconds", "int16", in_torch(eager), 2.5),
    ("wavlm", "WavLM-base, 10 seconds", "int16", in_torch(eager), 2.5),
    ("parakeet", "Parakeet's 110M encoder, 20 seconds", "int16", in_torch(eager), 2.5),
    ("whisper-encoder", "Whisper-base's encoder, 30 seconds", "int8", ctranslate2, 2.8),
    ("whisper-decoder", "Whisper-base's decoder, 60 tokens", "int8", ctranslate2, 1),
    ("deberta-128", "DeBERTa-v3-base, 128 tokens", "int8", onnx_runtime, 1.2),
    ("deberta-512", "DeBERTa-v3-base, 512 tokens", "int8", onnx_runtime, 2),
    ("mpnet", "MPNet, 4 x 128 tokens", "int8", in_torch(quantize_dynamic), 1.4),
    ("detr", "DETR with ResNet-50, 480 x 640", "int16", partial(onnx_runtime, int8=False), 1.1),
    ("smollm", "SmolLM2-135M, 48 new tokens", "int8", ctranslate2, 1.3),
]
ROWS = [
    Row(f"engine-{name}", f"{about}, {width}", partial(race, name, width, rival), Target(ratio))
    for name, about, width, rival, ratio in ([] if missing(["torch", "transformers"]) else RACES)
]
