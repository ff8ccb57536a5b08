import jax
import numpy as np
import pytest

import flax_embed as fe
from flax_embed._base.compute import Compute
from flax_embed.data.splits import held_out_characters
from flax_embed.encoder import surgery
from flax_embed.inference.comparing import fair_losses
from flax_embed.runner.optimizer import new_tokens_first
from flax_embed.runner.recipe import Optimization
from reference import PAIR, assert_matches_transformers
from support import BERT_TINY, QUICK, files_in, small_encoder, story


@pytest.mark.parametrize(("rows", "tied"), [(60, True), (60, False), (66, True)])
def test_add_tokens_grows_everything_and_changes_nothing_old(tokenizer, tmp_path, rows, tied):
    model = fe.Model(
        small_encoder("bert", vocab_size=rows, tied_head=tied, max_length=64), tokenizer
    )
    before, logits = surgery.vocabulary_weights(model.encoder), model.logits("a cat")
    assert model.add_tokens({"ab": [], "cat": [], "pet": ["cat", "dog"]}, start="mean") == [60, 61]
    assert model.config.vocab_size == max(rows, 62)
    a, b = tokenizer.encode(["ab"])[0]
    for path, grown in surgery.vocabulary_weights(model.encoder).items():
        old = np.asarray(before[path])
        np.testing.assert_allclose(
            grown, [*old[:60], (old[a] + old[b]) / 2, (old[57] + old[58]) / 2, *old[62:]], atol=1e-7
        )
    np.testing.assert_allclose(model.logits("a cat")[:, :60], logits[:, :60], atol=1e-5)
    model.save(tmp_path)
    assert_matches_transformers(model, tmp_path, ["a pet ab", PAIR])


def test_the_shift_is_the_same_for_each_word_and_lowers_nothing_else():
    tables = []
    for start in ("mean", "shift"):
        model = fe.load(BERT_TINY)
        model.add_tokens(["myocardial", "stenosis"], start=start)
        tables.append(np.asarray(model.encoder.embed.embedding[...]))
    *old, first, second = tables[1] - tables[0]
    assert not np.any(old)
    assert np.abs(first).max() > 0.01
    np.testing.assert_allclose(first, second, atol=1e-6)


def test_adapting_has_new_words_guessed_as_often_as_the_corpus_holds_them(tokenizer, tmp_path):
    encoder = small_encoder(noise=0)
    encoder.embed.embedding[...] *= 0  # So that the bias alone decides, whatever the context.
    fe.Model(encoder, tokenizer).save(tmp_path / "model")
    (text := tmp_path / "a.txt").write_text("cat zebra zebra dog okapi\n" * 100)
    fe.adapt(tmp_path / "model", text, tmp_path / "out", valid=text, steps=0)
    (guesses,) = fe.load(tmp_path / "out").fill("cat [MASK]", top=2)
    # 500 tokens, and one more for each of the 62 in the vocabulary.
    assert {guess["token"]: guess["probability"] for guess in guesses} == pytest.approx(
        {"zebra": 201 / 562, "okapi": 101 / 562}, rel=0.01
    )


def test_fair_loss_of_a_model_that_guesses_evenly_counts_its_pieces(tokenizer):
    def even(model):
        zeros = {
            path: 0 * weight for path, weight in surgery.vocabulary_weights(model.encoder).items()
        }
        return fe.Model(surgery.rebuilt(model.encoder, zeros), model.tokenizer)

    old, new = (fe.Model(small_encoder(), tokenizer) for _ in range(2))
    new.add_tokens(["abcd"])
    losses = fair_losses([even(old), even(new)], ["abcd 猫 abcd " * 40, ""], 32).sum(1)
    np.testing.assert_allclose(losses, [np.log(60), np.log(61) / 4], rtol=1e-5)


@pytest.mark.parametrize("lines", [2, 50, 3000])
def test_a_corpus_splits_without_loss_or_overlap(tmp_path, lines):
    (tmp_path / "a.txt").write_text("\n".join(f"line {n:04}" for n in range(lines)))
    whole = fe.Corpus(tmp_path)
    parts = whole.split_at(held_out_characters(whole))
    rest, held = ([text for text, _ in part.passages()] for part in parts)
    assert sorted(rest + held) == [f"line {n:04}" for n in range(lines)]
    assert len(held) == pytest.approx(lines / 20, abs=1, rel=0.1)


