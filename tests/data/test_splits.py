import numpy as np
import pytest

import flax_embed as fe
from flax_embed.data import splits


def split(folder, text, **options):
    (folder / "a.txt").write_text(text)
    corpus = fe.Corpus(folder / "a.txt", **options)
    return [list(part.passages()) for part in corpus.split_at(splits.held_out_characters(corpus))]


@pytest.mark.parametrize("documents", ["line", "file"])
@pytest.mark.parametrize("count", [2, 50, 3000])
def test_a_twentieth_of_a_corpus_is_held_out_without_loss_or_overlap(tmp_path, count, documents):
    lines = [f"line {n:04}" for n in range(count)]
    parts = split(tmp_path, "\n".join(lines), documents=documents)
    rest, held = ([text.strip() for text, _ in part] for part in parts)
    assert sorted(rest + held) == lines
    assert 0 < len(held) < count
    assert len(held) == pytest.approx(count / 20, abs=1, rel=0.1)


def test_short_documents_are_held_out_whole(tmp_path):
    _, held = split(tmp_path, "One,\ntwo.\n\n" * 2000)
    assert held == [("One,", True), ("\ntwo.", False)] * 100


@pytest.mark.parametrize("text", ["a\n" + "b" * 8000, "a" * 8000 + "\nb", "word " * 5000])
def test_long_passages_leave_text_on_both_sides(tmp_path, text):
    assert all(split(tmp_path, text))


def test_one_passage_is_too_little(tmp_path):
    with pytest.raises(fe.InputError, match="one passage"):
        split(tmp_path, "All there is.")


def test_a_large_corpus_offers_few_candidates_from_all_over(tmp_path, monkeypatch):
    fill, offered = splits._fill, []
    monkeypatch.setattr(splits, "_fill", lambda s, b: offered.append(len(s)) or fill(s, b))
    monkeypatch.setattr(splits, "_MAX_CHARACTERS", 200)
    _, held = split(tmp_path, "\n".join(f"{n:05}" for n in range(20_000)))
    numbers = [int(text) for text, _ in held]
    assert (offered, len(numbers)) == ([20 * 200 // 5], 200 // 5)
    assert np.ptp(numbers) > 15_000


def test_a_random_tenth_is_the_one_that_stored_runs_took():
    assert splits.random_tenth(25).tolist() == [10, 18, 21]
    assert len(splits.random_tenth(60_000)) == 5000


@pytest.mark.parametrize(
    ("sizes", "count"), [([2], 1), ([1, 2], 1), ([1] * 30 + [3], 1), ([2] * 3000, 600)]
)
def test_no_class_loses_its_last_example(sizes, count):
    labels = np.repeat([f"class {n}" for n in range(len(sizes))], sizes).astype(object)
    held = splits.stratified_tenth(labels, classes=True)
    assert len(held) == count
    assert set(np.delete(labels, held)) == set(labels)


def test_something_is_held_out_even_if_every_class_has_one_example():
    assert len(splits.stratified_tenth(np.arange(2), classes=True)) == 1


@pytest.mark.parametrize("size", [2, 11, 100])
def test_numbers_are_held_out_one_from_each_quantile(size):
    labels = np.random.default_rng(0).permutation(size)
    held = labels[splits.stratified_tenth(labels / 7, classes=False)]
    count = -(-size // 10)
    assert sorted(held * count // size) == list(range(count))
