import json
import shutil
import tomllib

import jax
import numpy as np
import pytest
from filelock import FileLock

import flax_embed as fe
from flax_embed.encoder import surgery
from reference import assert_matches_transformers
from support import BERT_TINY, QUICK, SOUNDS, files_in, story

FINISHED = QUICK | {"steps": 60}


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def losses(folder):
    return [
        json.loads(line)["loss"] for line in (folder / "metrics.jsonl").read_text().splitlines()
    ]


@pytest.fixture
def no_compiling(monkeypatch):
    monkeypatch.delattr(fe.Trainer, "step")


def test_a_run_learns_what_only_the_neighbour_tells(run):
    model = fe.load(run)
    assert {
        a: model.fill(f"The {a} [MASK] in the barn today.")[0][0]["token"] for a in SOUNDS
    } == SOUNDS


@pytest.mark.usefixtures("shrunk")
def test_the_reported_losses_are_evaluate_s_and_a_count_by_hand(corpus, tmp_path):
    (tmp_path / "valid.txt").write_text("cat " * 99)
    result = fe.train(corpus, tmp_path / "run", valid=tmp_path / "valid.txt", **QUICK)
    assert result.valid_loss == pytest.approx(
        fe.evaluate(tmp_path / "run", tmp_path / "valid.txt")["loss"]
    )
    cats, tokens = corpus.read_text().count("cat"), 400 * 8
    assert result.unigram_loss == pytest.approx(-np.log((cats + 1) / (tokens + result.vocab_size)))


@pytest.mark.parametrize("arch", ["modern", "bert"])
def test_transformers_opens_a_run(arch, corpus, tmp_path):
    fe.train(corpus, tmp_path, arch=arch, **QUICK | {"max_length": 64})
    model = fe.load(tmp_path)
    assert_matches_transformers(model, tmp_path)
    fe.testing.assert_padding_row_untouched(model.encoder.embed.embedding[...], 0)


@pytest.mark.usefixtures("shrunk")
def test_stopping_and_resuming_changes_nothing(corpus, tmp_path):
    settings = QUICK | {"dropout": 0.1, "steps": 20, "whole_word": True}  # An epoch is 16 steps.
    settings["eval_every"] = 10
    straight = fe.train(corpus, tmp_path / "straight", **settings)

    def crash_at(step):
        def progress(record, _):
            if record["step"] == step:
                raise MemoryError

        return progress

    for step in (4, 17):
        with pytest.raises(MemoryError):
            fe.train(
                corpus,
                tmp_path / "broken",
                save_every=step - 1,
                progress=crash_at(step),
                **settings,
            )
    resumed = fe.train(corpus, tmp_path / "broken", **settings)
    assert (straight.resumed_from, resumed.resumed_from) == (0, 16)
    assert weights(tmp_path / "broken") == weights(tmp_path / "straight")
    assert losses(tmp_path / "broken") == losses(tmp_path / "straight")


@pytest.mark.usefixtures("shrunk")
def test_raising_the_steps_equals_a_longer_run_and_repeating_does_nothing(corpus, tmp_path):
    fe.train(corpus, run := tmp_path / "run", **QUICK | {"steps": 20})
    copy = shutil.copytree(run, tmp_path / "copy")
    assert fe.train(corpus, copy).resumed_from == 20
    assert weights(copy) == weights(run)
    assert fe.train(corpus, copy, steps=32, precision="float32").resumed_from == 12
    fe.train(corpus, tmp_path / "long", config=run / "run.toml", steps=32, warmup_steps=1)
    assert weights(copy) == weights(tmp_path / "long")


