"""`evaluate`: a model's score on a file."""

import logging
from typing import Any

from flax_embed._base.options import Documents, LongText
from flax_embed._base.storage import PathLike
from flax_embed.data.masking import evaluation_examples
from flax_embed.data.tokenized import tokenize
from flax_embed.inference.loading import as_model
from flax_embed.inference.model import Model
from flax_embed.inference.scoring import score_tokens
from flax_embed.inference.texts import Reader
from flax_embed.runner.tasks import supervised_task
from flax_embed.text.columns import Columns
from flax_embed.text.corpus import Corpus
from flax_embed.text.in_memory import Data
from flax_embed.text.labelled_reading import read_labelled

logger = logging.getLogger(__name__)


def evaluate(
    model: Model | PathLike,
    file: Data,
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

    Args:
      model: A `Model`, a folder or a Hugging Face name.
      file: Text, or labelled data, in a file or in memory. It is read as the model's training
        data was, unless the arguments below say otherwise.
      long: "windows" or "truncate", for texts past the model's length.
      documents: See `Corpus`.
      text_column: The column that holds the text.
      pair_column: The column that holds a pair's second text.
      label_column: The column that holds the label.
      encoding: Of a file that has no byte-order mark.
      revision: See `load`.

    Returns:
      For a masked LM, `loss` and `accuracy` on a fixed 15% of the tokens, overall and in `bands` by
      the tokens' rank of frequency in the file. For a fine-tuned model, the scores of `finetune`.
      Both have `texts_cut`.

    Raises:
      InputError: If the model has no head, or the file cannot be read or has a label that the
        model lacks.

    Example::

        fe.evaluate("tuned", "test.csv")["macro_f1"]
    """
    model = as_model(model, revision)
    reader = model.reader(long)
    if model.config.outputs is None or model.config.has_masked_lm_head:
        corpus = Corpus(file, documents=documents, text_column=text_column, encoding=encoding)
        result = _score_text(model, corpus, reader)
    else:
        task = supervised_task(model.config.task)
        columns = Columns.for_model(
            model.inputs.columns, text=text_column, pair=pair_column, label=label_column
        )
        data = read_labelled(
            file, columns, task=task.head, known=model.config.labels, encoding=encoding
        )
        task.announce(model)
        scores = task.scores(model, data, task.assess(model, data, reader))
        result = {"task": model.config.task, "columns": dict(data.columns), **scores}
    reader.report()
    return result | {"texts_cut": reader.texts_cut}


def _score_text(model: Model, corpus: Corpus, reader: Reader) -> dict[str, Any]:
    encoder, truncate = model.masked_lm_encoder(), reader.long == "truncate"
    corpus.announce()
    if truncate:
        corpus.require_documents()
    text = tokenize(corpus, model.tokenizer)
    logger.info(
        "Scoring %s tokens; a document is a %s", f"{text.num_tokens:,}", " or ".join(text.units)
    )
    if truncate:
        reader.texts_cut = int((text.ends - text.starts + 2 > model.max_length).sum())
    examples = evaluation_examples(text, model.tokenizer, model.max_length, truncate=truncate)
    scores = score_tokens(encoder, examples)
    return scores.summary() | {"bands": scores.bands(text.counts)}
