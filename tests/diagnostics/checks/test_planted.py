"""Each fault is planted in BERT-Tiny: its check names it, and is silent without it."""

import dataclasses
import json
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
import tokenizers
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import flax_embed as fe
from flax_embed.encoder import surgery
from support import BERT_TINY, faults

TABLE, POSITIONS = "embed/embedding", "embed/position_table"
CAT, DOG = 4937, 3899
NOISE = np.random.default_rng(0).normal(0, 0.02, (30522, 128)).astype(np.float32)


@pytest.fixture(scope="module")
def bert():
    return fe.load(BERT_TINY)


@pytest.fixture(scope="module")
def healthy(bert):
    return faults(fe.doctor(bert))


def changed(model, path, change, **config):
    weight = change(surgery.weights(model.encoder)[path])
    encoder = surgery.rebuilt(model.encoder, {path: jnp.asarray(weight)}, **config)
    return dataclasses.replace(model, encoder=encoder)


def test_the_only_fault_of_a_healthy_model_is_its_unused_embeddings(bert, healthy):
    assert list(healthy) == ["untrained_rows"]
    unused = {i for i in range(1000) if bert.tokenizer.token(i).startswith("[unused")}
    flagged = set(faults(fe.doctor(bert.encoder.embed.embedding))["untrained_rows"]["ids"])
    assert unused <= flagged
    assert len(flagged & set(range(2000, 29_600))) < 27  # A thousandth of the ordinary words.


@pytest.mark.parametrize(
    ("path", "change", "check", "severity", "named"),
    [
        (TABLE, lambda t: t.at[CAT, 3].set(jnp.nan), "non_finite", "error", "cat"),
        (TABLE, lambda t: t.at[CAT, 3].set(jnp.inf), "non_finite", "error", "cat"),
        ("layers/1/up/bias", lambda b: b.at[0].set(jnp.inf), "non_finite", "error", "layers/1/up"),
        (TABLE, lambda t: t.at[CAT].set(0), "zero_rows", "warning", "cat"),
        (TABLE, lambda t: t.at[CAT].set(t[DOG]), "duplicate_rows", "warning", "cat"),
        (TABLE, lambda t: t.at[CAT].multiply(30), "outlying_rows", "warning", "cat"),
        (TABLE, lambda t: t[CAT][None] + 0.05 * t, "collapse", "error", "one direction"),
        (TABLE, lambda t: t[:, :3] @ NOISE[:3] * 9, "collapse", "error", "3 of 128"),
        (TABLE, lambda t: t + 2 * t[CAT][None], "anisotropy", "warning", "mean cosine"),
        (TABLE, lambda t: jnp.roll(t, 1, 0), "shifted_ids", "error", "+1"),
        (TABLE, lambda t: t.at[9000:-2].set(t[9002:]), "shifted_ids", "error", "-2"),
        (
            TABLE,
            lambda t: t[np.argsort(NOISE[:, 0])],
            "shifted_ids",
            "warning",
            "another tokenizer",
        ),
        (POSITIONS, lambda p: 0 * p, "dead_positions", "error", "511 positions"),
        (POSITIONS, lambda p: p.at[400:].set(0), "dead_positions", "warning", "401 to 511"),
        (POSITIONS, lambda p: p.at[256:].set(NOISE[:256]), "untrained_positions", "warning", "256"),
        (POSITIONS, lambda p: 50 * p, "drowned_tokens", "warning", "times as long"),
        ("embed/norm/scale", lambda s: 0 * s, "norm", "error", "scale"),
    ],
)
def test_a_fault_in_the_weights(bert, healthy, path, change, check, severity, named):
    finding = faults(fe.doctor(changed(bert, path, change)))[check]
    assert finding["severity"] == severity
    assert named in finding["message"]
    assert check not in healthy


@pytest.mark.parametrize("count", [1, 5, 300])
def test_embeddings_left_at_their_initialisation_are_named(bert, healthy, count):
    rows = CAT + np.arange(count)
    planted = changed(bert, TABLE, lambda t: t.at[rows].set(NOISE[rows]))
    new = set(faults(fe.doctor(planted))["untrained_rows"]["ids"]) - set(
        healthy["untrained_rows"]["ids"]
    )
    assert len(new & set(rows)) >= 0.8 * count
    assert len(new - set(rows)) <= 10


