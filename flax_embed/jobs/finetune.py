"""`finetune`: from a trained encoder and labelled data to a classifier, regressor or tagger."""

import dataclasses
import hashlib
import logging
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx

from flax_embed._base.errors import InputError
from flax_embed._base.hardware import Hardware
from flax_embed._base.options import LabelledTask
from flax_embed._base.storage import PathLike
from flax_embed.data.batch import Batch
from flax_embed.data.examples import Example, collate, pack_examples
from flax_embed.data.randomness import random_bits, shuffled_indices
from flax_embed.data.splits import random_tenth, stratified_tenth
from flax_embed.encoder import surgery
from flax_embed.encoder.attention.fused import LENGTH_UNIT
from flax_embed.encoder.encoder import Encoder
from flax_embed.hub.inputs import InputRules
from flax_embed.inference.model import Model, load
from flax_embed.jobs import starting, supervised, tagging
from flax_embed.jobs.fitting import start_devices, whole_batch
from flax_embed.jobs.run_folder import RunFolder, claim
from flax_embed.jobs.running import Course, gentle_optimizer, run
from flax_embed.jobs.scores import MAIN_METRIC, score
from flax_embed.jobs.settings import FinetuneSettings
from flax_embed.jobs.supervised import LabelScale
from flax_embed.text.columns import Columns
from flax_embed.text.entities import Scheme
from flax_embed.text.labelled import Labelled, LabelledTexts, TaggedSentences, read_labelled
from flax_embed.text.tokenizers.retiring import without_tokens
from flax_embed.training.loop import Progress

logger = logging.getLogger(__name__)

_EXAMPLES_PER_STEP = 32
_EPOCHS, _LEAST_STEPS, _MOST_EPOCHS = 3, 1000, 10
_LONGEST_DEFAULT = 512
_FORMAT_2_METRIC = {"classification": "accuracy", "regression": "spearman", "tagging": "f1"}


