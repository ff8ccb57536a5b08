import gzip

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import flax_embed as fe
from flax_embed.text import word_vectors

PLAIN = b"cat 1 2\ndog 3 4\n"
CAT, DOG = (np.array(row, "<f4").tobytes() for row in ([1, 2], [3, 4]))


def read(folder, content, name="v.txt"):
    (folder / name).write_bytes(content)
    words, table = fe.read_word_vectors(folder / name)
    assert table.dtype == np.float32
    return words, table.tolist()


@pytest.mark.parametrize("header", [b"", b"2 2\n"])
@pytest.mark.parametrize(
    "rewrite",
    [
        lambda text: text,
        lambda text: text.replace(b"\n", b" \n"),
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: text.replace(b"\n", b"\r"),
        lambda text: text.replace(b" ", b"\t").replace(b"\n", b"\r"),
        lambda text: text.replace(b" ", b"\t"),
        lambda text: b"\xef\xbb\xbf" + text,
        lambda text: b"\n" + text.replace(b"\n", b"\n\n"),
        bytes.strip,
    ],
)
def test_writers_small_differences_do_not_matter(tmp_path, header, rewrite):
    expected = ["cat", "dog"], [[1, 2], [3, 4]]
    assert read(tmp_path, rewrite(header + PLAIN)) == expected
    assert read(tmp_path, gzip.compress(rewrite(header + PLAIN)), "v.VEC.gz") == expected


@pytest.mark.parametrize("end", [b"", b"\n"])
def test_binary_with_and_without_line_ends(tmp_path, end):
    content = b"2 2\ncat " + CAT + end + b"do\xe4\xb8 " + DOG + end
    assert read(tmp_path, content, "v.bin") == (["cat", "do\ufffd"], [[1, 2], [3, 4]])


@pytest.mark.parametrize("extra", [[], [". . ."]])
def test_a_word_is_any_text(tmp_path, extra):
    words = ["1990", "nan", "null", '"', "#", "a\u00a0b", "\u2028", "\u0085", "\u3000", *extra]
    content = "".join(f"{word} {i} 0\n" for i, word in enumerate(words)).encode()
    assert read(tmp_path, content) == (words, [[i, 0] for i in range(len(words))])


@pytest.mark.parametrize("word", [". . .", "at name@domain.com", "1 2 x", "1990"])
def test_the_first_word_may_have_spaces_or_digits(tmp_path, word):
    content = f"{word} 0.5 0.25\n".encode() + PLAIN
    assert read(tmp_path, content) == ([word, "cat", "dog"], [[0.5, 0.25], [1, 2], [3, 4]])


def test_the_first_of_a_repeated_word_wins(tmp_path):
    assert read(tmp_path, b"3 2\ncat 1 2\ndog 3 4\ncat 5 6\n") == (["cat", "dog"], [[1, 2], [3, 4]])


@pytest.mark.parametrize("block_bytes", [1, 1 << 24])
@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("v.txt", b"3 2\n" + PLAIN, "v.txt promises 3 words but ends after entry 2"),
        ("v.bin", b"2 2\ncat " + CAT + b"dog " + DOG[:5], "v.bin ends inside entry 2"),
        ("v.bin", b"1 1\ncat \0\0\xc0\x7f", "entry 1, .* not finite"),
        ("v.txt", b"cat 1 nan\n", "line 1"),
        ("v.txt", PLAIN + b"\nowl 3\n", "line 4"),
        ("v.txt", b"3 2\n" + PLAIN + b"owl 3 4 5\n", "line 4"),
        ("v.txt", b"cat 1,5 2,5\n", "line 1"),
        ("v.txt", b"cat 1,5 2\n", "line 1"),
        ("v.txt", b"cat x 1\ndog 2E+0 3\n", "line 2"),
        ("v.txt", b"", "no vectors"),
        ("v.bin", b"\xba\x16\x4f\x2f\x0c\0\0\0", "fastText model"),
    ],
)
def test_damage_is_reported_with_its_place(
    tmp_path, monkeypatch, name, content, message, block_bytes
):
    monkeypatch.setattr(word_vectors, "_BLOCK_BYTES", block_bytes)
    with pytest.raises(fe.InputError, match=message):
        read(tmp_path, content, name)


@given(
    arrays(np.float32, (3, 4), elements=st.floats(allow_nan=False, allow_infinity=False, width=32))
)
def test_written_text_reads_back_exactly(tmp_path_factory, table):
    path = tmp_path_factory.mktemp("vectors") / "v.txt"
    word_vectors.write_word_vectors(path, ["猫", "a b", "\n"], table)
    words, again = fe.read_word_vectors(path)
    assert words == ["猫", "a\\u0020b", "\\u000a"]
    np.testing.assert_array_equal(again, table)


def test_projector_labels_cannot_be_formulas(tmp_path):
    _, labels = word_vectors.write_word_vectors(tmp_path / "v.tsv", ["=1+1", "=", "cat"], np.eye(3))
    assert labels.read_text() == "'=1+1\n=\ncat\n"
    np.testing.assert_array_equal(np.loadtxt(tmp_path / "v.tsv", delimiter="\t"), np.eye(3))
