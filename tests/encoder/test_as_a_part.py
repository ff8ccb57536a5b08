"""A pretrained encoder inside someone else's model."""

import jax
import numpy as np
import optax
import pytest
import torch
from flax import nnx

import flax_embed as fe
import shapes
from reference import assert_matches_transformers, open_in_transformers
from support import batch_of, one_device_mesh, small_encoder

TEXTS = ["a cat.", "a dog and a cat."]


@pytest.mark.parametrize("arch", ["bert", "modern"])
def test_every_layer_s_hidden_states_from_a_tokenizer_s_output(arch, tokenizer, tmp_path):
    encoder = small_encoder(arch)
    fe.Model(encoder, tokenizer).save(tmp_path)
    peer, their_tokenizer = open_in_transformers(tmp_path, "masked_lm")
    inputs = their_tokenizer(TEXTS, TEXTS, padding=True, return_tensors="pt")
    with torch.no_grad():
        expected = peer(**inputs, output_hidden_states=True).hidden_states
    real = inputs["attention_mask"].numpy() > 0
    states = encoder.hidden_states(fe.Rows.from_padded(**inputs))
    np.testing.assert_allclose(np.stack(states)[:, real], np.stack(expected)[:, real], atol=1e-4)

    left = their_tokenizer(TEXTS, TEXTS, padding=True, padding_side="left", return_tensors="np")
    last = jax.jit(lambda inputs: encoder(fe.Rows.from_padded(**inputs)))(dict(left))
    np.testing.assert_allclose(last[left["attention_mask"] > 0], states[-1][real], atol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[1], [1, 2]],), "padding=True"),
        (([1, 2],), "not \\(batch"),
        (([[1, 2]], [[0, -1e9]]), "1 for a token"),
        (([[1, 2]], [[1]]), "differ"),
    ],
)
def test_what_is_not_a_padded_batch_is_refused(arguments, message):
    with pytest.raises(fe.InputError, match=message):
        fe.Rows.from_padded(*arguments)


@shapes.unchecked()
def test_an_attention_mask_is_never_read_as_targets():
    encoder, ids, mask = (
        small_encoder(num_layers=1),
        np.array([[2, 7, 3, 0]]),
        np.array([[1, 1, 1, 0]]),
    )
    rows = fe.Rows.from_padded(ids, mask)
    for call in (encoder, encoder.logits):
        for arguments in ((rows, mask), (rows, mask > 0), (ids, mask)):
            with pytest.raises(fe.InputError, match="from_padded"):
                call(*arguments)
    compiled = jax.jit(encoder)
    assert np.isnan(compiled(rows, mask)).all()
    assert np.isfinite(compiled(rows, np.array([[0, 1, 0, 0]]))).all()


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_lora_trains_alone_and_is_saved_merged(tokenizer, tmp_path, platform):
    base = small_encoder(
        num_layers=1, dtype=fe.Compute("float32" if platform == "cpu" else "bfloat16", platform)
    )
    batch, before = batch_of([[[5, 6, 7, 8]]], 4), fe.testing.snapshot(base)
    adapted = fe.lora.add(base, 2, alpha=6, rngs=nnx.Rngs(0))
    trainer = fe.Trainer(
        adapted, optax.adam(0.01), fe.task_loss, wrt=nnx.LoRAParam, mesh=one_device_mesh()
    )
    losses = [float(trainer.step(batch).loss_sum) for _ in range(10)]
    assert losses[0] == pytest.approx(float(jax.jit(fe.task_loss)(base, batch)[0]), rel=0.01)
    assert losses[-1] < 0.9 * losses[0]
    assert all(
        path.endswith(("lora_a", "lora_b")) for path in fe.testing.snapshot(trainer.state.params)
    )

    model = fe.Model(trainer.whole_model().in_precision("float32"), tokenizer)
    model.save(tmp_path)
    assert_matches_transformers(model, tmp_path, TEXTS)
    assert isinstance(model.encoder.layers[0].up, nnx.LoRA)
    fe.testing.assert_frozen_unchanged(before, base)
    fe.testing.assert_frozen_unchanged(before, fe.load(tmp_path).encoder, "embed|head|norm")


def test_flax_s_own_adapter_is_saved_merged_too(tokenizer, tmp_path):
    model = fe.Model(small_encoder("bert", num_layers=1), tokenizer)
    attention = model.encoder.layers[0].attention
    attention.query = nnx.LoRA(
        32, 2, 32, base_module=attention.query, b_initializer=fe.init.normal(), rngs=nnx.Rngs(0)
    )
    model.save(tmp_path)
    assert_matches_transformers(model, tmp_path, TEXTS)


def test_lora_refuses_what_it_cannot_adapt():
    model = nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
    with pytest.raises(fe.InputError, match="layers/0/kernel"):
        fe.lora.add(model, 1, match="query", rngs=nnx.Rngs(0))
    with pytest.raises(fe.InputError, match="adapters already"):
        fe.lora.add(fe.lora.add(model, 1, rngs=nnx.Rngs(0)), 1, rngs=nnx.Rngs(0))


def test_yarn_is_saved_as_transformers_computes_it(tokenizer, tmp_path):
    fe.Model(small_encoder(local_layers=(1,), noise=0.3), tokenizer).save(tmp_path / "short")
    model = fe.load(tmp_path / "short", max_length=64, extend="yarn")
    model.save(tmp_path / "long")
    assert fe.load(tmp_path / "long").config == model.config
    assert_matches_transformers(model, tmp_path / "long", ["a cat " * 25])
    longer = fe.load(tmp_path / "long", max_length=128, extend="yarn").config
    assert (longer.yarn_length, longer.position_scale) == (32, 4)
    with pytest.raises(fe.InputError, match="cannot follow 'yarn'"):
        fe.load(tmp_path / "long", max_length=128, extend="interpolate")


def test_an_rms_norm_in_the_input_layer_is_saved_and_loaded(tokenizer, tmp_path):
    model = fe.Model(small_encoder(num_layers=1, embedding_norm="rms"), tokenizer)
    model.save(tmp_path)
    np.testing.assert_array_equal(fe.load(tmp_path).logits("a cat"), model.logits("a cat"))
