"""The transformers adapter, on tiny random models and on published weights."""

from copy import deepcopy
from itertools import product
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch.testing import assert_close
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer, masking_utils

import fastattn
from fastattn.integrations.transformers import register

TEXTS = ["The capital of France is", "Attention reads every word of a long text. " * 10]
IDS = torch.arange(24).reshape(2, 12) + 3
LEFT_PADDED = (torch.arange(12) >= torch.tensor([[0], [5]])).long()
TINY = {
    "vocab_size": 32,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
DECODERS = {
    "llama": {},
    "mistral": {"sliding_window": 4},
    "gemma2": {"sliding_window": 4, "attn_logit_softcapping": 0.5},
    "gpt_oss": {"sliding_window": 4, "num_local_experts": 2, "num_experts_per_tok": 1},
}
WINDOW = masking_utils.sliding_window_causal_mask_function(4)
GREEDY = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """The arguments of every dense call of the kernel."""
    register()
    seen, attention = [], fastattn.attention
    monkeypatch.setattr(fastattn, "attention", lambda **kw: seen.append(kw) or attention(**kw))
    with torch.no_grad():
        yield seen
    register()


def tiny(kind, **options):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **TINY, **DECODERS[kind], **options)
    return AutoModelForCausalLM.from_config(config).eval()


def llama4():
    torch.manual_seed(0)
    sizes = {"intermediate_size_mlp": 32, "num_local_experts": 2, "attention_chunk_size": 4}
    return AutoModelForCausalLM.from_config(
        AutoConfig.for_model("llama4_text", **TINY, **sizes)
    ).eval()


def assert_agrees(model, run, other="sdpa", tolerance=2e-4):
    model.set_attn_implementation(other)
    expected = run()
    model.set_attn_implementation("fastattn")
    assert_close(run(), expected, atol=tolerance, rtol=tolerance)


def assert_only_ranges(calls):
    assert calls
    for call in calls:
        assert "bias" not in call
        assert "mask" not in call or call["mask"].shape[1:3] == (1, 1)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", DECODERS)
def test_generation(kind, cache, calls):
    model = tiny(kind)
    options = {"attention_mask": LEFT_PADDED, "max_new_tokens": 6, "cache_implementation": cache}
    assert_agrees(model, lambda: model.generate(IDS, **options, **GREEDY).logits, "eager")
    assert_only_ranges(calls)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", [0, 4, 5])
def test_chunked_attention(padding, cache, calls):
    model = llama4()
    mask = (torch.arange(12) >= torch.tensor([[0], [padding]])).long()
    options = {"attention_mask": mask, "max_new_tokens": 6, "cache_implementation": cache}
    assert_agrees(model, lambda: model.generate(IDS, **options, **GREEDY).logits, "eager")
    if padding % 4 == 0:
        assert calls[0]["chunk"] == 4
        assert_only_ranges(calls)


def test_each_packed_sequence_has_its_own_chunks():
    model, offsets = llama4(), torch.tensor([0, 5, 12], dtype=torch.int32)
    expected = torch.cat([model(ids).logits for ids in IDS[:1].split([5, 7], 1)], 1)
    model.set_attn_implementation("fastattn")
    positions = torch.tensor([[*range(5), *range(7)]])
    output = model(IDS[:1], position_ids=positions, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)
    assert_close(output.logits, expected, atol=2e-4, rtol=2e-4)


def test_sinks_reach_the_kernel(calls):
    model = tiny("gpt_oss")
    assert_agrees(model, lambda: model(IDS).logits, "eager")
    assert_close(torch.from_numpy(calls[0]["sinks"]), model.model.layers[0].self_attn.sinks)
    with torch.enable_grad(), pytest.raises(NotImplementedError, match="s_aux"):
        model(IDS)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_oss"])
def test_gradients(kind, calls):
    model = tiny(kind)
    for name, parameter in model.named_parameters():
        parameter.requires_grad = "sinks" not in name
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]

    @torch.enable_grad()
    def gradients():
        logits = model(IDS, attention_mask=LEFT_PADDED).logits[LEFT_PADDED.bool()]
        return torch.autograd.grad(logits.square().mean(), trained)

    assert_agrees(model, gradients, "eager")
    assert_only_ranges(calls)


