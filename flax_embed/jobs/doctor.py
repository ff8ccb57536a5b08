"""`doctor`: what is wrong with a model."""

import dataclasses
from pathlib import Path
from typing import Any

from jax.typing import ArrayLike

from flax_embed._base.errors import InputError
from flax_embed._base.options import Documents
from flax_embed._base.overwriting import check_replaceable
from flax_embed._base.storage import PathLike, local_path
from flax_embed.data.tokenized import tokenize
from flax_embed.diagnostics.advice import adapt_advice
from flax_embed.diagnostics.checks.corpus_fit import check_corpus
from flax_embed.diagnostics.checks.input_layer import check_inputs
from flax_embed.diagnostics.checks.whole_model import check_predictions
from flax_embed.diagnostics.findings import worst_first
from flax_embed.diagnostics.subject import Subject
from flax_embed.embedding import TransformerEmbedding
from flax_embed.inference.model import Model
from flax_embed.text.corpus import Corpus, Paths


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
    """Examines a model's input layer, its weights, and how it reads a corpus.

    Args:
      model: A folder, a Hugging Face name, a `Model`, an input layer or an embedding table.
      corpus: Text to examine as this model would read it.
      html: Where to write a page with the findings and charts.
      padding_id: An embedding table's padding token, whose embedding may be zero.
      ids: A batch's token ids, to check that they fit the table.
      positions: A batch's position ids.
      documents: See `Corpus`.
      text_column: See `Corpus`.
      encoding: See `Corpus`.
      revision: See `load`.

    Returns:
      `findings`, worst first. Each has `check`, `severity`, `message`, `fix`, and the `ids` of the
      tokens concerned.

    Raises:
      InputError: If the model or a file cannot be read, or `html` names a file that is no report.

    Example:
      >>> import numpy as np
      >>> table = np.random.default_rng(0).normal(size=(100, 8))
      >>> table[7] = np.nan
      >>> worst = doctor(table)["findings"][0]
      >>> worst["severity"], worst["ids"]
      ('error', [7])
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
        if whole.config.has_masked_lm_head and all(f.severity != "error" for f in findings):
            findings += check_predictions(whole, text)
            findings += adapt_advice(findings, subject.title, whole, texts, text)
    findings = worst_first(findings)
    if html is not None:
        subject.write_report(Path(html), findings, counts)
    return {"findings": [dataclasses.asdict(f) | {"ids": list(f.ids)} for f in findings]}


def _check_page(path: Path) -> None:
    from flax_embed.diagnostics.report.page import is_report

    if not path.parent.is_dir():
        raise InputError(f"The folder {path.parent} does not exist.")
    check_replaceable(path, "a report", is_report)
