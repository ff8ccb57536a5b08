import chex
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import flax_embed as fe
from flax_embed.data.examples import Example, drop_tokens, pack_examples, windows
from flax_embed.data.masking import mask
from flax_embed.data.randomness import permute
from support import batch_of, tiny_tokenizer, tokenized

TOKENIZER = tiny_tokenizer()
PAD, UNK, CLS, SEP, MASK = range(5)
lengths = st.lists(st.integers(1, 40), min_size=1, max_size=12)


def numbered(sizes):
    """Documents in which every token is different."""
    return np.split(np.arange(sum(sizes)) + 5, np.cumsum(sizes)[:-1])


def mask_tokens(rows, rate):
    words = np.broadcast_to(np.arange(rows.ids.shape[1]), rows.ids.shape)
    return mask(rows, words, np.arange(len(rows.ids)), TOKENIZER, rate=rate)


def test_two_documents_in_a_sequence():
    rows, _ = fe.PackedText(tokenized([[7, 8, 9], [5, 6]]), TOKENIZER, 11).rows(np.array([0]))
    assert rows.ids.tolist() == [[CLS, 7, 8, 9, SEP, CLS, 5, 6, SEP, PAD, PAD]]
    assert rows.positions.tolist() == [[0, 1, 2, 3, 4, 0, 1, 2, 3, 0, 0]]
    assert rows.documents.tolist() == [[1, 1, 1, 1, 1, 2, 2, 2, 2, 0, 0]]


@given(lengths, st.integers(3, 20), st.integers(0, 30))
def test_every_token_is_packed_once_in_a_well_formed_part_of_its_document(sizes, length, shift):
    documents = numbered(sizes)
    packed = fe.PackedText(tokenized(documents), TOKENIZER, length)
    rows, _ = packed.rows(np.arange(len(packed)), shift)
    assert sorted(rows.ids[rows.ids > MASK]) == np.concatenate(documents).tolist()
    assert ((rows.ids == PAD) == (rows.documents == 0)).all()
    for ids, positions, _, numbers in zip(*rows, strict=True):
        for number in range(1, numbers.max() + 1):
            first, *inner, last = ids[numbers == number]
            assert (first, last) == (CLS, SEP)
            assert inner == list(range(inner[0], inner[-1] + 1))
            assert any(inner[0] in d and inner[-1] in d for d in documents)
            assert positions[numbers == number].tolist() == list(range(len(inner) + 2))


@given(st.integers(1, 300), st.integers(0, 99))
def test_permute_is_a_permutation(size, seed):
    assert sorted(permute(np.arange(size), size, seed)) == list(range(size))


def test_an_epoch_shows_every_token_and_the_next_has_other_masks():
    packed = fe.PackedText(tokenized(numbered([300, 7, 90])), TOKENIZER, 22)
    epochs = [fe.training_batch(packed, step, batch_size=len(packed), rate=0.3) for step in (0, 1)]
    for batch in epochs:
        ids = batch.rows.ids.copy()
        np.put_along_axis(ids, batch.targets, batch.labels, axis=1)
        assert sorted(ids[ids > MASK]) == list(range(5, 402))
    first, second = (set(batch.labels[batch.weights > 0]) for batch in epochs)
    assert len(first & second) < 0.5 * len(first)


def test_the_stream_of_sequences_does_not_depend_on_the_batch_size():
    packed = fe.PackedText(tokenized(numbered([99])), TOKENIZER, 12)
    whole, half = (
        fe.training_batch(packed, step, batch_size=n, rate=0.3) for step, n in ((1, 8), (3, 4))
    )
    chex.assert_trees_all_equal(
        (whole.rows.ids[4:], whole.labels[4:]), (half.rows.ids, half.labels)
    )


def test_special_tokens_are_never_masked():
    batch = mask_tokens(batch_of([[[CLS, 7, SEP], [CLS, 8, UNK, SEP]], []], 8).rows, 1)
    assert sorted(batch.labels[batch.weights > 0]) == [7, 8]


def test_shares_of_mask_random_and_unchanged():
    rows = batch_of([[[CLS, *[9] * 126, SEP]]] * 5300, 128).rows
    batch = mask_tokens(rows, 0.15)
    shown = np.take_along_axis(batch.rows.ids, batch.targets, axis=1)[batch.weights > 0]
    assert len(shown) == pytest.approx(0.15 * 126 * 5300, rel=0.002)
    assert [(shown == MASK).mean(), (shown == 9).mean()] == pytest.approx([0.8, 0.1], abs=0.01)
    assert set(shown) == {MASK, *range(5, TOKENIZER.size)}
    assert (batch.rows.ids != rows.ids).sum() == (shown != 9).sum()


