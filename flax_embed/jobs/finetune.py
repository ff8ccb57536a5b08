"""`finetune`: from a trained encoder and labelled data to a classifier, regressor or tagger."""

import dataclasses
import hashlib
import logging
import math
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx

from flax_embed.data.batch import Batch
from flax_embed.data.examples import assign_rows, fill_rows
from flax_embed.data.randomness import random_bits, shuffled_rows
from flax_embed.errors import InputError
from flax_embed.hardware import Hardware
from flax_embed.inference.model import Model, load
from flax_embed.inference.texts import Reader
from flax_embed.jobs import starting, supervised
from flax_embed.jobs.fitting import start_devices, whole_batch
from flax_embed.jobs.run_folder import RunFolder, claim
from flax_embed.jobs.running import Course, gentle_optimizer, run
from flax_embed.jobs.settings import FinetuneSettings
from flax_embed.model import surgery
from flax_embed.model.fused import LENGTH_UNIT
from flax_embed.storage import PathLike
from flax_embed.text.labelled import LabelledTexts, read_labelled
from flax_embed.training.loop import Progress

logger = logging.getLogger(__name__)

_EXAMPLES_PER_STEP = 32
_EPOCHS, _LEAST_STEPS, _MOST_EPOCHS = 3, 1000, 10
_LONGEST_DEFAULT = 512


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
      The task, its labels, the run's figures, and `accuracy`, `spearman` or `f1`.
    """
    asked = FinetuneSettings.create(config, **settings)
    hardware = start_devices(asked)
    columns = {"text": asked.text_column, "pair": asked.pair_column, "label": asked.label_column}
    data = read_labelled(Path(train), columns, task=asked.task, encoding=asked.encoding)
    task = asked.task or data.task
    labels = supervised.label_names(data, task)
    if valid is None:
        data, held_out = _hold_out(data)
    else:
        held_out = read_labelled(Path(valid), columns, task=task, encoding=asked.encoding)

    with claim(out) as path:
        inputs = {"training data": _digest(data), "held-out data": _digest(held_out)}
        folder = RunFolder(path, "finetune", asked, inputs)
        tuned = load(model)
        folder.depends_on(model=starting.model_digest(tuned))
        chosen: Any = folder.settings.decide(
            task=task,
            max_length=min(tuned.max_length, _LONGEST_DEFAULT),
            **gentle_optimizer(tuned.config, rate_factor=2 if task == "tagging" else 1),
        )
        chosen = starting.with_extension(chosen, tuned.config, folder.format)
        starting.refit(tuned, chosen)
        rngs = nnx.Rngs(chosen.seed)
        tuned.encoder = surgery.with_head(
            tuned.encoder, task, labels, pooler=tuned.pooler, rngs=rngs
        )
        tuned.sentence = None
        if isinstance(held_out, LabelledTexts):
            # A label that training lacks is refused now.
            supervised.answers(held_out, tuned.config)
        chosen, course = _course(tuned, chosen, data, held_out, hardware)
        plan, outcome = run(folder, chosen, tuned, course, hardware, progress)
        return {
            "out": str(out),
            "task": task,
            "labels": list(labels),
            "steps": plan.steps,
            "best_step": outcome.kept_step,
            "resumed_from": outcome.resumed_from,
            "tokens_per_second": outcome.tokens_per_second,
            **supervised.score(
                tuned.encoder, held_out, Reader(tuned.tokenizer, tuned.max_length, chosen.long)
            ),
        }


def _columns(data: supervised.Labelled) -> dict[str, Any]:
    return {name: column for name, column in vars(data).items() if isinstance(column, list)}


def _digest(data: supervised.Labelled) -> str:
    content = [column for name, column in _columns(data).items() if name != "lines"]
    return hashlib.sha256(ascii(content).encode()).hexdigest()[:32]


def _hold_out(data: Any) -> tuple[supervised.Labelled, supervised.Labelled]:
    columns = _columns(data)
    order = np.argsort(random_bits(np.arange(len(next(iter(columns.values()))))))
    if len(order) < 2:
        raise InputError(f"{data.path} has one example: too few to hold any out. Pass `--valid`.")
    count = min(math.ceil(len(order) / 10), 5000)
    logger.info("Held out %d of %d examples", count, len(order))
    rest, held = (
        dataclasses.replace(
            data, **{name: [column[i] for i in part] for name, column in columns.items()}
        )
        for part in (np.sort(order[count:]), np.sort(order[:count]))
    )
    return rest, held


def _course(
    model: Model,
    settings: Any,
    data: supervised.Labelled,
    held_out: supervised.Labelled,
    hardware: Hardware,
) -> tuple[FinetuneSettings, Course]:
    """Packs the examples once, into rows no longer than the longest needs, and narrows
    `model` to the tokens that they use."""
    reader = Reader(model.tokenizer, settings.max_length, settings.long)
    examples = supervised.training_examples(data, reader, model.config)
    if not examples:
        raise InputError(f"{data.path} holds no text that the tokenizer knows.")
    reader.report()
    examples = [examples[i] for i in np.argsort(random_bits(np.arange(len(examples))))]
    unit = LENGTH_UNIT if settings.attention in ("cudnn", "splash") else 16
    length = max(math.ceil(max(len(example.ids) for example in examples) / unit) * unit, 64)
    rows = [[examples[i] for i in row] for row in assign_rows(examples, length, length)]
    slots = max(sum(len(example.targets) for example in row) for row in rows)
    logger.info(
        "%s: %s examples in %s rows of %d tokens",
        settings.task,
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

    narrow = surgery.NarrowTable(model.encoder, np.concatenate([e.ids for e in examples]))
    pad_id, model.encoder = model.config.padding_id, narrow.encoder

    def batch(step: int, share: slice) -> Batch:
        numbers = shuffled_rows(len(rows), step, settings.batch_size, settings.seed)[2][share]
        filled = fill_rows([rows[n] for n in numbers], length, slots, pad_id=pad_id)
        return filled._replace(rows=filled.rows._replace(ids=narrow.renumber(filled.rows.ids)))

    def evaluate(encoder: Any) -> dict[str, float]:
        scores = supervised.score(
            narrow.widen(encoder),
            held_out,
            Reader(model.tokenizer, model.max_length, settings.long),
        )
        return {f"valid_{name}": value for name, value in scores.items()}

    return settings, Course(
        batch=batch,
        evaluate=evaluate,
        finish=narrow.widen,
        steps_per_epoch=per_epoch,
        default_steps=math.ceil(
            max(_EPOCHS * per_epoch, min(_LEAST_STEPS, _MOST_EPOCHS * per_epoch))
        ),
        decay_share=0.9,
        evaluations=6,
        best=f"valid_{supervised.MAIN_METRIC[settings.task]}",
    )
