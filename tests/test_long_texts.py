"""Texts far longer than a model keeps."""

import pytest

from fastattn.models import Reranker, _truncation

from checkpoints import edit, tiny_reranker

TEXTS = ["", "a", "Two words."]


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("architecture", ["bert", "roberta"])
def test_over_long_texts_keep_the_tokenizers_own_tokens(tmp_path, architecture, side):
    edit(tiny_reranker(tmp_path, architecture) / "tokenizer_config.json", truncation_side=side)
    tokenizer = Reranker.from_pretrained(tmp_path)._tokenizer
    texts = [*TEXTS, "ab c " * 200, "de f " * 300, "中文" * 400, " " * 4000 + "end", "g" * 47]
    for item in [*zip(texts), *((query, text) for query in texts for text in texts)]:
        got, expected = _truncation.encoded(tokenizer, item), tokenizer.encode(*item)
        assert (got.ids, got.type_ids) == (expected.ids, expected.type_ids)


def test_little_of_an_over_long_text_is_tokenized(tmp_path):
    tokenizer = Reranker.from_pretrained(tiny_reranker(tmp_path))._tokenizer
    text = "far too long " * 500
    for item in [(text,), ("why?", text), (text, text)]:
        assert len(_truncation.encoded(tokenizer, item).overflowing) < 10
