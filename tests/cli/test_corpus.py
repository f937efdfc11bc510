"""Corpora as people keep them: the right texts, or a message that names the cause."""

import gzip
import io
import re
from argparse import Namespace
from pathlib import Path

import pytest

from fastattn._cli.corpus import read_texts
from fastattn._cli.formats import input_format

TEXTS = ["a cat", 'café, "東京"\nnext', "", " dog"]
CORPORA = {
    "jsonl": (
        '{"id": 1, "text": "a cat"}\n{"text": "café, \\"東京\\"\\nnext"}\n'
        '{"text": "", "meta": {"text": 1}}\n{"text": " dog"}\n'
    ),
    "csv": 'id,text\n1,a cat\n2,"café, ""東京""\nnext"\n3,\n4, dog\n',
    "tsv": 'id\ttext\n1\ta cat\n2\t"café, ""東京""\nnext"\n3\t\n4\t dog\n',
}
PACKED = gzip.compress(CORPORA["csv"].encode(), mtime=0)


class Pipe(io.BytesIO):
    def seek(self, *_):
        raise io.UnsupportedOperation("seek")


def read(name, data, field=None, chosen=None):
    args = Namespace(input=Path(name), format=chosen, field=field, encoding="utf-8")
    stream = Pipe(data.encode() if isinstance(data, str) else data)
    return list(read_texts(stream, input_format(args.input, chosen, field), args))


@pytest.mark.parametrize("kind", CORPORA)
def test_each_way_of_saving_gives_the_same_texts(kind, capsys):
    text = CORPORA[kind]
    for data in (
        text,
        text.encode("utf-8-sig"),
        text.encode("utf-16"),
        text.removesuffix("\n"),
        re.sub("\n(?!next)", "\r\n", text),
        re.sub("\n(?!next)", "\n\n \n", "\n" * 20 + text),
        text.replace("text", "TEXT"),
        text.replace("text", "Text "),
    ):
        assert read(f"a.{kind}", data) == TEXTS
    assert read(f"A.{kind.upper()}.GZ", gzip.compress(text.encode("utf-16"))) == TEXTS
    assert read("a.zip", text.replace("text", "Body"), "body", kind) == TEXTS
    assert read(f"a.{kind}", "") == []
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("name", "data", "texts"),
    [
        ("a.csv", "Text,text\na,b\n", ["b"]),
        ("a.csv", "id, text\n1, a\n", ["a"]),
        ("a.csv", ",\nid,text\n1,a\n", ["a"]),
        ("a.csv", 'text\ntext\n""\n\n5" nail\n', ["text", "", '5" nail']),
        ("a.csv", "id,text\n", []),
        ("a.jsonl", '{"text": "a\u2028b"}\n\ufeff{"Text": "c"}', ["a\u2028b", "c"]),
        (
            "a.txt.gz",
            gzip.compress(b"a\n\n", mtime=0) + gzip.compress(b"b", mtime=0),
            ["a", "", "b"],
        ),
    ],
)
def test_the_texts(name, data, texts):
    assert read(name, data) == texts


