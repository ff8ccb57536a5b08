"""Makes a command of a function: its shared flags, its settings' flags, `--json` and its errors."""

import functools
import inspect
import re
from collections.abc import Callable, Container
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option
from typer.models import OptionInfo

from flax_embed._base import options
from flax_embed._base.errors import DivergedError, InputError
from flax_embed._base.storage import local_path
from flax_embed.cli import terminal
from flax_embed.runner import recipe
from flax_embed.runner.settings import Command

Result = dict[str, Any]

Source = Annotated[str, Argument(metavar="MODEL", help="A folder or a Hugging Face name.")]
Corpus = Annotated[list[Path], Argument(help="Text, CSV, JSON Lines or Parquet files, or folders.")]
Out = Annotated[Path, Option(help="The run's folder.")]


def _flag_name(keyword: str) -> str:
    return "--from" if keyword == "from_model" else "--" + keyword.replace("_", "-")


def flag(
    name: str, kind: Any, description: str, default: object = "none", **limits: Any
) -> inspect.Parameter:
    """Declares a flag. An absent one is not passed on, so `default` only says what that means."""
    names = [] if kind is bool else [_flag_name(name)]  # A switch gets a `--no-` form too.
    text = f"{description}  [default: {default}]"
    annotation = Annotated[kind | None, Option(*names, help=text, show_default=False, **limits)]
    return _keyword(name, annotation, None)


def _switch(name: str, description: str) -> inspect.Parameter:
    return _keyword(name, Annotated[bool, Option(_flag_name(name), help=description)], False)


def _keyword(name: str, annotation: Any, default: object) -> inspect.Parameter:
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, kind, default=default, annotation=annotation)


def settings(command: Command, *names: str) -> list[inspect.Parameter]:
    """Returns the flags of a command's settings: those named, or else all."""
    declared = recipe.declared(command)
    return [
        flag(name, declared[name].type, *declared[name].help(command)) for name in names or declared
    ]


RUN = (
    flag("valid", Path, "Held-out data.", "part of the training data"),
    flag("config", Path, "TOML file of settings, which flags override."),
    _switch("dry_run", "Print the plan and its memory; train nothing."),
)
REVISION, ENCODING, DOCUMENTS, TEXT_COLUMN, PAIR_COLUMN, LABEL_COLUMN = (
    *settings("train", "revision", "encoding", "documents", "text_column"),
    *settings("finetune", "pair_column", "label_column"),
)
CORPUS = DOCUMENTS, TEXT_COLUMN, ENCODING
LENGTH = (
    flag("long", options.LongText, "What to do with long texts.", "the model's way, or windows"),
    flag("max_length", int, "Most tokens to read at once.", "the model's length", min=3),
    flag("extend", options.Lengthening, "How to extend positions to a longer --max-length."),
)


def command(
    show: Callable[[Result], None],
    *flags: inspect.Parameter,
    computes: bool = True,
    failed: Callable[[Result], bool] = lambda _: False,
) -> Callable[[Callable[..., Result]], Callable[..., None]]:
    """Makes a command of a function that takes `**keywords` and returns what `--json` prints.

    Args:
      show: Prints that result for a person.
      *flags: They arrive among the keywords, where they are given.
      computes: Whether the command uses JAX.
      failed: Whether a result ends in status 1.
    """

    def decorate(function: Callable[..., Result]) -> Callable[..., None]:
        *own, _ = inspect.signature(function).parameters.values()
        parameters = [*own, *flags, _switch("json", "Print one JSON object.")]
        named = {p.name for p in parameters if isinstance(p.annotation.__metadata__[0], OptionInfo)}

        @functools.wraps(function)
        def run(*, json: bool, **arguments: Any) -> None:
            given = {name: value for name, value in arguments.items() if value is not None}
            try:
                for value in given.values():  # Before anything is downloaded, loaded or written.
                    if isinstance(value, Path):
                        local_path(value)
                terminal.start(computes=computes)
                result = function(**given)
            except (InputError, DivergedError) as error:
                error.args = (with_flags(str(error), named),)
                raise
            if json:
                terminal.print_json(result)
            elif given.get("dry_run"):
                terminal.print_plan(result)
            else:
                show(result)
            if failed(result):
                raise Exit(1)

        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return run

    return decorate


def with_flags(message: str, keywords: Container[str]) -> str:
    """Spells the Python keywords in a message as the flags that stand for them.

    >>> with_flags("Pass `task='tagging'` or `label_column`, not `ids`.", {"task", "label_column"})
    'Pass `--task tagging` or `--label-column`, not `ids`.'
    """

    def respell(match: re.Match[str]) -> str:
        keyword, value = match.groups()
        if keyword not in keywords:
            return match[0]
        return f"`{_flag_name(keyword)}`" if value is None else f"`{_flag_name(keyword)} {value}`"

    return re.sub(r"`(\w+)(?:='?([^`]*?)'?)?`", respell, message)
