"""`doctor` and `inspect`: what is wrong with a model, and what it does with a text."""

import dataclasses
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jax.typing import ArrayLike

from flax_embed._base.errors import InputError
from flax_embed._base.options import Documents
from flax_embed._base.overwriting import check_replaceable
from flax_embed._base.storage import PathLike, local_path
from flax_embed.data.tokenized import TokenizedText, tokenize
from flax_embed.diagnostics.checks.corpus_fit import check_corpus, recommended_length
from flax_embed.diagnostics.checks.input_layer import check_inputs
from flax_embed.diagnostics.checks.whole_model import check_predictions
from flax_embed.diagnostics.findings import Finding, worst_first
from flax_embed.diagnostics.subject import Subject
from flax_embed.diagnostics.tracing import trace
from flax_embed.embedding import TransformerEmbedding
from flax_embed.inference.model import Model, load
from flax_embed.text.corpus import Corpus, Paths

_HELPED_BY_ADAPTING = {
    "unknown_tokens",
    "invisible_characters",
    "full_width_characters",
    "shredded_words",
    "predictions",
    "lengths",
}
_LONGEST_ADVISED = 2048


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
    subject, counts = Subject.of(model, padding_id, revision), None
    findings = [*subject.examine(), *check_inputs(len(subject.table), ids, positions)]
    if texts is not None:
        if (whole := subject.model) is None:
            raise InputError("`corpus` needs a whole model: a table or a layer has no tokenizer.")
        text = tokenize(texts.for_lengths(), whole.tokenizer, allow_unknown=True)
        findings += check_corpus(texts, text, whole.tokenizer, whole.max_length)
        counts = text.counts
        if whole.config.task == "masked_lm" and all(f.severity != "error" for f in findings):
            findings += check_predictions(whole, text)
            findings += _advice(findings, subject.title, whole, texts, text)
    findings = worst_first(findings)
    if html is not None:
        subject.write_report(Path(html), findings, counts)
    return {"findings": [dataclasses.asdict(f) | {"ids": list(f.ids)} for f in findings]}


def _check_page(path: Path) -> None:
    from flax_embed.diagnostics.report.page import is_report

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
