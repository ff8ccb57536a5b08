import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from seqeval import metrics

import flax_embed as fe
from flax_embed.text.columns import Columns
from flax_embed.text.entities import Scheme, entity_f1
from flax_embed.text.labelled_reading import read_labelled
from support import SCHEMES, in_seqeval_s_letters

USUAL = dict.fromkeys(("text", "pair", "label"))
CONLL_U = """# newdoc id = x
# text = Al's cat
1-2\tAl's\t_\t_\t_\t_
1\tAl\tAl\tPROPN\tNNP\tSpaceAfter=No
2\t's\t's\tPART\tPOS\t_
2.1\tis\tbe\tAUX\tVBZ\t_
3\tcat\tcat\tNOUN\tNN\t_
"""


def read(folder, name, content, **columns):
    (folder / name).write_bytes(content.encode())
    return read_labelled(folder / name, Columns(USUAL | columns))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.conll", "in O\nNew York B-LOC\n\n# O\n"),
        ("a.bio", "in\tO\nNew York\tB-LOC\n\n#\tO\n"),
        ("a.conll", "# newdoc\n1\tin\tO\n2\tNew York\tB-LOC\n\n# id = 2\n1\t#\tO\n"),
        ("a.iob2", "1\tin\tO\t-\n2\tNew York\tB-LOC\t-\n\n#\thttp://a\t[2009]\n1\t#\tO\t-\n"),
        ("a.conll", "word\tpos\ttag\nin\tIN\tO\nNew York\tNNP\tB-LOC\n\n#begin x\n#\t#\tO\n"),
        (
            "a.jsonl",
            '{"tokens": ["in", "New York"], "pos_tags": [1, 2], "ner_tags": ["O", "B-LOC"]}'
            '\n{"tokens": ["#"], "pos_tags": [3], "ner_tags": ["O"], "id": 10}',
        ),
    ],
)
def test_tagged_sentences_read_the_same_in_every_layout(tmp_path, name, content):
    data = read(tmp_path, name, content)
    assert (data.words, data.tags) == ([["in", "New York"], ["#"]], [["O", "B-LOC"], ["O"]])


def test_conll_with_spaces_extra_columns_and_markers(tmp_path):
    data = read(
        tmp_path, "a.CONLL", "-DOCSTART- -X- O\n\n# id = 1\nParis NNP  B-LOC\r\n#\tO\n\n\n猫\tO"
    )
    assert (data.words, data.tags) == ([["Paris", "#"], ["猫"]], [["B-LOC", "O"], ["O"]])


@pytest.mark.parametrize("content", [CONLL_U, "1 Al B-PER O\n2 x O B-LOC", "Al B-PER NNP\nx O NN"])
def test_a_tag_column_that_is_unclear_is_asked_for(tmp_path, content):
    with pytest.raises(fe.InputError, match=r"could be the tag.*`label_column"):
        read(tmp_path, "a.conllu", content)


def test_a_column_of_conll_u_is_named_by_its_number(tmp_path):
    data = read(tmp_path, "a.conllu", CONLL_U, label="4")
    assert (data.words, data.tags) == ([["Al", "'s", "cat"]], [["PROPN", "PART", "NOUN"]])
    again = read_labelled(data.source, Columns.for_model(data.columns, **USUAL))
    assert again.tags == data.tags


def test_tags_may_come_before_their_words(tmp_path):
    data = read(tmp_path, "a.conll", "B-LOC Paris\nO is\n", text="2")
    assert (data.words, data.tags) == ([["Paris", "is"]], [["B-LOC", "O"]])


def test_numbered_tags_get_the_names_that_a_parquet_file_keeps(tmp_path):
    features = {"ner_tags": {"feature": {"names": ["O", "B-LOC"]}}}
    table = pyarrow.table(
        {"tokens": [["in", "Rome"]], "ner_tags": [[0, 1]]},
        metadata={"huggingface": json.dumps({"info": {"features": features}})},
    )
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert read_labelled(tmp_path / "a.parquet", Columns(USUAL)).tags == [["O", "B-LOC"]]


def test_one_tag_typed_two_ways_is_refused(tmp_path):
    with pytest.raises(fe.InputError, match="'B-per'"):
        read(tmp_path, "a.conll", "Al B-PER\nBo B-per").classes()


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("在 O|２ O|月 O|N B-X|B I-X|A I-X|， O", "在２月NBA，"),
        ("我 O|在 O|New B-X|York I-X|工作 O|。 O", "我在New York工作。"),
        ("I O|love O|北京 B-X|a O|lot O|. O", "I love 北京 a lot ."),
        ("a O|b O", "a b"),
        ("买 O|A O|  O|B O", "买A B"),
    ],
)
def test_a_sentence_is_written_as_its_script_is(tmp_path, content, expected):
    data = read(tmp_path, "a.conll", content.replace("|", "\n"))
    ((text, spans),) = data.sentences
    assert text == expected
    assert [text[start:end] for start, end in spans] == data.words[0]


@pytest.mark.parametrize(
    "tags",
    [
        "B-X M-X M-X E-X",
        "B I I I",
        "B_X I_X I_X I_X",
        "X-B X-I X-I X-L",
        "b-x i-x i-x e-x",
        "X X X X",
    ],
)
def test_a_wrong_span_scores_nothing_in_any_scheme(tags):
    gold, scheme = tags.split(), Scheme(tags.split())
    assert [entity[1:] for entity in scheme.entities(gold)] == [(0, 3)]
    assert entity_f1([scheme.entities([*gold[:3], "O"])], [scheme.entities(gold)]) == 0


@given(st.sampled_from(list(SCHEMES.values())), st.data())
def test_any_tags_score_as_in_seqeval(letters, data):
    names = ["O", *(f"{letter}-{label}" for letter in letters for label in ("A", "B-C"))]
    pair = st.tuples(st.sampled_from(names), st.sampled_from(names))
    sentences = data.draw(st.lists(st.lists(pair, min_size=1, max_size=9), min_size=1, max_size=4))
    sides = [[[tags[side] for tags in sentence] for sentence in sentences] for side in (0, 1)]
    ours = entity_f1(*(map(Scheme(names).entities, side) for side in sides))
    assert ours == pytest.approx(
        metrics.f1_score(*map(in_seqeval_s_letters, sides), zero_division=0)
    )


@given(st.sampled_from(list(SCHEMES.values())), st.data())
def test_dividing_words_further_keeps_the_entities(letters, data):
    names = ["O", *(f"{letter}-{label}" for letter in letters for label in "AB")]
    tags = data.draw(st.lists(st.sampled_from(names), min_size=1, max_size=8))
    words = [(3 * index, 3 * index + 3) for index in range(len(tags))]
    characters = [(index, index + 1) for index in range(3 * len(tags))]
    divided = Scheme(names).retag(tags, words, characters)
    expected = [(label, 3 * a, 3 * b + 2) for label, a, b in Scheme(names).entities(tags)]
    assert Scheme(divided + names).entities(divided) == expected
