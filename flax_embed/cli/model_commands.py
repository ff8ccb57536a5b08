"""The commands that use a trained model."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from flax_embed._base import options
from flax_embed.cli import flags, terminal
from flax_embed.cli.terminal import say

TextFile = Annotated[Path, Argument(help="A text on each line, or a table.")]


def evaluate(
    model: flags.Source,
    file: Annotated[Path, Argument(help="Text; for a fine-tuned model, labelled data.")],
    long: flags.OwnLong = None,
    max_length: flags.MaxLength = None,
    extend: flags.Extend = None,
    precision: flags.Precision = None,
    documents: flags.Documents = "auto",
    text_column: flags.Column = None,
    pair_column: flags.Column = None,
    label_column: flags.Column = None,
    encoding: flags.Encoding = "utf-8",
    revision: flags.Revision = None,
    as_json: flags.Json = False,
) -> None:
    """Score a model: loss and accuracy, overall and by token frequency."""
    terminal.start()
    from flax_embed.inference.model import load
    from flax_embed.jobs import evaluate

    result = evaluate.evaluate(
        load(model, precision=precision, max_length=max_length, extend=extend, revision=revision),
        file,
        long=long,
        documents=documents,
        text_column=text_column,
        pair_column=pair_column,
        label_column=label_column,
        encoding=encoding,
    )
    if as_json:
        return terminal.print_json(result)
    names = [name for name in result if name not in ("bands", "texts_cut", "columns")]
    bands = {"all": result} | {f"frequency rank {k}": v for k, v in result.get("bands", {}).items()}
    return terminal.print_table(["", *names], ([k, *map(v.get, names)] for k, v in bands.items()))


def fill(
    model: flags.Source,
    text: Annotated[str, Argument(help="A text with one [MASK] or more.")],
    top: Annotated[int, Option(help="Candidates for each gap.")] = 5,
    counts: Annotated[
        Path | None, Option(help="Correct for token frequency in this corpus.")
    ] = None,
    correction: Annotated[float, Option(help="Strength of that correction.")] = 0.5,
    long: flags.Long = "windows",
    max_length: flags.MaxLength = None,
    extend: flags.Extend = None,
    encoding: flags.Encoding = "utf-8",
    revision: flags.Revision = None,
    as_json: flags.Json = False,
) -> None:
    """Suggest a token for each [MASK] in a text."""
    terminal.start()
    from flax_embed.data.tokenized import tokenize
    from flax_embed.inference.model import load
    from flax_embed.text.corpus import Corpus

    loaded = load(model, max_length=max_length, extend=extend, revision=revision)
    seen = (
        None
        if counts is None
        else tokenize(Corpus(counts, encoding=encoding), loaded.tokenizer).counts
    )
    gaps = loaded.fill(text, top=top, counts=seen, correction=correction, long=long)
    if as_json:
        return terminal.print_json({"predictions": gaps})
    rows = (
        [n, c["token"], f"{c['probability']:.1%}"] for n, gap in enumerate(gaps, 1) for c in gap
    )
    return terminal.print_table(["gap", "token", "probability"], rows)


def encode(
    model: flags.Source,
    file: TextFile,
    out: Annotated[Path, Option(help="A .npy file, with a row for each text.")],
    pooling: Annotated[options.Pooling | None, Option(help="mean, or the model's own.")] = None,
    normalize: Annotated[bool | None, Option(help="Scale vectors to length 1.")] = None,
    long: flags.OwnLong = None,
    max_length: flags.MaxLength = None,
    extend: flags.Extend = None,
    precision: flags.Precision = None,
    text_column: flags.Column = None,
    encoding: flags.Encoding = "utf-8",
    revision: flags.Revision = None,
    as_json: flags.Json = False,
) -> None:
    """Write a vector for each text."""
    terminal.start()
    from flax_embed.inference.model import load
    from flax_embed.jobs.export import encode_file

    with terminal.progress_bar() as progress:
        result = encode_file(
            load(
                model, precision=precision, max_length=max_length, extend=extend, revision=revision
            ),
            file,
            out,
            pooling=pooling,
            normalize=normalize,
            long=long,
            text_column=text_column,
            encoding=encoding,
            progress=progress,
        )
    if as_json:
        return terminal.print_json(result)
    return say(f"Wrote {result['texts']:,} vectors of {result['features']} features to {out}.")


def predict(
    model: flags.Source,
    file: TextFile,
    long: flags.OwnLong = None,
    max_length: flags.MaxLength = None,
    extend: flags.Extend = None,
    precision: flags.Precision = None,
    text_column: flags.Column = None,
    pair_column: flags.Column = None,
    encoding: flags.Encoding = "utf-8",
    revision: flags.Revision = None,
    as_json: flags.Json = False,
) -> None:
    """Print a fine-tuned model's label, number or entities for each text, one line each."""
    terminal.start()
    from flax_embed.inference.model import load
    from flax_embed.jobs.predict import predict_file

    predictions = predict_file(
        load(model, precision=precision, max_length=max_length, extend=extend, revision=revision),
        file,
        long=long,
        text_column=text_column,
        pair_column=pair_column,
        encoding=encoding,
    )
    if as_json:
        return terminal.print_json({"predictions": predictions})
    for result in predictions:
        if "entities" in result:
            say(
                "; ".join(
                    f"{e['label']} {e['start']}-{e['end']} {e['text']}" for e in result["entities"]
                )
            )
        else:
            say(result.get("label", result.get("value")))
    return None


def vectors(
    model: flags.Source,
    out: Annotated[Path, Option(help=".npy, word2vec text (.txt, .vec) or projector .tsv.")],
    revision: flags.Revision = None,
    as_json: flags.Json = False,
) -> None:
    """Save the token table alone."""
    terminal.start()
    from flax_embed.inference.model import load
    from flax_embed.jobs.export import save_vectors

    result = save_vectors(load(model, revision=revision), out)
    if as_json:
        return terminal.print_json(result)
    return say(
        f"Wrote {result['rows']:,} × {result['features']} to {' and '.join(result['files'])}."
    )
