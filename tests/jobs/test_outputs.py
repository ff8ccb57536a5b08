"""`vectors` and `encode` replace only files of their own kind, and leave nothing behind."""

import io

import numpy as np
import pytest

import flax_embed as fe
from flax_embed.jobs.encode import encode_file
from flax_embed.jobs.vectors import save_vectors
from flax_embed.text.word_vectors import write_word_vectors
from support import files_in, launch, small_encoder


@pytest.fixture(scope="module")
def model(tokenizer):
    return fe.Model(small_encoder(), tokenizer)


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("corpus.txt", b"The cat purrs.\nThe dog barks.\n"),
        ("corpus.txt", b"2 2\nThe score was two all.\n"),
        ("corpus.txt", "中文".encode("gbk")),
        ("vocab.txt", b"[PAD]\ncat\n"),
        ("counts.txt", b"the 100\ncat 7\n"),
        ("scores.txt", b"a good film\t1\t0\na bad one\t0\t1\n"),
        ("notes.vec", b"notes"),
        ("train.tsv", b"text\tlabel\ncat\t1\n"),
        ("labels.tsv", b"1\n0\n"),
        ("labels.npy", npy(np.arange(3))),
        ("ids.npy", npy(np.eye(3, dtype=int))),
        ("objects.npy", npy(np.array([{}]))),
        ("text.npy", b"cat"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_kind_of_file_is_never_replaced(model, corpus, tmp_path, name, content):
    (path := tmp_path / name).write_bytes(content)
    with pytest.raises(fe.InputError, match="is not a vector file"):
        save_vectors(model, path)
    if path.suffix == ".npy":
        with pytest.raises(fe.InputError, match="is not a vector file"):
            encode_file(model, corpus, path)
    assert files_in(tmp_path) == {path: content}


@pytest.mark.parametrize("beside_vectors", [False, True])
def test_a_table_named_like_the_projector_s_labels_is_kept(model, tmp_path, beside_vectors):
    if beside_vectors:
        (tmp_path / "v.tsv").write_text("1\t2\n3\t4\n")
    (tmp_path / "v.metadata.tsv").write_text("cat\tpet\nowl\twild\n")
    before = files_in(tmp_path)
    with pytest.raises(fe.InputError, match=r"v\.metadata\.tsv exists"):
        save_vectors(model, tmp_path / "v.tsv")
    assert files_in(tmp_path) == before


@pytest.mark.parametrize("name", ["v.npy", "v.txt", "v.VEC", "v.tsv"])
def test_an_empty_file_and_other_vectors_are_replaced(model, tmp_path, name):
    (tmp_path / name).touch()
    write_word_vectors(tmp_path / name, ["a b", "#"], np.eye(2))
    save_vectors(model, tmp_path / name)
    save_vectors(model, tmp_path / "fresh" / name)
    for fresh, content in files_in(tmp_path / "fresh").items():
        assert (tmp_path / fresh.name).read_bytes() == content


KILLED = """
import os, pathlib, signal, sys, types
from flax_embed.jobs.encode import encode_file

model = types.SimpleNamespace(
    vector_features=32,
    inputs=types.SimpleNamespace(columns={}),
    sentence_reader=lambda *_, **__: None,
    encode_chunks=lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL),
)
encode_file(model, *map(pathlib.Path, sys.argv[1:]))
"""


def test_a_killed_encode_keeps_the_old_vectors_and_the_next_clears_up(model, tmp_path):
    text, out = tmp_path / "a.txt", tmp_path / "a.npy"
    text.write_text("cat")
    np.save(out, np.eye(2))
    _, err = launch("-c", KILLED, text, out).communicate(timeout=300)
    assert len(list(tmp_path.glob(".*.partial"))) == 1, err
    np.testing.assert_array_equal(np.load(out), np.eye(2))
    encode_file(model, text, out)
    assert (sorted(tmp_path.iterdir()), np.load(out).shape) == ([out, text], (1, 32))
