"""One text for each input, in order."""

import bz2
import csv
import io
import lzma

import pandas
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

import flax_embed as fe
from flax_embed._base import files
from flax_embed.text.columns import Columns
from flax_embed.text.unlabelled import Texts

ONE = Columns({"text": None})


def texts(folder, name, content, columns=ONE, **options):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(Texts(folder / name, columns, **options))


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", 'text\ncat\n""\ndog\n', ["cat", "", "dog"]),
        ("a.csv", "id,text\n1,cat\n,\n\n \n3,dog\n", ["cat", "", "dog"]),
        ("a.csv", "text\ncat\ntext\n", ["cat", "text"]),
        ("a.csv", "All my texts\ntext\ncat\n", ["cat"]),
        ("a.csv", "sep=;\nMy texts\nMade in 2027\ntext\ncat\n", ["cat"]),
        ("a.csv", "sep=,\nn,text\n1,cat\n", ["cat"]),
        ("a.csv", "title,content\nA cat,The cat purrs all day.\n", ["The cat purrs all day."]),
        ("a.tsv", 'text\n"a\ncat"\ndog\n', ["a\ncat", "dog"]),
        ("a.tsv", 'text\n"Go," he said\ndog\n', ['"Go," he said', "dog"]),
        ("a.csv", "text\r\r\ncat\r\r\ndog\r\r\n", ["cat", "dog"]),
        ("a.txt", "a\n\nb\u2028c\n", ["a", "", "b\u2028c"]),
        ("a.jsonl", '{"text": NaN}\n{}\n\ufeff{"content": 7}', ["", "", "7"]),
        ("a.jsonl", '{"tokens": ["A", "cat"]}\n{"tokens": []}', ["A cat", ""]),
        ("a.conll", "北\tB\n京\tI\n\nA\tO\n股\tO\n", ["北京", "A股"]),
        ("a.txt.bz2", bz2.compress(b"cat\ndog"), ["cat", "dog"]),
        ("a.csv.xz", lzma.compress(b"text\ndog"), ["dog"]),
        ("a.txt.zst", pyarrow.compress(b"cat\ndog", "zstd", asbytes=True), ["cat", "dog"]),
    ],
    ids=lambda value: value if str(value).startswith("a.") else "",
)
def test_each_input_gives_one_text(tmp_path, name, content, expected):
    assert texts(tmp_path, name, content) == expected


@given(
    st.lists(st.lists(st.text('a,"\n\t中', max_size=3), min_size=3, max_size=3), max_size=6),
    st.integers(1, 3),
    st.sampled_from([",", ";"]),
    st.sampled_from(["\n", "\r\n"]),
)
def test_records_are_the_rows_of_pandas(tmp_path_factory, rows, width, delimiter, end):
    content = io.StringIO()
    writer = csv.writer(content, delimiter=delimiter, lineterminator=end, quoting=csv.QUOTE_ALL)
    writer.writerows(row[:width] for row in [["text", "x", "y"], *rows])
    frame = pandas.read_csv(io.StringIO(content.getvalue()), sep=delimiter, dtype=str)
    expected = [text.strip() for text in frame["text"].fillna("")]
    assert texts(tmp_path_factory.mktemp("table"), "a.csv", content.getvalue()) == expected
    assert list(Texts(frame, ONE)) == expected


@pytest.mark.parametrize("block_bytes", [1, 2, 3, 1 << 20])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", "\r\r\n"])
def test_every_kind_of_line_end_is_one(tmp_path, monkeypatch, end, block_bytes):
    monkeypatch.setattr(files, "_BLOCK_BYTES", block_bytes)
    lines = ["cat", "", "", "", "dog", ""]
    assert texts(tmp_path, "a.txt", "".join(line + end for line in lines)) == lines


@pytest.mark.parametrize(
    ("text", "saved", "named"),
    [
        ("café", "latin-1", "latin-1"),
        ("中文", "gbk", "cp936"),
        ("中文", "utf-8-sig", "utf-8-sig"),
        ("中文𠮷€", "gb18030", "gbk"),
        ("中文", "utf-16", "gbk"),
    ],
)
def test_an_encoding_goes_by_any_of_its_names(tmp_path, text, saved, named):
    assert texts(tmp_path, "a.txt", text.encode(saved), encoding=named) == [text]


def test_a_column_that_can_be_read_only_once_gives_every_text():
    assert list(Texts({"text": iter(["cat", "dog"])}, ONE)) == ["cat", "dog"]


def test_binary_cells_are_decoded(tmp_path):
    table = pyarrow.table({"text": pyarrow.array(["café".encode(), None], pyarrow.binary())})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert list(Texts(tmp_path / "a.parquet", ONE)) == list(Texts(table, ONE)) == ["café", ""]


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.xlsx", b"PK\3\4\0", {}, "spreadsheet. Save it as CSV"),
        ("a.tar.gz", b"", {}, "archive"),
        ("a.txt", b"cat\n" * 2000 + b"a\0b", {}, "line 2001, holds a NUL.*Delete"),
        ("a.txt", "cat".encode("utf-16le"), {}, "UTF-16"),
        ("a.txt.bz2", b"cat", {}, "not a whole bzip2"),
        ("a.txt.xz", lzma.compress(b"cat")[:-5], {}, "not a whole xz"),
        ("a.txt.zst", pyarrow.compress(b"cat " * 9, "zstd", asbytes=True)[:-3], {}, "Zstandard"),
        ("a.json", '[\n{"text": "a"},\n{"text"}]', {}, "line 3"),
        ("a.txt", "cat", {"encoding": "hex"}, "unknown"),
        ("a.txt", "id\tbody\n1\tcat", {"columns": Columns({"text": "body"})}, "no column 'body'"),
        ("a.csv", "sentence1,sentence2\na,b", {}, "could be the text"),
    ],
    ids=lambda value: value if str(value).startswith("a.") else "",
)
def test_a_refusal_gives_the_true_cause(tmp_path, name, content, options, message):
    with pytest.raises(fe.InputError, match=message):
        texts(tmp_path, name, content, **options)