@pytest.mark.parametrize("given", ["positions", "offsets", "both"])
def test_packed_sequences_stay_apart(given):
    model, offsets = tiny("mistral"), torch.tensor([0, 5, 12], dtype=torch.int32)
    expected = torch.cat([model(ids).logits for ids in IDS[:1].split([5, 7], 1)], 1)
    options = {"use_cache": False}
    if given != "offsets":
        options["position_ids"] = torch.tensor([[*range(5), *range(7)]])
    if given != "positions":
        options.update(cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)
    model.set_attn_implementation("fastattn")
    assert_close(model(IDS[:1], **options).logits, expected, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("kind", ["mistral", "gpt_oss"])
def test_output_attentions(kind):
    model = tiny(kind)
    assert_agrees(model, lambda: model(IDS, output_attentions=True).attentions, "eager")
    with torch.enable_grad(), pytest.raises(NotImplementedError, match="no_grad"):
        model(IDS, output_attentions=True)


def test_output_attentions_from_the_config():
    model = tiny("llama", output_attentions=True, attn_implementation="eager")
    assert len(model(IDS).attentions) == 2
    assert_agrees(model, lambda: model(IDS).attentions, "eager")
    with torch.enable_grad():
        assert model(IDS, output_attentions=False).attentions is None


def test_position_bias(calls):
    config = transformers.T5Config(vocab_size=32, d_model=16, d_kv=4, d_ff=16, num_layers=1)
    inputs = {"input_ids": IDS, "attention_mask": LEFT_PADDED, "decoder_input_ids": IDS[:, :5]}
    results = []
    for name in "eager", "fastattn":
        torch.manual_seed(0)
        model = AutoModel.from_config(config, attn_implementation=name).eval()
        results.append(model(**inputs).last_hidden_state)
    assert_close(*results, atol=2e-4, rtol=2e-4)
    assert any("bias" in call for call in calls)
    with torch.enable_grad(), pytest.raises(NotImplementedError, match="position_bias"):
        model(**inputs)


def test_dropout(calls):
    model = tiny("llama", attention_dropout=0.5).train()
    model.set_attn_implementation("fastattn")
    assert not torch.equal(model(IDS).logits, model(IDS).logits)
    assert all(call["dropout"] == 0.5 for call in calls)


@pytest.mark.parametrize(
    "pattern",
    [
        WINDOW,
        masking_utils.chunked_causal_mask_function(5, torch.tensor([0, 5])),
    ],
    ids=["window", "chunks"],
)
def test_a_model_may_read_and_edit_the_mask(pattern):
    size = 4 if pattern is WINDOW else 5
    x, masks, outputs = torch.randn(2, 1, 12, 4), [], []
    for name in "eager", "fastattn":
        mask = transformers.AttentionMaskInterface()[name](
            2, 12, 12, mask_function=pattern, local_size=size, attention_mask=LEFT_PADDED.bool()
        )
        mask[..., 0] = 0
        masks.append(mask + 0)
        attend = transformers.AttentionInterface()["sdpa" if name == "eager" else name]
        outputs.append(attend(None, x, x, x, mask)[0])
    assert_close(*masks)
    assert_close(*outputs)


@pytest.mark.parametrize("kind", ["splinter", "layoutlm", "markuplm"])
@pytest.mark.parametrize("mask", [None, LEFT_PADDED])
def test_encoders_without_a_causal_flag(kind, mask, calls):
    model = AutoModel.from_config(AutoConfig.for_model(kind, **TINY)).eval()
    assert_agrees(model, lambda: model(IDS, attention_mask=mask).last_hidden_state, "eager")
    assert calls


def test_the_mask_overrules_a_causal_flag(calls):
    """Phi-4's image encoder has that flag set, and a decoder may be made bidirectional."""
    config = transformers.Phi4MultimodalVisionConfig(**TINY, image_size=8, patch_size=2)
    vision, image = transformers.Phi4MultimodalVisionModel(config).eval(), torch.randn(1, 3, 8, 8)
    assert_agrees(vision, lambda: vision(image).last_hidden_state, "eager")
    decoder = tiny("mistral", is_causal=False)
    assert_agrees(decoder, lambda: decoder(IDS).logits, "eager")
    assert_only_ranges(calls)


@pytest.mark.parametrize("flag", [{}, {"is_causal": False}, {"is_causal": True}])
def test_with_no_mask_only_a_module_that_says_so_is_causal(flag):
    x = torch.randn(1, 2, 5, 4)
    output, _ = transformers.AttentionInterface()["fastattn"](SimpleNamespace(**flag), x, x, x)
    expected = torch.nn.functional.scaled_dot_product_attention(x, x, x, **flag)
    assert_close(output, expected.transpose(1, 2))


def test_a_mask_that_hides_nothing_fits_any_keys():
    q, k = torch.randn(1, 2, 3, 4), torch.randn(1, 2, 5, 4)
    mask = transformers.AttentionMaskInterface()["fastattn"](
        1, 3, 3, mask_function=masking_utils.bidirectional_mask_function
    )
    output, _ = transformers.AttentionInterface()["fastattn"](None, q, k, k, mask)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, k)
    assert_close(output, expected.transpose(1, 2))


