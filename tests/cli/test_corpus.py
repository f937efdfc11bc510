"""Corpora as people keep them: the right texts, or a message that names the cause."""

import csv
import gzip
import io
import json
import re
from pathlib import Path

import pytest

from fastattn._cli import reading

TEXTS = ["a cat", 'café, "東京";\nnext', "", " dog"]
RECORDS = [{"id": n, "text": text, "meta": {"text": 1}} for n, text in enumerate(TEXTS)]
JSON_LINES = "".join(f"{json.dumps(record, ensure_ascii=False)}\n" for record in RECORDS)
PACKED = gzip.compress(b"id,text\n1,a\n", mtime=0)


class Pipe(io.BytesIO):
    """Cannot be rewound, and splits marks, characters and CRLFs between reads."""

    def seek(self, *_):
        raise io.UnsupportedOperation("seek")

    def read1(self, _):
        return super().read1(3)


def read(name, data, kind=None, field=None, encoding="utf-8-sig"):
    """A name of None is standard input."""
    source = Pipe(data.encode() if isinstance(data, str) else data)
    fields = [] if field is None else [field]
    return list(reading.read_texts(source, name and Path(name), kind, encoding, fields))


def table(separator, ending="\n"):
    rows = []
    for row in [("id", "text", "more"), *((n, text, "x") for n, text in enumerate(TEXTS))]:
        csv.writer(file := io.StringIO(), delimiter=separator).writerow(row)
        rows.append(file.getvalue().removesuffix("\r\n") + ending)
    return "".join(rows)


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_encodings_and_line_endings_do_not_change_the_lines(encoding, ending):
    lines = ["café 🙂", "", "one\u2028two\x0cthree\x85four", " a dog ", ""]
    data = "".join(line + ending for line in lines).encode(encoding)
    assert read(None, data, encoding=encoding) == lines


@pytest.mark.parametrize(
    "data",
    [JSON_LINES, JSON_LINES.replace("\n", "\r"), JSON_LINES.replace("\n", "\r\n\n \n")]
    + [json.dumps(RECORDS, indent=indent) for indent in (None, 2)],
)
@pytest.mark.parametrize("name", ["a.jsonl", "a.NDJSON", "a.json", "a.txt", "part-0", None])
def test_json_under_any_name(name, data):
    assert read(name, data) == TEXTS
    assert read(name, f"\ufeff\n{data}".replace('"text"', '"Body"'), field="body") == TEXTS
    with pytest.raises(ValueError, match="fields found: 'id', 'contents', 'meta'"):
        read(name, data.replace('"text"', '"contents"'))


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", "\r\r\n"])
def test_each_way_of_saving_a_table(separator, ending):
    clean, empty = table(separator, ending), 2 * separator + ending
    for data in (
        clean,
        f"\ufeff{clean.removesuffix(ending)}",
        f"sep={separator}{ending}{clean}",
        f"Reviews, by shop{ending}March 3, 2024{ending}{ending}{clean}",
        f"Reviews{empty}{empty}{clean}{empty}{empty}",
        clean.replace(f"x{ending}", f"x{ending}{ending}"),
        clean.replace("text", "Text "),
    ):
        assert read("a.csv", data) == read("a.tsv", data) == read(None, data, kind="csv") == TEXTS
        assert read(None, data, field="text") == TEXTS
        with pytest.raises(ValueError, match=r"looks like a table .* pass --format csv"):
            read(None, data)
    assert read("A.CSV.GZ", gzip.compress(clean.encode())) == TEXTS
    for name in "a.csv", "part-0", None:
        with pytest.raises(ValueError, match="fields found: 'id', 'review', 'more'"):
            read(name, clean.replace("text", "review"))


