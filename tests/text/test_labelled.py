import csv
import io
import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

import flax_embed as fe
from flax_embed.text.columns import Columns
from flax_embed.text.labelled_reading import read_labelled

USUAL = dict.fromkeys(("text", "pair", "label"))


def read(folder, name, content, **columns):
    (folder / name).write_bytes(content.encode())
    return read_labelled(folder / name, Columns(USUAL | columns))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'text,label\n"good, ""fun""",pos\nbad,neg\n'),
        (
            "a.CSV",
            '\ufeffReviews 2027;\r\n\r\n Label ;TEXT\r\npos;"good, ""fun"""\r\n;\r\nneg ;bad',
        ),
        ("a.csv", 'sep=;\nid;text;label;\n1;good, "fun";pos;\n2;bad;neg\n'),
        ("a.csv", 'text|label\ngood, "fun"|pos\nbad|neg\n'),
        ("a.tsv", 'label\tsentence\npos\tgood, "fun"\nneg\tbad\n'),
        ("a.txt", 'label\ttext\npos\t"good, ""fun"""\nneg\tbad\n'),
        (
            "a.jsonl",
            '{"text": "good, \\"fun\\"", "label": "pos"}\n\n{"Label": "neg", "text": "bad"}',
        ),
    ],
)
def test_a_data_file_reads_the_same_however_it_was_saved(tmp_path, name, content):
    table = read(tmp_path, name, content)
    assert (table.texts, table.labels, table.task) == (
        ['good, "fun"', "bad"],
        ["pos", "neg"],
        "classification",
    )


def test_an_unquoted_tsv_keeps_its_quote_marks_and_its_records(tmp_path):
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
    table = read_labelled(tmp_path / "a.parquet", Columns({"text": "Q", "pair": "r", "label": "y"}))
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
        ("a.csv", "body,label\na,1\n", r"\['body', 'label'\].*`text_column`"),
        ("a.csv", "text,label\na,1\nb, c,1\n", "line 3: 3 cells under 2"),
        ("a.csv", 'text,label\n"a,1\nb,1\n', "line 2"),
        ("a.csv", "text,label\na,\n", "line 2, needs one label"),
        ("a.csv", "text,text,label\na,b,1\n", "two columns"),
        ("a.csv", "text,label\n", "no records"),
        ("a.csv", "", "no header"),
        ("a.csv", "text,label\n,1\n", "no text"),
        ("a.parquet", "text", "not a Parquet"),
        ("a.conll", "Paris B-LOC\nis\n", "line 2"),
        ("a.conll", "Paris/B-LOC is/O\n", "line 1, needs one word"),
        ("a.conll", "B-LOC Paris\nO is\n", "could be the word"),
        ("a.conll", "s1 Paris B-LOC\ns1 is O\n", "could be the word"),
        ("a.txt", "Paris\tB-LOC\nis\tO\n", "`task=.tagging.`"),
    ],
)
def test_bad_data_files_are_named_with_the_cause(tmp_path, name, content, message):
    with pytest.raises(fe.InputError, match=message):
        read(tmp_path, name, content)


@pytest.mark.parametrize(("first", "second"), [("pos", "POS"), ("pos", "ｐｏｓ."), ("1", "1.0")])
def test_one_label_typed_two_ways_is_refused(tmp_path, first, second):
    with pytest.raises(fe.InputError, match=f"line 3, has the label '{second}'"):
        read(tmp_path, "a.csv", f"text,label\na,{first}\nb,{second}\n").classes()