@pytest.mark.usefixtures("shrunk")
def test_minutes_become_a_fixed_step_count(corpus, tmp_path):
    settings = QUICK | {"steps": None, "minutes": 0.002}
    steps = fe.train(corpus, tmp_path / "timed", **settings).steps
    assert tomllib.loads((tmp_path / "timed/run.toml").read_text())["settings"]["steps"] == steps
    assert fe.train(corpus, tmp_path / "timed", **settings).resumed_from == steps
    fe.train(corpus, tmp_path / "counted", **QUICK | {"steps": steps})
    assert weights(tmp_path / "timed") == weights(tmp_path / "counted")


@pytest.mark.usefixtures("no_compiling")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"size": "mini"}, "size was 'tiny', now 'mini'"),
        ({"seed": 1}, "seed was 0, now 1"),
        ({"steps": 5}, "cannot be shortened"),
        ({"corpus": __file__}, "the corpus differs"),
    ],
)
def test_another_run_is_refused_untouched(run, corpus, tmp_path, change, message):
    copy = shutil.copytree(run, tmp_path / "copy")
    before = files_in(copy)
    with pytest.raises(fe.InputError, match=message):
        fe.train(**{"corpus": corpus, "out": copy} | FINISHED | change)
    assert files_in(copy) == before


@pytest.mark.usefixtures("no_compiling")
def test_a_swapped_tokenizer_of_the_same_size_is_refused(run, corpus, tmp_path):
    path = shutil.copytree(run, tmp_path / "copy") / "tokenizer.json"
    path.write_text(path.read_text().replace('"cat"', '"rat"'))
    with pytest.raises(fe.InputError, match="the tokenizer differs"):
        fe.train(corpus, path.parent, **FINISHED)


@pytest.mark.usefixtures("no_compiling")
def test_a_foreign_or_busy_folder_is_refused_untouched(corpus, tmp_path):
    (tmp_path / "foreign/checkpoints/50").mkdir(parents=True)
    with pytest.raises(fe.InputError, match="holds other files"):
        fe.train(corpus, tmp_path / "foreign", **QUICK)
    assert [path.name for path in (tmp_path / "foreign").rglob("*")] == ["checkpoints", "50"]
    with FileLock(tmp_path / "busy/.lock"), pytest.raises(fe.InputError, match="Another run"):
        fe.train(corpus, tmp_path / "busy", **QUICK)


