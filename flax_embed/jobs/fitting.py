"""Fits a run to its devices: the mesh, rematerialisation and micro-batches."""

import dataclasses
import logging
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from flax_embed._base.allocation import host_memory
from flax_embed._base.errors import InputError
from flax_embed._base.hardware import Hardware, device_memory, fastest_precision
from flax_embed._base.options import Precision
from flax_embed.data.batch import Batch
from flax_embed.encoder import surgery
from flax_embed.encoder.config import EncoderConfig
from flax_embed.encoder.encoder import Encoder, abstract_encoder
from flax_embed.jobs.settings import RunSettings
from flax_embed.training import hosts
from flax_embed.training.mesh import check_batch_size, make_mesh
from flax_embed.training.trainer import Trainer

logger = logging.getLogger(__name__)

_BYTES_A_PARAMETER = 16  # The weight, its gradient and two moments.
_STATE_SHARE, _USABLE_SHARE = 0.25, 0.9  # Of a device's memory.
_LEAST_BYTES_A_PARAMETER = 12  # Muon keeps one moment.
_HOST_BYTES_A_TOKEN = 128  # Of three batches: one in use, and two being made.
_LARGEST_REPEATING_BATCH = 2**16
_LONGEST_UNFILLED_SEQUENCE = 2**14


def start_devices(settings: RunSettings) -> Hardware:
    """Joins any other hosts, and refuses a mesh or batch size that the devices cannot take."""
    if settings.distributed or settings.coordinator or jax.distributed.is_initialized():
        hosts.join(settings.coordinator, settings.processes, settings.process_id)
    devices = make_mesh(settings.mesh or "").size
    if settings.batch_size is not None:
        check_batch_size(devices, settings.batch_size, settings.micro_batches or 1)
    # All processes must decide alike, so the weakest one counts. JAX sends 32 bits.
    own = device_memory() // 2**10, fastest_precision() == "bfloat16"
    kibibytes, native = map(int, hosts.from_all(own).min(0))
    precision: Precision = "bfloat16" if native else "float32"
    return Hardware(jax.devices(), jax.default_backend(), precision, kibibytes * 2**10)


