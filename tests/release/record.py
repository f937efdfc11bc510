"""Records what users can store with a release: pickles and state dicts, and their results.

Run once for each release, with a build of that release first on the path:

    PYTHONPATH=RELEASE:RELEASE/tests python tests/release/record.py tests/data/release_NAME
"""

import os
import pickle
import sys
import tempfile
from itertools import product
from pathlib import Path

import ml_dtypes
import numpy as np
from integrations import test_architectures

import fastattn
from fastattn import nn
from fastattn.models import Classifier, Embedder, Encoder, Reranker

import checkpoints
from checkpoints import edit

rng = np.random.default_rng(0)
TEXTS = ["a cat", "", "Where is the café, 中文?", "far too long " * 9]
PAIRS = [(TEXTS[0], text) for text in TEXTS] + [(TEXTS[3], TEXTS[2])]
ACTIVATIONS = (
    *("identity", "relu", "gelu", "gelu_tanh", "gelu_erf", "silu", "swish", "sigmoid", "tanh"),
    *("relu6", "leakyrelu", "elu", "fast_gelu", "hsigmoid", "hswish"),
    *("glu", "reglu", "geglu", "geglu_erf", "swiglu"),
)


def normal(*shape, dtype=np.float32):
    return rng.standard_normal(shape).astype(dtype)


def call(method, *args, **kwargs):
    return method, args, kwargs


def case(thing, *calls, **more):
    """A pickle, its attributes, and calls to make in order, each with its result."""
    record = {"pickle": pickle.dumps(thing, 4), "class": type(thing).__name__, **more}
    values = {name: getattr(thing, name, ...) for name in dir(thing) if not name.startswith("_")}
    plain = int | float | str | None
    record["attributes"] = {k: v for k, v in values.items() if isinstance(v, plain)}
    record["calls"] = [(*c, getattr(thing, c[0])(*c[1], **c[2])) for c in calls]
    return record


def layer(name, args, kwargs, calls, final_norms=()):
    module = getattr(nn, name)(*args, **kwargs)
    state = {key: normal(*value.shape) / 2 for key, value in module.state_dict().items()}
    for prefix, kind in product(final_norms, ["gamma", "beta"]):
        state[f"{prefix}final_layernorm.{kind}"] = normal(4)
    module.load_state_dict(state)
    stored = {"arguments": (args, kwargs), "state_dict": module.state_dict()}
    return case(module, *calls, **stored, quantize=kwargs.get("quantize"))


def layers():
    x, memory = normal(2, 3, 4), normal(2, 5, 4)
    plain, wide = [call("__call__", x)], [call("__call__", normal(3, 300))]
    encode = [*plain, call("__call__", x.reshape(6, 4), lengths=[4, 2], causal=True)]
    decode = [call("__call__", x, None, memory), call("__call__", x, None, memory, causal=True)]
    both = [call("__call__", memory, None, x, causal=True)]
    simple = {
        "Linear": ((4, 5), {}, plain),
        "Linear-no_bias": ((4, 5), {"bias": False}, plain),
        **{f"Linear-{a}": ((4, 5), {"activation": a}, plain) for a in ACTIVATIONS},
        **{f"Linear-{q}": ((4, 5), {"quantize": q}, plain) for q in ("int16", "int8")},
        "Linear-int8-wide": ((300, 20), {"quantize": "int8"}, wide),
        "Linear-int16-wide": ((300, 128), {"quantize": "int16"}, wide),
        "Conv1d": ((4, 6, 2), {"groups": 2, "padding": (1, 0)}, plain),
        "Conv1d-int8": ((300, 5, 2), {"quantize": "int8", "dilation": 2}, wide),
        "RMSNorm": ((4,), {"eps": 0.5}, plain),
        "LayerNorm": ((4,), {}, plain),
        "LayerNorm-eps": ((4,), {"eps": 0.5}, plain),
        "FeedForward": ((4, 6), {}, plain),
        "FeedForward-positional": ((4, 6, 0.0, "swiglu", "ignored"), {}, plain),
        "MultiHeadAttention": ((4, 2), {}, [*encode, call("__call__", x, memory)]),
        "MultiHeadAttention-positional": ((4, 1, 0.0, 0.2, "float16", False, None), {}, encode),
        "TransformerEncoderLayer-positional": ((4, 6, 1, 3, 0.0, 0.2, True, "relu"), {}, encode),
        "TransformerDecoderLayer-positional": ((4, 6, 1, 3, 0.0, 0.2, True, "relu"), {}, decode),
        "TransformerEncoder-positional": (
            (1, 4, 6, 3, 1, 0.0, 0.2, "relu", True, None, 1),
            {},
            encode,
        ),
        "TransformerDecoder-positional": (
            (1, 4, 6, 3, 1, 0.0, 0.2, True, "relu", None, 1),
            {},
            decode,
        ),
        "Transformer-positional": ((4, 6, 5, 3, 1, 1, 1, 0.0, 0.2, "relu", True), {}, both),
        "Transformer-default_depth": ((4, 6), {}, both),
        "Transformer-no_decoder": ((4, 6), {"encoder_layers": 1, "decoder_layers": 0}, encode),
    }
    for name, arguments in simple.items():
        yield name, layer(name.partition("-")[0], *arguments)

    varieties = {
        "default": {},
        "post_norm": {"norm_first": False, "layer_norm_eps": 0.1},
        "normed_residual_gated": {"post_layernorm_residual": True, "hidden_act": "geglu"},
    }
    depths = {"encoder_layers": 1, "decoder_layers": 1}
    for name, args, kwargs, calls, norms in [
        ("TransformerEncoderLayer", (4, 6, 2), {}, encode, []),
        ("TransformerDecoderLayer", (4, 6, 2), {}, decode, []),
        ("TransformerEncoder", (2, 4, 6), {"num_heads": 2}, encode, [""]),
        ("TransformerDecoder", (2, 4, 6), {"num_heads": 2}, decode, [""]),
        ("Transformer", (4, 6), depths, both, ["encoder.", "decoder."]),
    ]:
        for variety, options in varieties.items():
            yield f"{name}-{variety}", layer(name, args, kwargs | options, calls)
        if norms:
            yield (
                f"{name}-final_norm",
                layer(name, args, kwargs | {"layer_norm_eps": 0.1}, calls, norms),
            )


