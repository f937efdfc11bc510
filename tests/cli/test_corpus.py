"""Corpora as people keep them: the right texts, or a message that names the cause."""

import csv
import gzip
import io
import json
import re
from argparse import Namespace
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


def read(name, data, kind=None, field=None, encoding="utf-8-sig", no_quoting=False):
    """A name of None is standard input."""
    if not isinstance(data, io.BytesIO):
        data = Pipe(data.encode() if isinstance(data, str) else data)
    args = Namespace(input=name and Path(name), format=kind, field=field and [field], id_field=None)
    args.encoding, args.no_quoting = encoding, no_quoting
    return list(reading.read_texts(data, args))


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
        assert read("a.csv", data) == read(None, data, kind="csv") == TEXTS
        assert separator != "\t" or read("a.tsv", data) == TEXTS
        with pytest.raises(ValueError, match="pass --format"):
            read(None, data, field="text")
    assert read("A.CSV.GZ", gzip.compress(clean.encode())) == TEXTS
    with pytest.raises(ValueError, match="fields found: 'id', 'review', 'more'"):
        read("a.csv", clean.replace("text", "review"))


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
        ("a.csv", ",text\n0,a\n1,b\n", ["a", "b"]),
        ("a.csv", "text\na;b\nc;d\n", ["a;b", "c;d"]),
        ("a.csv", "id;text\n1;a, b, c\n2;d, e, f\n", ["a, b, c", "d, e, f"]),
        ("a.csv", 'id,text\n1,"a;\nb;\nc;\nd;"\n', ["a;\nb;\nc;\nd;"]),
        ("a.csv", "Text,,\nid,text,more\n1,a,x\n", ["a"]),
        ("a.csv", "text;Price, EUR\nCats;1,5\nDogs;2,5\n", ["Cats", "Dogs"]),
        ("a.csv", "Reviews,\nby shop,\n2024,\nid,text\n1,a\n", ["a"]),
        ("a.tsv", "id;text\n1;a, b\n", ["a, b"]),
        ("a.tsv", "text\na, b\nc, d\n", ["a, b", "c, d"]),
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
        ["Well, yes, I think so", "No, sir, not at all"],
        ['"Hello."', '"Hi."'],
        ["你好,世界", "今天天气很好,我们去公园"],
        ["1,000 came", "2,000 left"],
        ['<p align="center">', "</p>"],
        ["Only the first line counts", "id,text", "1\ta", '{"text": "a"}'],
        ["images, text, sound"],
        ["cat", "text", "dog"],
    ],
)
def test_prose_that_resembles_records_is_lines(lines):
    assert read(None, "\n".join(lines)) == read("a.txt", "\n".join(lines)) == lines


@pytest.mark.parametrize(
    "lines",
    [
        ["id,review", "1,Fine, good, ok", "2,Meh"],
        ["Fine film\t4/5", "Dull\t1/5"],
        [",review", "0,good", "1,bad"],
        ["\treview", "0\tgood"],
        ['"","review"', '"1","good"'],
        ["Review ID;Größe", "1;2"],
        ["sep=;", "id;text"],
        ["id|text"],
        ["id,text,,", "1,a,,"],
        ["a" * 2000 + "\t1"],
    ],
)
def test_records_are_lines_only_if_that_is_meant(lines):
    for name in None, "a.txt":
        with pytest.raises(ValueError, match="pass --format csv, tsv or lines"):
            read(name, "\n".join(lines))
    assert read("a.csv", "\n".join(lines), kind="lines") == lines


@pytest.mark.parametrize("cells", [['"Up" is a film', "b"], ['"a', '5"'], ['"a', "b"]])
def test_a_table_without_quoting(cells):
    data = "id\ttext\n" + "".join(f"1\t{cell}\n" for cell in cells)
    with pytest.raises(ValueError, match=r"line 2 has a quote .* pass --no-quoting"):
        read("a.tsv", data)
    assert read("a.tsv", data, no_quoting=True) == cells


@pytest.mark.parametrize(("name", "separator"), [("a.tsv", "\t"), ("a.csv", "\t"), ("a.csv", ",")])
def test_a_sentence_is_never_the_header(name, separator):
    data = "id@sentence\n1@I like it\n2@Reach us by email, text, or phone\n3@Slow, dull, and long\n"
    with pytest.raises(ValueError, match=r"no field 'text' \(fields found: 'id', 'sentence'\)"):
        read(name, data.replace("@", separator))


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", b"a\nb\ncaf\xe9\n", "line 3 is not valid utf-8; name its encoding, as in --enc"),
        ("a.txt", "a\nb".encode("utf-16"), "--encoding cp1252 or utf-16"),
        ("a.txt", "a\nb".encode("utf-16-le"), "line 1 holds a NUL"),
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
        ("a.csv", "id,type\na,text\nb,image\n", "(fields found: 'id', 'type')"),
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
        ("a.csv", "review\nby email, text, or phone\n", "no field 'text'"),
        ("a.csv", "Text,,\nid,review,more\n1,a,x\n", "fields found: 'id', 'review', 'more'"),
        ("a.csv", "text\nCats\nid,text\n1,Dogs\n", "line 3 has 2 field(s)"),
        ("a.csv", "review\na\nb\nc\ncall,text,mail\n", "(fields found: 'review')"),
        ("a.csv", "id,review\n1,a\n2,b\n3,c\n\nid,text,x\n4,d,e\n", "found: 'id', 'review')"),
        ("a.csv", "sep=;\n", "fields found: none"),
        ("a.csv", "text\nCats, dogs\n", "line 2 has 2 field(s)"),
        ("a.csv", "review\ngood\ntext\nbad\n", "fields found: 'review'"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,c,d\n', "line 4 has 3 field(s), but the header has 2"),
        ("a.csv", "text,id\na\nb,1\n", "line 2 has 1 field(s)"),
        ("a.csv", "id,text\n1,a\nid,text\n", "line 3 repeats the header"),
        ("a.csv", "Text,TEXT\na,b\n", "more than one field 'text'"),
        ("a.csv", 'id,text\n1,"a\n2,b\n', "line 2 has a quote that does not end"),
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
    with pytest.raises(ValueError, match="needs records"):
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
        read(None, source, kind)
    assert source.tell() < 50_000
