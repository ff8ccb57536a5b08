"""Sets `adapt` up: a pretrained model gains a domain's tokens, and perhaps a longer length."""

import dataclasses
import logging

import numpy as np

from flax_embed._base.errors import InputError
from flax_embed._base.storage import PathLike
from flax_embed.data.masking import evaluation_examples, unigram_log_probabilities
from flax_embed.data.tokenized import tokenize
from flax_embed.encoder import surgery
from flax_embed.inference.growing import with_matched_bias
from flax_embed.inference.loading import load_to_train
from flax_embed.inference.model import Model
from flax_embed.runner import recipe
from flax_embed.runner.opening import Run
from flax_embed.runner.plan import setting_values
from flax_embed.runner.preparation.corpus_data import CorpusData
from flax_embed.runner.preparation.pretrained import model_digest, refit
from flax_embed.runner.publishing import publish
from flax_embed.runner.setup import Setup
from flax_embed.runner.tasks.masked_lm import MaskedLM
from flax_embed.text.corpus import Paths
from flax_embed.text.tokenizers.cleaning import with_cleaning
from flax_embed.text.tokenizers.discovery import best_words, unknown_characters
from flax_embed.text.tokenizers.wordpiece import sample_passages

logger = logging.getLogger(__name__)

_ENOUGH_LONG_SEQUENCES = 100
_MATCHING_TOKENS = 3072


class Adaptation:
    """A pretrained model, and a copy of it that is extended for a corpus but not yet trained.

    Attributes:
      original: The pretrained model.
      model: The copy.
      held_out: Text on which to compare the two.
      length: The sequence length to train and compare at.
      training_tokens: How many there are to train on, once `set_up` has counted them.
    """

    def __init__(
        self, run: Run, source: Model | PathLike, corpus: Paths, valid: Paths | None
    ) -> None:
        self._run = run
        self.training_tokens = 0
        self._data = CorpusData(run, corpus, valid)
        self.held_out = self._data.hold_out_text()
        run.folder.depends_on(self._data.digests())
        self.original = load_to_train(source, revision=run.inputs.revision)
        self.original.masked_lm_encoder()  # Refuses a model with another head.
        self.model = dataclasses.replace(self.original)
        self._add_tokens(run.asked.apply(recipe.NewTokens()))
        run.folder.depends_on(
            {"model": model_digest(self.original), "tokenizer": self.model.tokenizer.fingerprint}
        )
        self._match_frequencies()
        self.length, self._specs = refit(self.model, run)

    def _add_tokens(self, spec: recipe.NewTokens) -> None:
        """Adds the terms, then unknown characters, then the words that save the most tokens."""
        model = self.model
        sample, _ = sample_passages(passage for passage, _ in self._data.corpus.passages())
        model.tokenizer = with_cleaning(model.tokenizer, sample)
        model.add_tokens(self._data.terms, start=spec.new_rows)
        limit = model.tokenizer.size + spec.new_tokens
        unknown = unknown_characters(model.tokenizer, sample, spec.min_frequency)
        model.add_exact_tokens(unknown[: spec.new_tokens], start=spec.new_rows)
        room = limit - model.tokenizer.size
        words = best_words(model.tokenizer, sample, room, spec.min_frequency)
        model.add_exact_tokens(words, start=spec.new_rows)

    def _match_frequencies(self) -> None:
        """Has the model predict each new token as often as the corpus holds it."""
        model, tokenizer = self.model, self.model.tokenizer
        if tokenizer.size == self.original.tokenizer.size:
            return
        text = tokenize(self._data.corpus, tokenizer)
        _, sample = text.hold_out(min(_MATCHING_TOKENS / text.num_tokens, 0.5))
        if examples := list(evaluation_examples(sample, tokenizer, min(model.max_length, 128))):
            new = slice(self.original.tokenizer.size, tokenizer.size)
            shares = np.exp(unigram_log_probabilities(text.counts))[new]
            model.encoder = with_matched_bias(model.encoder, examples, new, shares)

    def set_up(self) -> Setup[MaskedLM]:
        """Plans masked-LM training, in which the new tokens move first."""
        model, task = self.model, self._data.task(self.model.tokenizer, self.length)
        self._check_long_documents(task)
        self.training_tokens = task.size.tokens
        model.encoder = surgery.copied(model.encoder)  # Training reuses its arrays.
        specs, first_new = (*self._specs, task.masking), self.original.tokenizer.size
        return self._run.set_up(task, model.config, lambda _: model, specs, first_new)

    def _check_long_documents(self, task: MaskedLM) -> None:
        old, new = self.original.config.max_length, self.model.config.max_length
        text, middle = task.packed.text, (old + new) // 2
        filled = int(((text.ends - text.starts) // middle).sum())
        if new > old and filled < _ENOUGH_LONG_SEQUENCES:
            logger.warning(
                "The documents fill only %d sequences of %d tokens: too few to train the new "
                "positions",
                filled,
                middle,
            )

    def publish_untrained(self) -> None:
        """Records a run of no steps, and writes its model."""
        folder = self._run.folder
        if folder.earlier and folder.earlier.steps:
            raise InputError(f"{folder.path} holds a trained run. Choose a new folder.")
        specs = (recipe.SequenceLength(max_length=self.length), *self._specs)
        folder.record(setting_values(self._run.asked, specs), decay_start=0)
        if not folder.has_finished(0):
            publish(folder, self.model, kept_step=0)