@pytest.mark.devices
def test_adapting_saves_tokens_lowers_the_loss_and_opens_in_transformers(
    pruned_bert, corpus, tmp_path
):
    settings = QUICK | {"steps": 30, "learning_rate": 1e-3, "log_every": 15, "eval_every": 15}
    result = fe.adapt(pruned_bert, corpus, tmp_path, **settings)
    assert {entry["token"] for entry in result["neighbours"]} == {
        "purrs",
        "barks",
        "hoots",
        "moos",
        "hums",
        "clucks",
    }
    assert result["after"]["tokens_per_word"] == 8 / 7 < result["before"]["tokens_per_word"]
    assert result["after"]["fair_loss"] < result["before"]["fair_loss"] - result["margin"]
    assert_matches_transformers(fe.load(tmp_path), tmp_path, story(2), relative=True)
    assert fe.adapt(pruned_bert, corpus, tmp_path, **settings)["after"] == result["after"]
    before = files_in(tmp_path)
    with pytest.raises(fe.InputError, match="holds a trained run"):
        fe.adapt(pruned_bert, corpus, tmp_path, steps=0)
    assert files_in(tmp_path) == before


def test_new_rows_train_alone_first_and_longer_positions_get_a_warning(run, tmp_path, caplog):
    tokenizer = fe.Tokenizer.load(run)
    encoder = small_encoder(vocab_size=tokenizer.size, num_layers=1)
    fe.Model(encoder, tokenizer).save(base := tmp_path / "base")
    (tmp_path / "a.txt").write_text("the cat in the barnyard\n" * 60)
    settings = QUICK | {"new_rows_steps": 6, "max_length": 48}
    for name, steps in (("extended", 0), ("staged", 6)):
        result = fe.adapt(base, tmp_path / "a.txt", tmp_path / name, **settings | {"steps": steps})
        assert result["new_tokens"] == 1
    before, after = (
        surgery.weights(fe.load(tmp_path / name).encoder) for name in ("extended", "staged")
    )
    moved = {
        path: np.unique(np.nonzero(before[path] != after[path])[0]).tolist() for path in before
    }
    new = [tokenizer.size]
    assert {path: rows for path, rows in moved.items() if rows} == {
        "embed/embedding": new,
        "head/bias": new,
    }
    assert fe.load(tmp_path / "staged").max_length == 48
    assert "fill only 0 sequences of 40 tokens" in caplog.text

    caplog.clear()
    (tmp_path / "a.txt").write_text(("the cat in the barnyard " * 300 + "\n") * 4)
    fe.adapt(base, tmp_path / "a.txt", tmp_path / "few but long", **settings | {"steps": 1})
    assert "too few" not in caplog.text


@pytest.mark.parametrize(("factor", "rate"), [(0.0, 1.0), (0.1, 1.0), (0.1, 0.0)])
def test_the_embedding_warmup_slows_old_tokens_and_never_new_ones(factor, rate):
    spec = Optimization(
        optimizer="adamw",
        learning_rate=1.0,
        weight_decay=0.0,
        embedding_rate=rate,
        embedding_warmup=1,
        embedding_warmup_factor=factor,
        muon_head=False,
        head_rate=1.0,
    )
    optimizer = new_tokens_first(spec, Compute("float32", "cpu"), {"embed/embedding": 1}, steps=1)
    ones = {"embed": {"embedding": np.ones((2, 1), np.float32)}}
    state, update = optimizer.init(ones), jax.jit(optimizer.update)
    for old_rate in (0, factor * rate, rate):
        updates, state = update(ones, state, ones)
        # Under a constant gradient, Adam's step is the learning rate.
        np.testing.assert_allclose(updates["embed"]["embedding"], [[-old_rate], [-3]], rtol=1e-4)


@pytest.mark.usefixtures("shrunk")
def test_tokenizer_job_reports_its_fit_and_serves_train(corpus, tmp_path):
    (tmp_path / "terms.txt").write_text("in the")
    result = fe.learn_tokenizer(corpus, tmp_path / "tok", kind="bpe", terms=tmp_path / "terms.txt")
    assert (
        result["tokens_per_word"],
        result["unknown_rate"],
        result["document_lengths"]["max"],
    ) == (1, 0, 9)
    with pytest.raises(fe.InputError, match="another tokenizer"):
        fe.learn_tokenizer(corpus, tmp_path / "tok")
    (tmp_path / "terms.txt").write_text("barnyard")
    trained = fe.train(
        corpus, tmp_path / "run", tokenizer=tmp_path / "tok", terms=tmp_path / "terms.txt", **QUICK
    )
    assert trained.vocab_size == result["vocab_size"] + 2
    assert_matches_transformers(fe.load(tmp_path / "run"), tmp_path / "run", ["The barnyard", PAIR])
