"""The commands that look inside a model."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from flax_embed.cli import flags, terminal
from flax_embed.cli.flags import Result, command, flag
from flax_embed.cli.terminal import say

_NORMS = ("token", "segment", "position", "sum", "output")


def _count(result: Result, severity: str) -> int:
    return sum(finding["severity"] == severity for finding in result["findings"])


def _show_findings(result: Result) -> None:
    for finding in result["findings"]:
        heading = f"{finding['severity'].upper()}  {finding['check']}"
        say(heading, f"  {finding['message']}", f"  → {finding['fix']}", "")
    say(f"Errors: {_count(result, 'error')}. Warnings: {_count(result, 'warning')}.")


@command(
    _show_findings,
    flag("corpus", list[Path], "Text to examine too."),
    flag("html", Path, "Write a page with charts."),
    *flags.CORPUS,
    flags.REVISION,
    failed=lambda result: _count(result, "error") > 0,
)
def doctor(model: flags.Source, **keywords: Any) -> Result:
    """Find what is wrong with a model's input layer. Exits 1 on an error."""
    from flax_embed.jobs.doctor import doctor

    return doctor(model, **keywords)


def _show_trace(result: Result) -> None:
    changes = ", ".join(f"{c['from']!r} → {c['to']!r}" for c in result["changes"])
    say(*(f"Cleaned: {part}" for part in result["cleaned"]), f"Changed: {changes or 'nothing'}", "")
    lines = (
        [
            repr(token["text"])[1:-1],
            token["token"] + (" (unknown)" if token["unknown"] else ""),
            str(token["id"]),
            *("-" if token[f"{name}_norm"] is None else token[f"{name}_norm"] for name in _NORMS),
        ]
        for token in result["tokens"]
    )
    terminal.print_table(["text", "token", "id", *(f"‖{name}‖" for name in _NORMS)], lines)


@command(_show_trace, flag("pair", str, "A second text."), flags.REVISION)
def inspect(
    model: flags.Source, text: Annotated[str, Argument(help="Any text.")], **keywords: Any
) -> Result:
    """Follow a text through cleaning, the tokenizer and the input layer."""
    from flax_embed.jobs.inspect import inspect

    return inspect(model, text, **keywords)
