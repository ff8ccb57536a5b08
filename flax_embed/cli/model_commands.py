"""The commands that use a model."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from flax_embed._base.options import Pooling, Precision
from flax_embed.cli import flags, summaries, terminal
from flax_embed.cli.flags import Result, command, flag
from flax_embed.cli.terminal import say

if TYPE_CHECKING:
    from flax_embed.inference.model import Model

TextFile = Annotated[Path, Argument(help="A text on each line; or CSV, JSON Lines or Parquet.")]
_PRECISION = "precision", Precision, "Precision of matrix multiplications."
_LOADING = *flags.LENGTH, flags.REVISION
_READING = flags.TEXT_COLUMN, flags.PAIR_COLUMN, flags.ENCODING


def _load(source: str, keywords: dict[str, Any]) -> "Model":
    """Loads a model, and takes the keywords that are `load`'s."""
    from flax_embed.inference.loading import load

    names = keywords.keys() & {"precision", "max_length", "extend", "revision"}
    return load(source, **{name: keywords.pop(name) for name in names})


def _show_scores(result: Result) -> None:
    if "baseline" in result:
        summaries.labelled_scores(result)
        return
    names = [name for name in result if name not in ("bands", "texts_cut")]
    bands = {"all": result} | {f"frequency rank {k}": v for k, v in result["bands"].items()}
    terminal.print_table(["", *names], ([k, *map(v.get, names)] for k, v in bands.items()))


@command(
    _show_scores,
    *_LOADING,
    flag(*_PRECISION, "float32"),
    flags.DOCUMENTS,
    *_READING,
    flags.LABEL_COLUMN,
)
def evaluate(
    model: flags.Source,
    file: Annotated[Path, Argument(help="Text; for a fine-tuned model, labelled data.")],
    **keywords: Any,
) -> Result:
    """Score a masked LM by token frequency, or a fine-tuned model beside its baselines."""
    from flax_embed.jobs.evaluate import evaluate

    return evaluate(_load(model, keywords), file, **keywords)


def _show_candidates(result: Result) -> None:
    gaps = enumerate(result["predictions"], 1)
    lines = ([n, c["token"], f"{c['probability']:.1%}"] for n, gap in gaps for c in gap)
    terminal.print_table(["gap", "token", "probability"], lines)


@command(
    _show_candidates,
    flag("top", int, "Candidates for each [MASK].", 5),
    flag("counts", Path, "Correct for the tokens' frequencies in this corpus."),
    flag("correction", float, "Strength of that correction.", 0.5),
    *_LOADING,
    flags.ENCODING,
)
def fill(
    model: flags.Source,
    text: Annotated[str, Argument(help="A text with one [MASK] or more.")],
    **keywords: Any,
) -> Result:
    """Suggest a token for each [MASK] in a text."""
    from flax_embed.jobs.fill import fill

    return {"predictions": fill(_load(model, keywords), text, **keywords)}


def _show_encoded(result: Result) -> None:
    say(f"Wrote {result['texts']:,} vectors of {result['features']} features to {result['out']}.")


@command(
    _show_encoded,
    flag("pooling", Pooling, "Pooling over the tokens.", "the model's way, or mean"),
    flag("normalize", bool, "Scale vectors to length 1.", "the model's way, or False"),
    *_LOADING,
    flag(*_PRECISION, "bfloat16 where the hardware has it, else float32"),
    flags.TEXT_COLUMN,
    flags.ENCODING,
)
def encode(
    model: flags.Source,
    file: TextFile,
    out: Annotated[Path, Option(help="A .npy file, with a vector for each text.")],
    **keywords: Any,
) -> Result:
    """Write a vector for each text."""
    from flax_embed.jobs.encode import encode_file

    with terminal.progress_bar() as progress:
        return encode_file(_load(model, keywords), file, out, progress=progress, **keywords)


def _show_predictions(result: Result) -> None:
    if "out" in result:
        say(f"Wrote {result['predictions']:,} predictions to {result['out']}.")
    else:
        say(*map(_prediction_line, result["predictions"]))


def _prediction_line(prediction: Result) -> object:
    if (entities := prediction.get("entities")) is not None:
        return "; ".join(f"{e['label']} {e['start']}-{e['end']} {e['text']}" for e in entities)
    if (top := prediction.get("top")) is not None:
        return "; ".join(f"{ranked['label']} {ranked['probability']:.3f}" for ranked in top)
    if "labels" in prediction:
        return "|".join(prediction["labels"])
    return prediction.get("label", prediction.get("value"))


@command(
    _show_predictions,
    flag("out", Path, "A .csv, .jsonl or .parquet file to write, with the input's columns."),
    flag("top", int, "Give this many of the likeliest labels.", min=1),
    *_LOADING,
    flag(*_PRECISION, "float32"),
    *_READING,
)
def predict(model: flags.Source, file: TextFile, **keywords: Any) -> Result:
    """Give a fine-tuned model's labels, number or entities for each text."""
    from flax_embed.jobs.predict import predict

    with terminal.progress_bar() as progress:
        return predict(_load(model, keywords), file, progress=progress, **keywords)


def _show_saved(result: Result) -> None:
    say(f"Wrote {result['rows']:,} × {result['features']} to {' and '.join(result['files'])}.")


@command(_show_saved, flags.REVISION)
def vectors(
    model: flags.Source,
    out: Annotated[Path, Option(help=".npy, word2vec text (.txt, .vec) or projector .tsv.")],
    **keywords: Any,
) -> Result:
    """Save the token embeddings as word vectors."""
    from flax_embed.jobs.vectors import save_vectors

    return save_vectors(_load(model, keywords), out)
