"""`evaluate`: a model's score on a file."""

import logging
from pathlib import Path
from typing import Any

from flax_embed.data.cache import tokenize
from flax_embed.data.masking import evaluation_examples
from flax_embed.inference.model import Model, load
from flax_embed.inference.scoring import score_tokens
from flax_embed.inference.texts import Reader
from flax_embed.jobs import supervised
from flax_embed.options import Documents, LongText
from flax_embed.storage import PathLike
from flax_embed.text.corpus import Corpus
from flax_embed.text.labelled import read_labelled

logger = logging.getLogger(__name__)


def evaluate(
    model: Model | PathLike,
    file: PathLike,
    *,
    long: LongText = "windows",
    documents: Documents = "auto",
    text_column: str | None = None,
    pair_column: str | None = None,
    label_column: str | None = None,
    encoding: str = "utf-8",
) -> dict[str, Any]:
    """Scores a masked LM on text, or a fine-tuned model on labelled data.

    A masked LM gets `loss` and `accuracy` on a fixed 15% of the tokens, overall and in `bands` by
    the tokens' rank of frequency in the file. A fine-tuned model gets the scores of `finetune`.
    """
    model = model if isinstance(model, Model) else load(model)
    reader, task = Reader(model.tokenizer, model.max_length, long), model.config.task
    if task not in ("masked_lm", "none"):
        columns = {"text": text_column, "pair": pair_column, "label": label_column}
        data = read_labelled(Path(file), columns, task=task, encoding=encoding)
        result: dict[str, Any] = supervised.score(model.for_task(), data, reader)
    else:
        encoder = model.for_task("masked_lm")
        corpus = Corpus(file, documents=documents, text_column=text_column, encoding=encoding)
        text = tokenize(corpus, model.tokenizer)
        logger.info(
            "Scoring %s tokens; a document is a %s", f"{text.num_tokens:,}", " or ".join(text.units)
        )
        scores = score_tokens(
            encoder,
            evaluation_examples(
                text, model.tokenizer, model.max_length, truncate=long == "truncate"
            ),
        )
        if long == "truncate":
            reader.texts_cut = int((text.ends - text.starts + 2 > model.max_length).sum())
        result = scores.summary() | {"bands": scores.bands(text.counts)}
    reader.report()
    return result | {"texts_cut": reader.texts_cut}