@pytest.mark.parametrize(
    ("name", "data", "texts"),
    [
        *((name, data, []) for name in (None, "a.csv", "a.json") for data in ("", "\ufeff")),
        (None, "\n", [""]),
        (None, "a\rb\nc", ["a\rb", "c"]),
        ("a.csv", 'text\nCats\n\n" "\nDogs\n', ["Cats", "", " ", "Dogs"]),
        ("a.csv", 'text\n\ntext\n5" nail\n""\n\n\n', ["", "text", '5" nail', ""]),
        ("a.csv", "text,,\nCats,,\n \nDogs,,\n,,\n", ["Cats", "Dogs"]),
        ("a.csv", "text\r\r\nCats\r\r\nDogs\r\r\n", ["Cats", "Dogs"]),
        ("a.csv", "sep=;\ntext\nCats, dogs\n", ["Cats, dogs"]),
        ("a.csv", "Text,text\na,b\n", ["b"]),
        ("a.csv", 'id, text\n1, a\n2, "b, c"\n', ["a", "b, c"]),
        ("a.csv", "id,text\n", []),
        ("a.jsonl", '{"text": "a\u2028b"}\n\ufeff{"Text": "c"}', ["a\u2028b", "c"]),
        ("a.txt.gz", gzip.compress(b"a\n\n", mtime=0) * 2, ["a", "", "a", ""]),
    ],
)
def test_the_texts(name, data, texts):
    assert read(name, data) == texts


@pytest.mark.parametrize(
    "lines",
    [
        ["Hello, world", "Goodbye, moon", "Well, then"],
        ["Roses are red,", "Violets are blue,"],
        ["It cost 1,000 dollars", "and then 2,500 more"],
        ["Der Preis ist 3,50 Euro", "Er wiegt 2,5 kg"],
        ["Well, yes, I do.", "No, sir, I do not."],
        ["<unk> sat down", "and <unk> left"],
        ["It reads images, text, and sound.", "Nothing else."],
        ["First this; then that", "One; two"],
        ["\tAn indented paragraph", "\tand another"],
        ['"Hello," she said', '"Who is there', "Nobody, really"],
        ["{sic} he wrote", "{a, b} is a set"],
        ["[1] Smith, J.", "[2] Jones, K."],
        ["[Music]", '["quoted"] words'],
        ['{"a": 1} is an object', "and this is not"],
        ["The server replies", "with this:", '{"text": "a"}', "and closes", "the socket"],
        ["text"],
        ["images, text, sound"],
        ["cat", "text", "dog"],
    ],
)
def test_prose_that_resembles_records_is_lines(lines):
    assert read(None, "\n".join(lines)) == read("a.txt", "\n".join(lines)) == lines


@pytest.mark.parametrize(
    "lines",
    [
        ["text", "Cats", "Dogs"],
        ["name, review, stars", "Bob, Great food, 5"],
        ["name, review, city", "Bob, Great food, Rome"],
        ["1,100,good", "2,200,bad"],
        [",review", "0,good", "1,bad"],
        ['"a cat"', '"a \\"dog\\""'],
        ['["a cat"]', '["a dog"]'],
        ['<?xml version="1.0"?>', "<a>", "one", "two", "three", "</a>"],
        ["<doc>a cat</doc>", "<doc>a dog</doc>"],
        ["id,text"],
        ["id, text", "a, Cats"],
        ["id, review", "1, Good"],
        ["name,What do you think?", 'Ann,"Good, mostly"'],
        ["0\tA passage, with no header.", "1\tAnother."],
        ["# export", '{"text": "a"}'],
        ["// export", "[", "{", '"text": "a"', "}", "]"],
        ["{'text': 'a'}"],
        ['["a cat", "a dog"]'],
        ['{"data": [{"text": "a"}]}'],
    ],
)
def test_records_are_lines_only_if_that_is_meant(lines):
    with pytest.raises(ValueError, match="pass --format lines"):
        read(None, "\n".join(lines))
    assert read("a.csv", "\n".join(lines), kind="lines") == lines


