"""Which weights the input layer has and how they start, for its NNX and Linen modules alike."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.typing import Dtype, Initializer
from jaxtyping import Array, PRNGKeyArray

from flax_embed._base import options
from flax_embed._base.errors import InputError, check_choice, check_positive
from flax_embed._base.partitioning import as_its_box_says, map_boxed, unboxed
from flax_embed.ops.embedding_spec import EmbeddingSpec
from flax_embed.ops.functions import check_ids


class Table(NamedTuple):
    """An embedding table that is yet to be made."""

    init: Initializer
    shape: tuple[int, int]
    trained: bool = True


def planned_tables(
    spec: EmbeddingSpec,
    *,
    num_embeddings: int,
    max_length: int,
    segments: options.Segments,
    num_segments: int,
    zero_padding: bool,
    embedding_init: Initializer,
    segment_init: Initializer,
    position_init: Initializer,
) -> dict[str, Table]:
    """Returns the layer's tables by name, in the order in which they draw their keys."""
    spec.refuse_unread_options()
    check_choice("segments", segments, options.Segments)
    check_positive(num_embeddings=num_embeddings, max_length=max_length, num_segments=num_segments)
    if spec.padding_id is not None:
        check_ids(spec.padding_id, num_embeddings, name="padding_id")
    zeroed = spec.padding_id if zero_padding else None
    width = spec.token_features
    tables = {
        "embedding": Table(
            checked("embedding_init", embedding_init, zeroed), (num_embeddings, width)
        )
    }
    if segments != "off":
        init = checked("segment_init", segment_init, slice(None) if segments == "zeroed" else None)
        tables["segment_table"] = Table(init, (num_segments, width), trained=segments == "on")
    if spec.positions == "learned":
        shape = spec.position_offset + max_length, spec.position_features
        tables["position_table"] = Table(checked("position_init", position_init), shape)
    return tables


def checked(name: str, init: Initializer, zeroed: int | slice | None = None) -> Any:
    """Wraps an initialiser, to refuse another shape and to zero some rows, keeping Flax's box."""

    def initialise(key: PRNGKeyArray, shape: Sequence[int], dtype: Dtype) -> Any:
        def settle(values: Any) -> Array:
            if np.shape(values) != tuple(shape):
                raise InputError(f"`{name}` gave shape {np.shape(values)}, not {tuple(shape)}.")
            values = jnp.asarray(values, dtype)
            if zeroed is None:
                return values
            is_zeroed = np.zeros((shape[0], 1), bool)
            is_zeroed[zeroed] = True
            return jnp.where(is_zeroed, 0, values)

        return map_boxed(settle, as_its_box_says(init(key, shape, dtype)))

    return initialise


def options_for_tables(
    tokens: Any, positions: Any, segments: Any, weights: dict[str, Any], given: dict[str, Any]
) -> dict[str, Any]:
    """Returns the constructor's arguments for a layer of just these weights."""
    scheme = positions if isinstance(positions, str) else "none" if positions is None else "learned"
    if isinstance(positions, str) and scheme == "learned":
        raise InputError("Give learned `positions` as their table.")
    arrays = {
        "embedding": tokens,
        "position": positions if scheme == "learned" else None,
        "segment": segments,
        **weights,
    }
    arrays = {name: map_boxed(_as_floats, x) for name, x in arrays.items() if x is not None}
    shapes = {name: np.shape(unboxed(array)) for name, array in arrays.items()}
    for name in shapes.keys() & {"embedding", "position", "segment", "projection"}:
        if len(shapes[name]) != 2:
            raise InputError(f"The {name} table has shape {shapes[name]}, and must be a matrix.")

    norm = "on" if "norm_bias" in arrays else "scale" if "norm_scale" in arrays else "off"
    chosen = {"norm": norm, "param_dtype": jnp.result_type(unboxed(arrays["embedding"]))} | given
    lacking = {"norm_scale": ("plain", "off"), "norm_bias": ("scale", "rms", "plain", "off")}
    for name in arrays.keys() & lacking.keys():
        if chosen["norm"] in lacking[name]:
            raise InputError(f"`norm={chosen['norm']!r}` has no `{name}`.")
    if "projection_bias" in arrays and "projection" not in arrays:
        raise InputError("`projection_bias` needs a `projection`.")

    num_embeddings, width = shapes["embedding"]
    implied: dict[str, Any] = {"num_embeddings": num_embeddings, "positions": scheme}
    if "position" in shapes:
        implied["max_length"] = shapes["position"][0] - given.get("position_offset", 0)
    if given.get("combine") == "concat":
        taken = shapes["position"][1] if "position" in shapes else given.get("position_features")
        if taken is None:
            raise InputError("`combine='concat'` needs a position table, or `position_features`.")
        implied["position_features"] = taken
        width += taken
    implied |= {"embedding_features": width, "features": shapes.get("projection", (width,))[-1]}
    if "projection" in shapes and implied["features"] == width:
        raise InputError(
            f"A `projection` must change the width, but has shape {shapes['projection']}."
        )
    if "segment" in shapes:
        implied["num_segments"] = shapes["segment"][0]
    implied["segments"] = "off" if segments is None else "on"
    implied |= {f"{name}_init": _constant(array) for name, array in arrays.items()}
    if clashes := [name for name in implied if given.get(name, implied[name]) != implied[name]]:
        raise InputError(f"`{clashes[0]}` follows from the tables. Leave it out.")
    return {"zero_padding": False} | chosen | implied


def _as_floats(values: Any) -> Any:
    array = values if isinstance(values, jax.Array) else np.asarray(values)
    return array if jnp.issubdtype(array.dtype, jnp.floating) else array.astype(np.float32)


def _constant(weight: Any) -> Initializer:
    """Returns an initialiser of copies, so that a donated layer leaves `weight` whole."""
    if isinstance(weight, nnx.Variable):
        weight = nnx.VariableMetadata(weight.get_value(), metadata=weight.get_metadata())
    return lambda key, shape, dtype: map_boxed(lambda x: jnp.array(x, dtype), weight)
