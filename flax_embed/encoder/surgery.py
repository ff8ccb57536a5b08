"""Makes a changed encoder from a pretrained one: longer, or with another head."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike
from jaxtyping import Array

from flax_embed import positions
from flax_embed._base.errors import InputError, check_choice
from flax_embed._base.options import Lengthening
from flax_embed._base.outputs import HeadName
from flax_embed._base.trees import named_leaves
from flax_embed.encoder.config import EncoderConfig
from flax_embed.encoder.encoder import Encoder, abstract_encoder, encoder_from_weights
from flax_embed.encoder.heads import Head


def weights(encoder: Encoder) -> dict[str, Array]:
    """Returns every weight, frozen ones too, by path."""
    return named_leaves(nnx.state(encoder))


def vocabulary_weights(encoder: Encoder) -> dict[str, Array]:
    """Returns the weights that have an entry for each token."""
    head = ("head/table", "head/bias") if encoder.config.has_masked_lm_head else ()
    return {p: w for p, w in weights(encoder).items() if p in ("embed/embedding", *head)}


def copied(encoder: Encoder) -> Encoder:
    """Returns an encoder that shares no array with this one."""
    return encoder_from_weights(encoder, {p: jnp.copy(w) for p, w in weights(encoder).items()})


def rebuilt(
    encoder: Encoder, replaced: Mapping[str, Array] | None = None, **changes: Any
) -> Encoder:
    """Returns the encoder under a changed configuration, with some weights replaced."""
    like = abstract_encoder(dataclasses.replace(encoder.config, **changes), encoder.compute)
    values = weights(encoder) | dict(replaced or {})
    for path, wanted in weights(like).items():
        if path not in values or values[path].shape != wanted.shape:
            raise InputError(f"The model's weights do not fit {changes}: {path} would change.")
    return encoder_from_weights(like, values)


def described(encoder: Encoder) -> EncoderConfig:
    """Returns the configuration that builds an encoder, which may have been changed in place.

    Raises:
      InputError: If none does, as with a layer of another kind in place of a projection.
    """
    layer = encoder.embed
    length = layer.max_length or encoder.config.max_length
    config = dataclasses.replace(encoder.config, max_length=length)
    built = abstract_encoder(config, encoder.compute)
    held, wanted = ({p: np.shape(w) for p, w in weights(e).items()} for e in (encoder, built))
    faults = [f"{path} is extra" for path in held if path not in wanted]
    faults += [f"{path} is missing" for path in wanted if path not in held]
    for path, shape in wanted.items():
        if held.get(path, shape) != shape:
            faults.append(f"{path} has shape {held[path]}, not {shape}")
    for name, value in vars(built.embed).items():
        if hasattr(config, name) and np.isscalar(value) and getattr(layer, name) != value:
            faults.append(f"embed.{name} is {getattr(layer, name)!r}, not {value!r}")
    if faults:
        raise InputError(
            f"The encoder is not the one that its configuration describes: {'; '.join(faults[:3])}."
            " For adapters, use `fe.lora.add`; to grow the vocabulary, `Model.add_tokens`."
        )
    return config


def with_length(encoder: Encoder, length: int, method: Lengthening) -> Encoder:
    """Returns an encoder for `length` tokens. Computed positions are interpolated by scaling."""
    check_choice("extend", method, Lengthening)
    config = encoder.config
    if method == "yarn" or (config.yarn_length and method != "extrapolate"):
        return _with_yarn(encoder, length, method)
    if config.positions == "learned":
        if method == "extrapolate":
            raise InputError("A position table cannot be extrapolated. Use 'interpolate'.")
        table = weights(encoder)["embed/position_table"]
        longer = positions.extend(table, length, method, reserved=config.position_offset)
        return rebuilt(encoder, {"embed/position_table": longer}, max_length=length)
    if method == "extrapolate" or config.positions not in ("rope", "sinusoidal"):
        return rebuilt(encoder, max_length=length)
    if method != "interpolate":
        raise InputError(
            f"`extend={method!r}` needs a position table. Use 'extrapolate' or 'interpolate'."
        )
    scale = config.position_scale * length / config.max_length
    return rebuilt(encoder, max_length=length, position_scale=scale)


def _with_yarn(encoder: Encoder, length: int, method: Lengthening) -> Encoder:
    config = encoder.config
    if config.positions != "rope":
        raise InputError(f"`extend='yarn'` needs RoPE. These positions are {config.positions}.")
    if method != "yarn" or (config.position_scale != 1 and not config.yarn_length):
        before = "yarn" if config.yarn_length else "interpolate"
        raise InputError(
            f"`extend={method!r}` cannot follow {before!r}, by which this model was extended. "
            f"Use {before!r} or 'extrapolate'."
        )
    trained = config.yarn_length or config.max_length
    return rebuilt(encoder, max_length=length, position_scale=length / trained, yarn_length=trained)


def with_head(
    encoder: Encoder,
    task: HeadName,
    labels: tuple[str, ...] = (),
    *,
    pooler: Mapping[str, ArrayLike],
    rngs: nnx.Rngs,
) -> Encoder:
    """Returns an encoder with a head for `task`, keeping of the old what transformers would."""
    old = encoder.config
    if (old.task, old.labels) == (task, labels):
        return encoder
    config = dataclasses.replace(old, task=task, labels=labels)
    head = Head(config, encoder.embed.embedding.shape[1], compute=encoder.compute, rngs=rngs)
    fresh = named_leaves({"head": nnx.state(head)})
    both_pooled = old.has_pooled_head and config.has_pooled_head
    if both_pooled or (config.head_norm and old.outputs is not None):  # Keeps the dense layer.
        fresh = {path: x for path, x in fresh.items() if path in ("head/table", "head/bias")}
    elif config.reuse_pooler and config.has_pooled_head and pooler:
        fresh["head/dense/kernel"] = jnp.asarray(pooler["pooler.dense.weight"], jnp.float32).T
        fresh["head/dense/bias"] = jnp.asarray(pooler["pooler.dense.bias"], jnp.float32)
    return rebuilt(encoder, fresh, task=task, labels=labels)


class UsedEmbeddings:
    """Trains just the embeddings of the tokens that some data uses.

    The others would get no gradient, yet on a small model their Adam update is a third of a step.
    """

    def __init__(self, encoder: Encoder, ids: np.ndarray) -> None:
        self._padding_id = encoder.config.padding_id
        self._table = np.array(encoder.embed.embedding[...])
        self._used = np.union1d(ids, [self._padding_id])
        self.encoder = rebuilt(
            encoder,
            {"embed/embedding": jnp.asarray(self._table[self._used])},
            vocab_size=len(self._used),
            padding_id=int(self.renumber(self._padding_id)),
        )

    def renumber(self, ids: ArrayLike) -> np.ndarray:
        """Returns what the narrow encoder calls some of the used ids."""
        return np.searchsorted(self._used, np.asarray(ids)).astype(np.int32)

    def widen(self, narrow: Encoder) -> Encoder:
        """Returns the encoder with the trained embeddings back among all the others."""
        table = self._table.copy()
        table[self._used] = np.asarray(narrow.embed.embedding[...])
        whole = {"embed/embedding": jax.device_put(table)}
        return rebuilt(narrow, whole, vocab_size=len(table), padding_id=self._padding_id)
