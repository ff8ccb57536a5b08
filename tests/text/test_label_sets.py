"""Several labels for a text, however they are written."""

import csv
import io
import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import flax_embed as fe
from flax_embed.text.columns import Columns
from flax_embed.text.labelled_reading import read_labelled

USUAL = {"text": None, "pair": None, "label": None}
NAMES = ["card", "late fee", "贷款"]
CERTAIN = [("card", "late fee"), ("late fee",), ("card", "贷款"), ("贷款",), ()]


def read(folder, content, name="a.csv", *, label=None, **options):
    (folder / name).write_text(content, encoding="utf-8")
    return read_labelled(folder / name, Columns(USUAL | {"label": label}), **options)


def as_csv(*rows, **options):
    file = io.StringIO()
    csv.writer(file, **options).writerows(rows)
    return file.getvalue()


def in_cells(cells):
    return as_csv(["text", "labels"], *(["a b", cell] for cell in cells))


def in_columns(sets, yes="1", no="0"):
    marks = ([i, "a b", *(yes if n in own else no for n in NAMES)] for i, own in enumerate(sets))
    return as_csv(["id", "text", *NAMES], *marks, delimiter=";")


@given(st.lists(st.sets(st.sampled_from(NAMES)).map(sorted).map(tuple), max_size=6))
def test_every_spelling_gives_the_same_sets(tmp_path_factory, more):
    folder, sets = tmp_path_factory.mktemp("sets"), CERTAIN + more
    spellings = [separator.join for separator in ("|", " | ", ", ", ";", "、", "，")]
    spellings += [lambda own: str(list(own)), lambda own: str(np.array(own)), json.dumps]
    found = [read(folder, in_cells(map(spell, sets))) for spell in spellings]
    for marks in (("1", "0"), ("TRUE", "false"), ("1.0", "0.0"), ("x", "")):
        found.append(read(folder, in_columns(sets, *marks)))
    lines = (json.dumps({"text": "a b", "labels": own}) for own in sets)
    found.append(read(folder, "\n".join(lines), "a.jsonl"))
    frame = pd.DataFrame({"text": "a b", "labels": [np.array(own, object) for own in sets]})
    frame.to_parquet(folder / "a.parquet")
    for data in (frame, folder / "a.parquet", [("a b", set(own)) for own in sets]):
        found.append(read_labelled(data, Columns(USUAL)))
    assert [(data.task, data.labels) for data in found] == [("multi_label", sets)] * len(found)


@pytest.mark.parametrize(
    ("cells", "task", "expected"),
    [
        (["0,18", "3", "2,7,9", "7"], None, [("0", "18"), ("3",), ("2", "7", "9"), ("7",)]),
        (["loan", "card|fee"], None, [("loan",), ("card", "fee")]),
        (["a|b", "b, a", "c, d|a"], None, [("a", "b"), ("a", "b"), ("a", "c, d")]),
        (["[0, 1, 1]", "[1, 0, 0]"], "multi_label", [("1", "2"), ("0",)]),
        (["0,18", "3"], "multi_label", [("0", "18"), ("3",)]),
        (["c", "sql", "c sql"], "multi_label", [("c",), ("sql",), ("c", "sql")]),
        (["late fee", ""], "multi_label", [("late fee",), ()]),
        (["loan", "card|fee"], "classification", ["loan", "card|fee"]),
        (["12,5%", "5%", "1 250,5", "5"], None, ["12,5%", "5%", "1 250,5", "5"]),
        (["Toys", "Arts, Crafts"], None, ["Toys", "Arts, Crafts"]),
    ],
)
def test_cells_are_split_as_they_were_meant(tmp_path, cells, task, expected):
    assert read(tmp_path, in_cells(cells), task=task).labels == expected


@pytest.mark.parametrize(
    "cells",
    [
        ["Home|Lamps", "Home|Beds"],
        ["Yes", "Yes, always"],
        ["card", "fee", "card + fee"],
        ["Texas", "Paris, Texas", "Paris, France", "Rome, Italy"],
        ["[0, 10]", "[10, 20]"],
        ["0,18", "3", "2,7,9"],
    ],
)
def test_cells_that_could_be_single_names_ask_for_the_task(tmp_path, cells):
    with pytest.raises(fe.InputError, match=r"line \d.*`task='multi_label'` or"):
        read(tmp_path, in_cells(cells))


def test_a_model_s_own_label_is_never_divided(tmp_path):
    data = read(tmp_path, in_cells(["c, d", "a"]), task="multi_label", known=["a", "c, d"])
    assert data.labels == [("c, d",), ("a",)]


def test_columns_with_one_mark_in_each_record_are_classes(tmp_path):
    data = read(tmp_path, in_columns([[name] for name in NAMES]))
    assert (data.task, data.labels) == ("classification", NAMES)


def test_columns_of_marks_are_not_taken_beside_what_may_be_the_label(tmp_path):
    content = "text,mood,Verified,paid\na,good,1,1\nb,good,0,1\nc,bad,0,0\n"
    with pytest.raises(fe.InputError, match="`label_column`"):
        read(tmp_path, content)
    named = read(tmp_path, content, label="verified, paid")
    assert named.labels == [("Verified", "paid"), ("paid",), ()]
    for_model = read(tmp_path, content, task="multi_label", known=["paid", "verified"])
    assert for_model.labels == [("paid", "verified"), ("paid",), ()]


@pytest.mark.parametrize("cell", ["-1", ""])
def test_a_mark_that_is_neither_0_nor_1_is_named(tmp_path, cell):
    with pytest.raises(fe.InputError, match=f"line 12, has '{cell}' under 'b'"):
        read(tmp_path, "text,a,b\n" + "t,1,1\nt,1,0\n" * 5 + f"t,0,{cell}\n")
