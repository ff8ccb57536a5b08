"""`predict`: a fine-tuned model's result for each text of a file."""

from pathlib import Path
from typing import Any

from flax_embed._base.options import LongText
from flax_embed.inference.model import Model
from flax_embed.runner.tasks import supervised_task
from flax_embed.text.columns import Columns
from flax_embed.text.labelled import Texts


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
    model.finetuned_encoder()  # Refuses a model with another head.
    columns = Columns.for_model(model.inputs.columns, text=text_column, pair=pair_column)
    texts = list(Texts(file, columns, encoding))  # A fault in the file shows before any work.
    supervised_task(model.config.task).announce(model)
    return model.predict(texts, long=long)
