"""Texts far longer than a model keeps: the tokens of the whole text, for the cost of a part."""

import itertools
import string

import pytest
from numpy.testing import assert_array_equal
from tokenizers import AddedToken, Regex, Tokenizer, models, pre_tokenizers, processors

from fastattn.models import Embedder, Reranker
from fastattn.models._truncation import encoded

from checkpoints import edit, tiny_embedder, tiny_reranker, tokenizer_for

LIMIT, HUGE = 16, 1_200_000
WORDS = {
    "prose": "far too long, ",
    "json": '{"a":[1,2]},',
    "chinese": "中文，文中中。",  # noqa: RUF001
}
RUNS = {
    "letter": "a",
    "digit": "1",
    "dash": "-",
    "space": " ",
    "white space": " \t\n\u3000",
    "thai": "ภาษาไทย",
    "emoji": "🙂🙃",
    "control": "\x01",
    "accent": "\u0301",
}
UNITS = WORDS | RUNS
# Runs that the tokenizer drops, or whose first tokens depend on where they end.
UNSETTLED = {
    "wordpiece": RUNS.keys() - {"dash"},
    "bpe": {"space", "white space"},
    "unigram": {"letter", "space", "white space", "emoji", "control", "accent"},
}


def byte_level():
    """With ModernBERT's oddities: very long tokens, added runs of spaces, a mask that strips."""
    merges = [(c * 2**i, c * 2**i) for c, count in [("a", 2), ("-", 9)] for i in range(count)]
    merges = [*merges, ("1", "1"), ("11", "1"), ("Ġ", "-" * 256)]
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    digits = pre_tokenizers.Split(Regex(r"\d{1,3}"), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([digits, pre_tokenizers.ByteLevel(False)])
    tokenizer.add_tokens([" " * 5, "  "])
    tokenizer.add_special_tokens([AddedToken("[SEP]", lstrip=True, normalized=False)])
    separator = ("[SEP]", tokenizer.token_to_id("[SEP]"))
    tokenizer.post_processor = processors.RobertaProcessing(separator, separator)
    return tokenizer


def unigram():
    pieces = ["?", "▁", "aa", "aaa", "▁a", "中文", *"中文ภาษไทย", *string.ascii_letters, *"1-,"]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0))
    splitters = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(splitters)
    tokenizer.post_processor = tokenizer_for("bert").post_processor
    return tokenizer


KINDS = {"wordpiece": lambda: tokenizer_for("bert"), "bpe": byte_level, "unigram": unigram}
every_kind = pytest.mark.parametrize("kind", KINDS)
both_sides = pytest.mark.parametrize("side", ["right", "left"])


class Metered:
    """A truncating tokenizer that counts the characters it is given."""

    def __init__(self, kind, side):
        self.tokenizer, self.characters = KINDS[kind](), 0
        self.tokenizer.enable_truncation(LIMIT, direction=side)

    def encode(self, *texts, **options):
        self.characters += sum(map(len, texts))
        return self.tokenizer.encode(*texts, **options)

    def __getattr__(self, name):
        return getattr(self.tokenizer, name)