@pytest.mark.parametrize(
    ("header", "row", "expected"),
    [
        ("index question sentence label", "0|Who?|Me.|a", ("Who?", "Me.")),
        ("id question1 question2 label", "0|Who?|Why?|a", ("Who?", "Why?")),
        ("question text sentence label", "Who?|Hi.|Me.|a", "Hi."),
        (
            "author date review label",
            "Jane Austen|4 Jan 2027|It is very good.|a",
            "It is very good.",
        ),
        ("text score label", "Hi.|3|a", "Hi."),
    ],
)
def test_the_columns_that_are_taken_are_said(tmp_path, caplog, header, row, expected):
    caplog.set_level("INFO", "flax_embed")
    table = read(tmp_path, "a.tsv", header.replace(" ", "\t") + "\n" + row.replace("|", "\t"))
    assert (table.texts, table.labels) == ([expected], ["a"])
    assert all(repr(name) in caplog.text for name in header.split())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("review,content,label\na,b,1\n", "'review' or 'content' could be the text"),
        ("query,sentence,label\na,b,1\n", "'sentence' or 'query' could be the text"),
        ("q,sentence,label\nWho is it?,b,1\nWhy is it?,c,0\n", "'q' could be the text"),
        ("标题,content,label\n今天天气很好,b,1\n明天可能下雨,c,0\n", "'标题' could be the text"),
        ("text,score,class\na,1,2\n", "'score' or 'class' could be the label"),
        ("type,body\nask,a\nreview,b\nask,c\n", r"no column named text.*'type', 'body'"),
        ("type,body\nask,a\ntext,b\nask,c\n", r"no column named text.*'type', 'body'"),
        ("body\na\nreview\nc\n", r"no column named text.*'body'"),
        ("text,label\na,1\nlabel,text\n2,b\n", "line 3, is a second header"),
    ],
)
def test_an_ambiguous_column_is_asked_for(tmp_path, content, message):
    with pytest.raises(fe.InputError, match=message):
        read(tmp_path, "a.csv", content)


def test_a_named_column_settles_the_ambiguity(tmp_path):
    assert read(tmp_path, "a.csv", "review,content,label\na,b,1\n", text="content").texts == ["b"]


@pytest.mark.parametrize("second", ["text,label", '\ufeff"Text","Label"'])
def test_the_header_of_a_file_that_was_joined_on_is_no_example(tmp_path, second):
    assert read(tmp_path, "a.csv", f"text,label\na,x\n{second}\nb,y\n").labels == ["x", "y"]


def with_labels(folder, labels):
    content = io.StringIO()
    csv.writer(content).writerows([("text", "label"), *(("a", label) for label in labels)])
    return read(folder, "a.csv", content.getvalue())


@pytest.mark.parametrize(
    ("labels", "task"),
    [
        ([1, 2, 3, 4, 5] * 9, "classification"),
        ([1, 2, 3, "other"] * 9, "classification"),
        (["18-25", "26-40"] * 9, "classification"),
        (["Arts, Culture", "Arts, Media", "None"] * 9, "classification"),
        (["0,18", "3", "2,5"] * 9, "regression"),
        (["−0.5", "1"] * 9, "regression"),
        (range(1000, 9000, 37), "regression"),
    ],
)
def test_unambiguous_labels_give_the_task(tmp_path, labels, task):
    assert with_labels(tmp_path, labels).task == task


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([*range(77)] * 9, "77 whole numbers.*`task="),
        ([*range(100, 900, 7)] * 9, "`task="),
        (range(100, 900, 40), "`task="),
        ([1, 2, 3, "n/a", 4, 5], "line 5: the label 'n/a'"),
        ([0.5, 1.5, "#DIV/0!"], "line 4"),
        (["12.5%", "3%"], "line 2: the label '12.5%'"),
        (["$1,250.50", "$3"], "line 2: the label"),
        (["1.5 kg", "2.25 kg"], "line 2: the label"),
        ([f"{13 * n} ms" for n in range(30)], "occur once"),
    ],
)
def test_ambiguous_labels_are_an_error(tmp_path, labels, message):
    table = with_labels(tmp_path, labels)
    with pytest.raises(fe.InputError, match=message):
        table.numbers() if table.task == "regression" else None


def test_a_spreadsheet_s_total_is_no_example(tmp_path):
    with pytest.raises(fe.InputError, match="line 4, is the total"):
        read(tmp_path, "a.csv", "text,score\na,1.5\nb,2\nTotal,3.5\n").numbers()


def test_a_minus_sign_is_read(tmp_path):
    assert with_labels(tmp_path, ["−0.5", "1"]).numbers() == [-0.5, 1]


@pytest.mark.parametrize(("label", "message"), [("NaN", "needs one label"), ('{"a": 1}', "dict")])
def test_a_json_label_that_is_not_one_value_is_named(tmp_path, label, message):
    content = f'{{"text": "a", "label": 1}}\n{{"text": "b", "label": {label}}}'
    with pytest.raises(fe.InputError, match=f"line 2.*{message}"):
        read(tmp_path, "a.jsonl", content)


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_holds_records(tmp_path, indent):
    records = [{"text": "a", "label": "x"}, {"text": "b", "label": "y"}]
    assert read(tmp_path, "a.json", json.dumps(records, indent=indent)).texts == ["a", "b"]
