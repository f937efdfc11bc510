"""Spoiled calls and damaged checkpoints give the right answer or a clear error."""

import json
import re
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file, save

from fastattn.models import Embedder, Encoder, Reranker

from checkpoints import HIDDEN, VOCABULARY, edit, tiny_embedder, tiny_reranker

HUGE = 2**52  # items that no address space holds, although a broadcast view can have them
IDS, TYPES = np.array([0, 9, 2, 0, 2]), np.array([0, 1, 1, 0, 0])
TEXTS = ["Two words.", "é 中文 🙂"]
# No setting takes these: sizes and numbers are out of range, and the rest of no setting's type.
WRONG = [-1, -2.5, float("nan"), [[]], [3], "no such thing"]
# These suit some settings, and may rightly change the result.
ODD = [None, True, 0, 1, 3, 2.5, 2**24, 2**31, 10**400, 1e300, "", [], {}, {"a": 1}]
SUITABLE = [  # the exceptions to WRONG
    *(("pad_token_id", -1), ("id2label", [[]]), ("id2label", [3])),
    ("tokenizer_class", "no such thing"),
]
SIZES = "vocab_size hidden_size intermediate_size num_attention_heads num_hidden_layers"
SETTINGS = [
    ("bert", "config.json", f"{SIZES} model_type max_position_embeddings type_vocab_size"),
    ("bert", "config.json", "hidden_act layer_norm_eps position_embedding_type"),
    ("roberta", "config.json", "pad_token_id max_position_embeddings"),
    ("distilbert", "config.json", "dim hidden_dim n_heads n_layers activation"),
    ("modernbert", "config.json", f"{SIZES} max_position_embeddings norm_eps mlp_bias"),
    ("modernbert", "config.json", "layer_types global_attn_every_n_layers local_attention"),
    ("modernbert", "config.json", "sliding_window"),
    ("modernbert", "config.json", "global_rope_theta local_rope_theta rope_parameters"),
    ("modernbert", "config.json", "rope_scaling classifier_pooling"),
    ("bert", "tokenizer_config.json", "truncation_side do_lower_case strip_accents"),
    ("bert", "tokenizer_config.json", "added_tokens_decoder extra_special_tokens"),
    ("bert", "sentence_bert_config.json", "modality_config module_output_name"),
    ("bert", "sentence_bert_config.json", "max_seq_length do_lower_case"),
    ("bert", "config_sentence_transformers.json", "prompts"),
    ("bert", "1_Pooling/config.json", "pooling_mode pooling_mode_max_tokens include_prompt"),
    ("reranker", "config.json", "architectures id2label sentence_transformers"),
    ("reranker", "config.json", "sbert_ce_default_activation_function"),
    ("reranker", "tokenizer_config.json", "model_max_length model_input_names tokenizer_class"),
]


def outcome(call, *words):
    """The result, or None after a refusal that has one of `words`."""
    try:
        return call()
    except (ValueError, TypeError, FileNotFoundError) as error:
        message = str(error)
    except MemoryError:
        return None
    assert re.search("|".join(words), message), message
    return None


def run(folder, kind=Embedder, **options):
    model = kind.from_pretrained(folder, local_files_only=True, **options)
    return model.encode(TEXTS) if kind is Embedder else model.predict([TEXTS, TEXTS[::-1]])


@contextmanager
def restored(path):
    before = path.read_bytes() if path.exists() else b"{}"
    yield path
    path.write_bytes(before)


@pytest.fixture
def folder(tmp_path):
    return tiny_embedder(tmp_path)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tiny_reranker(tmp_path_factory.mktemp("model"))
    return {kind: kind.from_pretrained(folder) for kind in (Encoder, Embedder, Reranker)}


@pytest.mark.parametrize("name", ["token_ids", "token_type_ids", "lengths", "offsets"])
def test_spoiled_ids_and_splits(models, name):
    split = {"offsets": np.array([0, 3, 5])} if name == "offsets" else {"lengths": np.array([3, 2])}
    call = partial(models[Encoder], token_ids=IDS, token_type_ids=TYPES, **split)
    good, expected = call.keywords[name], call()
    same = [good.astype(dtype) for dtype in ("i1", "u2", ">i4", "u8")]
    unaligned_and_read_only = np.frombuffer(b"\0" + good.tobytes(), good.dtype, offset=1)
    same += [good.tolist(), good.repeat(2)[::2], good[::-1].copy()[::-1], unaligned_and_read_only]
    for value in same:
        assert_array_equal(call(**{name: value}), expected)
    bad = [good.astype(dtype) for dtype in ("f4", "?", "c8", "O", "U3")]
    bad += [good[None], good[:, None], good[:-1], good[:0], good[0], np.ma.array(good)]
    bad += [[*good[:-1].tolist(), n] for n in (-1, len(VOCABULARY), 2**63, -(2**63), 10**400)]
    bad += [np.broadcast_to(good[0], HUGE), "text", object(), {}, [[1], [1, 2]], 3.0]
    bad += [[2**62] * 4 + [5], [2**63 - 1, 2**63 - 1, 7]]  # which sum to 5 in 64 bits
    for value in bad:
        assert outcome(partial(call, **{name: value}), name, "number of rows") is None, value


