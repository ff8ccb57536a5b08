"""What `train` and `adapt` take as documents and hold out, when they begin and when they resume."""

import shutil
import sys
import tomllib
from functools import partial

import numpy as np
import pytest

import flax_embed as fe
from flax_embed.data import splits
from flax_embed.data.tokenized import TokenizedText
from flax_embed.diagnostics.comparison import tokenizer_fit
from flax_embed.jobs import adapt, train
from support import QUICK, ROOT, files_in, small_encoder, story

LINES = story(400)
STRAY_BLANKS = "\n".join([*LINES[:7], "", *LINES[7:300], "", *LINES[300:]])


class Stopped(Exception):
    """A run has recorded itself, and would now take its first step."""


@pytest.fixture
def begin(monkeypatch, tmp_path):
    """Returns a function that calls a job, and returns its training and held-out documents."""

    def execute(setup, folder, _):
        folder.record(setup.plan.lasting(6).settings(), decay_start=0)
        raise Stopped(setup.task.packed.text, setup.task.held_out)

    def begin(job, *arguments, **options):
        with pytest.raises(Stopped) as stopped:
            job(*arguments, **options)
        return [
            [text.ids[a:b].tolist() for a, b in zip(text.starts, text.ends, strict=True)]
            for text in stopped.value.args
        ]

    monkeypatch.setattr(train, "execute", execute)
    monkeypatch.setattr(adapt, "execute", execute)
    monkeypatch.chdir(tmp_path)
    return begin


@pytest.fixture(scope="module")
def base(tmp_path_factory, tokenizer):
    fe.Model(small_encoder(), tokenizer).save(folder := tmp_path_factory.mktemp("base"))
    return folder


@pytest.fixture(params=["train", "adapt"])
def job(request, base):
    if request.param == "train":
        return partial(fe.train, from_model=base, **QUICK)
    return partial(fe.adapt, base, new_tokens=0, **QUICK)


def size(documents):
    return sum(map(len, documents))


@pytest.mark.parametrize("documents", ["auto", "line"])
def test_stray_blank_lines_harm_neither_packing_nor_holding_out(
    job, begin, tmp_path, tokenizer, documents
):
    (tmp_path / "a.txt").write_text(STRAY_BLANKS)
    rest, held = begin(job, "a.txt", "out", documents=documents)
    everything = np.concatenate(tokenizer.encode(LINES))
    assert sorted(np.concatenate(rest + held)) == sorted(everything)
    assert size(held) / len(everything) == pytest.approx(0.05, abs=0.01)
    assert len(held) >= 3  # From several places.


def test_reports_of_lengths_take_lines_unless_told_otherwise(tmp_path, tokenizer):
    (path := tmp_path / "a.txt").write_text("cat dog\n" * 50 + "\n" + "cat dog\n" * 50)
    model = fe.Model(small_encoder(task="none"), tokenizer)
    for documents, unit, longest in [("auto", "line", 4), ("block", "block", 102)]:
        report = tokenizer_fit(tokenizer, fe.Corpus(path, documents=documents))
        assert (report["documents"], report["document_lengths"]["max"]) == (unit, longest)
        findings = fe.doctor(model, corpus=path, documents=documents)["findings"]
        (lengths,) = [finding for finding in findings if finding["check"] == "lengths"]
        assert f"({unit}): p50 {longest}," in lengths["message"]
        assert ("--documents block" in lengths["fix"]) == (documents == "auto")

    _, held_out = fe.Corpus(path).split_at(splits.held_out_characters(fe.Corpus(path)))
    report = tokenizer_fit(tokenizer, held_out)
    assert report["document_lengths"]["max"] == 4
    assert report["tokens"] == fe.tokenize(held_out, tokenizer).num_tokens


def test_a_resumed_run_keeps_its_documents_and_split_when_the_rules_change(
    job, begin, tmp_path, monkeypatch
):
    (tmp_path / "a.txt").write_text(STRAY_BLANKS)
    first = begin(job, "a.txt", "out")
    monkeypatch.setattr(fe.Corpus, "_unit", lambda *_: "line")
    monkeypatch.setattr(splits, "held_out_characters", lambda _: [0, 100])
    monkeypatch.setattr(TokenizedText, "held_out_bounds", lambda _: np.array([0, 9]))
    assert begin(job, "a.txt", "new") != first
    monkeypatch.setenv("FLAX_EMBED_CACHE", str(tmp_path / "empty"))
    assert begin(job, "a.txt", "out") == first

    # A reader that gives other text would move every recorded offset.
    monkeypatch.setenv("FLAX_EMBED_CACHE", str(tmp_path / "empty too"))
    monkeypatch.setattr(sys.modules[fe.Corpus.__module__], "read_lines", lambda *_: LINES[1:])
    before = files_in(tmp_path / "out")
    with pytest.raises(fe.InputError, match="the same files now read as"):
        job("a.txt", "out")
    assert files_in(tmp_path / "out") == before


def test_held_out_files_inside_the_corpus_s_folder_are_not_trained_on(job, begin, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/train.txt").write_text("cat cat\ncat")
    (tmp_path / "data/valid.txt").write_text("dog")
    assert begin(job, "data", "out", valid="data/valid.txt") == [[[57, 57], [57]], [[58]]]
    with pytest.raises(fe.InputError, match="the corpus differs"):
        job("data", "out")


def test_a_corpus_that_is_largely_unknown_to_the_tokenizer_is_refused(tokenizer, tmp_path):
    (tmp_path / "a.txt").write_text("cat 猫狗鸟\n" * 50, encoding="utf-8")
    tokenizer.save(tmp_path / "tokenizer")
    with pytest.raises(fe.InputError, match=r"75% .* unknown .*`adapt`"):
        fe.train(tmp_path / "a.txt", tmp_path / "out", tokenizer=tmp_path / "tokenizer")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("command", ["train", "adapt"])
def test_a_run_of_format_2_goes_on_without_the_files_that_it_left_out(begin, tmp_path, command):
    shutil.unpack_archive(ROOT / "tests/fixtures/runs-7775646.tar.xz", tmp_path, filter="data")
    for folder in ("corpus", "elsewhere"):
        (tmp_path / folder).mkdir()
    shutil.copy("story.txt", "corpus")
    (tmp_path / "elsewhere/more.txt").write_text("The owl hoots.")
    (tmp_path / "corpus/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "corpus/more.csv").write_text("text\nThe bee hums.")
    assert len(fe.Corpus("corpus").files) == 3

    job = fe.train if command == "train" else partial(fe.adapt, "base", new_tokens=8)
    migrated = begin(job, "corpus", command, steps=6)
    record = tomllib.loads((tmp_path / command / "run.toml").read_text())
    assert (record["format"], record["data"]["documents"]) == (3, "1 line")
    assert begin(job, "corpus", command, steps=6) == migrated
    assert begin(job, "story.txt", command, steps=6) == migrated