def finetune(
    model: PathLike,
    train: PathLike,
    out: PathLike,
    *,
    valid: PathLike | None = None,
    config: PathLike | None = None,
    progress: Progress | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Fine-tunes a model and saves the step that scores best. The same call resumes a run.

    Args:
      model: A folder or a Hugging Face name.
      train: A CSV, TSV, JSON Lines or Parquet table of texts or pairs with labels, or a CoNLL file.
      out: The run's folder.
      valid: The same kind of file. By default a tenth of `train` is held out.
      config: A TOML file of settings.
      progress: Is called with each logged record and the number of steps.
      **settings: Fields of `FinetuneSettings`, which override `config`.

    Returns:
      The task, its `columns` and `labels`, the run's figures, and the scores that `predict` gets
      on the held-out examples.
    """
    asked = FinetuneSettings.create(config, **settings)
    hardware = start_devices(asked)
    with claim(out) as path:
        folder = RunFolder(path, "finetune", asked, {})
        task, whole, data, held_out = _read(
            folder, Path(train), None if valid is None else Path(valid)
        )
        tuned = load(model, revision=asked.revision)
        folder.depends_on(model=starting.model_digest(tuned))
        chosen: Any = folder.settings.decide(
            task=task,
            max_length=min(tuned.config.max_length, _LONGEST_DEFAULT),
            **gentle_optimizer(tuned.config, rate_factor=2 if task == "tagging" else 1),
        )
        chosen = starting.with_extension(chosen, tuned.config, folder.format)
        starting.refit(tuned, chosen)
        tuned.inputs = InputRules(
            **{f"{role}_column": name for role, name in data.columns.items()},
            max_length=chosen.max_length,
            long=chosen.long,
        )
        examples, scale = _prepare(folder, tuned, chosen, whole, data)
        logger.info("Task: %s", supervised.described(task, tuned.config.labels))
        if isinstance(held_out, LabelledTexts):
            supervised.answers(held_out, tuned.config)  # Refuses a label that training lacks.
        chosen, course = _course(tuned, chosen, examples, scale, held_out, hardware)
        metric = (_FORMAT_2_METRIC if _began_in_format_2(folder) else MAIN_METRIC)[task]
        course = dataclasses.replace(course, best=f"valid_{metric}")
        plan, outcome = run(folder, chosen, tuned, course, hardware, progress)
        return {
            "out": str(out),
            "task": task,
            "columns": dict(data.columns),
            "labels": list(tuned.config.labels),
            "steps": plan.steps,
            "best_step": outcome.kept_step,
            "resumed_from": outcome.resumed_from,
            "tokens_per_second": outcome.tokens_per_second,
            **score(tuned, held_out, tuned.reader()),
        }


def _began_in_format_2(folder: RunFolder[Any]) -> bool:
    """Such a run goes on with the columns, split, labels and metric of that format."""
    return folder.recall("first_format", lambda: folder.format) <= 2


def _recall_numbers(
    folder: RunFolder[Any], name: str, choose: Callable[[], Iterable[int]]
) -> list[int]:
    return list(map(int, folder.recall(name, lambda: " ".join(map(str, choose()))).split()))


def _read(
    folder: RunFolder[FinetuneSettings], train: Path, valid: Path | None
) -> tuple[LabelledTask, Labelled, Labelled, Labelled]:
    """Returns the task, all of `train`, the part to train on, and the held-out examples."""
    asked = folder.settings
    named = {"text": asked.text_column, "pair": asked.pair_column, "label": asked.label_column}
    columns = Columns(named, as_format_2=_began_in_format_2(folder))
    whole = read_labelled(train, columns, task=asked.task, encoding=asked.encoding)
    task = asked.task or whole.task
    if valid is None:
        data, held_out = _hold_out(folder, whole, task)
    else:
        if not columns.as_format_2:
            columns = Columns.for_model(whole.columns, **named)
        data, held_out = whole, read_labelled(valid, columns, task=task, encoding=asked.encoding)
    folder.depends_on(**{"training data": _digest(data), "held-out data": _digest(held_out)})
    return task, whole, data, held_out


def _digest(data: Labelled) -> str:
    return hashlib.sha256(ascii(data.content).encode()).hexdigest()[:32]


def _hold_out(
    folder: RunFolder[Any], data: Labelled, task: LabelledTask
) -> tuple[Labelled, Labelled]:
    if len(data) < 2:
        raise InputError(f"{data.path} has one example: too few to hold any out. Pass `valid`.")

    def choose() -> np.ndarray:
        if isinstance(data, TaggedSentences) or _began_in_format_2(folder):
            return random_tenth(len(data))
        if task == "regression":
            return stratified_tenth(np.array(data.numbers()), classes=False)
        return stratified_tenth(np.array(data.labels, object), classes=True)

    recorded = set(_recall_numbers(folder, "held_out", choose))
    held_out = [index for index in range(len(data)) if index in recorded]
    logger.info("Held out %d of %d examples", len(held_out), len(data))
    rest = [index for index in range(len(data)) if index not in recorded]
    return data.subset(rest), data.subset(held_out)


def _prepare(
    folder: RunFolder[Any], model: Model, settings: Any, whole: Labelled, data: Labelled
) -> tuple[list[Example], LabelScale]:
    """Gives `model` its head, and returns the examples of `data` with their labels' scale."""
    reader, scale, old = model.reader(), LabelScale(), _began_in_format_2(folder)

    def give_head(labels: tuple[str, ...]) -> bool:
        """Returns whether the model had that head already."""
        before = model.encoder
        model.encoder = surgery.with_head(
            before, settings.task, labels, pooler=model.pooler, rngs=nnx.Rngs(settings.seed)
        )
        return (before.config.task, before.config.labels) == (settings.task, labels)

    if isinstance(data, TaggedSentences):
        scheme = Scheme(whole.classes())
        if not old:
            _retire_crossing_tokens(folder, model, data, scheme)
            reader = model.reader()
        sentences = list(tagging.tagged_tokens(data, scheme, reader, spaced=old))
        # Where the tokenizer divides or joins the file's words, it may need tags that they lack.
        needed = () if old else {tag for sentence in sentences for tag in sentence.tags}
        give_head(supervised.class_names(whole, needed))
        examples = tagging.tagging_examples(sentences, model.config.labels, reader)
    elif settings.task == "regression":
        values = np.array(data.numbers())
        if not old:
            scale = LabelScale(float(values.mean()), float(values.std()) if np.ptp(values) else 1.0)
        if give_head(("value",)):
            model.encoder = scale.to_standard(model.encoder)
        examples = supervised.text_examples(data, (values - scale.mean) / scale.stddev, reader)
    else:
        give_head(supervised.class_names(whole))
        examples = supervised.text_examples(data, supervised.answers(data, model.config), reader)
    if not examples:
        raise InputError(f"{data.path} holds no text that the tokenizer knows.")
    reader.report()
    return examples, scale


def _retire_crossing_tokens(
    folder: RunFolder[Any], model: Model, data: TaggedSentences, scheme: Scheme
) -> None:
    ids = _recall_numbers(
        folder, "retired_tokens", lambda: tagging.crossing_tokens(data, scheme, model.reader())
    )
    if ids:
        logger.info("Splitting %d tokens that cross the edges of entities", len(ids))
    model.tokenizer = without_tokens(model.tokenizer, ids)


def _course(
    model: Model,
    settings: Any,
    examples: list[Example],
    scale: LabelScale,
    held_out: Labelled,
    hardware: Hardware,
) -> tuple[FinetuneSettings, Course]:
    """Packs the examples once, into rows no longer than the longest needs, and narrows
    `model` to the tokens that they use."""
    examples = [examples[i] for i in np.argsort(random_bits(np.arange(len(examples))))]
    unit = LENGTH_UNIT if settings.attention in ("cudnn", "splash") else 16
    length = max(math.ceil(max(len(example.ids) for example in examples) / unit) * unit, 64)
    rows = [[examples[i] for i in row] for row in pack_examples(examples, length, length)]
    slots = max(sum(len(example.targets) for example in row) for row in rows)
    logger.info(
        "Packed %s examples into %s sequences of %d tokens",
        f"{len(examples):,}",
        f"{len(rows):,}",
        length,
    )

    settings = settings.decide(
        batch_size=whole_batch(
            round(_EXAMPLES_PER_STEP * len(rows) / len(examples)), settings, hardware
        )
    )
    per_epoch = len(rows) / settings.batch_size
    if settings.epochs is not None:
        settings = settings.decide(steps=math.ceil(settings.epochs * per_epoch))

    narrow = surgery.UsedEmbeddings(
        model.encoder, np.unique(np.concatenate([e.ids for e in examples]))
    )
    pad_id, model.encoder = model.config.padding_id, narrow.encoder

    def batch(step: int, share: slice) -> Batch:
        numbers = shuffled_indices(len(rows), step, settings.batch_size, settings.seed)[2][share]
        filled = collate([rows[n] for n in numbers], length, slots, pad_id=pad_id)
        return filled._replace(rows=filled.rows._replace(ids=narrow.renumber(filled.rows.ids)))

    def finish(encoder: Encoder) -> Encoder:
        return scale.to_labels(narrow.widen(encoder))

    def evaluate(encoder: Encoder) -> dict[str, float]:
        precision = settings.precision or hardware.precision
        current = dataclasses.replace(model, encoder=finish(encoder), precision=precision)
        scores = score(current, held_out, current.reader())
        return {f"valid_{name}": value for name, value in scores.items()}

    return settings, Course(
        batch=batch,
        evaluate=evaluate,
        finish=finish,
        steps_per_epoch=per_epoch,
        default_steps=math.ceil(
            max(_EPOCHS * per_epoch, min(_LEAST_STEPS, _MOST_EPOCHS * per_epoch))
        ),
        decay_share=0.9,
        evaluations=6,
    )
