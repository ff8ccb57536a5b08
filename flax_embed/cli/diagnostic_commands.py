"""The commands that look inside a model."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from flax_embed.cli import flags, terminal
from flax_embed.cli.terminal import say

_NORMS = ("token", "segment", "position", "sum", "output")


def doctor(
    model: flags.Source,
    corpus: Annotated[list[Path] | None, Option(help="Text to examine too.")] = None,
    html: Annotated[Path | None, Option(help="Write a page with charts.")] = None,
    documents: flags.Documents = "auto",
    text_column: flags.Column = None,
    encoding: flags.Encoding = "utf-8",
    revision: flags.Revision = None,
    as_json: flags.Json = False,
) -> None:
    """Find what is wrong with a model's input layer. Exits 1 on an error."""
    terminal.start()
    from flax_embed.jobs import doctor

    result = doctor.doctor(
        model,
        corpus=corpus,
        html=html,
        documents=documents,
        text_column=text_column,
        encoding=encoding,
        revision=revision,
    )
    severities = [finding["severity"] for finding in result["findings"]]
    if as_json:
        terminal.print_json(result)
    else:
        for finding in result["findings"]:
            heading = f"{finding['severity'].upper()}  {finding['check']}"
            say(heading, f"  {finding['message']}", f"  → {finding['fix']}", "")
        say(f"Errors: {severities.count('error')}. Warnings: {severities.count('warning')}.")
    if "error" in severities:
        raise Exit(1)


def inspect(
    model: flags.Source,
    text: Annotated[str, Argument(help="Any text.")],
    pair: Annotated[str | None, Option(help="A second text.")] = None,
    revision: flags.Revision = None,
    as_json: flags.Json = False,
) -> None:
    """Follow a text through cleaning, the tokenizer and the input layer."""
    terminal.start()
    from flax_embed.jobs import doctor

    result = doctor.inspect(model, text, pair, revision=revision)
    if as_json:
        return terminal.print_json(result)
    changes = ", ".join(f"{c['from']!r} → {c['to']!r}" for c in result["changes"])
    say(*(f"Cleaned: {part}" for part in result["cleaned"]), f"Changed: {changes or 'nothing'}", "")
    rows = (
        [
            repr(token["text"])[1:-1],
            token["token"] + " (unknown)" * token["unknown"],
            str(token["id"]),
            *("-" if token[f"{name}_norm"] is None else token[f"{name}_norm"] for name in _NORMS),
        ]
        for token in result["tokens"]
    )
    return terminal.print_table(["text", "piece", "id", *(f"‖{name}‖" for name in _NORMS)], rows)
