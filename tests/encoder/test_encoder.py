import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import flax_embed as fe
from flax_embed.attention import multi_head
from flax_embed.encoder import surgery
from flax_embed.encoder.encoder import abstract_encoder
from flax_embed.encoder.heads import Readout
from flax_embed.encoder.losses import sample_classes
from support import batch_of, small_encoder

pytestmark = pytest.mark.usefixtures("strict")
apply = nnx.jit(lambda encoder, *inputs, **options: encoder(*inputs, **options))
HERE = jax.default_backend()
SECOND = [2, 9, 8, 7, 3]


@pytest.mark.parametrize("positions", ["learned", "sinusoidal", "rope", "alibi", "none"])
@pytest.mark.parametrize("arch", ["bert", "modern"])
def test_a_packed_document_gives_what_it_gives_alone(arch, positions):
    encoder = small_encoder(arch, positions=positions, position_offset=2 * (positions == "learned"))
    hidden = apply(
        encoder,
        batch_of([[SECOND], [[2, 5, 3], SECOND], [[2, 6, 3], SECOND], [SECOND[::-1]]], 10).rows,
    )
    np.testing.assert_allclose(hidden[1:3, 3:8], [hidden[0, :5]] * 2, atol=1e-5)
    assert np.allclose(hidden[3, 4::-1], hidden[0, :5], atol=1e-4) == (
        positions in ("none", "alibi")
    )


def test_packed_positions_keep_the_family_s_offset():
    encoder, rows = (
        small_encoder("bert", position_offset=2),
        batch_of([[[5, 6, 7], [5, 6]]], 5).rows,
    )
    vectors = encoder.embed.parts(rows.ids, positions=rows.positions)[2]
    np.testing.assert_array_equal(
        vectors[0], encoder.embed.position_table[...][np.array([2, 3, 4, 2, 3])]
    )


@pytest.mark.parametrize("arch", ["bert", "modern"])
def test_outputs_at_targets_are_those_of_the_full_pass(arch):
    encoder, rows = (
        small_encoder(arch, positions="alibi" if arch == "bert" else "rope"),
        batch_of([[[2, 5, 3], SECOND]], 10).rows,
    )
    np.testing.assert_allclose(
        apply(encoder, rows, np.array([[6, 1]])), apply(encoder, rows)[:, [6, 1]], atol=1e-5
    )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_window_of_pure_padding_stays_finite(dtype):
    encoder = small_encoder(dtype=dtype, local_layers=(0, 1), local_window=64)
    padded, alone = (apply(encoder, batch_of([[[2, 5, 6, 3]]], length).rows) for length in (256, 4))
    assert np.isfinite(padded).all()
    np.testing.assert_allclose(padded[:, :4], alone, atol=1e-2)


@pytest.mark.parametrize(
    "rate", ["dropout", "attention_dropout", "embedding_dropout", "head_dropout"]
)
@pytest.mark.parametrize("arch", ["bert", "modern"])
def test_each_dropout_acts_in_training_only(arch, rate):
    encoder = small_encoder(arch, task="tagging", labels=("a", "b"), **{rate: 0.5})
    rows, rngs = batch_of([[SECOND]], 5).rows, nnx.Rngs(dropout=0)
    assert not np.array_equal(encoder.logits(rows, rngs=rngs), encoder.logits(rows, rngs=rngs))
    np.testing.assert_array_equal(encoder.logits(rows), encoder.logits(rows))


