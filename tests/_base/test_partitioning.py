"""The library on a mesh of the caller's own."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import flax_embed as fe
from support import batch_of, small_encoder

pytestmark = pytest.mark.devices
BY_ROW = ("model", None)
IDS = np.array([[1, 2, 3], [3, 3, 0]] * 2, np.int32)


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def mesh(request):
    return jax.make_mesh((2, 2), ("data", "model"), (request.param,) * 2)


def is_split_by_row(x):
    return x.sharding.shard_shape(x.shape) == (len(x) // 2, x.shape[1])


def partitioned_options(flax):
    init = flax.with_partitioning(fe.init.normal(), BY_ROW)
    return {"padding_id": 0, "segments": "zeroed"} | dict.fromkeys(
        ("embedding_init", "position_init", "segment_init"), init
    )


def test_an_nnx_layer_stays_partitioned(mesh):
    with jax.set_mesh(mesh):
        layer = fe.TransformerEmbedding(
            4, 8, 6, position_offset=2, **partitioned_options(nnx), rngs=nnx.Rngs(0)
        )
        copy = fe.TransformerEmbedding.from_tables(layer.embedding, padding_id=1)
        assert np.isfinite(nnx.jit(lambda m: m.attend(m(IDS)))(layer)).all()
    layer.extend_positions(10)
    for weight in (layer.embedding, layer.position_table, layer.segment_table, copy.embedding):
        assert weight.get_metadata("out_sharding") == BY_ROW
        assert is_split_by_row(weight.get_value())
    assert not np.asarray(layer.embedding.get_value())[0].any()
    with pytest.raises(fe.InputError, match=r"\(13, 8\) does not split evenly"):
        layer.extend_positions(11)


def test_a_linen_layer_stays_partitioned(mesh):
    layer = fe.linen.TransformerEmbedding(4, 8, 6, **partitioned_options(linen))
    with jax.set_mesh(mesh):
        variables = jax.jit(layer.init)(jax.random.key(0), IDS)
    assert is_split_by_row(variables["params"]["embedding"].value)
    variables = jax.device_get(variables)
    specs = linen.get_partition_spec(variables)
    tables = (
        specs["params"]["embedding"],
        specs["params"]["position_table"],
        specs["Frozen"]["segment_table"],
    )
    assert tables == (PartitionSpec(*BY_ROW),) * 3
    assert not variables["params"]["embedding"].value[0].any()
    np.testing.assert_array_equal(
        layer.apply(variables, IDS), layer.apply(linen.unbox(variables), IDS)
    )
    again = fe.linen.TransformerEmbedding.from_tables(variables["params"]["embedding"])
    assert again.init(jax.random.key(0), IDS)["params"]["embedding"].names == BY_ROW


@pytest.mark.parametrize(
    "operation",
    [
        lambda t: fe.tables.resize(t, 6),
        fe.tables.push_from_centre,
        lambda t: fe.positions.extend(t, 8, "hierarchical"),
        lambda t: fe.positions.resize_grid(t, (2, 2), (2, 3)),
    ],
)
def test_an_operation_on_a_table_keeps_its_box_and_its_sharding(mesh, operation):
    plain = jnp.arange(8.0).reshape(4, 2)
    table = jax.device_put(plain, NamedSharding(mesh, PartitionSpec(*BY_ROW)))
    with jax.set_mesh(mesh):
        bare, boxed = operation(table), jax.jit(operation)(linen.Partitioned(table, BY_ROW))
    assert boxed.names == BY_ROW
    assert is_split_by_row(bare)
    assert is_split_by_row(boxed.value)
    np.testing.assert_allclose(bare, operation(plain), atol=1e-6)


def gradient(encoder, batch):
    return jax.grad(lambda m: fe.task_loss(m, batch)[0])(encoder)


@pytest.mark.parametrize(("length", "platform"), [(8, "cpu"), (300, "cpu"), (8, "gpu")])
@pytest.mark.parametrize("how", ["Auto", "Explicit", "shard_map"])
def test_an_encoder_s_gradient_needs_no_gathering(how, length, platform):
    dtype, tolerance = ("float32", 1e-3) if platform == "cpu" else ("bfloat16", 0.1)
    encoder = small_encoder(num_layers=1, max_length=300, dtype=fe.Compute(dtype, platform))
    batch = batch_of([[[5, 6, 7], [8] * (length - 4)], [[9, 10]]] * 2, length)
    expected = jax.device_get(jax.jit(gradient)(encoder, batch))
    mesh = jax.make_mesh((4,), ("mine",), (getattr(AxisType, how, AxisType.Auto),))
    split, whole = PartitionSpec("mine"), PartitionSpec()
    step = gradient
    if how == "shard_map":
        step = jax.shard_map(gradient, mesh=mesh, in_specs=(whole, split), out_specs=whole)
    inputs = [
        jax.device_put(x, NamedSharding(mesh, spec))
        for x, spec in ((encoder, whole), (batch, split))
    ]
    compiled = jax.jit(step).lower(*inputs).compile()
    assert not re.search("all-gather|all-to-all", compiled.as_text())
    chex.assert_trees_all_close(
        jax.device_get(compiled(*inputs)), expected, atol=tolerance, rtol=tolerance
    )


class Decoder(nnx.Module):
    """Split by head, as in tensor parallelism."""

    def __init__(self, partitioned=True):
        def init(*axes):
            return (
                nnx.with_partitioning(fe.init.normal(0.3), axes)
                if partitioned
                else fe.init.normal(0.3)
            )

        rngs = nnx.Rngs(0)
        self.embed = fe.TransformerEmbedding(
            4, 8, padding_id=0, dropout_rate=0.1, embedding_init=init(*BY_ROW), rngs=rngs
        )
        self.attention = fe.Attention(
            2,
            8,
            positions="rope",
            causal=True,
            kernel_init=init(None, "model"),
            out_kernel_init=init(*BY_ROW),
            rngs=rngs,
        )


def next_token_loss(model, ids, rngs):
    x = model.attention(model.embed(ids))[:, :-1]
    total = fe.ops.cross_entropy(x, model.embed.tied_table(), None, ids[:, 1:], reduction="sum")
    return total, jnp.float32(ids[:, 1:].size)


def trained(model, objective=next_token_loss, **options):
    optimizer = fe.optim.embedding_groups(0.01, optimizer="muon", matrices="kernel$")
    trainer = fe.Trainer(model, optimizer, objective, **options)
    return trainer, [float(trainer.step(IDS, monitor=True).loss_sum) for _ in range(3)]


@pytest.mark.parametrize("way", ["inside", "outside", "born"])
def test_a_trainer_keeps_a_model_s_own_partitioning(mesh, way):
    _, expected = trained(Decoder(partitioned=False), mesh=fe.make_mesh(devices=jax.devices()[:1]))
    with jax.set_mesh(mesh):
        model = Decoder()
        if way == "inside":
            trainer, losses = trained(model, mesh=mesh)
    if way != "inside":
        trainer, losses = trained(model if way == "outside" else fe.born_sharded(Decoder, mesh))
    assert losses == pytest.approx(expected, rel=1e-4)
    tables = [x for x in jax.tree.leaves(trainer.state) if x.shape == (4, 8)]
    assert list(map(is_split_by_row, tables)) == [True] * 3  # With Adam's two moments.
    with jax.set_mesh(mesh):
        assert np.isfinite(nnx.jit(next_token_loss)(trainer.model, IDS, None)[0])


def test_a_run_on_the_caller_s_mesh_is_scored_and_resumed(mesh, tmp_path):
    def evaluate(model):
        return {"valid_loss": nnx.jit(next_token_loss)(model, IDS, None)[0]}

    with jax.set_mesh(mesh):
        for steps in (1, 2):
            trainer = fe.Trainer(Decoder(), optax.sgd(0.1), next_token_loss)
            result = fe.fit(trainer, lambda _: IDS, tmp_path, steps=steps, evaluate=evaluate)
    first, second = (record["valid_loss"] for record in result.records)
    assert (result.resumed_from, second < first) == (1, True)


@pytest.mark.parametrize("reduction", ["none", "sum"])
@pytest.mark.parametrize("axes", [("data", "fsdp", "vocab"), ("data", "model", "other")])
def test_each_device_takes_the_cross_entropy_of_its_own_tokens(axes, reduction):
    def loss(table, x, labels):
        return fe.ops.cross_entropy(x, table, None, labels, reduction=reduction, block_size=8).sum()

    inputs = (
        np.eye(5, 4, dtype="f4"),
        np.arange(128, dtype="f4").reshape(4, 8, 4) / 99,
        np.ones((4, 8), int),
    )
    step = jax.jit(jax.grad(loss))
    expected = np.asarray(step(*inputs))
    with jax.set_mesh(jax.make_mesh((4, 1, 1), axes, (AxisType.Auto,) * 3)):
        placed = inputs[0], *jax.device_put(inputs[1:], PartitionSpec("data"))
        compiled = step.lower(*placed).compile()
        np.testing.assert_allclose(compiled(*placed), expected, atol=1e-4)
    assert not re.search("all-gather|all-to-all", compiled.as_text())


def test_a_trainer_runs_code_that_names_explicit_axes():
    def objective(model, ids, rngs):
        x = model(ids, out_sharding=PartitionSpec("data"))
        return x.sum(), jnp.float32(1)

    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"))):
        zeros = nnx.with_partitioning(nnx.initializers.zeros, BY_ROW)
        trainer = fe.Trainer(
            nnx.Embed(4, 1, embedding_init=zeros, rngs=nnx.Rngs(0)), optax.sgd(1), objective
        )
        trainer.step(IDS)
    assert np.ravel(trainer.model.embedding.get_value().tolist()).tolist() == [-2, -2, -2, -6]


@pytest.mark.parametrize("sizes", ["data=4", "fsdp=4", "vocab=2,fsdp=2"])
def test_a_shared_table_stays_shared(sizes):
    def build():
        source, target = (
            nnx.Embed(8, 4, embedding_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
            for _ in range(2)
        )
        target.embedding = source.embedding
        return nnx.List([source, target])

    def objective(model, ids, rngs):
        return (model[0](ids) + 2 * model[1](ids)).sum(), jnp.float32(4)

    mesh = fe.make_mesh(sizes)
    trainer = fe.Trainer(fe.born_sharded(build, mesh), optax.sgd(1), objective, mesh=mesh)
    trainer.step(np.zeros(4, np.int32))
    model = trainer.whole_model()
    assert model[0].embedding is model[1].embedding
    assert model[0].embedding[0].tolist() == [-3] * 4
