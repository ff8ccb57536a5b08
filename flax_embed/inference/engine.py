"""Runs an encoder over any number of examples, packed into a small fixed set of shapes."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from flax_embed._base.hardware import compiler_options, device_memory
from flax_embed.data.batch import Batch
from flax_embed.data.examples import Example, collate, pack_examples
from flax_embed.encoder.encoder import Encoder

Reading = Callable[[Encoder, Batch], Array]
"""What to compute at each target: an array whose first axes are rows and targets."""

_SHORTEST_ROW, _USUAL_ROW = 32, 128
_CPU_TOKENS, _ACCELERATOR_TOKENS = 1024, 32_768
_MEMORY_SHARE = 0.1  # A run's training state may be on the device too.
_BY_ROWS = PartitionSpec("rows")


def hidden_states(encoder: Encoder, batch: Batch) -> Array:
    """The last layer's output."""
    return encoder(batch.rows, batch.targets)


def document_means(encoder: Encoder, batch: Batch) -> Array:
    """The last layer's output, averaged over the target's document."""
    return encoder.document_means(batch.rows, batch.targets)


def logits(encoder: Encoder, batch: Batch) -> Array:
    """The head's output."""
    return encoder.logits(batch.rows, batch.targets)


@functools.lru_cache(64)
def _reader(
    reading: Reading, mesh: Mesh | None
) -> Callable[[nnx.GraphDef, nnx.State, Batch], Array]:
    """Compiles `reading` for one device, or for each device of `mesh` to run on its own rows."""

    def read(graphdef: nnx.GraphDef, state: nnx.State, batch: Batch) -> Array:
        def own_rows(state: nnx.State, batch: Batch) -> Array:
            return reading(nnx.merge(graphdef, state), batch)

        if mesh is None:
            return own_rows(state, batch)
        specs = PartitionSpec(), _BY_ROWS
        split = jax.shard_map(
            own_rows, mesh=mesh, in_specs=specs, out_specs=_BY_ROWS, check_vma=False
        )
        return split(state, batch)

    return jax.jit(
        read, static_argnums=0, compiler_options=compiler_options(jax.local_devices()[0])
    )


def device_tokens(encoder: Encoder, length: int, share: float) -> int:
    """Returns how many tokens a device reads at once: enough to keep it busy, if those fit."""
    if encoder.compute.on_cpu:
        return _CPU_TOKENS
    config = encoder.config
    scores = config.num_heads * min(length, 2048)
    outputs = share * config.vocab_size if config.task == "masked_lm" else 0
    floats = 8 * config.features + 3 * config.mlp_features + 3 * (scores + outputs)
    fitting = int(_MEMORY_SHARE * device_memory() / (4 * floats))
    return min(_power_of_two(fitting + 1) // 2, _ACCELERATOR_TOKENS)


def chunk_tokens() -> int:
    """Returns how many tokens to give `run` at once, so that few of its batches are part empty."""
    busy = 0 if jax.default_backend() == "cpu" else jax.local_device_count() * _ACCELERATOR_TOKENS
    return max(1 << 18, 4 * busy)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class _Layout(NamedTuple):
    """One batch: the examples in each row, the rows' shape, and whether all devices share it."""

    rows: list[list[int]]
    length: int
    slots: int
    shared: bool


def _batches(encoder: Encoder, examples: Sequence[Example], share: float) -> Iterator[_Layout]:
    """Attention costs grow with a row's length, so long rows are opened only for long examples."""
    waiting = list(range(len(examples)))
    total = sum(len(example.ids) for example in examples)
    shortest = min(max(_power_of_two(total), _SHORTEST_ROW), _USUAL_ROW)
    while waiting:
        group = [examples[index] for index in waiting]
        length = max(_power_of_two(max(len(example.ids) for example in group)), shortest)
        slots = max(int(share * length), _power_of_two(max(len(e.targets) for e in group)))
        rows = [[waiting[i] for i in row] for row in pack_examples(group, length, slots)]
        if length > shortest:  # A row's first example is its longest.
            rows = [row for row in rows if len(examples[row[0]].ids) > length // 2]
        waiting = sorted(set(waiting).difference(*rows))
        # Each height is one more program to compile, so there are few.
        own = max(device_tokens(encoder, length, slots / length) // length, 1)
        heights = (own * jax.local_device_count(), own, 1 if encoder.compute.on_cpu else own // 16)
        height = next((height for height in heights if len(rows) > height // 2 > 0), 1)
        rows += [[]] * (-len(rows) % height)
        for start in range(0, len(rows), height):
            yield _Layout(rows[start : start + height], length, slots, height > own)


def run(
    encoder: Encoder, reading: Reading, examples: Sequence[Example], *, share: float = 0.125
) -> list[np.ndarray]:
    """Returns `reading` at each example's targets. `share` is about how many tokens are targets.

    Examples that are enough to fill them go to all of this process's devices.
    """
    graphdef, state = nnx.split(encoder)
    mesh = Mesh(jax.local_devices(), ("rows",))
    replicated = functools.cache(
        lambda: jax.device_put(state, NamedSharding(mesh, PartitionSpec()))
    )
    results: list[np.ndarray] = [np.empty(0)] * len(examples)
    in_flight: deque[tuple[list[list[int]], Array]] = deque()

    def collect() -> None:
        rows, outputs = in_flight.popleft()
        for members, values in zip(rows, np.asarray(outputs), strict=True):
            bounds = itertools.accumulate((len(examples[i].targets) for i in members), initial=0)
            for index, (start, end) in zip(members, itertools.pairwise(bounds), strict=True):
                results[index] = values[start:end].copy()

    for rows, length, slots, shared in _batches(encoder, examples, share):
        members = [[examples[index] for index in row] for row in rows]
        batch = collate(members, length, slots, pad_id=encoder.config.padding_id)
        read = _reader(reading, mesh if shared else None)
        in_flight.append((rows, read(graphdef, replicated() if shared else state, batch)))
        if len(in_flight) > 2:  # The host packs while the device works.
            collect()
    while in_flight:
        collect()
    return results
