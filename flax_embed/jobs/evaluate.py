"""`evaluate`: a model's score on a file."""

import logging
from pathlib import Path
from typing import Any

from flax_embed._base.options import Documents, LongText
from flax_embed._base.storage import PathLike
from flax_embed.data.masking import evaluation_examples
from flax_embed.data.tokenized import tokenize
from flax_embed.inference.model import Model, load
from flax_embed.inference.scoring import score_tokens
from flax_embed.jobs.scores import score
from flax_embed.jobs.supervised import described
from flax_embed.text.columns import Columns
from flax_embed.text.corpus import Corpus
from flax_embed.text.labelled import read_labelled

logger = logging.getLogger(__name__)


def evaluate(
    model: Model | PathLike,
    file: PathLike,
    *,
    long: LongText | None = None,
    documents: Documents = "auto",
    text_column: str | None = None,
    pair_column: str | None = None,
    label_column: str | None = None,
    encoding: str = "utf-8",
    revision: str | None = None,
) -> dict[str, Any]:
    """Scores a masked LM on text, or a fine-tuned model on labelled data.

    A masked LM gets `loss` and `accuracy` on a fixed 15% of the tokens, overall and in `bands` by
    the tokens' rank of frequency in the file. A fine-tuned model gets the scores of `finetune`,
    and reads the file as it read its training data unless told otherwise.
    """
    model = model if isinstance(model, Model) else load(model, revision=revision)
    reader, task = model.reader(long), model.config.task
    truncate = reader.long == "truncate"
    if task not in ("masked_lm", "none"):
        columns = Columns.for_model(
            model.inputs.columns, text=text_column, pair=pair_column, label=label_column
        )
        data = read_labelled(Path(file), columns, task=task, encoding=encoding)
        logger.info("Task: %s", described(task, model.config.labels))
        result: dict[str, Any] = {**score(model, data, reader), "columns": dict(data.columns)}
    else:
        encoder = model.for_task("masked_lm")
        corpus = Corpus(file, documents=documents, text_column=text_column, encoding=encoding)
        corpus.announce()
        if truncate:
            corpus.require_documents()
        text = tokenize(corpus, model.tokenizer)
        logger.info(
            "Scoring %s tokens; a document is a %s", f"{text.num_tokens:,}", " or ".join(text.units)
        )
        scores = score_tokens(
            encoder,
            evaluation_examples(text, model.tokenizer, model.max_length, truncate=truncate),
        )
        if truncate:
            reader.texts_cut = int((text.ends - text.starts + 2 > model.max_length).sum())
        result = scores.summary() | {"bands": scores.bands(text.counts)}
    reader.report()
    return result | {"texts_cut": reader.texts_cut}
