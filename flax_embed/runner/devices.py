"""Starts the devices, and fits a plan to them: the attention kernel, micro-batches and remat."""

import dataclasses
import logging
import math

import jax
import numpy as np

from flax_embed._base.allocation import host_memory
from flax_embed._base.errors import InputError
from flax_embed._base.hardware import Hardware, device_memory, fastest_precision
from flax_embed._base.options import Precision
from flax_embed.data.batch import Batch
from flax_embed.encoder.config import EncoderConfig
from flax_embed.encoder.self_attention import choose_compute
from flax_embed.runner import recipe
from flax_embed.runner.settings import Overrides
from flax_embed.runner.setup import Setup
from flax_embed.training import hosts
from flax_embed.training.mesh import check_batch_size, make_mesh

logger = logging.getLogger(__name__)

_USABLE_SHARE = 0.9  # Of a device's memory.
_BYTES_A_PARAMETER = 16  # The weight, its gradient and two moments.
_LEAST_BYTES_A_PARAMETER = 12  # Muon keeps one moment.
_HOST_BYTES_A_TOKEN = 128  # Of three batches: one in use, and two being made.
_LARGEST_REPEATING_BATCH = 2**16
_LONGEST_UNFILLED_SEQUENCE = 2**14


def start_devices(asked: Overrides) -> Hardware:
    """Joins any other hosts, and refuses a mesh or batch size that the devices cannot take."""
    launch = asked.apply(recipe.Launch())
    if launch.distributed or launch.coordinator or jax.distributed.is_initialized():
        hosts.join(launch.coordinator, launch.processes, launch.process_id)
    devices = make_mesh(asked.get("mesh", "")).size
    check_batch_size(devices, asked.get("batch_size", 0), asked.get("micro_batches", 1))
    # All processes must decide alike, so the weakest one counts. JAX sends 32 bits.
    own = device_memory() // 2**10, fastest_precision() == "bfloat16"
    kibibytes, native = map(int, hosts.from_all(own).min(0))
    precision: Precision = "bfloat16" if native else "float32"
    return Hardware(jax.devices(), jax.default_backend(), precision, kibibytes * 2**10)


def fitted(setup: Setup) -> Setup:
    """Returns the set-up with a placement that works on its devices, or says why none does."""
    plan = setup.plan
    _check_model_size(plan.parameters, setup.hardware)
    check_batch_size(setup.mesh.size, plan.batching.batch_size, plan.placement.micro_batches)
    _check_batch(setup)
    compute = choose_compute(
        plan.model,
        plan.placement.precision,
        plan.placement.attention,
        dropout=plan.model.attention_dropout > 0,
        platform=setup.hardware.platform,
        on_every_host=lambda here: bool(hosts.from_all(here).all()),
    )
    return _fit_memory(_placed(setup, attention=compute.attention))


def _placed(setup: Setup, **changes: object) -> Setup:
    placement = dataclasses.replace(setup.plan.placement, **changes)  # type: ignore[arg-type]
    return dataclasses.replace(setup, plan=dataclasses.replace(setup.plan, placement=placement))


def _check_model_size(parameters: int, hardware: Hardware) -> None:
    """Refuses a model that no mesh could train, before any of it is allocated."""
    # One device gathers all of the weights, to score and save them.
    needed = parameters * max(4, _LEAST_BYTES_A_PARAMETER / len(hardware.devices))
    if needed > hardware.memory:
        raise InputError(
            f"A model of {parameters:,} parameters needs at least {needed / 1e9:.3g} GB on each "
            f"device, which has {hardware.memory / 1e9:.3g} GB. Use a smaller `size`, "
            "`mlp_features` or `vocab_size`."
        )


def _check_batch(setup: Setup) -> None:
    """Refuses a batch that the data cannot fill or a host cannot hold, before it is made.

    Micro-batches spare only the devices' memory: a host makes its share of a batch all at once.
    """
    batch_size, sequences = setup.plan.batching.batch_size, setup.task.size.sequences
    if batch_size > max(sequences, _LARGEST_REPEATING_BATCH):
        raise InputError(
            f"`batch_size={batch_size}` is more than the {sequences:,} sequences in the training "
            "data. It counts sequences, not tokens: use a smaller one."
        )
    first = setup.task.batch(0, batch_size, slice(1)).rows
    length = first.ids.shape[1]
    needed = _HOST_BYTES_A_TOKEN * length * batch_size / jax.process_count()
    if hosts.from_all(needed > host_memory()).any():
        raise InputError(
            f"`batch_size={batch_size}` sequences of {length:,} tokens need {needed / 1e9:.3g} GB "
            "on each host, which is more than it has. Use a smaller `batch_size` or `max_length`."
        )
    tokens = np.count_nonzero(first.documents)
    if length > _LONGEST_UNFILLED_SEQUENCE and sequences == 1 and tokens < length / 2:
        raise InputError(
            f"The training data cannot fill half of a sequence of {length:,} tokens, so each step "
            "would be spent on padding. Use a smaller `max_length`, or more text."
        )


def _rough_bytes(config: EncoderConfig, batch: Batch, sequences: int) -> float:
    """A generous estimate of a step's memory on a device that holds all of the state."""
    length = batch.rows.ids.shape[1]
    a_token = 24 * config.features + 8 * config.mlp_features + 4 * config.num_heads * length
    logits = 4 * batch.targets.shape[1] * config.vocab_size
    weights = config.features * (config.vocab_size + 16 * config.num_layers * config.features)
    activations = sequences * (config.num_layers * length * a_token + logits)
    return 4 * activations + 2 * _BYTES_A_PARAMETER * weights


def _fit_memory(setup: Setup) -> Setup:
    """Raises `micro_batches`, then `remat`, until the compiled step fits.

    Gradient accumulation comes first, since it repeats no work.
    """
    available = _USABLE_SHARE * setup.hardware.memory
    asked, batch = setup.plan.asked, setup.batch(0)
    sequences = setup.plan.batching.batch_size // len(setup.hardware.devices)
    if _rough_bytes(setup.plan.model, batch, sequences) <= available:
        return setup
    divisors = [n for n in range(1, sequences + 1) if sequences % n == 0]
    while True:
        placement = setup.plan.placement
        memory = _step_memory(setup, batch)
        if memory is None:
            needed, excess = "more", 2.0
        elif sum(memory.values()) <= available:
            break
        else:
            room = available - memory["weights"] - memory["optimizer"]
            needed = f"{sum(memory.values()) / 1e9:.3g} GB"
            excess = memory["gradients_and_activations"] / room if room > 0 else math.inf
        curable = excess < math.inf
        if curable and "micro_batches" not in asked and placement.micro_batches < sequences:
            enough = (n for n in divisors if n >= placement.micro_batches * excess)
            setup = _placed(setup, micro_batches=next(enough, sequences))
        elif curable and "remat" not in asked and not placement.remat:
            setup = _placed(setup, remat=True)
        else:
            raise InputError(
                f"A step needs {needed} on each device, which has {available / 1e9:.3g} GB to "
                "give. Use a smaller `size` or `max_length`, more devices, or leave `mesh`, "
                "`micro_batches` and `remat` unset."
            )
    if placement.remat or placement.micro_batches > 1:
        logger.info(
            "To fit the device: %d micro-batches, %s rematerialisation",
            placement.micro_batches,
            "with" if placement.remat else "without",
        )
    return setup


def _step_memory(setup: Setup, batch: Batch) -> dict[str, int] | None:
    """Returns None where the compiler refuses a step that is too large, as a TPU's does."""
    try:
        return setup.trainer().memory(batch)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return None
