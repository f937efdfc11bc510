"""Real checkpoints from Hugging Face, against sentence-transformers."""

import json
import shutil
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoModel, AutoTokenizer

from fastattn.models import Embedder, Encoder, Reranker

from checkpoints import POSITIONS, edit, tiny_embedder, tiny_reranker
from fresh_process import run_python

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
PROSE = [
    " ".join(paragraph.split())
    for topic in topics.values()
    for paragraph in topic.split("\n\n")
    if paragraph[:1].isalpha() and len(paragraph.split()) >= 8
]
TEXTS = [
    "",
    " Spaces, a\ttab and\na new line. ",
    "How do I raise an exception?",
    "Größe, naïve café, Привет, 你好世界, مرحبا 🙂",
    "Special tokens: <pad> [PAD] [SEP] </s> and text after them",
    " ".join(PROSE[:40]),
    "\n\n".join(PROSE[:150]),
]


def assert_close(got, expected, tolerance):
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize(
    ("name", "max_length", "tolerance"),
    [
        (MINILM, None, 1e-4),
        ("intfloat/e5-small-v2", None, 1e-4),
        ("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", None, 1e-4),
        ("all-mpnet-base-v2", None, 1e-4),
        ("distiluse-base-multilingual-cased-v2", None, 1e-4),
        ("distilbert/distilbert-base-uncased", None, 1e-4),
        ("FacebookAI/roberta-base", None, 1e-4),
        ("FacebookAI/xlm-roberta-base", None, 1e-4),
        ("answerdotai/ModernBERT-base", 400, 1e-3),
    ],
)
def test_embeddings(name, max_length, tolerance):
    model = Embedder.from_pretrained(name, max_length=max_length)
    theirs = SentenceTransformer(name, device="cpu")
    if max_length:
        theirs.max_seq_length = max_length
    assert model.max_length == theirs.max_seq_length
    got = model.encode(TEXTS)
    assert_close(got, theirs.encode(TEXTS, batch_size=1), tolerance)
    np.testing.assert_array_equal(got[2], model.encode(TEXTS[2]))


def test_scores():
    pairs = [(TEXTS[2], text) for text in TEXTS] + [("", ""), (TEXTS[-1], TEXTS[-2])]
    expected = CrossEncoder(MS_MARCO, device="cpu").predict(pairs, batch_size=1)
    assert_close(Reranker.from_pretrained(MS_MARCO).predict(pairs), expected, 1e-4)


@pytest.mark.parametrize("file", ["tokenizer_config.json", "config.json"])
@pytest.mark.parametrize(
    "name",
    [
        *("Bert", "ConvBert", "Electra", "LayoutLM", "Lxmert", "MobileBert", "SqueezeBert"),
        *("DPRContextEncoder", "DPRQuestionEncoder", "DPRReader", "Deberta", "FNet", "Funnel"),
        *("DistilBert", "MPNet", "Roberta", "PreTrained"),
    ],
)
def test_token_types_follow_the_tokenizer_class(tmp_path, file, name):
    edit(tiny_reranker(tmp_path) / file, tokenizer_class=f"{name}TokenizerFast")
    typed = "token_type_ids" in AutoTokenizer.from_pretrained(tmp_path)("a", "b")
    assert Reranker.from_pretrained(tmp_path)._settings["typed"] == typed


@pytest.mark.parametrize(
    "window", [{"sliding_window": 2}, {"sliding_window": 0}, {"local_attention": 0}]
)
def test_modernbert_windows(tmp_path, window):
    special = {"bos_token_id": 0, "cls_token_id": 0, "eos_token_id": 2, "sep_token_id": 2}
    edit(tiny_embedder(tmp_path, "modernbert") / "config.json", **special, **window)
    ids = list(range(4, 24))
    expected = AutoModel.from_pretrained(tmp_path)(torch.tensor([ids])).last_hidden_state
    got = Encoder.from_pretrained(tmp_path)(ids, lengths=[len(ids)])
    assert_close(got, expected[0].detach().numpy(), 1e-4)


@pytest.mark.parametrize(
    ("kind", "theirs", "name"),
    [(Embedder, SentenceTransformer, MINILM), (Reranker, CrossEncoder, MS_MARCO)],
)
def test_a_model_saved_by_sentence_transformers(tmp_path, kind, theirs, name):
    theirs(name, device="cpu").save(str(tmp_path))
    call = kind.encode if kind is Embedder else kind.predict
    got, expected = (call(kind.from_pretrained(place), TEXTS[2:4]) for place in (tmp_path, name))
    np.testing.assert_array_equal(got, expected)


