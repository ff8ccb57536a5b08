"""Checks of the input layer apart from its token embeddings: positions, norm and inputs."""

from collections.abc import Iterator

import numpy as np
from jax.typing import ArrayLike

from flax_embed.diagnostics.checks.untrained import units
from flax_embed.diagnostics.findings import Finding, Severity, counted
from flax_embed.embedding import TransformerEmbedding

_SPAN = 8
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
    token_norm = _median_norm(token)
    if layer.position_table is not None:
        yield from _check_position_table(np.asarray(position_vectors(layer, 0)), token_norm)
    if position is not None and _median_norm(position) > _DROWNING_RATIO * token_norm > 0:
        ratio = _median_norm(position) / token_norm
        message = f"Position vectors are {ratio:.0f} times as long as tokens', so words look alike."
        fix = "Train with `--scale-tokens`, which multiplies token embeddings by √width."
        yield Finding("drowned_tokens", "warning", message, fix)
    if layer.norm is None:
        return
    parts = [part for part in (token, segment, position) if part is not None]
    variance = sum(np.median(part.var(1)) for part in parts)
    if layer.norm.epsilon > variance:
        message = f"The norm's epsilon, {layer.norm.epsilon:g}, is above its input's variance."
        yield Finding("norm", "warning", message, "Lower `--epsilon`, or raise `--init-stddev`.")
    if layer.norm.scale is not None and np.mean(layer.norm.scale[...] == 0) > 0.5:
        message = "Most of the norm's scale is zero, so the layer's output ignores its input."
        yield Finding("norm", "error", message, "Initialise it to 1, without weight decay.")


def _median_norm(vectors: np.ndarray) -> float:
    return float(np.median(np.linalg.norm(vectors, axis=1)))


def _check_position_table(table: np.ndarray, token_norm: float) -> Iterator[Finding]:
    if len(table) < 2 or not np.isfinite(table).all():
        return
    # A position is dead if it cannot be told from the one before.
    dead = 1 + np.flatnonzero(np.linalg.norm(np.diff(table, axis=0), axis=1) <= 1e-3 * token_norm)
    if len(dead):
        message = f"At {_positions(dead)}, the vector repeats the last, so word order is lost."
        fix = "Add positions with `--extend`, not with zeros, and check that they are trained."
        severity: Severity = "error" if len(dead) > len(table) // 2 else "warning"
        yield Finding("dead_positions", severity, message, fix, dead.tolist())
    # Training makes neighbours alike. Random vectors have cosines of about 1 / √width.
    directions = units(table if len(dead) else table - table.mean(0))
    cosines = np.einsum("ij,ij->i", directions[:-1], directions[1:])
    starts = np.arange(0, max(len(cosines) - _SPAN, 0) + 1, _SPAN)
    spans = np.array([np.median(part) for part in np.split(cosines, starts[1:])])
    noisy = spans < max(2 / np.sqrt(table.shape[1]), spans.max() / 4)
    untrained = np.flatnonzero(np.repeat(noisy, np.diff(starts, append=len(table))))
    if len(untrained := np.setdiff1d(untrained, np.r_[dead, dead - 1])) >= _SPAN:
        message = f"At about {_positions(untrained)}, the vectors still look random."
        fix = f"Keep texts under {untrained[0]} tokens (`--max-length`), or train on longer ones."
        if untrained[0] == 0:
            fix = "Train for longer, and check that the position embeddings are not frozen."
        yield Finding("untrained_positions", "warning", message, fix, untrained.tolist())


def _positions(found: np.ndarray) -> str:
    return f"{counted(len(found), 'position')}, from {found[0]} to {found[-1]}"


def check_inputs(
    size: int, ids: ArrayLike | None, positions: ArrayLike | None
) -> Iterator[Finding]:
    """Examines a batch that is meant for `size` embeddings."""
    if ids is not None:
        values = np.unique(ids)
        if len(outside := values[(values < 0) | (values >= size)]):
            message = f"The batch holds the id {outside[0]}, and there are {size:,} embeddings."
            fix = "Use the model's own tokenizer, and keep labels such as -100 out of the ids."
            yield Finding("ids", "error", message, fix, outside.tolist())
        elif values.max(initial=0) <= 1 and size > 2:
            message = "Every id is 0 or 1. These look like segment ids or an attention mask."
            yield Finding("ids", "error", message, "Pass the token ids first, and others by name.")
    if positions is not None and np.shape(positions)[-1] > 1 and np.ptp(np.asarray(positions)) == 0:
        message = "All position ids are equal, so a token gets the same vector wherever it stands."
        yield Finding("dead_positions", "error", message, "Count from 0, or leave `positions` out.")
