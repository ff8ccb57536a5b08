"""The model that a run starts from: a new one shaped by its settings, or a trained one."""

import dataclasses
import logging
import zlib
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

from flax_embed import init, tables
from flax_embed._base.errors import InputError
from flax_embed._base.hardware import Hardware
from flax_embed.data.tokenized import TokenizedText
from flax_embed.encoder import surgery
from flax_embed.encoder.config import EncoderConfig
from flax_embed.encoder.contexts import from_contexts
from flax_embed.encoder.encoder import Encoder
from flax_embed.encoder.initialisation import start_at_neighbours, start_at_unigram
from flax_embed.inference.model import Model
from flax_embed.jobs.fitting import check_model_size, choose_mesh
from flax_embed.jobs.run_folder import FORMAT, RunFolder
from flax_embed.jobs.settings import RunSettings, TrainSettings
from flax_embed.text.tokenizers.tokenizer import Tokenizer
from flax_embed.text.word_vectors import read_word_vectors
from flax_embed.training.mesh import born_sharded

logger = logging.getLogger(__name__)

_CONFIG_FIELDS = {field.name for field in dataclasses.fields(EncoderConfig)} - {
    "vocab_size",
    "task",
}


def config_changes(settings: RunSettings) -> dict[str, Any]:
    """Returns the fields of `EncoderConfig` that the settings decide."""
    changes = {name: value for name, value in settings.decided().items() if name in _CONFIG_FIELDS}
    if settings.dropout is None:
        return changes
    return dict.fromkeys(("attention_dropout", "embedding_dropout"), settings.dropout) | changes


def new_config(settings: Any, tokenizer: Tokenizer) -> tuple[EncoderConfig, TrainSettings]:
    """Returns a new model's configuration, and the settings with its choices filled in."""
    config = EncoderConfig.preset(
        settings.arch,
        settings.size,
        vocab_size=tokenizer.size,
        padding_id=tokenizer.pad_id,
        **config_changes(settings),
    )
    names = _CONFIG_FIELDS & {field.name for field in dataclasses.fields(settings)}
    return config, settings.decide(**{name: getattr(config, name) for name in names})


def _table_init(settings: Any, tokenizer: Tokenizer, text: TokenizedText) -> init.Initializer:
    stddev, counts = settings.init_stddev, text.counts
    if settings.init == "contexts":
        chosen = from_contexts(text.sample(), stddev)
    elif settings.init in ("frequency", "inverse_sqrt"):
        rule: init.FrequencyRule = "relative" if settings.init == "frequency" else "inverse_sqrt"
        chosen = init.frequency_weighted(
            counts, stddev, rule=rule, special_ids=tokenizer.special_ids
        )
    else:
        chosen = {
            "normal": init.normal(stddev),
            "truncated": init.truncated_normal(stddev),
            "xavier": init.xavier_uniform(),
        }[settings.init]
    if settings.word_vectors is None:
        return chosen
    seeded = init.from_vectors(
        tokenizer.words(),
        *read_word_vectors(settings.word_vectors),
        project=True,
        stddev=None if settings.rescale_vectors is False else stddev,
        fallback=chosen,
    )
    logger.info(
        "Word vectors cover %.1f%% of the vocabulary and %.1f%% of the text",
        100 * seeded.coverage,
        100 * counts[seeded.found].sum() / counts.sum(),
    )
    return seeded


def new_model(
    config: EncoderConfig,
    settings: TrainSettings,
    tokenizer: Tokenizer,
    text: TokenizedText,
    hardware: Hardware,
) -> Model:
    """Returns an untrained model that already knows the tokens' frequencies."""
    check_model_size(config, hardware)
    embedding_init = _table_init(settings, tokenizer, text)

    def build() -> Encoder:
        encoder = Encoder(config, embedding_init=embedding_init, rngs=nnx.Rngs(settings.seed))
        start_at_unigram(encoder, text.counts)
        if settings.neighbour_init:
            start_at_neighbours(encoder)
        return encoder

    return Model(born_sharded(build, choose_mesh(settings, config, hardware)), tokenizer)


def push_frequent_rows(model: Model, counts: np.ndarray, strength: float) -> None:
    """Pushes the commonest tenth of the tokens away from the table's centre."""
    ordinary, table = model.tokenizer.ordinary_ids, model.encoder.embed.embedding
    frequent = ordinary[np.argsort(-counts[ordinary], kind="stable")[: len(ordinary) // 10]]
    table[...] = tables.push_from_centre(table[...], strength, rows=frequent)


def with_extension(settings: Any, config: EncoderConfig, folder_format: int = FORMAT) -> Any:
    """Decides how to reach a `max_length` past the model's. Runs of format 1 all interpolated."""
    if settings.max_length <= config.max_length:
        return settings
    runs_on = config.positions != "learned" and folder_format > 1
    return settings.decide(extend="extrapolate" if runs_on else "interpolate")


def refit(model: Model, settings: RunSettings) -> None:
    """Gives a trained model the length, dropout and other changes that the settings ask for."""
    encoder, changes = model.encoder, config_changes(settings)
    length = changes.pop("max_length")
    model.forget_uses()
    if method := settings.extend:
        if length <= encoder.config.max_length:
            raise InputError(
                f"`extend` needs a `max_length` past the model's {encoder.config.max_length}."
            )
        logger.info("Extending %d positions to %d: %s", encoder.config.max_length, length, method)
        encoder = surgery.with_length(encoder, length, method)
    replaced = {}
    if changes.get("segments") == "zeroed" and encoder.embed.segment_table is not None:
        replaced["embed/segment_table"] = jnp.zeros_like(encoder.embed.segment_table[...])
    model.encoder = surgery.rebuilt(encoder, replaced, **changes)


def with_head_dropout(encoder: Encoder, settings: RunSettings, folder: RunFolder[Any]) -> Encoder:
    """Gives a task's head the run's `dropout`. Runs before format 3 left the head its own."""
    if settings.dropout is None or encoder.config.task == "masked_lm":
        return encoder
    rate = settings.dropout if folder.format > 2 else encoder.config.head_dropout
    return surgery.rebuilt(encoder, head_dropout=folder.recall("head_dropout", lambda: rate))


def model_digest(model: Model) -> str:
    """A checksum of a model's weights and vocabulary."""
    checksum = 0
    for weight in surgery.weights(model.encoder).values():
        checksum = zlib.crc32(np.ascontiguousarray(weight).data, checksum)
    return f"{checksum:08x}{model.tokenizer.fingerprint}"
