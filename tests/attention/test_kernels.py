"""Which attention kernel a model gets, and the trial that a fused one must pass."""

from unittest import mock

import jax
import pytest
from flax import nnx

import flax_embed as fe
from flax_embed.attention import fused, kernels
from flax_embed.attention.softmax import AttentionSpec
from flax_embed.encoder.self_attention import choose_compute
from support import ON_CPU


def config(**changes):
    return fe.EncoderConfig.preset(vocab_size=60, local_layers=(1,), **changes)


@pytest.fixture
def on_gpu(monkeypatch, cudnn_calls):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    kernels.kernel_fault.cache_clear()
    kernels._say_once.cache_clear()
    yield
    kernels.kernel_fault.cache_clear()


@pytest.mark.parametrize(
    ("platform", "dtype", "changes", "dropout", "expected"),
    [
        ("gpu", "bfloat16", {}, False, "cudnn"),
        ("gpu", "bfloat16", {"positions": "alibi"}, False, "cudnn"),
        ("gpu", "bfloat16", {"features": 52, "num_heads": 2}, False, "plain"),
        ("gpu", "bfloat16", {}, True, "plain"),
        ("gpu", "float32", {}, False, "plain"),
        ("tpu", "bfloat16", {}, False, "splash"),
        ("tpu", "bfloat16", {"positions": "alibi"}, False, "plain"),
        ("cpu", "bfloat16", {}, False, "plain"),
    ],
)
@ON_CPU
def test_the_default_is_fused_where_that_applies(platform, dtype, changes, dropout, expected):
    chosen = choose_compute(config(**changes), dtype, dropout=dropout, platform=platform)
    assert chosen == fe.Compute(dtype, platform, expected)


@pytest.mark.parametrize(
    ("kernel", "platform", "dtype", "changes", "message"),
    [
        ("cudnn", "gpu", "bfloat16", {"features": 52, "num_heads": 2}, "multiple of 8.*not 26"),
        ("cudnn", "cpu", "float32", {}, "NVIDIA GPU.*bfloat16"),
        ("splash", "gpu", "bfloat16", {"positions": "alibi"}, "a TPU.*ALiBi"),
    ],
)
def test_a_kernel_that_is_asked_for_says_what_it_needs(kernel, platform, dtype, changes, message):
    with pytest.raises(fe.InputError, match=message):
        choose_compute(config(**changes), dtype, kernel, platform=platform)


def test_a_run_keeps_its_dropout_and_refuses_the_kernel(corpus):
    with pytest.raises(fe.InputError, match="`dropout=0"):
        fe.dry_run(corpus, attention="splash", dropout=0.1)


@pytest.mark.usefixtures("on_gpu")
def test_a_sound_kernel_is_tried_once_even_from_inside_jit(cudnn_calls, caplog):
    def build():
        return fe.Encoder(config(), dtype="bfloat16", rngs=nnx.Rngs(0))

    assert nnx.eval_shape(build).compute.attention == "cudnn"
    assert choose_compute(config(), "bfloat16", remat=True).attention == "cudnn"
    assert (len(cudnn_calls), caplog.text) == (2, "")


def missing(sound, *inputs, **options):
    raise RuntimeError("cuDNN is not detected.")


def blind_to_documents(sound, *inputs, mask, **options):
    return sound(*inputs, **options)


def without_key_gradient(sound, query, key, value, **options):
    return sound(query, jax.lax.stop_gradient(key), value, **options)


def not_finite(sound, *inputs, **options):
    return sound(*inputs, **options).at[0, 0].set(float("nan"))


@pytest.mark.usefixtures("on_gpu")
@pytest.mark.parametrize("broken", [missing, blind_to_documents, without_key_gradient, not_finite])
def test_a_faulty_kernel_gives_way_and_that_is_said_once(broken, monkeypatch, caplog):
    sound = jax.nn.dot_product_attention
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda *x, **y: broken(sound, *x, **y))
    for kernel in ("auto", "cudnn"):
        assert choose_compute(config(), "bfloat16", kernel).attention == "plain"
    (record,) = caplog.records
    assert ("not detected" if broken is missing else "differs") in record.message


@pytest.mark.usefixtures("on_gpu")
def test_a_fault_on_another_host_counts_here(caplog):
    assert choose_compute(config(), "bfloat16", on_every_host=lambda _: False).attention == "plain"
    assert "another host" in caplog.text


@ON_CPU
def test_splash_passes_the_trial_in_interpret_mode():
    spec = AttentionSpec(fe.Compute("bfloat16", "cpu", "splash"), 64)
    with mock.patch.object(fused, "splash_attention", wraps=fused.splash_attention) as splash:
        assert kernels.kernel_fault(spec, 64) is None
    splash.assert_called_once()