def caches():
    """Each has a further step, and what its entries hold after it, widened exactly to float64."""
    types = np.float16, ml_dtypes.bfloat16, np.float32, np.float64
    for dtype, lengths in product(map(np.dtype, types), [(0, 0, 0), (4, 0, 2)]):
        cache = fastattn.KVCache(3, 2, 3, value_dim=5, dtype=dtype, capacity=9)
        keys, values = normal(2, 3, 2, 4, 3, dtype=float), normal(2, 3, 2, 4, 5, dtype=float)
        cache.append(keys[0], values[0], lengths=lengths)
        record = case(cache, call("append", keys[1], values[1]), dtype=dtype.name)
        record["entries"] = [
            (cache.keys[b, :, :n].astype(float), cache.values[b, :, :n].astype(float))
            for b, n in enumerate(cache.lengths)
        ]
        yield f"{dtype.name}-{'filled' if any(lengths) else 'empty'}", record


def paged_caches():
    """Forks that share pages, some of which a window may have freed."""
    for dtype, window in product(["int8", "float16", "bfloat16", "float32", "float64"], [None, 9]):
        cache = fastattn.PagedKVCache(
            2, 40, value_dim=3, dtype=dtype, page_size=4, max_tokens=80, window=window
        )
        cache.append(["a", 7], normal(23, 2, 40), normal(23, 2, 3), lengths=[18, 5])
        cache.fork("a", ("fork", 1))
        cache.append(["a"], normal(1, 2, 40), normal(1, 2, 3))
        ids = ["a", 7, ("fork", 1)]
        attend = call("attend", ids, normal(3, 4, 40))
        step = call("append", ids, np.zeros((3, 2, 40), np.float32), normal(3, 2, 3))
        yield f"{dtype}-window_{window}", case(cache, attend, step, attend)


def decoders():
    """A decoder in the middle of a generation: the layer, its caches, and the next step."""
    decoder = nn.TransformerDecoder(2, 4, 6, num_heads=2)
    x, memory, cache = normal(2, 3, 4), normal(2, 5, 4), decoder.new_cache(batch=2)
    decoder(x[:, :2], None, memory, causal=True, cache=cache)
    step = call("__call__", x[:, 2:], None, memory, causal=True, cache=cache)
    stored = pickle.dumps((decoder, step), 4)
    yield "TransformerDecoder", {"pickle": stored, "result": decoder(*step[1], **step[2])[0]}


def restricted():
    options = {"dilation": 2, "output_context": False, "scale": 0.3}
    for variety, kwargs in [("default", {}), ("dilated", options)]:
        attention = fastattn.RestrictedAttention(2, 2, 3, 2, 1, **kwargs)
        x = normal(9, attention.input_dim)
        for edges in ("repeat", "zeros", "valid"):
            grad = normal(*attention(x, edges=edges).shape)
            calls = call("__call__", x, edges=edges), call("backward", grad, x, edges=edges)
            yield f"layer-{variety}-{edges}", case(attention, *calls)
            for pushed in (0, 1, 7):
                stream = attention.stream(edges)
                if pushed:
                    stream.push(normal(pushed, attention.input_dim))
                calls = call("push", x), call("flush")
                yield f"stream-{variety}-{edges}-after_{pushed}", case(stream, *calls)
    for dtype in ("float16", "float64"):
        stream, x = attention.stream(), normal(9, 2, attention.input_dim, dtype=dtype)
        stream.push(x[:5])
        yield f"stream-batch-{dtype}", case(stream, call("push", x[5:]), call("flush"))
    streams, x = attention.streams(), normal(9, attention.input_dim)
    streams.push(["a", 7, "empty"], x, lengths=[8, 1, 0])
    calls = call("push", [7, "a", "new"], x, lengths=[5, 1, 3]), call("flush", "a")
    yield "streams", case(streams, *calls)