def test_a_very_long_field():
    assert read("a.csv", f"text\n{'a' * 200_000}\n") == ["a" * 200_000]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"id": 1}', "line 3: no field 'text' (fields found: 'id')"),
        ("a.jsonl", '{"id": 1}\n{"text": "a"}', "line 1: no field 'text'"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b', "line 2: not valid JSON (Unterminated"),
        ("a.jsonl", '# export\n{"text": "a"}', "line 1: not valid JSON"),
        ("a.jsonl", '[{"text": "a"}]', "line 1: an array, not an object"),
        ("a.jsonl", '{\n  "text": "a"\n}', "no pretty-printing"),
        ("a.jsonl", '{"text": null}', "'text' is null, not a string"),
        ("a.jsonl", '{"text": 5}', "'text' is a number"),
        ("a.jsonl", '{"text": ["a"]}', "'text' is an array"),
        ("a.jsonl", '{"text": "a", "text": "b"}', "more than one field 'text'"),
        ("a.jsonl", '{"text": "\\ud83d"}', "line 1: 'text' holds half of a surrogate pair"),
        ("a.jsonl", '{"text": "a"}\r{"text": "b"}\r', "CR alone"),
        ("a.csv", "id,text\r1,a\r", "CR alone"),
        ("a.csv", 'id,text\r1,"a\nb"\r', "line 1: a CR stands outside quotes"),
        ("a.csv", '"id";"Text"\n1;a\n', "line 1: the fields are separated by semicolons"),
        ("a.csv", "sep=;\nid;text\n1;a\n", "line 2: the fields are separated by semicolons"),
        ("a.csv", "id\ttext\n1\ta\n", "tabs; pass --format tsv"),
        ("a.tsv", "id,text\n1,a\n", "commas; pass --format csv"),
        ("a.csv", "Export,\n\nid,text\n1,a\n", "line 3: the header must come first"),
        ("a.csv", "id,text\n1,a\n,\n2,b\n", "line 3: an empty row"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,c,d\n', "line 4: 3 field(s), but the header has 2"),
        ("a.csv", "text,id\na\nb,1\n", "line 2: 1 field(s)"),
        ("a.csv", "id,text\n1,a\nid,text\n", "line 3: the header is repeated"),
        ("a.csv", "text,text\na,b\n", "more than one field 'text'"),
        ("a.csv", "Text,TEXT\na,b\n", "(fields found: 'Text', 'TEXT')"),
        ("a.csv", 'id,text\n1,"a\n2,b\n', "line 2: a quote is never closed"),
        ("a.csv", 'id,"text\n1,a\n', "line 1: a quote is never closed"),
        ("a.csv", 'id,text\n1,"a\n2,"b"\n', "line 2: a quote is not closed"),
        ("a.csv", 'id, text\n1, "a"\n', "line 2: a space stands between"),
        ("a.tsv", 'id\ttext\n1\t"a\n2\t5"\n', "line 2: a quote runs over several rows"),
        ("a.tsv", 'text\n"a\n5"\n', "line 2: a quote runs over several rows"),
        ("a.csv", b"text\ncaf\xe9\n", "line 2: not valid utf-8"),
        ("a.csv", PACKED, "If it is gzip data"),
        ("a.csv.gz", PACKED[:-9], "the gzip data is cut short"),
        ("a.csv.gz", PACKED[:10] + b"\xff" * 20, "not valid gzip data"),
        ("a.csv.gz", "text\na\n", "not valid gzip data"),
        ("a.XLSX", "a", "Excel files are not read"),
        ("a.tar.gz", "a", "tar files are not read"),
    ],
)
def test_a_refusal_names_the_file_and_the_cause(name, data, message):
    with pytest.raises(ValueError, match=f"^{name}.*{re.escape(message)}"):
        read(name, data)


@pytest.mark.parametrize(
    ("kind", "lines", "fields"),
    [
        ("jsonl", ['{"id": 1, "body": "a"}', ""] * 20, "'id', 'body'"),
        ("jsonl", ["a cat", '"a dog"'], "none"),
        ("csv", ["id,type", "1,text", "", "2,a\rb"], "'id', 'type'"),
        ("csv", ['"Hello," she said', "text"], "none"),
        ("tsv", [f"0\t{'a' * 99}"], f"'0', '{'a' * 40}...'"),
    ],
)
def test_without_the_field_only_a_name_falls_back_to_lines(kind, lines, fields, capsys):
    name, data = f"a.{kind}", "\r\n".join([*lines, ""])
    assert read(name, data) == lines
    assert f"(fields found: {fields}), so each whole line" in capsys.readouterr().err
    assert (read(name, data, chosen="lines"), capsys.readouterr().err) == (lines, "")
    for options in ({"field": "text"}, {"chosen": kind}):
        with pytest.raises(ValueError, match="line 1"):
            read(name, data, **options)


def test_a_json_name_is_read_as_lines_with_a_warning(capsys):
    assert read("a.json", '{"text": "a"}') == ['{"text": "a"}']
    assert "pass --format jsonl" in capsys.readouterr().err


def test_a_title_as_wide_as_the_header_is_named_as_a_cause(capsys):
    data = "March 3, 2024\nid,text\n1,a\n"
    read("a.csv", data)
    assert "delete any title" in capsys.readouterr().err
    with pytest.raises(ValueError, match=r"line 1: no field .* a title above the header"):
        read("a.csv", data, field="text")