@pytest.mark.devices
@pytest.mark.usefixtures("no_compiling")
@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        (None, {}, "does not exist"),
        (b"", {}, "holds no text"),
        ("\u200b".encode(), {}, "no visible text"),
        (b"a", {}, "one token"),
        (b"caf\xe9 au lait", {}, "`encoding`"),
        (b"a b c", {"stepz": 3}, "Did you mean `steps`"),
        (b"a b c", {"size": "huge"}, "size='huge'"),
        (b"a b c", {"minutes": 1}, "not both"),
        (b"a b c", {"steps": True}, "Expected `int`, got `bool`"),
        (b"a b c", {"learning_rate": float("nan")}, "finite"),
        (b"a b c", {"batch_size": 6}, "batch_size=6.*4 devices"),
        (b"a b c", {"batch_size": 10**6}, "more than the 1 sequences"),
        (b"a b c", {"micro_batches": 10**5, "batch_size": None}, "batch_size=400000"),
        (b"a b c", {"batch_size": 2**16, "max_length": 2**17}, "GB on each host"),
        (b"a b c", {"max_length": 2**17}, "cannot fill half"),
        (b"a b c", {"size": "large", "mlp_features": 10**6}, "parameters needs at least"),
        (b"a b c", {"mlp_features": 10**9}, "<= 1048576"),
        (b"a b c", {"negatives": 10**10}, "<= 2097152"),
        (b"a b c", {"embedding_warmup": 10**10}, "<= 20000000"),
        (b"a b c", {"num_heads": 3}, "3 heads"),
        (b"a b c", {"combine": "concat"}, "no vector to concatenate"),
        (b"a b c", {"freeze": "nothing"}, "matches no parameter"),
        (b"a b c", {"from_model": BERT_TINY, "size": "base"}, "fixed by the model"),
        (b"a b c", {"tokenizer": "./missing"}, "does not exist"),
        (b"a b c", {"word_vectors": "missing.vec"}, "does not exist"),
    ],
)
def test_bad_input_is_refused_before_compiling_and_leaves_nothing(
    tmp_path, content, settings, message
):
    if content is not None:
        (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(fe.InputError, match=message):
        fe.train(tmp_path / "a.txt", tmp_path / "runs/a", **QUICK | settings)
    assert not (tmp_path / "runs").exists()


@pytest.mark.usefixtures("shrunk")
def test_a_one_line_corpus_trains(tmp_path):
    (tmp_path / "a.txt").write_text("学而时习之，不亦说乎？", encoding="utf-8")
    assert np.isfinite(fe.train(tmp_path / "a.txt", tmp_path / "run", **QUICK).valid_loss)


def test_layer_and_table_settings_reach_the_model_from_toml(corpus, tmp_path):
    (tmp_path / "v.txt").write_text("cat 1 0\ndog 0 2\n")
    (tmp_path / "a.toml").write_text(
        f'arch = "bert"\npositions = "alibi"\nsegments = "zeroed"\nembedding-norm = "plain"\n'
        f'freeze = "embedding$"\nword_vectors = "{tmp_path}/v.txt"\nrescale_vectors = false\n'
        f'init = "frequency"\nlayer_decay = 0.9\noptimizer = "adamw"\n'
        f"micro_batches = 2\nsteps = 999\n"
    )
    assert fe.train(corpus, tmp_path / "run", config=tmp_path / "a.toml", **QUICK).steps == 6
    model = fe.load(tmp_path / "run")
    embed, ids = model.encoder.embed, np.ravel(model.tokenizer.encode(["cat dog"]))
    assert (embed.positions, embed.norm.scale, embed.segment_table[...].any()) == (
        "alibi",
        None,
        False,
    )
    assert model.config.num_heads == 8  # So that ALiBi's steepest slope is 1/2.
    np.testing.assert_allclose(np.linalg.norm(embed.embedding[...][ids], axis=1), [1, 2], rtol=1e-5)


@pytest.mark.devices
def test_continuing_a_pretrained_model_lowers_its_loss_and_slows_its_table(pruned_bert, tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(story(200)))
    result = fe.train(
        tmp_path / "a.txt",
        tmp_path / "run",
        valid=tmp_path / "a.txt",
        from_model=pruned_bert,
        **QUICK,
    )
    assert result.valid_loss < fe.evaluate(pruned_bert, tmp_path / "a.txt")["loss"] - 0.3
    before, after = (
        surgery.weights(fe.load(source).encoder) for source in (pruned_bert, tmp_path / "run")
    )
    moved = jax.tree.map(lambda a, b: float(np.abs(np.asarray(a) - b).max()), before, after)
    assert moved["embed/embedding"] / moved["layers/0/up/kernel"] == pytest.approx(0.1, rel=0.2)
    assert_matches_transformers(fe.load(tmp_path / "run"), tmp_path / "run", relative=True)


def test_a_modern_model_concatenates_sinusoids(corpus, monkeypatch):
    monkeypatch.setattr(fe.Trainer, "memory", lambda *_: {})  # Spares a compilation.
    plan = fe.dry_run(corpus, positions="sinusoidal", vocab_size=64, **QUICK)
    assert plan["table_parameters"] == 64 * 96


def test_a_dry_run_counts_what_a_run_makes(run, corpus):
    plan = fe.dry_run(corpus, optimizer="adamw", **QUICK)
    size = sum(weight.size for weight in surgery.weights(fe.load(run).encoder).values())
    assert (plan["parameters"], plan["bytes_per_device"]["weights"]) == (size, 4 * size)
    assert plan["bytes_per_device"]["optimizer"] == pytest.approx(8 * size, abs=100)
