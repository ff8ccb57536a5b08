"""Runs an encoder over any number of examples, packed into a small fixed set of shapes."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from flax_embed._base.hardware import compiler_options, device_memory
from flax_embed.data.batch import Batch
from flax_embed.data.examples import Example, collate, pack_examples
from flax_embed.encoder.encoder import Encoder, mean_pool

ApplyFn = Callable[[Encoder, Batch], Array]
"""What to compute at each target: an array whose first axes are sequences and targets."""

_SHORTEST_LENGTH = 32
_USUAL_LENGTH = 128
_CPU_TOKENS = 1024
_ACCELERATOR_TOKENS = 32_768
_MEMORY_SHARE = 0.1  # A run's training state may be on the device too.


def hidden_states(encoder: Encoder, batch: Batch) -> Array:
    """The last layer's output."""
    return encoder(batch.rows, batch.targets)


def document_means(encoder: Encoder, batch: Batch) -> Array:
    """The last layer's output, averaged over the target's document."""
    return mean_pool(encoder(batch.rows), batch.rows, batch.targets)


def logits(encoder: Encoder, batch: Batch) -> Array:
    """The head's output."""
    return encoder.logits(batch.rows, batch.targets)


@functools.lru_cache(64)
def _compiled(apply_fn: ApplyFn, mesh: Mesh | None) -> Callable[..., Array]:
    """Compiles `apply_fn` for one device, or for each device of `mesh` and its own sequences."""

    def apply(graphdef: nnx.GraphDef, state: nnx.State, batch: Batch) -> Array:
        def on_one_device(state: nnx.State, batch: Batch) -> Array:
            return apply_fn(nnx.merge(graphdef, state), batch)

        if mesh is None:
            return on_one_device(state, batch)
        split = PartitionSpec("batch")
        specs: dict[str, Any] = {"in_specs": (PartitionSpec(), split), "out_specs": split}
        return jax.shard_map(on_one_device, mesh=mesh, check_vma=False, **specs)(state, batch)

    options = compiler_options(jax.local_devices()[0])
    return jax.jit(apply, static_argnums=0, compiler_options=options)


def device_tokens(encoder: Encoder, length: int, share: float) -> int:
    """Returns how many tokens a device reads at once: enough to keep it busy, if those fit."""
    if encoder.compute.on_cpu:
        return _CPU_TOKENS
    config = encoder.config
    scores = config.num_heads * min(length, 2048)
    outputs = share * config.vocab_size if config.has_masked_lm_head else 0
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
    """One batch: the examples in each sequence, their shape, and whether all devices share it."""

    sequences: list[list[int]]
    length: int
    slots: int
    shared: bool


def _batches(encoder: Encoder, examples: Sequence[Example], share: float) -> Iterator[_Layout]:
    """Attention's cost grows with length, so long sequences are opened only for long examples."""
    waiting = list(range(len(examples)))
    total = sum(len(example.ids) for example in examples)
    shortest = min(max(_power_of_two(total), _SHORTEST_LENGTH), _USUAL_LENGTH)
    while waiting:
        group = [examples[index] for index in waiting]
        length = max(_power_of_two(max(len(example.ids) for example in group)), shortest)
        slots = max(int(share * length), _power_of_two(max(len(e.targets) for e in group)))
        sequences = [[waiting[i] for i in packed] for packed in pack_examples(group, length, slots)]
        if length > shortest:  # A sequence's first example is its longest.
            sequences = [s for s in sequences if len(examples[s[0]].ids) > length // 2]
        waiting = sorted(set(waiting).difference(*sequences))
        # Each batch size is one more program to compile, so there are few.
        own = max(device_tokens(encoder, length, slots / length) // length, 1)
        sizes = (own * jax.local_device_count(), own, 1 if encoder.compute.on_cpu else own // 16)
        size = next((size for size in sizes if len(sequences) > size // 2 > 0), 1)
        sequences += [[]] * (-len(sequences) % size)
        for start in range(0, len(sequences), size):
            yield _Layout(sequences[start : start + size], length, slots, size > own)


def run(
    encoder: Encoder, apply_fn: ApplyFn, examples: Sequence[Example], *, share: float = 0.125
) -> list[np.ndarray]:
    """Returns `apply_fn` at each example's targets. About `share` of the tokens are targets.

    Examples that are enough to fill them go to all of this process's devices.
    """
    graphdef, state = nnx.split(encoder)
    mesh = Mesh(jax.local_devices(), ("batch",))
    everywhere = NamedSharding(mesh, PartitionSpec())
    replicated = functools.cache(lambda: jax.device_put(state, everywhere))
    results: list[np.ndarray] = [np.empty(0)] * len(examples)
    in_flight: deque[tuple[list[list[int]], Array]] = deque()

    def collect() -> None:
        sequences, outputs = in_flight.popleft()
        for members, values in zip(sequences, np.asarray(outputs), strict=True):
            bounds = itertools.accumulate((len(examples[i].targets) for i in members), initial=0)
            for index, (start, end) in zip(members, itertools.pairwise(bounds), strict=True):
                results[index] = values[start:end].copy()

    for sequences, length, slots, shared in _batches(encoder, examples, share):
        members = [[examples[index] for index in packed] for packed in sequences]
        batch = collate(members, length, slots, pad_id=encoder.config.padding_id)
        apply = _compiled(apply_fn, mesh if shared else None)
        in_flight.append((sequences, apply(graphdef, replicated() if shared else state, batch)))
        if len(in_flight) > 2:  # The host packs while the device works.
            collect()
    while in_flight:
        collect()
    return results
