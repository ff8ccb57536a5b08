"""Runs an encoder over any number of examples, packed into a small fixed set of shapes."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array

from flax_embed.data.batch import Batch
from flax_embed.data.examples import Example, assign_rows, fill_rows
from flax_embed.hardware import tokens_per_batch
from flax_embed.model.encoder import Encoder

Reading = Callable[[Encoder, Batch], Array]
"""What to compute at each target: an array whose first axes are rows and targets."""

_SHORTEST_ROW, _USUAL_ROW = 32, 128


def hidden_states(encoder: Encoder, batch: Batch) -> Array:
    """The last layer's output."""
    return encoder(batch.rows, batch.targets)


def document_means(encoder: Encoder, batch: Batch) -> Array:
    """The last layer's output, averaged over the target's document."""
    return encoder.document_means(batch.rows, batch.targets)


def logits(encoder: Encoder, batch: Batch) -> Array:
    """The head's output."""
    return encoder.logits(batch.rows, batch.targets)


@partial(jax.jit, static_argnums=(0, 1))
def _read(reading: Reading, graphdef: nnx.GraphDef, state: nnx.State, batch: Batch) -> Array:
    # An accelerator's default would round float32 operands to 10 bits or fewer.
    with jax.default_matmul_precision("highest"):
        return reading(nnx.merge(graphdef, state), batch)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _batches(
    examples: Sequence[Example], share: float
) -> Iterator[tuple[list[list[int]], int, int]]:
    """Yields the examples in each row of a batch, the rows' length, and their target slots.

    Attention costs grow with a row's length, so long rows are opened only for long examples.
    """
    waiting = list(range(len(examples)))
    total = sum(len(example.ids) for example in examples)
    shortest = min(max(_power_of_two(total), _SHORTEST_ROW), _USUAL_ROW)
    while waiting:
        group = [examples[index] for index in waiting]
        length = max(_power_of_two(max(len(example.ids) for example in group)), shortest)
        slots = max(int(share * length), _power_of_two(max(len(e.targets) for e in group)))
        rows = [[waiting[i] for i in row] for row in assign_rows(group, length, slots)]
        if length > shortest:  # A row's first example is its longest.
            rows = [row for row in rows if len(examples[row[0]].ids) > length // 2]
        waiting = sorted(set(waiting).difference(*rows))
        height = max(tokens_per_batch() // 2 // length, 1)
        height = height if len(rows) > height // 2 else 1
        rows += [[]] * (-len(rows) % height)
        for start in range(0, len(rows), height):
            yield rows[start : start + height], length, slots


def run(
    encoder: Encoder, reading: Reading, examples: Sequence[Example], *, share: float = 0.125
) -> list[np.ndarray]:
    """Returns `reading` at each example's targets. `share` is about how many tokens are targets."""
    graphdef, state = nnx.split(encoder)
    results: list[np.ndarray] = [np.empty(0)] * len(examples)
    in_flight: deque[tuple[list[list[int]], Array]] = deque()

    def collect() -> None:
        rows, outputs = in_flight.popleft()
        for members, values in zip(rows, np.asarray(outputs), strict=True):
            bounds = itertools.accumulate((len(examples[i].targets) for i in members), initial=0)
            for index, (start, end) in zip(members, itertools.pairwise(bounds), strict=True):
                results[index] = values[start:end].copy()

    for rows, length, slots in _batches(examples, share):
        members = [[examples[index] for index in row] for row in rows]
        batch = fill_rows(members, length, slots, pad_id=encoder.config.padding_id)
        in_flight.append((rows, _read(reading, graphdef, state, batch)))
        if len(in_flight) > 2:  # The host packs while the device works.
            collect()
    while in_flight:
        collect()
    return results
