"""The monitors that need a forward pass of the encoder."""

import dataclasses

import jax
import jax.numpy as jnp

from flax_embed import monitors
from flax_embed.data.batch import Batch
from flax_embed.encoder.encoder import Encoder

_ROWS, _COLUMNS = 8, 12


def probe(model: Encoder, batch: Batch) -> monitors.Monitors:
    """Reads the first few tokens of a few rows, once as they are and once without positions."""
    model = model.with_compute(dataclasses.replace(model.compute, attention="plain"))
    rows = jax.tree.map(lambda x: x[:_ROWS, :_COLUMNS], batch.rows)
    real, unplaced = rows.documents > 0, rows._replace(positions=0 * rows.positions)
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