def models():
    """Made in the current folder, by relative names: a model's pickle keeps its name."""
    vars(checkpoints).update(HIDDEN=12, INNER=10, LAYERS=2)
    ids = rng.integers(0, len(checkpoints.VOCABULARY), 20)
    ids[3] = 1  # padding, which RoBERTa's positions skip
    hidden = call("__call__", ids, lengths=[14, 6])
    typed = call("__call__", ids, lengths=[14, 6], token_type_ids=np.arange(20) % 2)
    encode = call("encode", TEXTS), call("encode", TEXTS, prompt_name="query", normalize=False)
    predict = call("predict", PAIRS)

    def model(cls, folder, *calls, **options):
        loaded = cls.from_pretrained(folder, **options)
        return case(loaded, *calls, quantize=options.get("quantize"))

    for name in ("bert", "roberta", "distilbert", "modernbert"):
        embedder = checkpoints.tiny_embedder(f"{name}-embedder", name)
        reranker = checkpoints.tiny_reranker(f"{name}-reranker", name)
        calls = [hidden, typed] if name == "bert" else [hidden]
        for kind, options in [("float32", {}), ("int8", {"quantize": "int8"})]:
            yield f"Encoder-{name}-{kind}", model(Encoder, embedder, *calls, **options)
            yield f"Embedder-{name}-{kind}", model(Embedder, embedder, *encode, **options)
            yield f"Reranker-{name}-{kind}", model(Reranker, reranker, predict, **options)

    folder = checkpoints.tiny_embedder("poolings", "xlm-roberta")
    modes = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
    edit(folder / "1_Pooling/config.json", pooling_mode=modes)
    yield "Embedder-every_pooling", model(Embedder, folder, *encode, max_length=12)

    folder = checkpoints.tiny_embedder("prompted")
    edit(folder / "1_Pooling/config.json", include_prompt=False)
    edit(folder / "sentence_bert_config.json", do_lower_case=True)
    edit(folder / "config_sentence_transformers.json", default_prompt_name="query")
    yield "Embedder-unpooled_prompt_lower_case", model(Embedder, folder, *encode)

    folder = checkpoints.tiny_embedder("bare")
    (folder / "modules.json").unlink()
    edit(folder / "tokenizer_config.json", truncation_side="left", model_max_length=16)
    yield "Embedder-bare_cut_on_the_left", model(Embedder, folder, encode[0])

    folder = checkpoints.tiny_reranker("labels", labels=3)
    yield "Reranker-three_labels", model(Reranker, folder, predict, max_length=20)

    folder = checkpoints.tiny_reranker("untyped")
    edit(folder / "config.json", sbert_ce_default_activation_function="torch.nn.Tanh")
    edit(folder / "tokenizer_config.json", model_input_names=["input_ids"])
    yield "Reranker-tanh_untyped", model(Reranker, folder, predict)

    folder = checkpoints.tiny_embedder("dense")
    checkpoints.add_dense(folder, 12, 7)
    edit(folder / "config_sentence_transformers.json", similarity_fn_name="dot", truncate_dim=5)
    similarity = call("similarity", normal(2, 5), normal(3, 5))
    yield "Embedder-dense-int16", model(Embedder, folder, *encode, similarity, quantize="int16")

    classify = call("predict", [*TEXTS, *PAIRS]), call("predict", TEXTS[0], logits=True)
    folder = checkpoints.tiny_reranker("classifier", labels=3)
    for quantize in None, "int8":
        classifier = model(Classifier, folder, *classify, quantize=quantize)
        yield f"Classifier-{quantize or 'float32'}", classifier

    folder = checkpoints.tiny_reranker("multi_label", labels=3)
    edit(folder / "config.json", problem_type="multi_label_classification")
    yield "Classifier-multi_label", model(Classifier, folder, *classify)

    test_architectures.SIZES.update(hidden_size=8, intermediate_size=6)
    for name in test_architectures.MODELS:
        test_architectures.saved(Path(name), name)
        yield f"Embedder-{name}", model(Embedder, name, encode[0])
        yield f"Reranker-{name}", model(Reranker, name, predict)


def main(folder, *names):
    """`names` are the families whose format is new, by default all."""
    folder.mkdir()  # a record is never replaced
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for family in (layers, caches, paged_caches, decoders, restricted, models):
            if family.__name__ in names or not names:
                (folder / f"{family.__name__}.pickle").write_bytes(pickle.dumps(dict(family()), 4))
    print("recorded", fastattn.__file__)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), *sys.argv[2:])