@pytest.fixture(scope="module")
def saved(bert, tmp_path_factory):
    bert.save(folder := tmp_path_factory.mktemp("bert"))
    return folder


@pytest.fixture(scope="module")
def saved_faults(saved):
    return faults(fe.doctor(saved))


@pytest.mark.parametrize(
    ("file", "old", "new", "check"),
    [
        ("tokenizer.json", '"cat":4937', '"cat":4937,"zzqx":30522', "vocabulary_size"),
        ("tokenizer.json", '"cat":', '"zzqx":', "fingerprint"),
        ("config.json", '"pad_token_id": 0', '"pad_token_id": 1', "special_ids"),
        ("config.json", '"sep_token_id": 102', '"sep_token_id": 2', "special_ids"),
    ],
)
def test_a_tokenizer_that_does_not_belong(saved, saved_faults, tmp_path, file, old, new, check):
    path = shutil.copytree(saved, tmp_path / "copy") / file
    path.write_text(path.read_text(encoding="utf-8").replace(old, new), encoding="utf-8")
    assert faults(fe.doctor(path.parent))[check]["severity"] == "error"
    assert check not in saved_faults
    if file == "tokenizer.json":
        with pytest.raises(fe.InputError, match="Cannot load"):
            fe.load(path.parent)


def test_a_smaller_tokenizer_is_an_error_but_a_padded_table_is_not(bert, tokenizer):
    assert "vocabulary_size" in faults(fe.doctor(dataclasses.replace(bert, tokenizer=tokenizer)))
    head = changed(bert, TABLE, lambda t: t).encoder
    grown = {
        p: jnp.resize(w, (30528, *w.shape[1:])) for p, w in surgery.vocabulary_weights(head).items()
    }
    padded = fe.Model(surgery.rebuilt(head, grown, vocab_size=30528), bert.tokenizer)
    assert list(faults(fe.doctor(padded))) == ["untrained_rows"]


def test_tokens_added_by_another_library_keep_the_fingerprint(tokenizer):
    backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    backend.add_tokens(["zzqx", '猫"'])
    assert fe.Tokenizer(backend).extends(tokenizer.fingerprint)
    assert not tokenizer.extends(fe.Tokenizer(backend).fingerprint)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"positions": "sinusoidal"}, set()),
        ({"positions": "rope"}, set()),
        ({"positions": "none"}, {"dead_positions"}),
        ({"positions": "sinusoidal", "scale_tokens": False}, {"drowned_tokens"}),
        ({"positions": "rope", "epsilon": 0.1}, {"norm"}),
    ],
)
def test_a_layer_s_settings(options, expected):
    layer = fe.TransformerEmbedding(500, 64, padding_id=0, **options, rngs=nnx.Rngs(0))
    assert set(faults(fe.doctor(layer))) == expected


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        ({"ids": [[5, 9]], "positions": [[0, 1]]}, set()),
        ({"ids": [[5, 100]]}, {"ids"}),
        ({"ids": [[0, 0, 1]]}, {"ids"}),
        ({"positions": [[0, 0]]}, {"dead_positions"}),
    ],
)
def test_a_batch(inputs, expected):
    assert set(faults(fe.doctor(NOISE[:100], **inputs))) == expected


@given(st.integers(1, 400), st.integers(8, 100), st.sampled_from([1e-4, 1, 1e3]))
def test_no_random_table_gets_an_error_at_any_scale(rows, features, scale):
    result = fe.doctor(scale * NOISE[: rows + 3, :features])
    assert faults(json.loads(json.dumps(result))) == {}


@pytest.mark.parametrize("subject", [np.ones(3), [["a"]], np.ones((0, 4))])
def test_what_is_not_a_table_is_refused(subject):
    with pytest.raises(fe.InputError, match="Expected a model"):
        fe.doctor(subject)