@pytest.mark.parametrize("gated_mlp", [False, True])
@pytest.mark.parametrize("pre_norm", [False, True])
def test_norm_placement_and_gating_are_independent(pre_norm, gated_mlp):
    structure = {"pre_norm": pre_norm, "gated_mlp": gated_mlp}
    layer = small_encoder("bert", activation="relu", **structure).layers[1]
    layer.attention.out.kernel[...] = np.zeros((32, 32), np.float32)  # It then adds just its bias.
    w = fe.testing.snapshot(layer)

    def dense(name, x):
        return x @ w[f"{name}/kernel"] + w[f"{name}/bias"]

    def norm(name, x):
        x = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)
        return x * w[f"{name}/scale"] + w[f"{name}/bias"]

    def mlp(x):
        return dense("down", dense("up", x).clip(0) * (dense("gate", x) if gated_mlp else 1))

    x = np.random.default_rng(0).normal(size=(1, 5, 32)).astype(np.float32)
    stream = x + w["attention/out/bias"]
    if pre_norm:
        expected = stream + mlp(norm("mlp_norm", stream))
    else:
        stream = norm("attention_norm", stream)
        expected = norm("mlp_norm", stream + mlp(stream))
    actual = apply(layer, x, batch_of([[SECOND]], 5).rows, None, None)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_bert_base_has_the_published_size():
    config = fe.EncoderConfig.preset("bert", "base", vocab_size=30522, max_length=512)
    assert sum(w.size for w in surgery.weights(abstract_encoder(config)).values()) == 109_514_298


@pytest.mark.parametrize(
    ("size", "layers", "width"),
    [("tiny", 2, 128), ("mini", 4, 256), ("small", 4, 512), ("large", 24, 1024)],
)
@pytest.mark.parametrize("arch", ["bert", "modern"])
def test_sizes(arch, size, layers, width):
    encoder = abstract_encoder(fe.EncoderConfig.preset(arch, size, vocab_size=60))
    hidden = nnx.eval_shape(lambda m: m(batch_of([[SECOND]], 8).rows), encoder)
    assert (len(encoder.layers), hidden.shape[-1], 64 * encoder.config.num_heads) == (
        layers,
        width,
        width,
    )


@pytest.mark.parametrize("arch", ["bert", "modern"])
def test_a_fresh_encoder_looks_at_its_neighbours(arch, monkeypatch):
    encoder = fe.Encoder(fe.EncoderConfig.preset(arch, vocab_size=500), rngs=nnx.Rngs(0))
    fe.start_at_neighbours(encoder)
    offsets, attend = [], multi_head.attend

    def spy(query, key, value, *rest, **options):
        scores = np.einsum("qhf,khf->hqk", query[0], key[0])
        offsets.extend(
            max(range(-9, 10), key=lambda d: np.diagonal(head, d).mean()) for head in scores
        )
        return attend(query, key, value, *rest, **options)

    monkeypatch.setattr(multi_head, "attend", spy)
    encoder(batch_of([[np.random.default_rng(0).integers(5, 500, 128)]], 128).rows)
    assert offsets == [-1, 1, -2, 2]


def test_a_sampled_softmax_keeps_every_label_and_an_unbiased_denominator():
    rng = np.random.default_rng(0)
    x, table, bias = (rng.normal(size=s).astype("float32") for s in ((1, 6, 4), (500, 4), (500,)))
    readout, labels = (
        Readout(x, jnp.asarray(table[None]), jnp.asarray(bias[None])),
        np.array([[7, 7, 0, 499, 3, 7]]),
    )

    def sampled(key):
        narrow, renumbered = sample_classes(readout, labels, 40, key)
        products = jnp.dot(narrow.x, narrow.table[0].T, precision="highest")
        return products + narrow.bias[None], renumbered

    logits, renumbered = jax.jit(jax.vmap(sampled))(jax.random.split(jax.random.key(0), 2000))
    exact = (x @ table.T + bias)[0]
    assert logits.shape == (2000, 1, 6, 46)
    np.testing.assert_allclose(
        np.take_along_axis(logits, renumbered[..., None], -1)[9].ravel(),
        exact[np.arange(6), labels[0]],
        atol=1e-5,
    )
    np.testing.assert_allclose(
        np.exp(logits).sum(-1).mean((0, 1)), np.exp(exact).sum(-1), rtol=0.05
    )
    assert sample_classes(readout, labels, 494, jax.random.key(0))[0] is readout
