"""The monitors that need a forward pass of the encoder."""

import dataclasses

import jax
import jax.numpy as jnp

from flax_embed import monitors
from flax_embed.data.batch import Batch
from flax_embed.encoder.encoder import Encoder

_SEQUENCES = 8
_TOKENS = 12


def probe(model: Encoder, batch: Batch) -> monitors.Monitors:
    """Reads the first few tokens of a few sequences, with and without their positions."""
    model = model.with_compute(dataclasses.replace(model.compute, attention="plain"))
    rows = jax.tree.map(lambda x: x[:_SEQUENCES, :_TOKENS], batch.rows)
    real = rows.documents > 0
    unplaced = rows._replace(positions=0 * rows.positions)
    hidden, without = jnp.split(model(jax.tree.map(lambda *x: jnp.vstack(x), rows, unplaced)), 2)
    embedded = model.embed(
        rows.ids, segments=rows.segments, positions=rows.positions, deterministic=True
    )
    return {
        **monitors.output(embedded, real),
        **monitors.cls(hidden.reshape(real.size, -1), (real & (rows.positions == 0)).ravel()),
        "position_effect": monitors.position_effect(hidden, without, real),
        "padding_share": monitors.padding_share(batch.rows.documents > 0),
    }
