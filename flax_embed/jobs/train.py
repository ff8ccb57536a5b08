"""`train`: from a corpus to a masked language model."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx

from flax_embed._base.errors import InputError
from flax_embed._base.files import check_file
from flax_embed._base.hardware import Hardware
from flax_embed._base.storage import PathLike
from flax_embed.data.masking import evaluation_examples
from flax_embed.data.tokenized import TokenizedText
from flax_embed.encoder import surgery
from flax_embed.encoder.config import HEAD_FEATURES, SIZES
from flax_embed.encoder.initialisation import start_at_unigram
from flax_embed.inference.model import Model, load
from flax_embed.inference.scoring import score_tokens
from flax_embed.jobs import masked_lm, starting
from flax_embed.jobs.fitting import start_devices
from flax_embed.jobs.run_data import RunData
from flax_embed.jobs.run_folder import RunFolder, claim
from flax_embed.jobs.running import Course, rehearse, run
from flax_embed.jobs.settings import TrainSettings
from flax_embed.text.corpus import Corpus, Paths
from flax_embed.text.tokenizers.extending import read_terms, with_terms
from flax_embed.text.tokenizers.tokenizer import Tokenizer
from flax_embed.text.tokenizers.wordpiece import corpus_tokenizer
from flax_embed.training.loop import Progress

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class TrainResult:
    """What a run achieved. The losses are in nats, over the same hidden tokens of held-out text."""

    out: str
    steps: int
    resumed_from: int
    epochs: float
    tokens_per_second: float
    valid_loss: float
    valid_accuracy: float
    unigram_loss: float
    parameters: int
    vocab_size: int


def train(
    corpus: Paths,
    out: PathLike,
    *,
    valid: Paths | None = None,
    config: PathLike | None = None,
    progress: Progress | None = None,
    **settings: Any,
) -> TrainResult:
    """Trains a masked language model and saves it in `out`. The same call resumes the run.

    Args:
      corpus: Text files, tables and folders.
      out: The run's folder.
      valid: Held-out text. By default part of the corpus is held out.
      config: A TOML file of settings.
      progress: Is called with each logged record and the number of steps.
      **settings: Fields of `TrainSettings`, which override `config`.
    """
    asked = TrainSettings.create(config, **settings)
    hardware = start_devices(asked)
    with claim(out) as path:
        folder = RunFolder(path, "train", asked, {})
        data = RunData(folder.settings, folder)
        texts = data.open(corpus, valid)
        data.depends_on(*texts)
        trained, tokenizer, chosen = _begin(folder.settings, texts[0], path, hardware)
        folder.depends_on(
            tokenizer=tokenizer.fingerprint, model=starting.model_digest(trained) if trained else ""
        )
        text, held_out = masked_lm.prepare_text(
            data, *texts, tokenizer, whole_word=chosen.whole_word
        )
        if not data.resumed:
            _check_known(text, tokenizer)
        if trained is None:
            shape, chosen = starting.new_config(chosen, tokenizer)
            model = starting.new_model(shape, chosen, tokenizer, text, hardware)
        else:
            chosen = starting.with_extension(chosen, trained.config, folder.format)
            model = _continued(trained, chosen, text.counts)
        if chosen.push_from_centre:
            starting.push_frequent_rows(model, text.counts, chosen.push_from_centre)
        parameters = sum(weight.size for weight in surgery.weights(model.encoder).values())
        logger.info(
            "The model has %s parameters and %s tokens", f"{parameters:,}", f"{tokenizer.size:,}"
        )

        chosen, course = training_course(chosen, tokenizer, text, held_out, hardware)
        plan, outcome = run(folder, chosen, model, course, hardware, progress)
        scores = score_tokens(
            model.encoder, evaluation_examples(held_out, tokenizer, model.max_length)
        )
        return TrainResult(
            out=str(out),
            steps=plan.steps,
            resumed_from=outcome.resumed_from,
            epochs=plan.steps / course.steps_per_epoch,
            tokens_per_second=outcome.tokens_per_second,
            valid_loss=scores.summary()["loss"],
            valid_accuracy=scores.summary()["accuracy"],
            unigram_loss=scores.unigram_loss(text.counts),
            parameters=parameters,
            vocab_size=tokenizer.size,
        )


def dry_run(
    corpus: Paths, *, valid: Paths | None = None, config: PathLike | None = None, **settings: Any
) -> dict[str, Any]:
    """Returns what `train` would decide, its parameter counts and its bytes on each device."""
    asked = TrainSettings.create(config, **settings)
    hardware = start_devices(asked)
    data = RunData(asked)
    texts = data.open(corpus, valid)
    trained, tokenizer, chosen = _begin(asked, texts[0], None, hardware)
    text, held_out = masked_lm.prepare_text(data, *texts, tokenizer, whole_word=chosen.whole_word)
    if trained is None:
        shape, chosen = starting.new_config(chosen, tokenizer)
    else:
        chosen = starting.with_extension(chosen, trained.config)
        shape = _continued(trained, chosen, text.counts).config
    chosen, course = training_course(chosen, tokenizer, text, held_out, hardware)
    trainer, batch, chosen = rehearse(chosen, shape, course, hardware)
    sizes = {path: weight.size for path, weight in surgery.weights(trainer.model).items()}
    return {
        "settings": chosen.decided(),
        "parameters": sum(sizes.values()),
        "table_parameters": sizes["embed/embedding"],
        "mesh": dict(trainer.mesh.shape),
        "bytes_per_device": trainer.memory(batch),
    }


def _check_known(text: TokenizedText, tokenizer: Tokenizer) -> None:
    """Unknown tokens are never masked, so no loss would show that most of the text is lost."""
    if (unknown := text.unknown_rate(tokenizer)) > 0.5:
        raise InputError(
            f"{unknown:.0%} of the corpus's tokens are unknown to the tokenizer. Give a pretrained "
            "model the missing characters with `adapt`, or train a new one with a tokenizer from "
            "`flax-embed tokenizer --kind bpe`."
        )


def _begin(
    settings: TrainSettings, corpus: Corpus, out: Path | None, hardware: Hardware
) -> tuple[Model | None, Tokenizer, Any]:
    """Returns the trained model if there is one, the tokenizer, and the decided settings."""
    if settings.word_vectors is not None:
        check_file(Path(settings.word_vectors))
    terms = {} if settings.terms is None else read_terms(Path(settings.terms), settings.encoding)
    if settings.from_model is not None:
        model = load(settings.from_model, revision=settings.revision)
        model.add_tokens(terms)
        return (
            model,
            model.tokenizer,
            masked_lm.for_trained_weights(settings, model.config, hardware),
        )
    if settings.tokenizer is not None:
        tokenizer = Tokenizer.load(settings.tokenizer, revision=settings.revision)
    elif out is not None and (out / "tokenizer.json").exists():
        tokenizer = Tokenizer.load(out)  # A later release might learn another from the same corpus.
    else:
        logger.info("Learning a tokenizer")
        tokenizer = corpus_tokenizer(corpus, settings.vocab_size, lowercase=not settings.cased)
    return None, with_terms(tokenizer, terms), from_scratch(settings, hardware)


def training_course(
    settings: TrainSettings,
    tokenizer: Tokenizer,
    text: TokenizedText,
    held_out: TokenizedText,
    hardware: Hardware,
) -> tuple[Any, Course]:
    """Returns `masked_lm.course` with the epochs that `train` gives it."""
    epochs = masked_lm.MOST_EPOCHS if settings.from_model is None else 3
    return masked_lm.course(settings, tokenizer, text, held_out, hardware, epochs=epochs)


def from_scratch(settings: TrainSettings, hardware: Hardware) -> TrainSettings:
    """Decides what is still open as suits a new model on this hardware."""
    on_cpu = hardware.on_cpu
    chosen: Any = settings.decide(
        size="tiny" if on_cpu else "small",
        arch="modern",
        max_length=masked_lm.default_length(hardware),
        mask_rate=0.3,
        negatives=1024 if on_cpu else 0,
        dropout=0.0,
        optimizer="muon",
        muon_head=True,
        embedding_warmup=0,
        init="normal" if settings.word_vectors else "contexts",
        neighbour_init=True,
    )
    # Wider layers need a lower rate, and a deep post-norm stack half of a pre-norm one's.
    width = SIZES[chosen.size][1]
    narrowing = (128 / width) ** 0.5
    informed = chosen.init == "contexts"  # Such a table should move slowly, and a random one fast.
    chosen = chosen.decide(
        learning_rate=round(
            (2e-3 if chosen.arch == "modern" or chosen.size == "tiny" else 1e-3) * narrowing, 5
        ),
        init_stddev=round(0.05 * narrowing, 4) if informed else 0.02,
        embedding_rate=0.75 if informed else 3.0,
    )
    if (chosen.arch, chosen.positions) == ("modern", "sinusoidal"):
        chosen = chosen.decide(combine="concat")
    if chosen.positions == "alibi":
        # With fewer than 8 heads, no slope is steep enough to single out a neighbour.
        chosen = chosen.decide(num_heads=max(width // HEAD_FEATURES, 8))
    return chosen


def _continued(model: Model, settings: TrainSettings, counts: np.ndarray) -> Model:
    starting.refit(model, settings)
    if model.config.task != "masked_lm":
        logger.warning("%s has no masked-LM head, so a new one is trained", settings.from_model)
        model.encoder = surgery.with_head(
            model.encoder, "masked_lm", pooler={}, rngs=nnx.Rngs(settings.seed)
        )
        start_at_unigram(model.encoder, counts)
    return model