def test_sparse_attention_is_refused():
    x = torch.ones(1, 1, 2, 4)
    with pytest.raises(NotImplementedError, match="indices"):
        transformers.AttentionInterface()["fastattn"](None, x, x, x, None, indices=x)


@pytest.mark.parametrize(
    "name", ["sentence-transformers/all-MiniLM-L6-v2", "answerdotai/ModernBERT-base"]
)
def test_published_encoders(name, calls):
    model = AutoModel.from_pretrained(name, attn_implementation="fastattn", dtype=torch.float32)
    batch = AutoTokenizer.from_pretrained(name)(TEXTS, padding=True, return_tensors="pt")
    real = batch["attention_mask"].bool()
    assert_agrees(model, lambda: model(**batch).last_hidden_state[real], tolerance=1e-3)
    assert_only_ranges(calls)


def test_whisper_cross_attention(calls):
    model = AutoModel.from_pretrained("openai/whisper-tiny", dtype=torch.float32)
    torch.manual_seed(0)
    audio, prompt = torch.randn(1, 80, 3000) / 4, torch.tensor([[50258, 50259, 50359, 50363]])
    assert_agrees(model, lambda: model(audio, decoder_input_ids=prompt)[0], tolerance=2e-3)
    assert_only_ranges(calls)
    assert any((call["q"].shape[2], call["k"].shape[2]) == (4, 1500) for call in calls)


def test_smollm_generates_from_a_left_padded_batch(calls):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    batch = tokenizer([TEXTS[0], TEXTS[1][:85]], padding=True, return_tensors="pt")

    def generate():
        result = model.generate(**batch, max_new_tokens=6, **GREEDY)
        return result.sequences.tolist(), result.logits

    assert_agrees(model, generate, tolerance=1e-3)
    assert_only_ranges(calls)


SWEEP = {
    **{kind: {} for kind in ("llama", "qwen2", "qwen3", "gemma", "phi", "phi3", "olmo", "olmo2")},
    **{kind: {} for kind in ("gpt2", "gpt_neox", "gpt_bigcode", "cohere", "granite", "stablelm")},
    **{kind: {} for kind in ("bert", "roberta", "xlm-roberta", "electra", "albert", "distilbert")},
    **{kind: {"sliding_window": 4} for kind in ("mistral", "starcoder2", "gemma3_text")},
    **{kind: DECODERS[kind] for kind in ("gemma2", "gpt_oss")},
    "mixtral": {"num_local_experts": 2},
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 32},
    "modernbert": {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 2},
    "nomic_bert": {},
}
OWN_ATTENTION = {"mpnet": {}, "bloom": {}, "deberta-v2": {}}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("kind", SWEEP | OWN_ATTENTION)
def test_architectures_with_any_padding(kind, calls):
    models = []
    for name in "eager", "fastattn":
        torch.manual_seed(0)
        config = AutoConfig.for_model(kind, **TINY, **SWEEP.get(kind, {}))
        models.append(AutoModel.from_config(config, attn_implementation=name).eval())
    for mask in None, LEFT_PADDED, LEFT_PADDED.flip(1):
        real = slice(None) if mask is None else mask.bool()
        expected, got = (model(IDS, attention_mask=mask)[0][real] for model in models)
        assert_close(got, expected, atol=2e-4, rtol=2e-4)
    assert bool(calls) == (kind in SWEEP)


@pytest.mark.filterwarnings("ignore:::torch", "ignore:.*torch.jit")
@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_one_compiled_graph_with_padding(kind, calls):
    model = AutoModel.from_config(AutoConfig.for_model(kind, **TINY), attn_implementation="eager")
    compiled = torch.compile(model.eval(), fullgraph=True, backend="aot_eager")
    masks = LEFT_PADDED, LEFT_PADDED.flip(1), torch.ones_like(LEFT_PADDED)
    expected = [model(IDS, attention_mask=mask)[0][mask.bool()] for mask in masks]
    model.set_attn_implementation("fastattn")
    got = [compiled(IDS, attention_mask=mask)[0][mask.bool()] for mask in masks]
    assert_close(got, expected, atol=2e-4, rtol=2e-4)
    assert len(calls) == len(masks) * TINY["num_hidden_layers"]


