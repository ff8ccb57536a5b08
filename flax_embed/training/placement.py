"""Puts models and batches on a mesh: by our rules, or as the model's own partitioning says."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, Self, TypeVar

import jax
from flax import nnx
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from flax_embed._base.arrays import map_data
from flax_embed._base.errors import InputError
from flax_embed._base.sharding import MESH_AXES, state_layout
from flax_embed._base.trees import map_named, named_leaves
from flax_embed.training.mesh import check_batch_size, make_mesh, with_all_axes

Module = TypeVar("Module", bound=nnx.Module)

_BATCH_NAMES = ("data", "batch", "fsdp")  # These split the batch even if they split weights too.


@dataclasses.dataclass(frozen=True, eq=False)
class MeshLayout:
    """Where a model's arrays and a batch go.

    Attributes:
      mesh: With automatic axes: ours, or the caller's if the model is partitioned over them.
      batch_axes: Those that split a batch.
      partitioned: The shape and the partitioning of each weight that has its own, by path.
      callers_mesh: The caller's, if `mesh` stands in for its explicit axes.
    """

    mesh: Mesh
    batch_axes: tuple[str, ...] = MESH_AXES
    partitioned: Mapping[str, tuple[tuple[int, ...], PartitionSpec]] = dataclasses.field(
        default_factory=dict
    )
    callers_mesh: Mesh | None = None

    @classmethod
    def of(cls, weights: nnx.State, mesh: Mesh | None) -> Self:
        """Reads the weights' partitioning. By default the mesh is theirs, or else all devices."""
        leaves = named_leaves(weights)
        shardings = {path: getattr(x, "sharding", None) for path, x in leaves.items()}
        placed = {
            path: sharding
            for path, sharding in shardings.items()
            # A weight that only our own axes split may come from a trainer on another mesh.
            if isinstance(sharding, NamedSharding) and _axes(sharding.spec) - {"fsdp", "vocab"}
        }
        annotated = named_leaves(nnx.get_partition_spec(weights))
        specs = {path: sharding.spec for path, sharding in placed.items()}
        specs |= {path: spec for path, spec in annotated.items() if _axes(spec)}
        if mesh is None:
            meshes = (getattr(shardings[path], "mesh", None) for path in specs)
            mesh = next((x for x in meshes if isinstance(x, Mesh)), None) or make_mesh()
        names = set(mesh.axis_names)
        own = {path: (leaves[path].shape, x) for path, x in specs.items() if _axes(x) & names}
        for path, (_, spec) in own.items():
            if missing := _axes(spec) - names:
                raise InputError(
                    f"{path} is partitioned over {min(missing)!r}, which `mesh` lacks."
                )
        if not own or mesh.axis_names == MESH_AXES:
            return cls(with_all_axes(mesh), MESH_AXES, own)
        taken = set().union(*(_axes(spec) for _, spec in own.values()))
        batch_axes = tuple(x for x in mesh.axis_names if x in _BATCH_NAMES or x not in taken)
        return cls(_automatic(mesh), batch_axes, own, mesh if mesh.explicit_axes else None)

    def shardings(self, tree: PyTree) -> PyTree:
        """Returns each weight's sharding, or that of optimiser state, whose path ends in one's."""
        ours = self.mesh.axis_names == MESH_AXES
        defaults = named_leaves(state_layout(self.mesh, tree)) if ours else {}

        def sharding(path: str, leaf: Any) -> NamedSharding:
            parts = path.split("/")
            for start in range(len(parts)):
                shape, spec = self.partitioned.get("/".join(parts[start:]), (None, PartitionSpec()))
                if shape == leaf.shape:
                    return NamedSharding(self.mesh, spec)
            return defaults.get(path, self.replicated)

        return map_named(sharding, tree)

    @property
    def replicated(self) -> NamedSharding:
        """The sharding of an array that every device holds whole."""
        return NamedSharding(self.mesh, PartitionSpec())

    @property
    def micro_batches(self) -> NamedSharding:
        """The sharding of a stack of micro-batches."""
        return NamedSharding(self.mesh, PartitionSpec(None, self.batch_axes or None))

    def place_batch(self, batch: PyTree, micro_batches: int) -> PyTree:
        """Splits this process's share of a batch into micro-batches, on its devices."""
        local = sum(
            device.process_index == jax.process_index() for device in self.mesh.devices.flat
        )
        shards = math.prod(self.mesh.shape[axis] for axis in self.batch_axes)
        size = len(jax.tree.leaves(batch)[0])
        check_batch_size(max(shards * local // self.mesh.size, 1), size, micro_batches)

        def dealt(x: Any) -> Any:
            if isinstance(x, jax.Array) and jax.typeof(x).sharding.mesh.explicit_axes:
                x = jax.device_get(x)  # It could not be reshaped across its shards.
            return x.reshape(-1, micro_batches, *x.shape[1:]).swapaxes(0, 1)

        return jax.make_array_from_process_local_data(
            self.micro_batches, jax.tree.map(dealt, batch)
        )

    def place_weights(self, weights: PyTree) -> PyTree:
        """Lays weights out on the mesh. Where each process has its own, the leader's are taken.

        Their own can differ by more than rounding: a singular vector's sign may follow the number
        of threads.
        """

        def place(x: Any, sharding: NamedSharding) -> jax.Array:
            if not self.mesh.is_multi_process or not getattr(x, "is_fully_addressable", True):
                return jax.device_put(x, sharding)
            leaders = multihost_utils.broadcast_one_to_all(x)
            return jax.make_array_from_callback(x.shape, sharding, leaders.__getitem__)

        return map_data(place, weights, self.shardings(weights))

    def on_callers_mesh(self, weights: PyTree) -> PyTree:
        """Returns placed weights with the types of axes that their model was built for."""
        if (mesh := self.callers_mesh) is None:
            return weights
        return map_data(lambda x: jax.device_put(x, x.sharding.update(mesh=mesh)), weights)

    def run(self, function: Callable[..., Any], weights: PyTree, batch: PyTree, *rest: Any) -> Any:
        """Calls a model's code inside the step, on the caller's explicit axes if it names them."""
        try:
            return function(weights, batch, *rest)
        except ValueError:  # As for an `out_sharding=`, which automatic axes refuse.
            if self.callers_mesh is None:
                raise
        specs = jax.tree.map(lambda x: x.spec, self.shardings(weights))
        inputs = specs, PartitionSpec(self.batch_axes or None), *[PartitionSpec()] * len(rest)
        axes = self.callers_mesh.explicit_axes
        explicit = jax.sharding.explicit_axes(function, axes=axes, in_sharding=inputs)
        return explicit(weights, batch, *rest)


def _automatic(mesh: Mesh) -> Mesh:
    return Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))


