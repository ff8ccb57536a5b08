"""What all tasks on labelled data share: packing, batches, evaluation and export."""

import abc
import dataclasses
import logging
import math
from collections.abc import Iterable
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
from flax import nnx
from jaxtyping import Array

from flax_embed._base.errors import InputError
from flax_embed._base.options import LabelledTask
from flax_embed.attention.fused import LENGTH_UNIT
from flax_embed.data.batch import Batch
from flax_embed.data.examples import Example, collate, drop_tokens, pack_examples
from flax_embed.data.randomness import random_bits, shuffled_indices, uniform
from flax_embed.data.splits import random_tenth
from flax_embed.diagnostics import scorecard
from flax_embed.diagnostics.assessment import Assessment
from flax_embed.diagnostics.baseline import Baseline
from flax_embed.encoder import head_start, surgery
from flax_embed.encoder.encoder import Encoder
from flax_embed.encoder.losses import task_loss
from flax_embed.inference.model import Model
from flax_embed.inference.texts import Reader
from flax_embed.runner import recipe
from flax_embed.runner.opening import Run
from flax_embed.runner.recipe import DataSize
from flax_embed.text.columns import listing
from flax_embed.text.labelled import Labelled
from flax_embed.training.metrics import Record

logger = logging.getLogger(__name__)

Data = TypeVar("Data", bound=Labelled)


@dataclasses.dataclass(frozen=True)
class Splits(Generic[Data]):
    """A training file, the part of it to train on, and the held-out examples."""

    whole: Data
    train: Data
    held_out: Data


