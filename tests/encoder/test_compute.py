"""An accelerator's arithmetic, run on whatever device is here, against float32's."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import flax_embed as fe
from flax_embed._base.trees import named_leaves
from flax_embed.attention.softmax import AttentionSpec
from flax_embed.encoder.encoder import abstract_encoder
from support import ON_CPU, attend, batch_of, small_encoder

NARROW = fe.Compute("bfloat16", "gpu")
BATCH = batch_of([[range(5, 25), range(30, 39)], [range(20, 52)]], 32)
BATCH = BATCH._replace(**{name: getattr(BATCH, name)[:, ::2] for name in BATCH._fields[1:]})
encode = nnx.jit(lambda encoder: encoder(BATCH.rows))
logits_of = nnx.jit(lambda encoder: encoder.logits(BATCH.rows))


def loss_and_gradients(encoder):
    def loss(encoder):
        total, count = fe.task_loss(encoder, BATCH, nnx.Rngs(0))
        return total / count

    value, gradients = nnx.jit(nnx.value_and_grad(loss))(encoder)
    return float(value), named_leaves(gradients)


@pytest.mark.parametrize(
    ("arch", "changes", "remat"),
    [
        ("modern", {}, False),
        ("modern", {"norm_bias": True, "attention_bias": False, "tied_head": False}, True),
        ("modern", {"norm_bias": True, "mlp_bias": True, "dropout": 0.1}, False),
        ("bert", {"attention_dropout": 0.1}, False),
    ],
    ids=str,
)
@pytest.mark.usefixtures("strict")
def test_every_gradient_is_float32_s_but_for_rounding(arch, changes, remat):
    encoder = small_encoder(arch, num_layers=3, **changes)
    expected, exact = loss_and_gradients(encoder)
    compute = fe.Compute("bfloat16", "gpu", remat=remat)
    loss, rounded = loss_and_gradients(encoder.with_compute(compute))
    assert loss == pytest.approx(expected, rel=3e-3)
    chex.assert_trees_all_equal_shapes_and_dtypes(rounded, exact)
    for path in exact:  # The floor is for BERT's key biases, whose gradient is zero.
        error = np.linalg.norm(rounded[path] - exact[path])
        assert error < 0.04 * np.linalg.norm(exact[path]) + 1e-3, path


def test_the_default_compute_of_this_device_gives_float32_s_loss():
    encoder = small_encoder(features=128, noise=0.03)
    fastest = encoder.in_precision(fe.fastest_precision())
    assert (fastest.compute.attention != "plain") == fastest.compute.narrow
    assert loss_and_gradients(fastest)[0] == pytest.approx(loss_and_gradients(encoder)[0], rel=3e-3)


def test_a_projection_may_be_replaced_by_any_module():
    encoder = small_encoder()
    attention = encoder.layers[1].attention
    attention.query = nnx.LoRA(32, 2, 32, base_module=attention.query, rngs=nnx.Rngs(0))
    attention.query.lora_b[...] += 3
    np.testing.assert_allclose(encode(encoder.with_compute(NARROW)), encode(encoder), atol=0.15)


@pytest.mark.parametrize("platform", [pytest.param("cpu", marks=ON_CPU), "gpu", "tpu"])
class TestWhatStaysFloat32:
    """bfloat16 holds 256 and 258, but not 257."""

    def test_attention_scores(self, platform):
        rows = batch_of([[[5, 5]]], 2).rows
        query, key = jnp.full((1, 2, 1, 1024), 32.0), np.zeros((1, 2, 1, 1024), np.float32)
        key[0, 0, 0, :257] = key[0, 1, 0, :256] = 1
        value = jnp.zeros_like(query).at[0, 0].set(1)
        mixed = attend(
            query,
            jnp.asarray(key),
            value,
            rows,
            None,
            spec=AttentionSpec(fe.Compute("bfloat16", platform)),
        )
        np.testing.assert_allclose(mixed, 1 / (1 + np.exp(-1)), rtol=1e-3)

    def test_logits(self, platform):
        encoder = small_encoder("bert", features=258, num_layers=1, tied_head=False, noise=0)
        encoder.head.norm.scale[...] *= 0
        encoder.head.norm.bias[...] = jnp.ones(258).at[0].set(0)
        encoder.head.table[...] = jnp.ones((60, 258))
        logits = logits_of(encoder.with_compute(fe.Compute("bfloat16", platform)))
        np.testing.assert_array_equal(logits, 257)

    @pytest.mark.parametrize("arch", ["bert", "modern"])
    def test_the_residual_stream(self, platform, arch):
        encoder = small_encoder(arch, dtype=fe.Compute("bfloat16", platform), noise=0)
        layer = encoder.layers[1]
        layer.attention.out.kernel[...] *= 0
        layer.down.kernel[...] *= 0
        x = np.random.default_rng(0).normal(size=(2, 32, 32)).astype(np.float32)
        x = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)
        np.testing.assert_allclose(layer(jnp.asarray(x), BATCH.rows, None, None), x, atol=1e-5)


@pytest.mark.parametrize("shape", [(24, 24), (16, 48), (48, 16)])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_muon_in_16_bits_applies_its_polynomial_to_the_singular_values(dtype, shape):
    gradient = np.random.default_rng(0).normal(0, 1e-6, shape).astype(np.float32)
    left, values, right = np.linalg.svd(gradient / np.linalg.norm(gradient), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    expected = (left * values) @ right * 0.2 * max(shape) ** 0.5
    muon = fe.optim.scale_by_muon(dtype=fe.Compute(dtype, "gpu"))
    update = jax.jit(muon.update)(gradient, muon.init(gradient))[0]
    assert np.linalg.norm(update - expected) < 0.05 * np.linalg.norm(expected)


def lowered(compute, length, **changes):
    config = fe.EncoderConfig.preset(vocab_size=1002, num_layers=3, local_layers=(1,), **changes)
    trainer = fe.Trainer(
        abstract_encoder(config, compute),
        fe.optim.embedding_groups(1e-3, optimizer="muon", muon_dtype=compute),
        fe.task_loss,
        mesh=fe.make_mesh("fsdp=2,vocab=2"),
        platform=compute.platform,
    )
    traced = trainer.trace(batch_of([[[5] * 9]] * 4, length))
    platform = "cuda" if compute.platform == "gpu" else compute.platform
    return traced.lower(lowering_platforms=(platform,)).as_text(), str(traced.jaxpr)


@pytest.mark.devices
@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_float32_training_asks_for_float32_in_every_product(platform):
    products = re.findall(
        "stablehlo.dot_general.*", lowered(fe.Compute("float32", platform), 64)[0]
    )
    assert len(products) > 50
    assert [line for line in products if "precision = [HIGHEST, HIGHEST]" not in line] == []


@pytest.mark.devices
@pytest.mark.parametrize(("length", "dropout"), [(512, 0.0), (4096, 0.1)])
def test_nothing_in_a_gpu_s_step_makes_the_host_wait(length, dropout):
    _, jaxpr = lowered(NARROW, length, attention_dropout=dropout)
    assert "dot_general" in jaxpr
    assert not re.findall(r"\b(?:cond|while|\w*callback)\[", jaxpr)


@pytest.mark.devices
@pytest.mark.parametrize(
    ("platform", "kernel", "call"),
    [
        ("gpu", "cudnn", "__cudnn$fmhaScaleBiasSoftmaxBackward"),
        ("tpu", "splash", "tpu_custom_call"),
    ],
)
def test_the_whole_step_lowers_with_a_fused_kernel(monkeypatch, platform, kernel, call):
    # Stands in for what JAX would ask of the CUDA libraries.
    cudnn = "jax._src.cudnn.fused_attention_stablehlo."
    monkeypatch.setattr(cudnn + "check_cudnn_version", lambda: 91000)
    assert call in lowered(fe.Compute("bfloat16", platform, kernel, remat=True), 256)[0]
