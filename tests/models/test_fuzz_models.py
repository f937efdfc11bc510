"""Spoiled calls and damaged checkpoints give the right answer or a clear error."""

import json
import re
from collections.abc import Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file, save

from fastattn.models import Embedder, Encoder, Reranker

from checkpoints import HIDDEN, LAYERS, VOCABULARY, edit, tiny_embedder, tiny_reranker
from support import path_pattern

HUGE = 2**52  # items that no address space holds, although a broadcast view can have them
IDS, TYPES = np.array([0, 9, 2, 0, 2]), np.array([0, 1, 1, 0, 0])
TEXTS = ["Two words.", "é 中文 🙂"]
ODD = [None, True, 0, 1, 3, 2.5, 2**24, 2**31, 10**400, 1e300, "", [], {}, {"a": 1}]
ODD += [-1, -2.5, float("nan"), [[]], [3], "no such thing"]
UNSET = [None, 0, "", [], {}]
LARGE = [2**24, 2**31]
POSITIVE = [1, 3, 2.5, *LARGE]


class Verdicts(NamedTuple):
    """What each of ODD does as a setting. Any that is not listed is refused by file and key."""

    same: Sequence = ()  # the result keeps its bits
    changed: Sequence = ()
    clashing: Sequence = ()  # (value, message): sound in itself, but at odds with something else


ONLY_NULL, ONLY_UNSET, SECTION = Verdicts([None]), Verdicts(UNSET), Verdicts([*UNSET, {"a": 1}])
WRONG_SHAPE = r"\.weight in .* must have shape"
SIZE = Verdicts(clashing=[(n, WRONG_SHAPE) for n in (1, 3, 2**24)])
WIDTH = Verdicts(
    clashing=[(1, "heads must divide"), (3, "heads must divide"), (2**24, WRONG_SHAPE)]
)
TOO_SHORT = (1, "max_length must be at least 3")
UNUSED = "tensors unused"
HEAD_COUNT, LAYER_COUNT = Verdicts(changed=[1]), Verdicts([LAYERS], [], [(0, UNUSED), (1, UNUSED)])
SIZES = {"vocab_size": SIZE, "hidden_size": WIDTH, "intermediate_size": SIZE}
SIZES |= {"num_attention_heads": HEAD_COUNT, "num_hidden_layers": LAYER_COUNT}
NO_LIMIT = [*UNSET, *LARGE, 10**400, 1e300]
SETTINGS = {
    ("bert", "config.json"): {
        **SIZES,
        "model_type": Verdicts(),
        "max_position_embeddings": Verdicts(
            clashing=[TOO_SHORT, (3, WRONG_SHAPE), (2**24, WRONG_SHAPE)]
        ),
        "type_vocab_size": Verdicts([None], [], [*SIZE.clashing, (0, UNUSED)]),
        "hidden_act": ONLY_NULL,
        "layer_norm_eps": Verdicts([None, 0], POSITIVE),
        "position_embedding_type": ONLY_NULL,
    },
    ("roberta", "config.json"): {
        "pad_token_id": Verdicts([None, 1], [-1, 0, 3]),
        "max_position_embeddings": Verdicts(
            clashing=[(1, "pad_token_id must"), (3, "max_length must"), (2**24, WRONG_SHAPE)]
        ),
    },
    ("distilbert", "config.json"): {
        "dim": WIDTH,
        "hidden_dim": SIZE,
        "n_heads": HEAD_COUNT,
        "n_layers": LAYER_COUNT,
        "activation": ONLY_NULL,
    },
    ("modernbert", "config.json"): {
        **SIZES,
        "max_position_embeddings": Verdicts(clashing=[(n, "max_seq_length 48 is") for n in (1, 3)]),
        "norm_eps": Verdicts([None], [0, *POSITIVE]),
        "mlp_bias": Verdicts(UNSET, [], [(on, "have no layers.0.mlp.Wi.bias") for on in (True, 1)]),
        "layer_types": ONLY_UNSET,
        "global_attn_every_n_layers": Verdicts(changed=[None, *POSITIVE]),
        "local_attention": Verdicts(changed=[None, 0, 1, 3, *LARGE]),
        "sliding_window": Verdicts([None], [0, 1, 3, *LARGE]),
        "global_rope_theta": Verdicts(changed=[None, *POSITIVE]),
        "local_rope_theta": Verdicts(changed=[*UNSET, *POSITIVE]),
        "rope_parameters": SECTION,
        "rope_scaling": SECTION,
        "classifier_pooling": ONLY_NULL,
    },
    ("bert", "tokenizer_config.json"): {
        "truncation_side": ONLY_NULL,
        "do_lower_case": Verdicts([None, 0], [True, 1]),
        "strip_accents": Verdicts([None, 0], [True, 1]),
        "added_tokens_decoder": ONLY_UNSET,
        "extra_special_tokens": Verdicts(UNSET, [], [({"a": 1}, "a must be among")]),
    },
    ("bert", "sentence_bert_config.json"): {
        "modality_config": ONLY_NULL,
        "module_output_name": ONLY_NULL,
        "max_seq_length": Verdicts(NO_LIMIT, [3]),
        "do_lower_case": Verdicts(UNSET, [True, 1]),
    },
    ("bert", "config_sentence_transformers.json"): {"prompts": SECTION},
    ("bert", "1_Pooling/config.json"): {
        "pooling_mode": ONLY_UNSET,
        "pooling_mode_max_tokens": Verdicts(UNSET, [True, 1]),
        "include_prompt": Verdicts([*UNSET, True, 1]),
    },
    ("reranker", "config.json"): {
        "architectures": ONLY_UNSET,
        "id2label": Verdicts([{"a": 1}, [[]], [3]], [], [(x, WRONG_SHAPE) for x in UNSET]),
        "sentence_transformers": SECTION,
        "sbert_ce_default_activation_function": ONLY_UNSET,
    },
    ("reranker", "tokenizer_config.json"): {
        "model_max_length": Verdicts(NO_LIMIT),
        "model_input_names": Verdicts([None], [[]]),
        "tokenizer_class": Verdicts(UNSET, ["no such thing"]),
    },
}


