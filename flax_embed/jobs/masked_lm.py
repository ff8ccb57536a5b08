"""Masked-LM training on a corpus: its text, its defaults and its batches."""

import itertools
import logging
import math
from functools import partial
from typing import Any, TypeVar

from flax_embed._base.errors import InputError
from flax_embed._base.hardware import Hardware
from flax_embed._base.streams import chunked
from flax_embed.data.masking import evaluation_examples, training_batch
from flax_embed.data.packing import PackedText
from flax_embed.data.tokenized import TokenizedText, tokenize
from flax_embed.encoder.config import EncoderConfig
from flax_embed.encoder.encoder import Encoder
from flax_embed.encoder.losses import task_loss
from flax_embed.inference.scoring import score_tokens
from flax_embed.jobs.fitting import whole_batch
from flax_embed.jobs.run_data import RunData
from flax_embed.jobs.running import Course, gentle_optimizer
from flax_embed.jobs.settings import MaskedLMSettings
from flax_embed.text.corpus import Corpus
from flax_embed.text.tokenizers.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

Settings = TypeVar("Settings", bound=MaskedLMSettings)

MOST_EPOCHS = 20
_DEFAULT_MINUTES = 10
_ENOUGH_STEPS = 2000
_LEAST_BATCH_TOKENS = 2048  # Keeps a CPU busy.
_DEVICE_TOKENS = 16_384  # Keeps an accelerator busy.
_SAMPLE_TOKENS = 32_768  # Of held-out text, scored while the run is under way.


def prepare_text(
    data: RunData, corpus: Corpus, valid: Corpus | None, tokenizer: Tokenizer, *, whole_word: bool
) -> tuple[TokenizedText, TokenizedText]:
    """Returns the training text and the held-out text."""
    held_out = None if valid is None else tokenize(valid, tokenizer)
    text = tokenize(corpus, tokenizer, words=whole_word)
    logger.info(
        "Read %s tokens in %s documents; a document is a %s",
        f"{text.num_tokens:,}",
        f"{len(text.starts):,}",
        " or ".join(text.units),
    )
    if (unknown := text.unknown_rate(tokenizer)) > 0.01:
        logger.warning("%.1f%% of the tokens are unknown to the tokenizer", 100 * unknown)
    data.check_size("size", text)
    if held_out is None:
        text, held_out = data.hold_out(text)
        logger.info("Held out %s tokens", f"{held_out.num_tokens:,}")
    else:
        data.check_size("valid_size", held_out)
    return text, held_out


def default_length(hardware: Hardware) -> int:
    """Returns the length of a training row: attention is dear on a CPU."""
    return 128 if hardware.on_cpu else 512


def for_trained_weights(settings: Settings, config: EncoderConfig, hardware: Hardware) -> Settings:
    """Decides what is still open as suits a model that has been trained before."""
    return settings.decide(
        max_length=min(config.max_length, default_length(hardware)),
        mask_rate=0.15,
        negatives=0,
        **gentle_optimizer(config),
    )


def batch_and_epochs(
    settings: Any, hardware: Hardware, corpus_tokens: int, epochs: float
) -> tuple[int, float]:
    """Returns the batch size, and the default number of epochs for it.

    A batch that fills every accelerator would leave a small corpus only a few updates, so it
    shrinks until there are enough. Where one sequence a device is still too many, further epochs
    make up for it.
    """
    if settings.batch_size is not None:
        return settings.batch_size, epochs
    if hardware.on_cpu:
        return whole_batch(_LEAST_BATCH_TOKENS // settings.max_length, settings, hardware), epochs
    enough_steps = 2 ** math.floor(math.log2(epochs * corpus_tokens / _ENOUGH_STEPS))
    tokens = min(max(enough_steps, _LEAST_BATCH_TOKENS), len(hardware.devices) * _DEVICE_TOKENS)
    rows = max(tokens // settings.max_length, 1)
    batch_size = whole_batch(rows, settings, hardware)
    return batch_size, min(epochs * batch_size / rows, MOST_EPOCHS)


def course(
    settings: Any,
    tokenizer: Tokenizer,
    text: TokenizedText,
    held_out: TokenizedText,
    hardware: Hardware,
    *,
    epochs: float,
) -> tuple[Any, Course]:
    """Decides the batch size, and returns the batches and the running score.

    By default a run is about `epochs`, or ten minutes.
    """
    batch_size, epochs = batch_and_epochs(settings, hardware, text.num_tokens, epochs)
    settings = settings.decide(batch_size=batch_size)
    packed = PackedText(text, tokenizer, settings.max_length)
    examples = evaluation_examples(held_out, tokenizer, settings.max_length)
    spread = itertools.islice(examples, 0, None, math.ceil(held_out.num_tokens / _SAMPLE_TOKENS))
    sample = next(chunked(spread, lambda example: len(example.ids), _SAMPLE_TOKENS), [])
    if not sample:
        raise InputError("The held-out text has no token that the tokenizer knows.")

    def evaluate(encoder: Encoder) -> dict[str, float]:
        scores = score_tokens(encoder, sample)
        return {
            "valid_sample_loss": scores.summary()["loss"],
            "valid_sample_targets": scores.summary()["targets"],
            "valid_sample_unigram_loss": scores.unigram_loss(text.counts),
        }

    return settings, Course(
        batch=partial(
            training_batch,
            packed,
            batch_size=settings.batch_size,
            rate=settings.mask_rate,
            seed=settings.seed,
        ),
        objective=partial(task_loss, negatives=settings.negatives),
        evaluate=evaluate,
        counts=text.counts,
        steps_per_epoch=len(packed) / settings.batch_size,
        default_steps=math.ceil(epochs * len(packed) / settings.batch_size),
        default_minutes=_DEFAULT_MINUTES,
    )