@pytest.mark.parametrize(
    "name",
    ["FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base", "google-bert/bert-base-uncased"],
)
def test_whole_words_are_masked_together(name, tmp_path):
    (tmp_path / "a.txt").write_text("an unaffable cat")
    tokenizer = fe.Tokenizer.load(name)
    text = fe.tokenize(fe.Corpus(tmp_path), tokenizer, words=True)
    an, *subwords, cat = text.ids.tolist()
    batch = fe.training_batch(fe.PackedText(text, tokenizer, 64), 0, batch_size=100, rate=0.7)
    whole = (batch.rows.documents.max(1) == 1).nonzero()[0]
    hidden = [set(batch.labels[row, batch.weights[row] > 0]) for row in whole]
    assert {len(row & set(subwords)) for row in hidden} == {0, len(subwords)}
    assert len(subwords) > 1
    assert any((an in row) != (cat in row) for row in hidden)


def test_evaluation_masks_the_same_tokens_at_any_length():
    text = tokenized([np.random.default_rng(0).integers(5, 60, size) for size in (9000, 3, 11000)])
    short, long = (list(fe.evaluation_examples(text, TOKENIZER, length)) for length in (16, 512))
    labels = np.concatenate([example.labels for example in short])
    np.testing.assert_array_equal(labels, np.concatenate([example.labels for example in long]))
    assert len(labels) / 20003 == pytest.approx(0.15, abs=0.01)
    assert all((example.ids[example.targets] == MASK).all() for example in short)


@given(st.integers(0, 300), st.integers(3, 40))
def test_windows_predict_each_token_once(tokens, length):
    covering = windows(tokens, length)
    assert [t for w in covering for t in range(w.first, w.last)] == list(range(tokens))
    assert all(w.start <= w.first <= w.last <= w.end <= w.start + length - 2 for w in covering)


@given(st.lists(st.tuples(st.integers(1, 16), st.integers(1, 4)), max_size=30))
def test_sequences_hold_every_example_within_both_limits(shapes):
    examples = [
        Example(np.zeros(tokens), None, np.zeros(targets), None) for tokens, targets in shapes
    ]
    rows = pack_examples(examples, 16, 4)
    assert sorted(i for row in rows for i in row) == list(range(len(shapes)))
    assert all((np.sum([shapes[i] for i in row], 0) <= (16, 4)).all() for row in rows)


@given(
    st.one_of(
        lengths.filter(lambda sizes: sum(sizes) > 1),
        st.lists(st.integers(1, 900), min_size=1, max_size=20).map(lambda s: [*s, 9]),
    )
)
def test_holding_out_loses_and_shares_no_token(sizes):
    parts = tokenized(numbered(sizes), 20_000).hold_out()
    rest, held = (
        [i for a, b in zip(p.starts, p.ends, strict=True) for i in p.ids[a:b]] for p in parts
    )
    assert sorted(rest + held) == list(range(5, 5 + sum(sizes)))
    assert 0 < len(held) <= max(0.05 * sum(sizes) + 1, 1)
    assert np.flatnonzero(parts[0].counts).tolist() == rest


def test_many_documents_are_held_out_whole():
    text = tokenized(numbered([20] * 200), 5000)
    held = text.hold_out()[1]
    assert (held.ends - held.starts).tolist() == [20] * 10
    assert set(held.starts) <= set(text.starts)


def test_the_cache_is_keyed_by_content_and_tokenizer(tmp_path, monkeypatch):
    def ids(name, text, tokenizer=TOKENIZER):
        (tmp_path / name).write_text(text)
        return fe.tokenize(fe.Corpus(tmp_path / name), tokenizer).ids.tolist()

    assert ids("a.txt", "cat dog") == [57, 58]
    assert ids("a.txt", "dog cat") == [58, 57]
    assert ids("a.txt", "dog cat", fe.Tokenizer.load("google-bert/bert-base-uncased")) == [
        3899,
        4937,
    ]
    monkeypatch.delattr(fe.Tokenizer, "encode")
    assert ids("renamed.txt", "cat dog") == [57, 58]


def test_a_batch_needs_no_history_and_splits_into_shares(tokenizer):
    """Resuming at any step gives the order that remained, and each process its own sequences."""

    def batch(step, share=slice(None)):
        packed = fe.PackedText(tokenized([np.arange(58) % 50 + 5]), tokenizer, 8)  # Ten sequences.
        return fe.training_batch(packed, step, share, batch_size=4, rate=0.3).rows.ids

    in_order = [batch(step) for step in range(6)]
    for step in (5, 2, 3, 0):
        np.testing.assert_array_equal(batch(step), in_order[step])
        np.testing.assert_array_equal(batch(step, slice(2, 4)), in_order[step][2:])


@given(lengths, st.integers(0, 99))
def test_dropped_tokens_leave_the_others_and_the_targets_as_they_were(sizes, seed):
    batch = batch_of([numbered(sizes)], sum(sizes) + 3)
    batch = batch._replace(targets=batch.targets[:, ::3])
    dropped = np.random.default_rng(seed).random(batch.rows.ids.shape) < 0.5
    fewer = drop_tokens(batch, dropped, pad_id=PAD)
    kept = [i for i in range(sum(sizes)) if not dropped[0, i] or i in batch.targets]
    for before, after in zip(batch.rows, fewer.rows, strict=True):
        assert after[0].tolist() == [*before[0, kept], *[0] * (after.size - len(kept))]
    assert fewer.rows.ids[0, fewer.targets].tolist() == batch.rows.ids[0, batch.targets].tolist()
