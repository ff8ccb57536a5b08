"""Data in memory reads as the same data in a file does."""

import collections
import gc
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow
import pytest

import flax_embed as fe
from flax_embed.text.columns import Columns
from flax_embed.text.labelled_reading import read_labelled

USUAL = Columns({"text": None, "pair": None, "label": None})
TEXTS = ["The cat purrs.", "猫在叫。", "Two\nlines, and more."]
LABELS = [1, 0, 1]
COLUMNS = {"text": TEXTS, "label": LABELS}
RECORDS = [{"text": text, "label": label} for text, label in zip(TEXTS, LABELS, strict=True)]


class Dataset:
    """The part of `datasets.Dataset` that is read."""

    column_names = ("text", "label")
    features = {"label": SimpleNamespace(names=["dog", "cat"])}  # noqa: RUF012

    def __len__(self):
        return len(TEXTS)

    def __getitem__(self, name):
        return COLUMNS[name]


@pytest.mark.parametrize(
    "data",
    [
        COLUMNS,
        RECORDS,
        iter(RECORDS),
        zip(TEXTS, np.array(LABELS), strict=True),
        [collections.namedtuple("Row", "label text")(**record) for record in RECORDS],
        {name: np.array(cells) for name, cells in COLUMNS.items()},
        pd.DataFrame(COLUMNS, index=[7, 7, 2]).astype({"label": "category"}),
        pyarrow.table(COLUMNS),
    ],
)
def test_labelled_data_in_any_container(data):
    assert read_labelled(data, USUAL).content == [TEXTS, ["1", "0", "1"]]


def test_tuples_may_hold_pairs_or_tagged_words():
    assert read_labelled([("a", "b", "same")], USUAL).content == [[("a", "b")], ["same"]]
    tagged = read_labelled([(["In", "Rome"], ["O", "B-LOC"])], USUAL)
    assert (tagged.task, tagged.tags) == ("tagging", [["O", "B-LOC"]])


def test_a_data_set_s_classes_have_their_names_unless_the_model_knows_only_ids():
    assert read_labelled(Dataset(), USUAL).labels == ["cat", "dog", "cat"]
    assert read_labelled(Dataset(), USUAL, known=["0", "1"]).labels == ["1", "0", "1"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"train": Dataset(), "test": Dataset()}, r"splits.*data\['train'\]"),
        ((TEXTS * 2, LABELS * 2), "item 0, has 6 parts"),
        ([("a", 1), ("a", "b", 1)], "item 1, has 3 parts"),
        ([("a", 1), ("b", None)], "item 1, needs one label"),
        (TEXTS, "no column named label"),
        ([], "no records"),
        (7, "got 7"),
    ],
)
def test_what_is_not_labelled_data_is_refused(data, message):
    with pytest.raises(fe.InputError, match=message):
        read_labelled(data, USUAL)


@pytest.mark.parametrize(
    "data",
    [TEXTS, iter(TEXTS), RECORDS, COLUMNS, pd.DataFrame(COLUMNS), pd.Series(TEXTS), Dataset()],
)
def test_a_corpus_in_memory_has_a_document_for_each_text(data):
    assert list(fe.Corpus(data).passages()) == [(text, True) for text in TEXTS]


@pytest.mark.parametrize(
    "names", [["missing.txt"], ["a", "b"], ["my corpus"], ["语料"], ["a b.txt"] * 2]
)
def test_mistyped_paths_are_not_taken_for_texts(names):
    with pytest.raises(fe.InputError, match="does not exist"):
        fe.Corpus(names)


def test_a_file_among_texts_is_refused(corpus):
    with pytest.raises(fe.InputError, match="both texts and the file"):
        fe.Corpus([*TEXTS, str(corpus)])


def test_the_copy_of_a_corpus_is_private_and_goes_with_it():
    corpus = fe.Corpus(TEXTS)
    (file,) = corpus.files
    assert file.stat().st_mode & 0o077 == 0
    del corpus
    gc.collect()
    assert not file.exists()
