"""Checks of the input layer apart from its token table: positions, the norm, and what it is fed."""

from collections.abc import Iterator

import numpy as np
from jax.typing import ArrayLike

from flax_embed.diagnostics.checks.untrained import units
from flax_embed.diagnostics.findings import Finding, counted
from flax_embed.embedding import TransformerEmbedding

_STRETCH = 8
_DROWNING_RATIO = 10
_SAMPLE_LENGTH = 512


def position_vectors(layer: TransformerEmbedding, length: int) -> np.ndarray | None:
    """Returns what the layer adds at each of its positions, or at the first `length`."""
    added = layer.parts(np.zeros(layer.max_length or length, int))[2]
    return None if added is None else np.asarray(added)


def check_layer(layer: TransformerEmbedding) -> Iterator[Finding]:
    """Examines the positions, their size beside the tokens, and the norm."""
    if layer.positions == "none":
        message = "The model has no positions, so it reads a text as a bag of words."
        yield Finding("dead_positions", "warning", message, "Train with `--positions rope`.")
    count = min(layer.max_length or _SAMPLE_LENGTH, _SAMPLE_LENGTH)
    ids = np.linspace(0, layer.embedding.shape[0] - 1, count).astype(int)
    token, segment, position = (p if p is None else np.asarray(p) for p in layer.parts(ids))
    assert token is not None
    if layer.position_table is not None:
        yield from _check_position_table(np.asarray(position_vectors(layer, 0)), _size(token))
    if position is not None and _size(position) > _DROWNING_RATIO * _size(token) > 0:
        yield Finding(
            "drowned_tokens",
            "warning",
            f"Position vectors are {_size(position) / _size(token):.0f} times as long as token "
            "vectors, so different words at one position look alike.",
            "Train with `--scale-tokens`, which multiplies token vectors by √width.",
        )
    if layer.norm is None:
        return
    parts = [part for part in (token, segment, position) if part is not None]
    variance = sum(np.median(part.var(1)) for part in parts)
    if layer.norm.epsilon > variance:
        message = f"The norm's epsilon, {layer.norm.epsilon:g}, is above its input's variance."
        yield Finding("norm", "warning", message, "Lower `--epsilon`, or raise `--init-stddev`.")
    if layer.norm.scale is not None and np.mean(layer.norm.scale[...] == 0) > 0.5:
        message = "Most of the norm's scale is zero, so the layer's output ignores its input."
        yield Finding("norm", "error", message, "Start the scale at 1, without weight decay.")


def _size(vectors: np.ndarray) -> float:
    return float(np.median(np.linalg.norm(vectors, axis=1)))


def _check_position_table(table: np.ndarray, token_size: float) -> Iterator[Finding]:
    if len(table) < 2 or not np.isfinite(table).all():
        return
    # A position is dead if it cannot be told from the one before.
    dead = 1 + np.flatnonzero(np.linalg.norm(np.diff(table, axis=0), axis=1) <= 1e-3 * token_size)
    if len(dead):
        yield Finding(
            "dead_positions",
            "error" if len(dead) > len(table) // 2 else "warning",
            f"At {counted(len(dead), 'position')}, from {dead[0]} to {dead[-1]}, the vector is "
            "that of the position before, so word order is lost there.",
            "Lengthen a table with `--extend`, not with zeros, and check that it is being trained.",
            dead.tolist(),
        )
    # Training makes neighbours alike. Random rows have cosines of about 1 / √width.
    directions = units(table - table.mean(0) * (len(dead) == 0))
    cosines = np.einsum("ij,ij->i", directions[:-1], directions[1:])
    starts = np.arange(0, max(len(cosines) - _STRETCH, 0) + 1, _STRETCH)
    stretches = np.array([np.median(part) for part in np.split(cosines, starts[1:])])
    noisy = stretches < max(2 / np.sqrt(table.shape[1]), stretches.max() / 4)
    untrained = np.flatnonzero(np.repeat(noisy, np.diff(starts, append=len(table))))
    if len(untrained := np.setdiff1d(untrained, np.r_[dead, dead - 1])) >= _STRETCH:
        yield Finding(
            "untrained_positions",
            "warning",
            f"At {counted(len(untrained), 'position')}, from about {untrained[0]} to "
            f"{untrained[-1]}, the vectors are still as random as at the start.",
            f"Keep texts under {untrained[0]} tokens with `--max-length`, or train on longer ones."
            if untrained[0]
            else "Train for longer, and check that the position table is not frozen.",
            untrained.tolist(),
        )


def check_inputs(
    rows: int, ids: ArrayLike | None, positions: ArrayLike | None
) -> Iterator[Finding]:
    """Examines a batch that is meant for a table of so many `rows`."""
    if ids is not None:
        values = np.unique(ids)
        if len(outside := values[(values < 0) | (values >= rows)]):
            yield Finding(
                "ids",
                "error",
                f"The batch holds the id {outside[0]}, and the table has {rows:,} rows.",
                "Use the table's own tokenizer, and keep labels such as -100 out of the ids.",
                outside.tolist(),
            )
        elif values.max(initial=0) <= 1 and rows > 2:
            message = "Every id is 0 or 1. These look like segment ids or an attention mask."
            yield Finding("ids", "error", message, "Pass the token ids first, and others by name.")
    if positions is not None and np.shape(positions)[-1] > 1 and np.ptp(np.asarray(positions)) == 0:
        message = "All position ids are equal, so a token gets the same vector wherever it stands."
        yield Finding("dead_positions", "error", message, "Count from 0, or leave `positions` out.")
