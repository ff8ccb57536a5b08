"""Readies a pretrained model for more training."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from flax_embed._base.errors import InputError
from flax_embed._base.hashing import checksum
from flax_embed.encoder import surgery
from flax_embed.encoder.config import EncoderConfig
from flax_embed.inference.model import Model
from flax_embed.runner import recipe
from flax_embed.runner.opening import Run
from flax_embed.runner.settings import Spec, Value

logger = logging.getLogger(__name__)

_CONFIG_FIELDS = recipe.Architecture.declared().keys() & {
    field.name for field in dataclasses.fields(EncoderConfig)
}


def config_changes(settings: Mapping[str, Value]) -> dict[str, Any]:
    """Returns the fields of `EncoderConfig` that these settings decide, but for its length."""
    changes = {name: value for name, value in settings.items() if name in _CONFIG_FIELDS}
    if "dropout" not in settings:
        return changes
    rates = ("dropout", "attention_dropout", "embedding_dropout")
    return dict.fromkeys(rates, settings["dropout"]) | changes


def refit(model: Model, run: Run) -> tuple[int, tuple[Spec, ...]]:
    """Gives a model the length, dropout and other changes that the run asks for.

    Returns the sequence length to train at, and how the positions were extended, if they were.
    """
    asked, encoder = run.asked, model.encoder
    length = recipe.sequence_length(asked, run.hardware, model.config).max_length
    own_length = model.config.max_length
    specs: tuple[Spec, ...] = ()
    if length > own_length:
        extension = recipe.position_extension(asked, model.config)
        logger.info("Extending %d positions to %d: %s", own_length, length, extension.extend)
        encoder = surgery.with_length(encoder, length, extension.extend)
        specs = (extension,)
    elif "extend" in asked:
        raise InputError(f"`extend` needs a `max_length` past the model's {own_length}.")

    changes, replaced = config_changes(asked.values), {}
    if changes.get("segments") == "zeroed" and encoder.embed.segment_table is not None:
        replaced["embed/segment_table"] = jnp.zeros_like(encoder.embed.segment_table[...])
    model.forget_uses()
    model.encoder = surgery.rebuilt(encoder, replaced, **changes)
    return length, specs


def model_digest(model: Model) -> str:
    """Returns a checksum of a model's weights and vocabulary."""
    weights = surgery.weights(model.encoder).values()
    return checksum(np.ascontiguousarray(w).data for w in weights) + model.tokenizer.fingerprint