def assert_refused(call, *words):
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match="|".join(words)):
        call()


def is_among(value, values):
    return repr(value) in map(repr, values)  # as True == 1


def run(folder, kind=Embedder, **options):
    model = kind.from_pretrained(folder, local_files_only=True, **options)
    return model.encode(TEXTS) if kind is Embedder else model.predict([TEXTS, TEXTS[::-1]])


@contextmanager
def restored(path):
    before = path.read_bytes()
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
    bad += ["text", object(), {}, [[1], [1, 2]], 3.0]
    bad += [[2**62] * 4 + [5], [2**63 - 1, 2**63 - 1, 7]]  # which sum to 5 in 64 bits
    for value in bad:
        assert_refused(partial(call, **{name: value}), name, "number of rows")
    with pytest.raises(MemoryError):
        call(**{name: np.broadcast_to(good[0], HUGE)})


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
        assert_refused(partial(encode, value), "texts")
        assert_refused(partial(predict, value), "pairs")
        assert_refused(partial(predict, [("a", value)]), "pairs")
        for name in ("prompt", "prompt_name"):
            assert_refused(partial(encode, "a", **{name: value}), name)
    for name in ("normalize", "progress"):  # flags take anything that has a truth
        assert_refused(partial(encode, "a", **{name: np.ones(2)}), name)


def test_spoiled_loading_options(folder):
    junk = [0, -1, 2.5, True, 2**63, 10**400, b"a", [1], np.ones(2), object()]
    for value in junk:
        assert_refused(partial(run, value), "name_or_folder")
        for name in ("quantize", "revision", "max_length"):
            assert_refused(partial(run, folder, **{name: value}), name)
    for name in ("", "a\0b", "~no-such-user/model", folder / "config.json", folder / "absent"):
        assert_refused(partial(run, name), "neither a folder")


@pytest.mark.parametrize(
    ("architecture", "file", "key"),
    [(*place, key) for place, keys in SETTINGS.items() for key in keys],
)
def test_spoiled_settings(tmp_path, architecture, file, key):
    if architecture == "reranker":
        call = partial(run, tiny_reranker(tmp_path), Reranker)
    else:
        call = partial(run, tiny_embedder(tmp_path, architecture))
    verdicts, before = SETTINGS[architecture, file][key], call()
    clashes = {repr(value): message for value, message in verdicts.clashing}
    for value in ODD:
        edit(tmp_path / file, **{key: value})
        if is_among(value, verdicts.same):
            assert_array_equal(call(), before, repr(value))
        elif is_among(value, verdicts.changed):
            result = call()
            assert np.isfinite(result).all(), value
            assert not np.array_equal(result, before), value
        else:
            assert_refused(
                call, clashes.get(repr(value), f"{path_pattern(file)}(: | has no ){key}")
            )


def test_spoiled_lists_of_modules_and_shards(folder):
    modules = json.loads((folder / "modules.json").read_text())
    with restored(folder / "modules.json") as path:
        for value in ODD:
            for entry in (value, modules[1] | {"type": value}, modules[1] | {"path": value}):
                path.write_text(json.dumps([modules[0], entry]))
                words = "modules.json", "type must", "path must", "config.json"
                assert_refused(partial(run, folder), *words)
    (folder / "model.safetensors").unlink()
    for value in ODD:
        for places in (value, {"a": value}):
            edit(folder / "model.safetensors.index.json", weight_map=places)
            assert_refused(partial(run, folder), "weight_map", "has no")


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