LEFT = {"direction": "Left", "max_length": 128, "strategy": "LongestFirst", "stride": 0}
WHOLE_WORD = {"content": "[SEP]", "single_word": True, "normalized": False, "special": True}
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}
ROBERTA, XLM_ROBERTA = "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"


@pytest.mark.parametrize(
    ("name", "tokenizer", "config", "special_tokens"),
    [
        (MINILM, {"truncation": LEFT}, {}, {}),
        (MINILM, {"truncation": LEFT}, {"truncation_side": "right"}, {}),
        (MINILM, {}, {"max_len": 20}, {}),
        (MINILM, {}, {"added_tokens_decoder": {"102": WHOLE_WORD}}, {}),
        (MINILM, {}, {"added_tokens_decoder": {}}, {"mask_token": "[unused0]"}),
        (MINILM, {"normalizer": None}, {"tokenizer_class": "BertTokenizer"}, {}),
        (MINILM, {}, {"tokenizer_class": "TokenizersBackend", "do_lower_case": False}, {}),
        (ROBERTA, {"normalizer": {"type": "NFKD"}}, {"tokenizer_class": "RobertaTokenizer"}, {}),
        (ROBERTA, {}, {"tokenizer_class": "TokenizersBackend", "add_prefix_space": True}, {}),
        (XLM_ROBERTA, {"pre_tokenizer": METASPACE}, {"tokenizer_class": "XLMRobertaTokenizer"}, {}),
    ],
)
def test_tokenizer_settings(tmp_path, name, tokenizer, config, special_tokens):
    shutil.copy(hf_hub_download(name, "tokenizer.json"), tiny_reranker(tmp_path))
    edit(tmp_path / "tokenizer.json", **tokenizer)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    edit(tmp_path / "special_tokens_map.json", **special_tokens)
    ours, theirs = Embedder.from_pretrained(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    theirs.model_max_length = min(theirs.model_max_length, POSITIONS)
    for text in [*TEXTS, "an [unused0] token", "a[SEP]b"]:
        assert ours._tokenizer.encode(text).ids == theirs(text, truncation=True).input_ids


def test_a_null_include_prompt(tmp_path):
    theirs = SentenceTransformer(MINILM, device="cpu")
    theirs.save(str(tmp_path))
    edit(tmp_path / "1_Pooling/config.json", include_prompt=None)
    expected = SentenceTransformer(str(tmp_path), device="cpu").encode(TEXTS[2], prompt="query: ")
    got = Embedder.from_pretrained(tmp_path).encode(TEXTS[2], prompt="query: ")
    assert_close(got, expected, 1e-4)


def test_a_language_model(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer, theirs = (
        AutoTokenizer.from_pretrained(name),
        AutoModel.from_pretrained(name, dtype=torch.float32),
    )
    sequences = tokenizer(TEXTS[1:-1], truncation=True, max_length=300).input_ids
    expected = [theirs.requires_grad_(False)(torch.tensor([ids]))[0][0] for ids in sequences]
    got = Encoder.from_pretrained(name)(np.concatenate(sequences), lengths=[*map(len, sequences)])
    assert_close(got, np.concatenate(expected), 1e-4)

    tokenizer.chat_template = None
    tokenizer.save_pretrained(tmp_path)
    for file in "config.json", "model.safetensors":
        (tmp_path / file).symlink_to(hf_hub_download(name, file))
    theirs = SentenceTransformer(str(tmp_path), device="cpu", model_kwargs={"dtype": torch.float32})
    expected = theirs.encode(TEXTS[1:5], batch_size=1)
    assert_close(Embedder.from_pretrained(tmp_path).encode(TEXTS[1:5]), expected, 1e-4)


def test_int8_embeddings_stay_close(int8_isa):
    exact, rounded = (
        Embedder.from_pretrained(MINILM, quantize=quantize).encode(PROSE[::4])
        for quantize in (None, "int8")
    )
    assert (exact * rounded).sum(axis=1).mean() >= 0.9962


def test_a_cached_model_needs_no_torch():
    Embedder.from_pretrained(MINILM)
    run_python(f"""
        import sys
        from fastattn.models import Embedder
        Embedder.from_pretrained({MINILM!r}).encode("text")
        assert "torch" not in sys.modules
    """)
