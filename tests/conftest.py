"""Four CPU devices, no implicit broadcasting, a private cache, and small shared models."""

import gc
import os
import shutil
from importlib import metadata

# The tests compile far more than they compute. XLA aborts on a flag that its version lacks.
# scripts/gpu_checks.py asks for the compiler as users have it.
if "FLAX_EMBED_TEST_DEFAULTS" not in os.environ:
    xla_flags = [
        "--xla_force_host_platform_device_count=4",
        "--xla_backend_optimization_level=0",
        "--xla_cpu_parallel_codegen_split_count=1",
    ]
    if metadata.version("jaxlib").startswith("0.10."):
        xla_flags.append("--xla_cpu_use_fusion_emitters=false")
    os.environ["XLA_FLAGS"] = " ".join(xla_flags)
    os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"
    # Each worker has one core, which idle threads would spend spinning.
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import hypothesis
import jax
import pytest
from filelock import FileLock

import flax_embed as fe
from flax_embed._base.allocator import keep_freed_memory
from flax_embed._base.downloads import limit_timeouts
from flax_embed.encoder.config import SIZES
from support import QUICK, SHRUNK, on_one_device, save_pruned_bert, story, tiny_tokenizer

# Imports and JAX's caches hold millions of objects, which every full collection would visit.
gc.set_threshold(100_000)
keep_freed_memory()
limit_timeouts()  # Fixtures and transformers download without going through our loader.
jax.config.update("jax_numpy_rank_promotion", "raise")
hypothesis.settings.register_profile(
    "quick", max_examples=30, deadline=None, derandomize=True, database=None
)
hypothesis.settings.load_profile("quick")

collect_ignore = ["startup"]

# Tests of whole commands see one device, unless they are marked `devices`. Simulated devices
# each repeat the optimiser's work, so four make a step three times as dear.
COMMAND_TESTS = (
    "tests/_base/test_buckets.py",
    "tests/cli/",
    "tests/diagnostics/",
    "tests/jobs/",
    "tests/runner/",
    "tests/test_experiments.py",
    "tests/test_scripts.py",
)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    if not item.nodeid.startswith(COMMAND_TESTS) or item.get_closest_marker("devices"):
        return (yield)
    with on_one_device():
        return (yield)


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(scope="module", autouse=True)
def collect_garbage():
    """Frees what a module's tests left behind, and spares later collections the rest."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """A temporary folder that all workers of this session see."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory, pytestconfig):
    """Compiled programs are keyed by their content, so other workers and later runs reuse them."""
    os.environ["FLAX_EMBED_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    jax.config.update("jax_compilation_cache_dir", str(pytestconfig.cache.mkdir("compiled")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture
def strict():
    """Not the default, because Optax's Adam and JAX's own attention promote implicitly."""
    with jax.numpy_dtype_promotion("strict"):
        yield


@pytest.fixture
def shrunk(monkeypatch):
    """Makes `size="tiny"` smaller still, which halves the cost of a run from scratch."""
    monkeypatch.setitem(SIZES, "tiny", SHRUNK)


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
def build_once(shared_folder):
    """Returns `path(name, build)`. The first worker to ask for a name calls `build` on its path."""

    def path(name, build):
        built = shared_folder / name / name
        with FileLock(shared_folder / f"{name}.lock"):
            if not built.parent.exists():
                built.parent.mkdir()
                try:
                    build(built)
                except BaseException:
                    shutil.rmtree(built.parent)
                    raise
        return built

    return path


@pytest.fixture(scope="session")
def corpus(build_once):
    return build_once("story.txt", lambda path: path.write_text("\n".join(story(400))))


@pytest.fixture(scope="session")
def run(build_once, corpus):
    """A finished run, trained on one device. Tests that write to it work on a copy."""
    with on_one_device():
        return build_once("run", lambda out: fe.train(corpus, out, **QUICK | {"steps": 60}))


@pytest.fixture(scope="session")
def pruned_bert(build_once):
    """BERT-Tiny with only the tokens that `story` needs, and single letters."""
    return build_once("pruned-bert", save_pruned_bert)
