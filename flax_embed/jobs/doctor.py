"""`doctor` and `inspect`: what is wrong with a model, and what it does with a text."""

import dataclasses
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from flax_embed.data.cache import TokenizedText, tokenize
from flax_embed.diagnose.corpus import check_corpus, recommended_length
from flax_embed.diagnose.findings import Finding, worst_first
from flax_embed.diagnose.layer import check_inputs, check_layer, position_vectors
from flax_embed.diagnose.model import check_predictions, check_weights
from flax_embed.diagnose.pairing import check_pairing
from flax_embed.diagnose.table import check_table
from flax_embed.diagnose.tracing import trace
from flax_embed.diagnose.watch import Watch
from flax_embed.embedding import TransformerEmbedding
from flax_embed.errors import InputError
from flax_embed.hub.folder import read_unchecked
from flax_embed.inference.model import Model, load
from flax_embed.options import Documents
from flax_embed.positions import sinusoidal
from flax_embed.storage import PathLike, local_path
from flax_embed.text.corpus import Corpus, Paths
from flax_embed.text.overwriting import check_replaceable
from flax_embed.training.metrics import Record, read_metrics

_HELPED_BY_ADAPTING = {
    "unknown_tokens",
    "invisible_characters",
    "full_width_characters",
    "shredded_words",
    "predictions",
    "lengths",
}
_LONGEST_ADVISED, _CHARTED_LENGTH = 2048, 512


@dataclasses.dataclass
class Patient:
    """What is examined: a table, and as much round it as there is."""

    title: str
    table: np.ndarray
    padding_id: int | None = None
    layer: TransformerEmbedding | None = None
    model: Model | None = None
    stored: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """config.json."""
    records: Sequence[Record] = ()

    @classmethod
    def of(
        cls, subject: Any, padding_id: int | None = None, revision: str | None = None
    ) -> "Patient":
        """Takes a model's name or folder, a model, an input layer or a table."""
        if isinstance(subject, str | os.PathLike):
            stored, settings = read_unchecked(subject, revision)
            whole, records = cls.of(Model(**stored._asdict())), read_metrics(Path(subject))
            stated = {**whole.stored, **settings}
            return dataclasses.replace(whole, title=str(subject), stored=stated, records=records)
        if isinstance(subject, Model):
            stated = {"pad_token_id": subject.config.padding_id}
            inner = cls.of(subject.encoder.embed)
            return dataclasses.replace(inner, title=repr(subject), model=subject, stored=stated)
        if isinstance(subject, TransformerEmbedding):
            return dataclasses.replace(cls.of(subject.embedding, subject.padding_id), layer=subject)
        table = np.asarray(subject[...] if isinstance(subject, nnx.Variable) else subject)
        if table.ndim != 2 or not table.size or table.dtype.kind in "OSU":
            raise InputError(f"Expected a model, a layer or a matrix, got {subject!r:.60}.")
        title = f"A table of {len(table):,} × {table.shape[1]}"
        return cls(title, table.astype(np.float32, copy=False), padding_id)

    def name(self, row: int) -> str:
        """Spells a row as its token, or else as its number."""
        if self.model is None:
            return str(row)
        return self.model.tokenizer.readable(row) or f"row {row}"

    def examine(self) -> Iterator[Finding]:
        """Runs every check that needs no text."""
        watch = Watch()
        for record in self.records:
            yield from watch.see(record)
        if self.model is None:
            yield from check_table(self.table, self.name, self.padding_id)
        else:
            tokenizer = self.model.tokenizer
            yield from check_pairing(self.table, tokenizer, self.stored)
            yield from check_table(self.table[: tokenizer.size], self.name, self.padding_id)
            yield from check_weights(self.model)
        if self.layer is not None:
            yield from check_layer(self.layer)

    def _positions(self) -> np.ndarray | None:
        """Returns a vector for each position. RoPE turns a vector as far as sinusoids lie apart."""
        if self.model is None or (config := self.model.config).positions != "rope":
            return None if self.layer is None else position_vectors(self.layer, _CHARTED_LENGTH)
        places = np.arange(min(config.max_length, _CHARTED_LENGTH))
        width, base = config.features // config.num_heads, config.position_base
        return np.asarray(sinusoidal(places, width, base=base, scale=config.position_scale))

    def write_report(
        self, path: Path, findings: Sequence[Finding], counts: np.ndarray | None, **options: int
    ) -> None:
        """Writes the page. `counts` are the tokens' in some corpus."""
        from flax_embed.diagnose.report import Report  # Plotting takes a second to import.

        Report(
            title=self.title,
            findings=findings,
            table=self.table,
            name=self.name,
            positions=self._positions(),
            counts=counts,
            records=self.records,
            **options,
        ).write(path)


