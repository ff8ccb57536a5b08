"""Flags that several commands share, and flags made from a class of settings."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Container
from pathlib import Path
from typing import Annotated, Any, TypeVar

from typer import Argument, Option
from typer.models import OptionInfo

from flax_embed._base import options
from flax_embed._base.errors import InputError
from flax_embed._base.storage import local_path
from flax_embed.jobs.settings import RunSettings, value_type

Command = TypeVar("Command", bound=Callable[..., None])

Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Source = Annotated[str, Argument(metavar="MODEL", help="A folder or a Hugging Face name.")]
Corpus = Annotated[list[Path], Argument(help="Text files, tables and folders.")]
Out = Annotated[Path, Option(help="The run's folder.")]
Valid = Annotated[Path | None, Option(help="Held-out data; else some is held out.")]
Config = Annotated[Path | None, Option(help="A TOML file of settings, which flags override.")]
Encoding = Annotated[str, Option(help="Of files that have no byte-order mark.")]
Column = Annotated[str | None, Option(help="The column's name, where it is not a usual one.")]
Documents = Annotated[options.Documents, Option(help="What a document is in a text file.")]
Long = Annotated[options.LongText, Option(help="What to do with texts past the model's length.")]
OwnLong = Annotated[
    options.LongText | None, Option(help="What to do with long texts: windows, or the model's own.")
]
MaxLength = Annotated[int | None, Option(min=3, help="The most tokens to read at once.")]
Extend = Annotated[options.Lengthening | None, Option(help="Stretch positions to --max-length.")]
Revision = Annotated[str | None, Option(help="Branch, tag or commit of a Hugging Face model.")]
Precision = Annotated[options.Precision | None, Option(help="Of matrix products.")]


def _flag_name(keyword: str) -> str:
    return "--from" if keyword == "from_model" else "--" + keyword.replace("_", "-")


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


def checked(command: Callable[..., None]) -> Callable[..., None]:
    """Refuses a URL for a path before any work is done, and has errors speak of flags."""
    parameters = inspect.signature(command).parameters.values()
    flagged = {p.name for p in parameters if isinstance(p.annotation.__metadata__[0], OptionInfo)}

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        try:
            for value in arguments.values():
                if isinstance(value, Path):
                    local_path(value)
            command(**arguments)
        except InputError as error:
            error.args = (with_flags(str(error), flagged),)
            raise

    return run


def with_settings(settings: type[RunSettings]) -> Callable[[Command], Command]:
    """Gives a command that takes `**settings` a flag for each field. An absent flag is None."""

    def flag(field: dataclasses.Field[Any]) -> inspect.Parameter:
        names = ["--from"] if field.name == "from_model" else []
        default = "" if field.default is None else f"  [default: {field.default}]"
        option = Option(*names, help=field.metadata["help"] + default, show_default=False)
        annotation = Annotated[value_type(field) | None, option]  # type: ignore[valid-type]
        return inspect.Parameter(
            field.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
        )

    def decorate(command: Command) -> Command:
        *own, _ = inspect.signature(command).parameters.values()
        # A command's own settings come before those that it inherits.
        names = [name for kind in settings.__mro__ for name in inspect.get_annotations(kind)]
        flags = map(flag, sorted(dataclasses.fields(settings), key=lambda f: names.index(f.name)))
        command.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
        return command

    return decorate
