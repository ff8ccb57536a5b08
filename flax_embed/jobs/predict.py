"""`predict`: a fine-tuned model's result for each text of a file."""

import logging
from pathlib import Path
from typing import Any

from flax_embed._base.options import LongText
from flax_embed.inference.model import Model
from flax_embed.jobs.supervised import described
from flax_embed.text.columns import Columns
from flax_embed.text.labelled import Texts

logger = logging.getLogger(__name__)


def predict_file(
    model: Model,
    file: Path,
    *,
    long: LongText | None = None,
    text_column: str | None = None,
    pair_column: str | None = None,
    encoding: str = "utf-8",
) -> list[dict[str, Any]]:
    """Returns `model.predict` on a file, which is read as the model's training data was."""
    model.for_task("classification", "regression", "tagging")
    columns = Columns.for_model(model.inputs.columns, text=text_column, pair=pair_column)
    texts = list(Texts(file, columns, encoding))  # A fault in the file shows before any work.
    logger.info("Task: %s", described(model.config.task, model.config.labels))
    return model.predict(texts, long=long)