def doctor(
    model: Model | TransformerEmbedding | PathLike | ArrayLike,
    *,
    corpus: Paths | None = None,
    html: PathLike | None = None,
    padding_id: int | None = None,
    ids: ArrayLike | None = None,
    positions: ArrayLike | None = None,
    documents: Documents = "auto",
    text_column: str | None = None,
    encoding: str = "utf-8",
    revision: str | None = None,
) -> dict[str, Any]:
    """Examines a model, and returns `findings`, worst first.

    Each has `check`, `severity`, `message`, `fix`, and the `ids` of the rows concerned.

    Args:
      model: A folder, a Hugging Face name, a `Model`, an input layer or a bare table.
      corpus: Text to examine as this model would read it.
      html: Where to write a page with the findings and charts.
      padding_id: A bare table's padding row, which may be zero.
      ids: A batch's token ids, to check that they fit the table.
      positions: A batch's position ids.
      documents: See `Corpus`.
      text_column: See `Corpus`.
      encoding: See `Corpus`.
      revision: See `load`.
    """
    if html is not None:
        _check_page(local_path(html))
    texts = None
    if corpus is not None:
        texts = Corpus(corpus, documents=documents, text_column=text_column, encoding=encoding)
        texts.announce()
    patient, counts = Patient.of(model, padding_id, revision), None
    findings = [*patient.examine(), *check_inputs(len(patient.table), ids, positions)]
    if texts is not None:
        if (whole := patient.model) is None:
            raise InputError("`corpus` needs a whole model: a table or a layer has no tokenizer.")
        text = tokenize(texts.for_lengths(), whole.tokenizer, allow_unknown=True)
        findings += check_corpus(texts, text, whole.tokenizer, whole.max_length)
        counts = text.counts
        if whole.config.task == "masked_lm" and all(f.severity != "error" for f in findings):
            findings += check_predictions(whole, text)
            findings += _advice(findings, patient.title, whole, texts, text)
    findings = worst_first(findings)
    if html is not None:
        patient.write_report(Path(html), findings, counts)
    return {"findings": [dataclasses.asdict(f) | {"ids": list(f.ids)} for f in findings]}


def _check_page(path: Path) -> None:
    from flax_embed.diagnose.report import is_report

    if not path.parent.is_dir():
        raise InputError(f"The folder {path.parent} does not exist.")
    check_replaceable(path, "a report", is_report)


def _advice(
    findings: Sequence[Finding], source: str, model: Model, corpus: Corpus, text: TokenizedText
) -> Iterator[Finding]:
    """Spells out the `adapt` command that would meet the corpus's warnings."""
    met = {f.check for f in findings if f.severity == "warning"} & _HELPED_BY_ADAPTING
    command = ["flax-embed", "adapt", source, *map(str, corpus.paths), "--out", "adapted"]
    if not met & {"unknown_tokens", "shredded_words"}:
        command += ["--new-tokens", "0"]
    if "lengths" in met and model.max_length < _LONGEST_ADVISED:
        command += ["--max-length", str(min(recommended_length(text), _LONGEST_ADVISED))]
    else:
        met.discard("lengths")
    reading = {
        "--documents": (corpus.documents, "auto"),
        "--text-column": (corpus.text_column, None),
        "--encoding": (corpus.encoding, "utf-8"),
    }
    command += [f"{flag}={value}" for flag, (value, usual) in reading.items() if value != usual]
    if met:
        message = f"Adapting the model would help with: {', '.join(sorted(met))}."
        yield Finding("adapt", "info", message, shlex.join(command))


def inspect(
    model: Model | PathLike, text: str, pair: str | None = None, *, revision: str | None = None
) -> dict[str, Any]:
    """Follows a text or a pair through cleaning, the tokenizer and the input layer.

    Returns the `cleaned` texts, cleaning's `changes`, and for each of the `tokens` its piece, id,
    source text, whether it is `unknown`, and the lengths of its vectors and of their sum.
    """
    return trace(model if isinstance(model, Model) else load(model, revision=revision), text, pair)
