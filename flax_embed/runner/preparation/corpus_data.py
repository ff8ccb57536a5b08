"""A masked-LM run's text, from its files to its task.

A resumed run follows its record, and not today's rules, in what a document is in each file and in
which text is held out.
"""

import itertools
import logging
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from flax_embed._base.errors import InputError
from flax_embed.data import splits
from flax_embed.data.packing import PackedText
from flax_embed.data.tokenized import TokenizedText, tokenize
from flax_embed.runner import recipe
from flax_embed.runner.migration.corpus_reading import Format2Corpus, format_2_held_out_characters
from flax_embed.runner.opening import Run
from flax_embed.runner.tasks.masked_lm import MaskedLM
from flax_embed.text.corpus import Corpus, Paths
from flax_embed.text.tokenizers.extending import read_terms
from flax_embed.text.tokenizers.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


class CorpusData:
    """A run's corpus, less any files of its held-out text; that text, if given; and its terms."""

    def __init__(self, run: Run, corpus: Paths, valid: Paths | None) -> None:
        self._run = run
        inputs, reading = run.inputs, run.asked.apply(recipe.CorpusInputs())
        self.terms = read_terms(Path(reading.terms), inputs.encoding) if reading.terms else {}

        def opened(paths: Paths) -> Corpus:
            return (Format2Corpus if run.folder.began_in_format_2 else Corpus)(
                paths,
                documents=reading.documents,
                text_column=inputs.text_column,
                encoding=inputs.encoding,
            )

        self.corpus = opened(corpus)
        self.corpus.announce()
        self.valid = None
        if valid is not None:
            self.valid = self._with_units("valid_documents", opened(valid))
            self.corpus = self.corpus.without(self.valid)
        self.corpus = self._with_units("documents", self.corpus)

    def _with_units(self, name: str, corpus: Corpus) -> Corpus:
        """Neighbouring files with the same unit are recorded together, as "3 line, 1 block"."""

        def choose() -> str:
            runs = itertools.groupby(corpus.units)
            return ", ".join(f"{len(list(files))} {unit}" for unit, files in runs)

        runs = map(str.split, self._run.folder.recall(name, choose).split(", "))
        units = [unit for count, unit in runs for _ in range(int(count))]
        # Another number of files is another corpus, which its digest gives away.
        return corpus.with_units(units) if len(units) == len(corpus.files) else corpus

    def _bounds(self, name: str, choose: Callable[[], ArrayLike]) -> np.ndarray:
        """Increasing offsets are recorded as their differences, which are short."""
        return self._run.folder.recall_numbers(name, lambda: np.diff(choose(), prepend=0)).cumsum()

    def digests(self) -> dict[str, str]:
        """Returns what a run knows its text by."""
        return {
            "corpus": self.corpus.digest,
            "held-out text": self.valid.digest if self.valid else "",
        }

    def hold_out_text(self) -> Corpus:
        """Returns held-out text for any tokenizer to read, taken from the corpus if need be."""
        if self.valid is None:
            old = self._run.folder.began_in_format_2
            rule = format_2_held_out_characters if old else splits.held_out_characters
            bounds = self._bounds("held_out_characters", lambda: rule(self.corpus))
            self.corpus, self.valid = self.corpus.split_at(bounds.tolist())
        return self.valid

    def task(self, tokenizer: Tokenizer, length: int) -> MaskedLM:
        """Tokenizes the text, holds some out unless that has been done, and packs the rest."""
        run = self._run
        masking = recipe.masking(run.asked, run.hardware)
        held_out = None if self.valid is None else tokenize(self.valid, tokenizer)
        text = tokenize(self.corpus, tokenizer, words=masking.whole_word)
        logger.info(
            "Read %s tokens in %s documents; a document is a %s",
            f"{text.num_tokens:,}",
            f"{len(text.starts):,}",
            " or ".join(text.units),
        )
        if (unknown := text.unknown_rate(tokenizer)) > 0.01:
            logger.warning("%.1f%% of the tokens are unknown to the tokenizer", 100 * unknown)
        self._check_size("size", text)
        if held_out is None:
            text, held_out = text.split_at(self._bounds("held_out_tokens", text.held_out_bounds))
            logger.info("Held out %s tokens", f"{held_out.num_tokens:,}")
        else:
            self._check_size("valid_size", held_out)
        return MaskedLM(PackedText(text, tokenizer, length), held_out, masking, run.inputs.seed)

    def _check_size(self, name: str, text: TokenizedText) -> None:
        """Raises if the same files no longer give the documents that the run began with."""
        now = f"{text.num_tokens} tokens in {len(text.starts)} documents"
        if (then := self._run.folder.recall(name, lambda: now)) != now:
            raise InputError(
                f"This run began with {then}, but the same files now read as {now}. "
                "Resume it with the release of flax_embed that began it, or choose a new folder."
            )
