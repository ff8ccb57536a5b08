import csv
import io

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

import flax_embed as fe
from flax_embed.text.entities import entities, entity_f1
from flax_embed.text.labelled import read_labelled, read_texts

USUAL = dict.fromkeys(("text", "pair", "label"))


def read(folder, name, content, **columns):
    (folder / name).write_bytes(content.encode())
    return read_labelled(folder / name, USUAL | columns)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'text,label\n"good, ""fun""",pos\nbad,neg\n'),
        (
            "a.CSV",
            '\ufeffReviews 2027;\r\n\r\n Label ;TEXT\r\npos;"good, ""fun"""\r\n;\r\nneg ;bad',
        ),
        ("a.csv", 'sep=;\nid;text;label;\n1;good, "fun";pos;\n2;bad;neg\n'),
        ("a.tsv", 'label\tsentence\npos\tgood, "fun"\nneg\tbad\n'),
        ("a.txt", 'label\ttext\npos\t"good, ""fun"""\nneg\tbad\n'),
        (
            "a.jsonl",
            '{"text": "good, \\"fun\\"", "label": "pos"}\n\n{"Label": "neg", "text": "bad"}',
        ),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, name, content):
    table = read(tmp_path, name, content)
    assert (table.texts, table.labels, table.task) == (
        ['good, "fun"', "bad"],
        ["pos", "neg"],
        "classification",
    )


def test_an_unquoted_tsv_keeps_its_quote_marks_and_its_rows(tmp_path):
    assert read(tmp_path, "a.tsv", 'label\ttext\n0\t"Go\n1\ton," he said "so"\n').texts == [
        '"Go',
        'on," he said "so"',
    ]
    assert read(tmp_path, "a.tsv", 'label\ttext\n0\t"Go\n1\ton"\n').texts == ['"Go', 'on"']


def test_an_empty_cell_keeps_its_column(tmp_path):
    assert read(tmp_path, "a.tsv", "text\tnote\tlabel\na\t\t0\n\t\t1\n").texts == ["a", ""]


@given(
    st.lists(st.text('ab,;"\n 中', min_size=1).map("x{}x".format), min_size=1, max_size=4),
    st.sampled_from(",;\t"),
)
def test_whatever_a_spreadsheet_writes_reads_back(tmp_path_factory, texts, delimiter):
    content = io.StringIO()
    csv.writer(content, delimiter=delimiter).writerows(
        [("text", "label"), *((text, "y") for text in texts)]
    )
    assert read(tmp_path_factory.mktemp("table"), "a.csv", content.getvalue()).texts == texts


def test_parquet_pairs_and_named_columns(tmp_path):
    pyarrow.parquet.write_table(
        pyarrow.table({"q": ["a", None], "r": ["b", "c"], "y": [0.5, 2]}), tmp_path / "a.parquet"
    )
    table = read_labelled(tmp_path / "a.parquet", {"text": "Q", "pair": "r", "label": "y"})
    assert (table.texts, table.numbers(), table.task) == (
        [("a", "b"), ("", "c")],
        [0.5, 2],
        "regression",
    )


def test_decimal_commas_are_read_unless_ambiguous(tmp_path):
    assert read(tmp_path, "a.csv", "text;score\na;３，８\nb;1,250\n").numbers() == [3.8, 1.25]
    with pytest.raises(fe.InputError, match=r"line 3.*decimals or thousands"):
        read(tmp_path, "a.csv", "text;score\na;3\nb;1,250\n").numbers()


def test_one_stray_cell_does_not_turn_scores_into_classes(tmp_path):
    table = read(tmp_path, "a.csv", "text,score\na,3.8\nb,n/a\nc,1.5\n")
    assert table.task == "regression"
    with pytest.raises(fe.InputError, match=r"line 3.*'n/a'"):
        table.numbers()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "body,label\na,1\n", r"\['body', 'label'\].*--text-column"),
        ("a.csv", "text,label\na,1\nb, c,1\n", "line 3: 3 cells under 2"),
        ("a.csv", 'text,label\n"a,1\nb,1\n', "line 2"),
        ("a.csv", "text,label\na,\n", "line 2, needs one label"),
        ("a.csv", "text,text,label\na,b,1\n", "two columns"),
        ("a.csv", "text,label\n", "no rows"),
        ("a.csv", "", "no header"),
        ("a.csv", "text,label\n,1\n", "no text"),
        ("a.parquet", "text", "not a Parquet"),
        ("a.conll", "Paris B-LOC\nis\n", "line 2"),
    ],
)
def test_bad_tables_are_named_with_the_cause(tmp_path, name, content, message):
    with pytest.raises(fe.InputError, match=message):
        read(tmp_path, name, content)


@pytest.mark.parametrize(("first", "second"), [("pos", "POS"), ("pos", "ｐｏｓ."), ("1", "1.0")])
def test_one_label_typed_two_ways_is_refused(tmp_path, first, second):
    with pytest.raises(fe.InputError, match=f"line 3, has the label '{second}'"):
        read(tmp_path, "a.csv", f"text,label\na,{first}\nb,{second}\n").classes()


def test_conll_with_spaces_extra_columns_and_markers(tmp_path):
    data = read(
        tmp_path, "a.CONLL", "-DOCSTART- -X- O\n\n# id = 1\nParis NNP  B-LOC\r\n#\tO\n\n\n猫\tO"
    )
    assert (data.words, data.tags) == ([["Paris", "#"], ["猫"]], [["B-LOC", "O"], ["O"]])


def test_blank_lines_keep_their_place_among_texts(tmp_path):
    (tmp_path / "a.txt").write_text("a\n\nb\u2028c\n")
    assert list(read_texts(tmp_path / "a.txt", USUAL)) == ["a", "", "b\u2028c"]


def test_entities_in_other_schemes_and_their_f1():
    assert entities(["S-A", "B-A", "E-A", "I-B", "I-A", "NOUN"]) == [
        ("A", 0, 0),
        ("A", 1, 2),
        ("B", 3, 3),
        ("A", 4, 4),
        ("NOUN", 5, 5),
    ]
    # One of two guesses is right, and one of three entities is found.
    assert entity_f1(
        [["B-A", "O", "B-B"], ["O"]], [["B-A", "I-A", "B-B"], ["B-A"]]
    ) == pytest.approx(0.4)