class SupervisedTask(abc.ABC, Generic[Data]):
    """A `Task` on labelled data. A subclass says how labels become examples, and are scored.

    It gives `model` its head, and leaves it only the embeddings of the tokens in the training data.
    `export` puts the others back.

    Attributes:
      head: The kind of head that it trains, which also says how its files are read.
      main_score: The score that picks the step to keep.
      constant_name: What the baseline that ignores the text is called.
    """

    head: ClassVar[LabelledTask]
    main_score: ClassVar[str]
    constant_name: ClassVar[str] = "majority"
    token_counts: np.ndarray | None = None

    def __init__(self, model: Model, splits: Splits[Data], run: Run) -> None:
        self.model = model
        self.splits = splits
        self.run = run
        self.metric: str | None = f"valid_{self.main_score}"
        self._pairs = "pair" in splits.train.columns
        examples = self.examples()
        if not examples:
            raise InputError(f"{splits.train.source} holds no text that the tokenizer knows.")
        self.announce(model)
        self._pack(examples)
        tokens = sum(len(example.ids) for example in examples)
        self.size = DataSize(len(self._sequences), tokens, len(examples), self._pairs)
        self._pad_id = model.config.padding_id
        ids = np.unique(np.concatenate([example.ids for example in examples]))
        self._used = surgery.UsedEmbeddings(model.encoder, ids)
        model.encoder = self._used.encoder

    @abc.abstractmethod
    def examples(self) -> list[Example]:
        """Calls `give_head`, and returns the training examples."""

    @classmethod
    @abc.abstractmethod
    def assess(cls, model: Model, data: Data, reader: Reader) -> Assessment:
        """Compares the labels with `predict`'s own output."""

    @classmethod
    @abc.abstractmethod
    def fit_baseline(cls, data: Data, names: tuple[str, ...]) -> Baseline:
        """Fits the simple models, with the same outputs as the head."""

    @classmethod
    @abc.abstractmethod
    def assess_baselines(
        cls, fitted: Baseline | None, data: Data, names: tuple[str, ...]
    ) -> dict[str, Assessment]:
        """Assesses each simple model. If none was `fitted`, the constant is that of `data`."""

    @classmethod
    def scores(cls, model: Model, data: Data, found: Assessment) -> dict[str, Any]:
        """Returns what `finetune` and `evaluate` say of a model, beside its baselines."""
        names, stored = model.config.labels, model.provenance.baseline
        fitted = Baseline.from_bytes(stored) if stored else None
        rivals = cls.assess_baselines(
            fitted if fitted and fitted.labels == names else None, data, names
        )
        return {
            **found.scores,
            **scorecard.compared(found, rivals, cls.main_score),
        }

    @staticmethod
    def hold_out(data: Data) -> np.ndarray:
        """Returns the indices of the examples to hold out, where no held-out file is given."""
        return random_tenth(len(data))

    @staticmethod
    def announce(model: Model) -> None:
        """Logs a model's task and labels, for the user to check."""
        config = model.config
        logger.info("Task: %s, with the labels %s", config.task, listing(config.labels))

    def give_head(self, labels: tuple[str, ...], bias: np.ndarray | None = None) -> None:
        """Gives the model a head with these outputs, if it lacks one, and settles `supervision`."""
        model, rngs = self.model, nnx.Rngs(self.run.inputs.seed)
        encoder = surgery.with_head(
            model.encoder, self.head, labels, pooler=model.pooler, rngs=rngs
        )
        self.supervision = recipe.supervision(self.run.asked, encoder.config, pairs=self._pairs)
        if encoder is model.encoder:
            return
        if encoder.config.has_pooled_head and self.supervision.pooling == "mean":
            encoder = head_start.with_mean_pooling(encoder)
        elif "pooling" in self.run.asked and not self.run.folder.began_in_format_2:
            encoder = surgery.rebuilt(encoder, pooling="cls")
        if encoder.config.has_pooled_head and self.supervision.head_init == "identity":
            encoder = head_start.with_identity_dense(encoder)
        model.encoder = encoder if bias is None else head_start.with_bias(encoder, bias)

    def class_names(self, more: Iterable[str] = ()) -> tuple[str, ...]:
        """Returns the file's classes and some `more`, with whole numbers in their own order."""
        data = self.splits.whole
        names = data.classes()
        if len(names) < 2:
            found = f"one label, {names.pop()!r}" if names else "no label"
            raise InputError(f"{data.source} has {found}: there is nothing to learn.")
        return tuple(sorted({*names, *more}, key=lambda n: (len(n) if n.isdigit() else 0, n)))

    def starting_model(self) -> Model:
        """Returns the model at step 0, with the baselines that it will be set beside."""
        model = self.model
        fitted = self.fit_baseline(self.splits.train, model.config.labels)
        model.provenance = dataclasses.replace(model.provenance, baseline=fitted.to_bytes())
        return model

    def _pack(self, examples: list[Example]) -> None:
        """Packs the examples once, into sequences no longer than the longest example needs."""
        examples = [examples[i] for i in np.argsort(random_bits(np.arange(len(examples))))]
        unit = LENGTH_UNIT if self.run.asked.get("attention", "") in ("cudnn", "splash") else 16
        longest = max(len(example.ids) for example in examples)
        self._length = max(math.ceil(longest / unit) * unit, 64)
        packed = pack_examples(examples, self._length, self._length)
        self._sequences = [[examples[i] for i in members] for members in packed]
        self._targets = max(sum(len(e.targets) for e in members) for members in self._sequences)
        logger.info(
            "Packed %s examples into %s sequences of %d tokens",
            f"{len(examples):,}",
            f"{len(packed):,}",
            self._length,
        )

    def batch(self, step: int, batch_size: int, share: slice) -> Batch:
        seed = self.run.inputs.seed
        serials, _, indices = shuffled_indices(self.size.sequences, step, batch_size, seed)
        sequences = [self._sequences[index] for index in indices[share]]
        batch = collate(sequences, self._length, self._targets, pad_id=self._pad_id)
        if rate := self.supervision.token_dropout:
            draws = uniform(seed, serials[share, None], np.arange(self._length))
            ordinary = batch.rows.ids != self.model.tokenizer.sep_id
            ordinary &= batch.rows.ids != self.model.tokenizer.cls_id
            batch = drop_tokens(batch, ordinary & (draws < rate), pad_id=self._pad_id)
        return batch._replace(rows=batch.rows._replace(ids=self._used.renumber(batch.rows.ids)))

    def loss(self, encoder: Encoder, batch: Batch, rngs: nnx.Rngs) -> tuple[Array, Array]:
        return task_loss(encoder, batch, rngs, label_smoothing=self.supervision.label_smoothing)

    def evaluate(self, encoder: Encoder) -> Record:
        precision = self.run.asked.get("precision", self.run.hardware.precision)
        model = dataclasses.replace(self.model, encoder=self.export(encoder), precision=precision)
        return {f"valid_{name}": value for name, value in self.held_out(model).scores.items()}

    def export(self, encoder: Encoder) -> Encoder:
        return self._used.widen(encoder)

    def held_out(self, model: Model) -> Assessment:
        """Assesses a model on the held-out examples."""
        return self.assess(model, self.splits.held_out, model.reader())