def test_odd_texts(models):
    encode, predict = models[Embedder].encode, models[Reranker].predict
    texts = ["", " ", "\0", "\r\n", "\ufeff", "\U0010ffff", "e" + "\u0301" * 900, "[SEP]" * 300]
    texts += ["a" * 5000, " " * 5000, "中" * 900, np.str_("a")]
    vectors = encode(texts)
    assert vectors.shape == (len(texts), HIDDEN)
    assert np.isfinite(vectors).all()
    for form in (tuple(texts), iter(texts), np.array(texts, object)):
        assert_array_equal(encode(form), vectors)
    pairs = list(zip(texts, texts[::-1], strict=True))
    scores = [predict(pair) for pair in pairs]
    assert np.isfinite(scores).all()
    for form in (pairs, map(list, pairs), np.array(pairs, object)):
        assert_array_equal(predict(form), scores)


def test_what_is_not_text(models):
    encode, predict = models[Embedder].encode, models[Reranker].predict
    junk = [3, b"ab", {"a", "b"}, {"a": "b"}, object(), np.array("a"), np.ones((2, 2)), "\ud800"]
    for value in [*junk, [None], [["a"]], [["a", "b", "c"]], ["a", None]]:
        assert outcome(partial(encode, value), "texts") is None
        assert outcome(partial(predict, value), "pairs") is None
        assert outcome(partial(predict, [("a", value)]), "pairs") is None
        for name in ("prompt", "prompt_name"):
            assert outcome(partial(encode, "a", **{name: value}), name) is None
    for name in ("normalize", "progress"):  # flags take anything that has a truth
        assert outcome(partial(encode, "a", **{name: np.ones(2)}), name) is None


def test_spoiled_loading_options(folder):
    junk = [0, -1, 2.5, True, 2**63, 10**400, b"a", [1], np.ones(2), object()]
    for value in junk:
        assert outcome(partial(run, value), "name_or_folder") is None
        for name in ("quantize", "revision", "max_length"):
            assert outcome(partial(run, folder, **{name: value}), name) is None
    for name in ("", "a\0b", "~no-such-user/model", folder / "config.json", folder / "absent"):
        assert outcome(partial(run, name), "neither a folder") is None


@pytest.mark.filterwarnings("ignore:.*tensors unused")
@pytest.mark.parametrize(("architecture", "file", "keys"), SETTINGS)
def test_spoiled_settings(tmp_path, architecture, file, keys):
    if architecture == "reranker":
        call = partial(run, tiny_reranker(tmp_path), Reranker)
    else:
        call = partial(run, tiny_embedder(tmp_path, architecture))
    for key in keys.split():
        words = (f"{re.escape(file)}(: | has no ){key}",)
        with restored(tmp_path / file) as path:
            for value in WRONG:
                edit(path, **{key: value})
                if (key, value) not in SUITABLE:
                    assert outcome(call, *words) is None, (key, value)
            for value in ODD:
                edit(path, **{key: value})
                result = outcome(call, *words, "must (have shape|divide|be)", "have no")
                assert result is None or np.isfinite(result).all(), (key, value)


def test_spoiled_lists_of_modules_and_shards(folder):
    modules = json.loads((folder / "modules.json").read_text())
    with restored(folder / "modules.json") as path:
        for value in [*WRONG, *ODD]:
            for entry in (value, modules[1] | {"type": value}, modules[1] | {"path": value}):
                path.write_text(json.dumps([modules[0], entry]))
                words = "modules.json", "type must", "path must", "config.json"
                assert outcome(partial(run, folder), *words) is None
    (folder / "model.safetensors").unlink()
    for value in [*WRONG, *ODD]:
        for places in (value, {"a": value}):
            edit(folder / "model.safetensors.index.json", weight_map=places)
            assert outcome(partial(run, folder), "weight_map", "has no") is None


@pytest.mark.parametrize(("architecture", "quantize"), [("bert", None), ("modernbert", "int8")])
def test_spoiled_tensors(tmp_path, architecture, quantize):
    path = tiny_reranker(tmp_path, architecture) / "model.safetensors"
    weights = load_file(path)

    def with_last(tensor, value):
        tensor = tensor.astype("d")
        tensor.flat[-1] = value
        return tensor

    spoilers = [lambda x: x[1:], lambda x: x[None], lambda x: x[:0], lambda x: x.astype("i4")]
    non_finite = [partial(with_last, value=value) for value in (np.nan, -np.inf, 1e300)]
    for index, name in enumerate(sorted(weights)):
        rest = {key: value for key, value in weights.items() if key != name}
        choices = spoilers if name.endswith("_embeddings.weight") else spoilers + non_finite
        for tensors in (rest, rest | {name: choices[index % len(choices)](weights[name])}):
            path.write_bytes(save(tensors))
            with pytest.raises(ValueError, match=re.escape(name)):
                run(tmp_path, Reranker, quantize=quantize)


def test_cut_off_and_overwritten_files(folder):
    for file in sorted(path for path in folder.rglob("*") if path.is_file()):
        data = file.read_bytes()
        cut = [data[:size] for size in (0, 1, 8, len(data) // 2, len(data) - 1)]
        with restored(file):
            for content in [*cut, b"null", b"\xff" * 64, bytes(len(data)), b"[" * 100_000]:
                file.write_bytes(content)
                with pytest.raises(ValueError, match=f"{file.name} is cut off or damaged"):
                    run(folder)


def test_a_tokenizer_that_does_not_fit(tmp_path):
    path = tiny_reranker(tmp_path) / "tokenizer.json"
    good = path.read_text(encoding="utf-8")
    for old, new in [
        ('"T": ', '"T": 99'),
        ('"type_id": 1', '"type_id": 2'),
        ('"unk_token": "[UNK]"', '"unk_token": "absent"'),
    ]:
        path.write_text(good.replace(old, new), encoding="utf-8")
        with pytest.raises(ValueError, match=r"tokenizer\.json"):
            run(tmp_path, Reranker)