@pytest.mark.filterwarnings("ignore:::torch", "ignore:.*torch.jit")
def test_generation_with_a_compiled_forward_and_a_static_cache():
    model = tiny("llama")
    options = {"attention_mask": LEFT_PADDED, "max_new_tokens": 4, "cache_implementation": "static"}
    expected = model.generate(IDS, **options, **GREEDY).logits
    model.set_attn_implementation("fastattn")
    model.forward = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
    assert_close(model.generate(IDS, **options, **GREEDY).logits, expected, atol=2e-4, rtol=2e-4)


def test_a_window_of_another_width_gets_a_dense_mask(calls, monkeypatch):
    overlay = masking_utils.sliding_window_overlay
    monkeypatch.setattr(masking_utils, "sliding_window_overlay", lambda size: overlay(size + 1))
    model = tiny("mistral")
    assert_agrees(model, lambda: model(IDS).logits, "eager")
    assert calls[0]["mask"].shape[2:] == (12, 12)


def assert_same_mask(batch, queries, keys, **request):
    ours, eager = (transformers.AttentionMaskInterface()[name] for name in ("fastattn", "eager"))
    got = ours(batch, queries, keys, **request)
    request["allow_is_bidirectional_skip"] = False
    assert torch.equal(got + 0, eager(batch, queries, keys, **request)), (queries, keys, request)
    return got.options


@pytest.mark.parametrize("size", [1, 3, 4])
def test_the_ends_of_a_stock_pattern_tell_which_it_is(size):
    windows = [
        masking_utils.sliding_window_causal_mask_function(size),
        masking_utils.sliding_window_bidirectional_mask_function(size),
    ]
    paddings = torch.tensor([[0, 0], [0, 1], [2, 2], [0, 4]])
    chunks = [masking_utils.chunked_causal_mask_function(size, padding) for padding in paddings]
    cases = product(windows + chunks, [2, 3, 5, 9], [(0, 0), (2, 0), (5, 2)], [0, 3])
    for pattern, queries, (q_offset, kv_offset), unused in cases:
        keys = q_offset + queries - kv_offset + unused
        request = {"q_offset": q_offset, "kv_offset": kv_offset, "allow_is_causal_skip": True}
        options = assert_same_mask(
            2, queries, keys, mask_function=pattern, local_size=size, **request
        )
        assert pattern in chunks or "mask" not in options


def test_a_pattern_that_may_have_an_overlay_is_compared_in_full():
    def with_a_hole(batch, head, q, k):
        return WINDOW(batch, head, q, k) & ((q != 300) | (k != 299))

    assert "mask" in assert_same_mask(1, 600, 600, mask_function=with_a_hole, local_size=4)
    assert "mask" not in assert_same_mask(1, 600, 600, mask_function=WINDOW, local_size=4)


def test_a_window_over_a_long_text_takes_linear_memory():
    config = AutoConfig.for_model("mistral", sliding_window=4, attn_implementation="fastattn")
    embeddings = torch.empty(1, 10**6, 1)  # a dense mask would take a terabyte
    mask = masking_utils.create_sliding_window_causal_mask(config, embeddings, None, None)
    assert mask.options == {"window": (3, 0), "q_offset": 0}


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_padded_positions_agree_with_sdpa(kind):
    model = tiny(kind)
    for mask in LEFT_PADDED, LEFT_PADDED.flip(1):
        assert_agrees(model, lambda mask=mask: model(IDS, attention_mask=mask).logits)


def test_integers_serve_calls_without_a_gradient(calls):
    register(quantize="int16")
    model = tiny("llama")
    assert_agrees(model, lambda: model(IDS).logits, tolerance=1e-2)
    with torch.enable_grad():
        model(IDS)
    assert [call.get("quantize") for call in calls] == ["int16", "int16", None, None]
    with pytest.raises(ValueError, match="quantize must be"):
        register(quantize="int4")


def test_a_model_keeps_its_arithmetic_whatever_is_registered_later(calls, tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    models = []
    for quantize in None, "int16", "int8":
        register(quantize=quantize)
        models.append(AutoModel.from_pretrained(tmp_path, attn_implementation="fastattn"))
    for quantize in "int8", None:
        register(quantize=quantize)
        calls.clear()
        for model in models:
            deepcopy(model)(IDS, attention_mask=LEFT_PADDED)
        assert [call.get("quantize") for call in calls[::2]] == [None, "int16", "int8"]
        assert all("mask" in call for call in calls)


@pytest.mark.parametrize(("name", "quantize"), [("float", None), ("int8", "int8")])
def test_a_name_chooses_the_arithmetic_of_one_model(name, quantize, calls):
    register(quantize="int16")
    tiny("llama", attn_implementation=f"fastattn_{name}")(IDS)
    assert [call.get("quantize") for call in calls] == [quantize] * 2