@pytest.mark.parametrize("name", ["a.txt", "a.MD"])
@pytest.mark.parametrize(
    "lines",
    [
        ["你好,世界", "今天天气很好,我们去公园"],
        ["1,000 came", "2,000 left"],
        ["# Sizes", "", "| model | width |", "|---|---|", "| small | 384 |", "| base | 768 |"],
        ['<p align="center">', '"Hello."', '"Goodbye."'],
    ],
)
def test_a_name_that_says_text_is_believed(name, lines):
    assert read(name, "\n".join(lines)) == lines


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", b"a\nb\ncaf\xe9\n", "line 3 is not valid utf-8; name its encoding, as in --enc"),
        ("a.txt", "a\nb".encode("utf-16"), "--encoding cp1252 or utf-16"),
        ("a.txt", "a\nb".encode("utf-16-le"), "line 1 holds a NUL"),
        pytest.param("a.txt", "a\r" * 2000 + "b\n", "later ones in LF", id="mixed endings"),
        (
            "a.jsonl",
            '{"text": "a"}\n\n{"id": 1}',
            "line 3 has no field 'text' (fields found: 'id')",
        ),
        ("a.jsonl", '{"text": "a"}\n{"text": "b', "line 2, column 10 is not valid JSON"),
        ("a.jsonl", '{"text": null}', "line 1 has no string in 'text'"),
        ("a.jsonl", '{"text": "a", "text": "b"}', "more than one field 'text'"),
        ("a.jsonl", '{"text": "\\ud83d"}', "line 1 has half of a surrogate pair"),
        ("a.json", '[{"text": "a"}, 5]', "record 2 is not a JSON object"),
        ("a.json", '{\n "data": []\n}', "fields found: 'data'"),
        ("a.csv", "id,type\na,text\nb,image\n", "first row (fields found: 'id', 'type')"),
        (
            "a.csv",
            (
                "Timestamp,How did you contact us?,Comments\n"
                "2024-01-01,Email,Slow\n2024-01-02,Text,Quick\n2024-01-03,Phone,Fine\n"
            ),
            "fields found: 'Timestamp', 'How did you contact us?', 'Comments'",
        ),
        ("a.csv", ",type,body\n0,text,hello\n1,image,pic\n", "fields found: '', 'type', 'body'"),
        ("a.csv", ",type\n0,text\n1,image\n", "fields found: '', 'type'"),
        ("a.csv", "text,label\na,1\n,\n\n,\nc,1\n", "line 3 has only separators; delete it, or"),
        ("a.tsv", "text\tlabel\n\t\nc\t1\n", "line 2 has only separators"),
        ("a.txt", "Export\nid,text\n1,a\n", "looks like a table (fields found: 'id', 'text')"),
        ("a.csv", "review\ngood\ntext\nbad\n", "fields found: 'review'"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,c,d\n', "line 4 has 3 field(s), but the header has 2"),
        ("a.csv", "text,id\na\nb,1\n", "line 2 has 1 field(s)"),
        ("a.csv", "id,text\n1,a\nid,text\n", "line 3 repeats the header"),
        ("a.csv", "Text,TEXT\na,b\n", "more than one field 'text'"),
        ("a.csv", 'id,text\n1,"a\n2,b\n', "line 2 is not a valid row"),
        ("a.tsv", 'id\ttext\n1\t"a\n2\t5"\n', "line 2 has a quote that runs over rows"),
        ("a.csv", PACKED, "unpack it"),
        ("a.csv.gz", PACKED[:-9], "Compressed file ended"),
        ("a.csv.gz", "id,text", "Not a gzipped file"),
        ("a.XLSX", "a", ".xlsx files are not read"),
        ("a.tar.gz", "a", ".tar files are not read"),
    ],
)
def test_a_refusal_names_the_file_and_the_cause(name, data, message):
    with pytest.raises(ValueError, match=f"^{name}.*{re.escape(message)}"):
        read(name, data)


def test_a_field_needs_records():
    with pytest.raises(ValueError, match="--field needs records"):
        read(None, "a", kind="lines", field="body")


def test_a_very_long_cell():
    assert read("a.csv", f"text\n{'a' * 200_000}\n") == ["a" * 200_000]


@pytest.mark.parametrize(
    ("kind", "start", "more"),
    [
        ("lines", "", "a"),
        ("lines", "a\n", "a\r"),
        ("jsonl", '{"text": "', "a"),
        ("csv", "text\n", "a"),
        ("json", "[\n", '{"text": "a"},\n'),
        ("csv", 'text\n"', "a\n"),
    ],
)
def test_what_is_held_whole_is_refused_at_the_limit(monkeypatch, kind, start, more):
    monkeypatch.setattr(reading, "_MAX_CHARACTERS", 5000)
    monkeypatch.setattr(reading, "_BATCH_CHARACTERS", 1000)  # below the limit, as it really is
    source = io.BytesIO((start + more * 100_000).encode())
    monkeypatch.setattr(source, "close", lambda: None)
    with pytest.raises(ValueError, match=r"5,000 characters|limit \(5000\)"):
        list(reading.read_texts(source, None, kind, "utf-8"))
    assert source.tell() < 50_000