def repeated(unit, length):
    return unit * (length // len(unit))


def assert_as_whole(tokenizer, item, whole=None):
    got, expected = encoded(tokenizer, item), tokenizer.tokenizer.encode(*whole or item)
    assert (got.ids, got.type_ids) == (expected.ids, expected.type_ids)


@every_kind
@both_sides
def test_a_text_keeps_the_tokens_of_the_whole(kind, side):
    tokenizer = Metered(kind, side)
    for unit, joint in itertools.product(UNITS.values(), ["", " ", "[SEP]"]):
        run = repeated(unit, 1101)
        assert_as_whole(tokenizer, (f"a{joint}{run}{joint}b{run[:300]} c",))


@every_kind
@both_sides
def test_the_cut_may_fall_anywhere_in_the_last_kept_word(kind, side):
    tokenizer = Metered(kind, side)
    for word, gap in itertools.product(["[SEP]", "a" * 101, "ab\x01\x01c"], range(370, 500, 3)):
        pieces = ["b " * (LIMIT - 3), "\x01" * gap, " ", word, " c" * 300]
        assert_as_whole(tokenizer, ("".join(pieces if side == "right" else pieces[::-1]),))


@both_sides
def test_very_long_tokens(side):
    for length in (20_000, 20_257):
        assert_as_whole(Metered("bpe", side), ("a " + "-" * length,))


@every_kind
@both_sides
def test_a_pair_keeps_the_tokens_of_the_whole(kind, side):
    texts = ["", "why?", "b " * 15, "b " * 16, "b " * 17, "ab c " * 25, "de f " * 26, "中文" * 40]
    for pair in itertools.product([*texts, "b " * 20 + " " * 600], repeat=2):
        assert_as_whole(Metered(kind, side), pair)


@every_kind
@pytest.mark.parametrize("name", UNITS)
def test_truncation_on_the_right_reads_only_a_part(kind, name):
    tokenizer = Metered(kind, "right")
    huge, modest = (f"a {repeated(UNITS[name], length)} end" for length in (HUGE, 12_000))
    if name in UNSETTLED[kind]:
        with pytest.raises(ValueError, match="depend on over 100,000 characters"):
            encoded(tokenizer, (huge,))
    else:
        assert_as_whole(tokenizer, (huge,), whole=(modest,))
    assert tokenizer.characters < 300_000


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *itertools.product(["wordpiece", "bpe"], WORDS),
        ("unigram", "prose"),
    ],
)
def test_words_cost_little(kind, name):
    tokenizer = Metered(kind, "right")
    huge, modest = (f"a {repeated(UNITS[name], length)} end" for length in (HUGE, 12_000))
    assert_as_whole(tokenizer, ("why?", huge), whole=("why?", modest))
    assert tokenizer.characters < 5000


@every_kind
def test_on_the_left_a_huge_text_is_refused_unread(kind):
    tokenizer = Metered(kind, "left")
    with pytest.raises(ValueError, match="over 100,000 characters"):
        encoded(tokenizer, ("b " * 50_001,))
    assert tokenizer.characters == 0
    assert_as_whole(tokenizer, ("b " * 49_999 + "cd",))


def test_two_huge_texts_are_refused_unless_it_is_plain_which_is_longer():
    tokenizer, huge = Metered("wordpiece", "right"), repeated("a ", HUGE)
    assert_as_whole(tokenizer, (huge, "b " * 30_000), whole=(huge[:200], "b " * 50))
    assert_as_whole(tokenizer, (huge, huge), whole=(huge[:200], huge[:200]))
    with pytest.raises(ValueError, match=r"both texts have .* tokens or more"):
        encoded(tokenizer, (huge, huge + "b"))
    assert tokenizer.characters < 3_000_000


def test_a_refusal_names_its_text(tmp_path):
    edit(tiny_embedder(tmp_path) / "tokenizer_config.json", truncation_side="left")
    letters = {"type": "BPE", "vocab": {"a": 0}, "merges": []}
    edit(tmp_path / "tokenizer.json", pre_tokenizer=None, model=letters)
    model = Embedder.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"texts\[1\]: cannot cut .* on the left"):
        model.encode(["a", "a" * HUGE])


def test_models_read_little_of_a_huge_text_prompt_or_query(tmp_path):
    edit(tiny_embedder(tmp_path / "embedder") / "1_Pooling/config.json", include_prompt=False)
    embedder = Embedder.from_pretrained(tmp_path / "embedder")
    reranker = Reranker.from_pretrained(tiny_reranker(tmp_path / "reranker"))
    meter = Metered("wordpiece", "right")
    meter.tokenizer.enable_truncation(embedder.max_length)
    embedder._tokenizer = reranker._tokenizer = meter

    def results(text):
        scores = reranker.predict([(text, "a"), ("a", text)])
        return [*embedder.encode(text), *embedder.encode("a", prompt=text), *scores]

    huge = repeated(WORDS["json"], 10 * HUGE)
    assert_array_equal(results(huge), results(huge[:100]))
    assert meter.characters < 5000
