import re
from functools import partial

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import flax_embed as fe
from flax_embed._base.hardware import Hardware
from flax_embed._base.trees import named_leaves
from flax_embed.runner import devices
from flax_embed.runner.plan import resolve
from flax_embed.runner.recipe import DataSize
from flax_embed.runner.settings import Overrides
from support import QUICK, batch_of, small_encoder

VOCABULARY = 1002  # Like 30,522, it does not divide by 4.
ONE_DEVICE = jax.sharding.Mesh(np.array(jax.devices()[:1]), ("data",))


def batch(step, length=16):
    rng = np.random.default_rng(step)
    sizes = rng.integers(1, length // 2, (8, 2))
    return batch_of([[rng.integers(5, VOCABULARY, n) for n in packed] for packed in sizes], length)


def trainer_on(mesh, *, remat=False, negatives=0, dtype="float32", platform="cpu", **changes):
    model = small_encoder(vocab_size=VOCABULARY, dropout=0.1, **changes)
    compute = fe.Compute(dtype, platform, remat=remat)
    optimizer = fe.optim.embedding_groups(1e-3, optimizer="muon", muon_dtype=compute)
    mesh = ONE_DEVICE if mesh is None else fe.make_mesh(mesh)
    return fe.Trainer(
        model.with_compute(compute),
        optimizer,
        partial(fe.task_loss, negatives=negatives),
        mesh=mesh,
        platform=platform,
    )


def losses(trainer, length=16, steps=10):
    metrics = [jax.device_get(trainer.step(batch(step, length))) for step in range(steps)]
    return [m.loss_sum / m.targets for m in metrics]


@pytest.fixture(scope="module")
def alone():
    return losses(trainer_on(None))


@pytest.mark.parametrize(
    ("mesh", "remat"),
    [("data=4", False), ("fsdp=4", False), ("vocab=4", False), ("fsdp=2,vocab=2", True)],
)
def test_ten_steps_under_each_mesh_equal_one_device_s(alone, mesh, remat, capfd):
    trainer = trainer_on(mesh, remat=remat)
    assert losses(trainer) == pytest.approx(alone, abs=1e-4)
    assert trainer.whole_model().embed.embedding.shape == (VOCABULARY, 32)

    # No device ever holds all the logits, nor receives any: 128 positions by the vocabulary.
    program = trainer.trace(batch(0)).lower().compile().as_text()
    assert not re.search(r"\[(128,100[24]|100[24],128|8,16,100[24])\]", program)
    moved = re.findall(r"= \S*\[([\d,]+)\]\S* all-(?:gather|to-all)", program)
    assert not [shape for shape in moved if re.search(r"^(128|64),(251|501|100[24])$", shape)]

    # Each device's share of the token embedding's gradient is reduced once.
    reduced = " ".join(re.findall(r"= (.*?) (?:all-reduce|reduce-scatter)\(", program))
    assert len(re.findall(r"\[(?:1,)?(?:251|501|1002),(?:8|16|32)\]", reduced)) <= 1
    # Muon's iterations are the only loops over floats, and they exchange nothing.
    bodies = re.findall(r"body=(%[\w.]+)", program)
    loops = [text for text in program.split("\n\n") if text.split(" ")[0] in bodies]
    assert len(loops) >= 3
    assert not re.search(
        r" (all-\w+|reduce-scatter|collective-permute|all-to-all)\(", "".join(loops)
    )
    assert "rematerialization" not in capfd.readouterr().err


def test_an_accelerator_s_step_on_a_mesh_follows_one_device_s_in_float32(alone):
    trainer = trainer_on("fsdp=2,vocab=2", dtype="bfloat16", platform="gpu")
    assert losses(trainer) == pytest.approx(alone, abs=0.02)


@pytest.mark.parametrize("mesh", ["vocab=4", "data=4"])
def test_an_id_past_the_vocabulary_is_not_taken_for_padding_of_the_mesh(mesh):
    def with_id(index):
        return batch_of([[[5, index]]] * 4, 2)

    trainer = fe.Trainer(
        small_encoder(vocab_size=VOCABULARY, num_layers=1),
        optax.sgd(0),
        fe.task_loss,
        mesh=fe.make_mesh(mesh),
    )
    assert np.isfinite(trainer.step(with_id(VOCABULARY - 1)).loss_sum)
    assert np.isnan(trainer.step(with_id(VOCABULARY)).loss_sum)


def test_a_sampled_softmax_draws_the_same_tokens_under_any_mesh():
    one, four = (losses(trainer_on(mesh, negatives=64), steps=3) for mesh in (None, "vocab=2"))
    assert four == pytest.approx(one, abs=1e-4)


def test_tiled_attention_is_split_by_sequence():
    options = {"max_length": 300, "attention_dropout": 0.1}
    one, four = (losses(trainer_on(mesh, **options), 300, 2) for mesh in (None, "fsdp=2"))
    assert four == pytest.approx(one, abs=1e-4)


def held_share(tree):
    leaves = jax.tree.leaves(tree)
    return sum(x.addressable_data(0).nbytes for x in leaves) / sum(x.nbytes for x in leaves)


def test_state_is_born_sharded_and_moments_lie_like_their_weights():
    config = fe.EncoderConfig.preset("bert", vocab_size=30522)

    def build():
        fe.start_at_neighbours(encoder := fe.Encoder(config, rngs=nnx.Rngs(0)))
        return encoder

    model = fe.born_sharded(build, mesh := fe.make_mesh("fsdp=4"))
    assert held_share(model) < 0.3
    np.testing.assert_allclose(model.embed.embedding[...], build().embed.embedding[...], atol=1e-7)
    state = fe.Trainer(model, optax.adam(1), fe.task_loss, mesh=mesh).state
    assert held_share(state) < 0.3
    arrays = named_leaves(state)
    assert (
        arrays["optimizer/0/nu/embed/embedding"].sharding
        == arrays["params/embed/embedding"].sharding
    )


@pytest.mark.parametrize("mesh", ["data=3", "fsdp=3", "fsdp=8", "model=4", "fsdp", "data=2,data=2"])
def test_a_bad_mesh_is_refused(mesh):
    with pytest.raises(fe.InputError, match=f"mesh='{mesh}'"):
        fe.make_mesh(mesh)


@pytest.mark.parametrize(
    ("gigabytes", "size", "vocabulary", "expected"),
    [
        (16, "base", 30522, (4, 1, 1)),
        (16, "large", 30522, (2, 2, 1)),
        (12, "base", 250_002, (2, 1, 2)),
        (1, "large", 30522, (1, 4, 1)),
    ],
)
def test_the_default_mesh(gigabytes, size, vocabulary, expected):
    hardware = Hardware(jax.devices(), "gpu", "bfloat16", gigabytes * 10**9)
    config = fe.EncoderConfig.preset("bert", size, vocab_size=vocabulary)
    plan = resolve(Overrides("train", {}), hardware, config, DataSize(1000, tokens=10**6))
    assert fe.make_mesh(plan.placement.mesh).devices.shape == expected


def test_a_dry_run_allocates_nothing_and_foretells_the_run(corpus, tmp_path, monkeypatch):
    settings, compiled = QUICK | {"mesh": "fsdp=4", "steps": 1}, []
    before = sum(x.nbytes for x in jax.live_arrays())
    memory = fe.Trainer.memory

    def measure(trainer, batch):
        assert sum(x.nbytes for x in jax.live_arrays()) < before + 100_000
        return memory(trainer, batch)

    def step(trainer, batch, *_, step=fe.Trainer.step, **options):
        compiled.append(trainer.trace(batch).lower().compile().memory_analysis())
        return step(trainer, batch, **options)

    monkeypatch.setattr(fe.Trainer, "memory", measure)
    monkeypatch.setattr(fe.Trainer, "step", step)
    plan = fe.dry_run(corpus, **settings)
    fe.train(corpus, tmp_path, **settings)
    (real,) = compiled
    total = real.argument_size_in_bytes + real.temp_size_in_bytes
    total += real.output_size_in_bytes - real.alias_size_in_bytes
    assert sum(plan["bytes_per_device"].values()) == pytest.approx(total, rel=0.02)
    assert plan["mesh"] == {"data": 1, "fsdp": 4, "vocab": 1}


def test_what_does_not_fit_is_accumulated_and_then_refused(corpus, monkeypatch):
    settings = {"max_length": 128, "batch_size": 256, "precision": "float32", "mesh": "data=4"}
    monkeypatch.setattr(devices, "device_memory", lambda: 60 * 10**6)
    plan = fe.dry_run(corpus, **settings)
    assert plan["settings"]["micro_batches"] > 1
    assert sum(plan["bytes_per_device"].values()) < 60 * 10**6
    monkeypatch.setattr(devices, "device_memory", lambda: 4 * 10**6)
    with pytest.raises(fe.InputError, match=r"A step needs .* GB on each device"):
        fe.dry_run(corpus, **settings)


def test_rematerialising_keeps_one_input_for_each_layer():
    def kept_bytes(layers, remat):
        model = small_encoder(vocab_size=VOCABULARY, num_layers=layers)
        graphdef, params = nnx.split(model.in_precision("float32", remat=remat))

        def backward(params):
            return jax.vjp(lambda p: nnx.merge(graphdef, p)(batch(0).rows), params)[1]

        kept = jax.tree.leaves(jax.eval_shape(backward, params))
        return sum(4 * x.size for x in kept if x.shape[:1] in ((8,), (128,)))

    stream = 4 * 8 * 16 * 32
    assert kept_bytes(3, True) - kept_bytes(2, True) < 1.2 * stream
    assert kept_bytes(3, False) - kept_bytes(2, False) > 10 * stream