def whole_batch(rows: int, settings: RunSettings, hardware: Hardware) -> int:
    """Rounds a number of rows up to one that the devices and micro-batches share evenly."""
    unit = len(hardware.devices) * (settings.micro_batches or 1)
    return -(-max(rows, 1) // unit) * unit


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def _sizes(config: EncoderConfig) -> tuple[int, int]:
    """Returns the number of parameters: in all, and in arrays with a row for each token."""
    encoder = abstract_encoder(config)
    every, by_token = surgery.weights(encoder), surgery.vocabulary_weights(encoder)
    return sum(w.size for w in every.values()), sum(w.size for w in by_token.values())


def check_model_size(config: EncoderConfig, hardware: Hardware) -> None:
    """Refuses a model that no mesh could train, before any of it is allocated."""
    total, _ = _sizes(config)
    # One device gathers all of the weights, to score and save them.
    needed = total * max(4, _LEAST_BYTES_A_PARAMETER / len(hardware.devices))
    if needed > hardware.memory:
        raise InputError(
            f"A model of {total:,} parameters needs at least {needed / 1e9:.3g} GB on each device, "
            f"which has {hardware.memory / 1e9:.3g} GB. Use a smaller `size`, `mlp_features` "
            "or `vocab_size`."
        )


def check_batch(batch_size: int, steps_per_epoch: float, rows: Callable[[slice], Batch]) -> None:
    """Refuses a batch that the data cannot fill or a host cannot hold, before it is made.

    Micro-batches spare only the devices' memory: a host makes its share of a batch all at once.
    """
    sequences = round(batch_size * steps_per_epoch)
    if batch_size > max(sequences, _LARGEST_REPEATING_BATCH):
        raise InputError(
            f"`batch_size={batch_size}` is more than the {sequences:,} sequences in the training "
            "data. It counts sequences, not tokens: use a smaller one."
        )
    first = rows(slice(1)).rows
    length = first.ids.shape[1]
    needed = _HOST_BYTES_A_TOKEN * length * batch_size / jax.process_count()
    if hosts.from_all(needed > host_memory()).any():
        raise InputError(
            f"`batch_size={batch_size}` sequences of {length:,} tokens need {needed / 1e9:.3g} GB "
            "on each host, which is more than it has. Use a smaller `batch_size` or "
            "`max_length`."
        )
    tokens = np.count_nonzero(first.documents)
    if length > _LONGEST_UNFILLED_SEQUENCE and sequences == 1 and tokens < length / 2:
        raise InputError(
            f"The training data cannot fill half of a sequence of {length:,} tokens, so each step "
            "would be spent on padding. Use a smaller `max_length`, or more text."
        )


def choose_mesh(settings: RunSettings, config: EncoderConfig, hardware: Hardware) -> Mesh:
    """Returns the mesh asked for, or splits the state just enough to leave room for activations.

    Where the token table is most of the model, it is split first: that spares gathering it.
    """
    devices, mesh_of = len(hardware.devices), partial(make_mesh, devices=hardware.devices)
    if settings.mesh is not None or devices == 1:
        return mesh_of(settings.mesh or "")
    total, table = _sizes(config)
    room = _STATE_SHARE * hardware.memory / _BYTES_A_PARAMETER
    for ways in _divisors(devices):
        if total / ways <= room:
            by_vocabulary = table > total / 2 and total - table + table / ways <= room
            return mesh_of(f"{'vocab' if by_vocabulary else 'fsdp'}={ways}")
    return mesh_of(f"fsdp={devices}")


def _rough_bytes(config: EncoderConfig, batch: Batch, rows: int) -> float:
    """A generous estimate of a step's memory on a device with `rows` rows and all of the state."""
    length = batch.rows.ids.shape[1]
    a_token = 24 * config.features + 8 * config.mlp_features + 4 * config.num_heads * length
    a_row = config.num_layers * length * a_token + 4 * batch.targets.shape[1] * config.vocab_size
    weights = config.features * (config.vocab_size + 16 * config.num_layers * config.features)
    return 4 * rows * a_row + 2 * _BYTES_A_PARAMETER * weights


def fit_memory(
    settings: Any,
    config: EncoderConfig,
    batch: Batch,
    hardware: Hardware,
    make_trainer: Callable[[Encoder, Any], Trainer],
) -> Any:
    """Decides `micro_batches` and `remat`, by compiling the step where there is any doubt.

    Accumulation comes first, since it repeats no work.
    """
    available = _USABLE_SHARE * hardware.memory
    chosen = settings.decide(micro_batches=1, remat=False)
    rows = settings.batch_size // len(hardware.devices)
    if _rough_bytes(config, batch, rows) <= available:
        return chosen
    options = _divisors(rows)
    while True:
        memory = _step_memory(make_trainer(abstract_encoder(config), chosen), batch)
        if memory is None:
            needed, excess = "more", 2.0
        elif sum(memory.values()) <= available:
            break
        else:
            room = available - memory["weights"] - memory["optimizer"]
            needed = f"{sum(memory.values()) / 1e9:.3g} GB"
            excess = memory["gradients_and_activations"] / room if room > 0 else math.inf
        curable = excess < math.inf
        if curable and settings.micro_batches is None and chosen.micro_batches < options[-1]:
            passes = next((n for n in options if n >= chosen.micro_batches * excess), options[-1])
            chosen = dataclasses.replace(chosen, micro_batches=passes)
        elif curable and settings.remat is None and not chosen.remat:
            chosen = dataclasses.replace(chosen, remat=True)
        else:
            raise InputError(
                f"A step needs {needed} on each device, which has {available / 1e9:.3g} GB to "
                "give. Use a smaller `size` or `max_length`, more devices, or leave `mesh`, "
                "`micro_batches` and `remat` unset."
            )
    if chosen.remat or chosen.micro_batches > 1:
        logger.info(
            "To fit the device: %d micro-batches, %s rematerialisation",
            chosen.micro_batches,
            "with" if chosen.remat else "without",
        )
    return chosen


def _step_memory(trainer: Trainer, batch: Batch) -> dict[str, int] | None:
    """Returns None where the compiler refuses a step that is too large, as a TPU's does."""
    try:
        return trainer.memory(batch)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return None