def _axes(spec: PartitionSpec) -> set[str]:
    return set(jax.tree.leaves(tuple(spec)))


def born_sharded(build: Callable[[], Module], mesh: Mesh) -> Module:
    """Builds a model so that no device ever holds more than its share of the weights.

    Several processes cannot do that: an initialiser may compute on the host, and each would get
    other values. There process 0's model is built on one device, and then sharded.

    Args:
      build: Returns a new model. It must be traceable by `jax.jit`.
      mesh: From `make_mesh`, or the one that the model's initialisers are partitioned over.

    Returns:
      The model, laid out as `Trainer` keeps it on that mesh. Shared weights stay shared.

    Example::

        mesh = fe.make_mesh("fsdp=4")
        encoder = fe.born_sharded(lambda: fe.Encoder(config, rngs=nnx.Rngs(0)), mesh)
    """
    if mesh.axis_names == MESH_AXES and mesh.shape["data"] == mesh.size:
        return build()  # Each device gets all of them, and compiling would only take time.
    if mesh.is_multi_process and mesh.axis_names == MESH_AXES:
        graphdef, weights = nnx.split(build())
        return nnx.merge(graphdef, MeshLayout.of(weights, mesh).place_weights(weights))
    # As a pytree, a module would come out of `jit` with a copy for each use of a shared weight.
    traced = jax.jit(lambda: nnx.split(build()))
    with jax.set_mesh(_automatic(mesh)):
        graphdef, shapes = traced.eval_shape()
    layout = MeshLayout.of(shapes, mesh)
    with jax.set_mesh(layout.mesh):
        weights = jax.jit(lambda: traced()[1], out_shardings=layout.shardings(shapes))()
    return nnx.merge(graphdef, layout.on_callers_mesh(weights))
