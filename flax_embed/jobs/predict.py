"""`predict`: a fine-tuned model's result for each text of a file."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from flax_embed._base.errors import InputError
from flax_embed._base.options import LongText
from flax_embed._base.overwriting import check_replaceable
from flax_embed._base.storage import PathLike, local_path, replacing
from flax_embed.inference import predictions
from flax_embed.inference.loading import as_model
from flax_embed.inference.model import Model
from flax_embed.inference.prediction_columns import PREDICTION, PredictionColumns
from flax_embed.runner.tasks import supervised_task
from flax_embed.text import result_files
from flax_embed.text.columns import Columns
from flax_embed.text.in_memory import Data, as_path, describe
from flax_embed.text.result_files import Record
from flax_embed.text.tabular import Table
from flax_embed.text.unlabelled import Texts

_PROGRESS_EVERY = 1000


def predict(
    model: Model | PathLike,
    file: Data,
    out: PathLike | None = None,
    *,
    top: int | None = None,
    long: LongText | None = None,
    text_column: str | None = None,
    pair_column: str | None = None,
    encoding: str = "utf-8",
    revision: str | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> dict[str, Any]:
    """Runs a fine-tuned model on a file, which is read as the model's training data was.

    Args:
      model: A `Model`, a folder or a Hugging Face name.
      file: A text on each line, or a data file; or a list or a data frame.
      out: A `.csv`, `.jsonl` or `.parquet` file to stream into: the input's columns, then
        `prediction` and `probability`.
      top: Also gives this many of the likeliest labels.
      long: "windows" or "truncate", for texts past the model's length.
      text_column: The column that holds the text.
      pair_column: The column that holds a pair's second text.
      encoding: Of a file that has no byte-order mark.
      revision: See `load`.
      progress: Is called with the number of texts that are written, and of all.

    Returns:
      `predictions`: those of `Model.predict`; or their number, if they went to `out`.

    Raises:
      InputError: If the model is not fine-tuned, the file cannot be read, or `out` exists and is
        not a file of predictions.

    Example::

        fe.predict("tuned", "new.csv", "predictions.csv", top=3)
    """
    if out is not None:
        _check_out(local_path(out))
    model = as_model(model, revision)
    model.finetuned_encoder()  # Refuses a model with another head.
    predictions.check_top(model.config, top)
    columns = Columns.for_model(model.inputs.columns, text=text_column, pair=pair_column)
    texts = Texts(as_path(file), columns, encoding)
    total = sum(1 for _ in texts)  # A fault in the file shows before any work.
    supervised_task(model.config.task).announce(model)
    if out is None:
        return {"predictions": model.predict(texts, long=long, top=top)}
    if not total:
        raise InputError(f"{describe(as_path(file))} holds no text.")
    reader, added = model.reader(long), PredictionColumns(model.config, top)

    def records() -> Iterator[Record]:
        results = model.predictions(texts, reader, top=top)
        for done, (record, result) in enumerate(zip(texts.records(), results, strict=True), 1):
            yield record | added.cells(result)
            if progress is not None and (done % _PROGRESS_EVERY == 0 or done == total):
                progress(done, total)

    _write(Path(out), texts, added, records())
    reader.report()
    return {"out": str(out), "predictions": total, "texts_cut": reader.texts_cut}


def _check_out(out: Path) -> None:
    if out.suffix.lower() not in result_files.SUFFIXES:
        raise InputError(f"{out} must end in one of {', '.join(result_files.SUFFIXES)}.")

    def holds_predictions(path: Path) -> bool:
        """A file that has gained a column since, such as someone's corrections, is theirs."""
        header = Table(path, Columns({"text": PREDICTION})).header
        from_there = list(itertools.dropwhile(lambda name: name != PREDICTION, header))
        return bool(from_there) and all(map(PredictionColumns.may_have, from_there))

    check_replaceable(out, "a file of predictions", holds_predictions)


def _write(out: Path, texts: Texts, added: PredictionColumns, records: Iterable[Record]) -> None:
    header = list(dict.fromkeys(itertools.chain.from_iterable(texts.records())))
    if taken := [name for name in header if name in added.names]:
        raise InputError(
            f"The input has a column named {taken[0]!r}, as the output will. Rename that column."
        )
    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as scratch:
        if out.suffix.lower() == ".csv":
            result_files.write_csv(scratch, [*header, *added.names], records)
        elif out.suffix.lower() == ".jsonl":
            result_files.write_json_lines(scratch, records)
        else:
            schema = texts.table.schema if texts.table else None
            if schema is None:
                types = result_files.arrow_types(texts.records())
            else:
                types = dict(zip(schema.names, schema.types, strict=True))
            result_files.write_parquet(scratch, types | added.arrow_types(), records)
