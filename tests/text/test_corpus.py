import gzip
import json
import os
from contextlib import nullcontext

import pytest
from hypothesis import given
from hypothesis import strategies as st

import flax_embed as fe
from flax_embed._base import files
from flax_embed.text.corpus import split_passages

TEXT = "第一行 café\nsecond line\n\nthird\n"


def documents(paths, **options):
    marked = "".join("\0" * opens + text for text, opens in fe.Corpus(paths, **options).passages())
    return marked.split("\0")[1:]


@pytest.mark.parametrize("block_bytes", [3, 1 << 20])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", TEXT.encode()),
        ("a.txt", TEXT.encode("utf-8-sig")),
        ("a.txt", TEXT.encode("utf-16")),
        ("a.txt", TEXT.replace("\n", "\r\n").encode()),
        ("a.txt", TEXT.replace("\n", "\r").encode()),
        ("a.txt", ("\n\n" + TEXT.replace("\n\n", "\n \t\n\n").strip()).encode()),
        ("A.TXT.GZ", gzip.compress(TEXT.encode(), mtime=0)),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(
    tmp_path, monkeypatch, name, content, block_bytes
):
    monkeypatch.setattr(files, "_BLOCK_BYTES", block_bytes)
    (tmp_path / name).write_bytes(content)
    assert documents(tmp_path) == ["第一行 café\nsecond line", "third"]


@pytest.mark.parametrize(
    ("text", "unit", "expected"),
    [
        ("\na\nb\n\n", "auto", ["a", "b"]),
        ("a\nb\n\nc", "line", ["a", "b", "c"]),
        ("a\nb", "block", ["a\nb"]),
        ("a\n\nb", "file", ["a\nb"]),
    ],
)
def test_what_a_document_is(tmp_path, text, unit, expected):
    (tmp_path / "a.txt").write_text(text)
    assert documents(tmp_path / "a.txt", documents=unit) == expected


def test_a_record_is_one_document(tmp_path):
    records = [{"Text": "a\n\nb", "id": 1}, {"text": None}, "c", {"text": "half \ud83d"}]
    (tmp_path / "a.jsonl").write_text("\n\n".join(map(json.dumps, records)))
    assert documents(tmp_path / "a.jsonl") == ["a\n\nb", "c", "half \ufffd"]


def test_a_folder_is_read_in_order_without_hidden_files_or_runs(tmp_path):
    for name in [
        "b.txt",
        "a/z.md",
        ".git/x.txt",
        ".hidden.txt",
        "run/run.toml",
        "run/metrics.jsonl",
        "x.png",
    ]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    assert documents(tmp_path) == ["a/z.md", "b.txt"]


def write(folder, contents):
    for name, text in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_linked_folders_are_read_with_no_loop_and_no_file_twice(tmp_path):
    names = ["corpus/m.txt", "corpus/z/z.txt", "far/away/far.txt", "far/beside.txt", "out.txt"]
    write(tmp_path, {name: name for name in names})
    links = {
        "corpus/linked": "far/away",
        "corpus/linked again": "far/away",
        "corpus/a": "corpus/z",
        "corpus/n.txt": "corpus/m.txt",
        "corpus/z/loop": "corpus",
        "corpus/up": ".",
        "corpus/itself": "corpus/itself",
        "far/away/up": "far",
        "far/away/back": "corpus",
    }
    for link, target in links.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    expected = ["far/away/far.txt", "corpus/m.txt", "corpus/z/z.txt"]
    assert documents(tmp_path / "corpus") == expected
    assert documents([tmp_path / "corpus", tmp_path / "corpus/z", tmp_path / names[0]]) == expected


def test_a_broken_link_or_an_unreadable_subfolder_is_an_error(tmp_path, monkeypatch):
    def scandir(folder):
        if folder.name == "locked":
            raise PermissionError(13, "Permission denied", str(folder))
        return original(folder)

    write(tmp_path, {"a.txt": "a", "locked/b.txt": "b"})
    (tmp_path / "gone.txt").symlink_to("nowhere")
    with pytest.raises(fe.InputError, match=r"gone\.txt"):
        fe.Corpus(tmp_path)
    original = os.scandir
    monkeypatch.setattr(os, "scandir", scandir)
    with pytest.raises(PermissionError, match="locked"):
        fe.Corpus(tmp_path)


def test_a_folder_gives_the_csv_files_that_have_a_text_column(tmp_path, caplog):
    write(tmp_path, {"a.csv": "id,text\n1,a", "b.tsv": "text\nb", "sizes.csv": "id,size\n1,2"})
    assert documents(tmp_path) == ["a", "b"]
    assert "sizes.csv" in caplog.text


def test_a_readme_is_not_taken_for_the_corpus_that_its_csv_file_holds(tmp_path):
    write(tmp_path, {"README.md": "About", "train.csv": "id,abstract\n1,a"})
    with pytest.raises(fe.InputError, match="`text_column"):
        fe.Corpus(tmp_path)
    assert documents(tmp_path, text_column="abstract") == ["About", "a"]


@pytest.mark.parametrize(
    ("name", "text", "unit", "refused"),
    [
        ("a.txt", "a\nb\n\nc", "auto", True),
        ("a.txt", "a\n\nb\n\nc\nd", "auto", True),
        ("a.txt", "a\nb\n\nc", "block", False),
        ("a.txt", "a\nb\nc\n\n", "auto", False),
        ("a.txt", "a" * 9000 + "\n\nb", "auto", False),
        ("a.jsonl", '"a"\n"b"\n\n"c"', "auto", False),
    ],
    ids=range(6),
)
def test_documents_are_required_only_where_two_readings_differ(tmp_path, name, text, unit, refused):
    (tmp_path / name).write_text(text)
    with pytest.raises(fe.InputError, match="`documents") if refused else nullcontext():
        fe.Corpus(tmp_path, documents=unit).require_documents()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b" \n\n", "holds no text"),
        ("a.txt", "ok\nok\n中文\n".encode("gbk"), r"a.txt, line 3, .*`encoding`"),
        ("a.txt", b"\x7fELF\0\0", "NUL"),
        ("a.txt.gz", gzip.compress(b"text " * 99, mtime=0)[:-9], "not a whole gzip"),
        ("a.jsonl", b'{"text": "a"}\n{"text": ', "line 2"),
        ("a.jsonl", b'{"body": "a"}', r"\['body'\].*`text_column`"),
    ],
)
def test_bad_files_are_named_with_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(fe.InputError, match=message):
        documents(tmp_path / name)


def test_another_encoding_works_when_named(tmp_path):
    (tmp_path / "a.txt").write_bytes("中文".encode("gbk"))
    assert documents(tmp_path, encoding="gbk") == ["中文"]


@given(st.text("ab 中。\n", min_size=1, max_size=9), st.integers(1, 9000))
def test_passages_lose_nothing_and_keep_words_whole(unit, repeats):
    text = unit * repeats
    passages = split_passages(text)
    assert "".join(passages) == text
    assert max(map(len, passages)) <= 8192
    if " " in unit:
        assert [word for passage in passages for word in passage.split()] == text.split()
