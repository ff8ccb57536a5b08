"""Four CPU devices, no implicit broadcasting, a private cache, and small shared models."""

import os
from importlib import metadata

# The tests compile far more than they compute. XLA aborts on a flag that its version lacks.
# scripts/gpu_checks.py asks for the compiler as users have it.
if "FLAX_EMBED_TEST_DEFAULTS" not in os.environ:
    os.environ["XLA_FLAGS"] = (
        "--xla_force_host_platform_device_count=4 --xla_backend_optimization_level=0"
        + " --xla_cpu_use_fusion_emitters=false" * metadata.version("jaxlib").startswith("0.10.")
    )

import hypothesis
import jax
import pytest

import flax_embed as fe
from support import QUICK, story, tiny_tokenizer

jax.config.update("jax_numpy_rank_promotion", "raise")
hypothesis.settings.register_profile(
    "quick", max_examples=30, deadline=None, derandomize=True, database=None
)
hypothesis.settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["FLAX_EMBED_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    own = tmp_path_factory.getbasetemp()
    all_workers = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    jax.config.update("jax_compilation_cache_dir", str(all_workers / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


@pytest.fixture
def strict():
    """Not the default, because Optax's Adam and JAX's own attention promote implicitly."""
    with jax.numpy_dtype_promotion("strict"):
        yield


@pytest.fixture
def cudnn_calls(monkeypatch):
    """Has JAX's own attention stand in for cuDNN's, and lists the number of keys in each call."""
    own, calls = jax.nn.dot_product_attention, []

    def stand_in(query, key, value, *, implementation, **options):
        assert implementation == "cudnn"
        calls.append(key.shape[1])
        with jax.default_matmul_precision("highest"):
            wide = (x.astype("float32") for x in (query, key, value))
            return own(*wide, **options).astype(query.dtype)

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    return calls


@pytest.fixture(scope="session")
def tokenizer():
    return tiny_tokenizer()


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "story.txt"
    path.write_text("\n".join(story(400)), encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def run(tmp_path_factory, corpus):
    """A finished run. Tests that write to it work on a copy."""
    out = tmp_path_factory.mktemp("run") / "run"
    fe.train(corpus, out, **QUICK | {"steps": 60})
    return out
