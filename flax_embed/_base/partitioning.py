"""Keeps a caller's partitioning: Flax's metadata round a weight, and arrays' shardings."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx
from flax.core import meta
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from flax_embed._base.errors import InputError


def map_boxed(function: Callable[[Any], Array], weight: Any) -> Any:
    """Applies `function` to an array, or to the array in one of Flax's boxes, which is kept."""
    result = function(unboxed(weight))
    if isinstance(weight, nnx.VariableMetadata):  # What a partitioned NNX initialiser returns.
        return dataclasses.replace(weight, raw_value=result)
    if isinstance(weight, nnx.Variable):
        return weight.replace(result)
    return weight.replace_boxed(result) if isinstance(weight, meta.AxisMetadata) else result


def unboxed(weight: Any) -> Any:
    """Returns the array in one of Flax's boxes, or `weight` itself."""
    if isinstance(weight, nnx.VariableMetadata):
        return weight.raw_value
    if isinstance(weight, nnx.Variable):
        return weight.get_value()
    return weight.unbox() if isinstance(weight, meta.AxisMetadata) else weight


def as_its_box_says(weight: Any) -> Any:
    """Shards a new Linen weight on explicit axes, where Linen only asserts that it is sharded."""
    axes = jax.sharding.get_abstract_mesh().explicit_axes
    if not (axes and isinstance(weight, meta.Partitioned)):
        return weight
    if not set(jax.tree.leaves(weight.names)) <= set(axes):  # They are logical names.
        return weight
    return weight.replace_boxed(jax.sharding.reshard(weight.value, weight.get_partition_spec()))


def is_box(node: Any) -> bool:
    """Whether a node of a parameter tree is Flax's box round one weight."""
    return isinstance(node, nnx.Variable | meta.AxisMetadata)


def keeps_partitioning(function: Callable[..., Array]) -> Callable[..., Any]:
    """Has a function from a table to a table return the box and the sharding that it was given.

    Where the result does not split evenly, a bare array is left as it is. A box would then state
    a sharding that cannot be had, which is an error.
    """

    @functools.wraps(function)
    def keeping(table: Any, *args: Any, **kwargs: Any) -> Any:
        def apply(old: Any) -> Array:
            new, sharding = function(old, *args, **kwargs), _sharding(table)
            if sharding is None:
                return new
            try:
                sharding.shard_shape(new.shape)
            except ValueError:
                if old is table:
                    return new
                raise InputError(
                    f"A table of shape {new.shape} does not split evenly as {sharding.spec}, "
                    f"on the mesh {dict(sharding.mesh.shape)}. Round its size up."
                ) from None
            if not isinstance(new, jax.core.Tracer):
                return jax.device_put(new, sharding)
            if sharding.mesh.explicit_axes:
                return jax.sharding.reshard(new, sharding)
            return jax.lax.with_sharding_constraint(new, sharding)

        return map_boxed(apply, table)

    return keeping


def _sharding(weight: Any) -> NamedSharding | None:
    """Returns how a weight is split, if it is. Traced on automatic axes, only its box can tell."""
    x = unboxed(weight)
    traced = isinstance(x, jax.core.Tracer)
    sharding = jax.typeof(x).sharding if traced else getattr(x, "sharding", None)
    if not isinstance(sharding, NamedSharding):
        return None
    if traced and isinstance(weight, nnx.Variable | meta.Partitioned):
        flax = nnx if isinstance(weight, nnx.Variable) else meta
        stated = unboxed(flax.get_partition_spec(weight))
        if set(jax.tree.leaves(tuple(stated))) <= set(sharding.mesh.auto_axes):
            sharding = NamedSharding(sharding.mesh, stated)
    return sharding if any(sharding.spec) else None


def with_auto_axes(function: Callable[..., Any], *args: PyTree, batched: bool = True) -> Any:
    """Returns `function(*args)`, leaving to the compiler how to split its inside on explicit axes.

    There every gather, reshape and hand-written gradient would otherwise have to state a sharding.
    If `batched`, the results' first axis is split like that of the first array outside a module.
    `function` must not change its arguments, though it may draw from an `nnx.Rngs`.
    """
    arrays = [x for x in jax.tree.leaves(args) if isinstance(x, jax.Array)]
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)]
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    if mesh is None or not mesh.explicit_axes:
        return function(*args)
    first = jax.tree.leaves([x for x in args if not isinstance(x, nnx.Module)])[0]
    axes = tuple(jax.typeof(first).sharding.spec)[:1] if batched else ()
    args = tuple(x.fork() if isinstance(x, nnx.Rngs) else x for x in args)
    sharding = NamedSharding(mesh, PartitionSpec(*axes))
    # Outside `jit`, `auto_axes` would need the caller to have set the mesh.
    automatic = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=sharding)
    return jax.jit(automatic)(*args)
