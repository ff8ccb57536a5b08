"""Flags that several commands share, and flags made from a class of settings."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

from typer import Argument, Option

from flax_embed import options
from flax_embed.jobs.settings import RunSettings, value_type
from flax_embed.storage import local_path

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


def refusing_urls(command: Callable[..., None]) -> Callable[..., None]:
    """Checks a command's paths before it downloads, loads or writes anything."""

    @functools.wraps(command)
    def checked(**arguments: Any) -> None:
        for value in arguments.values():
            if isinstance(value, Path):
                local_path(value)
        command(**arguments)

    return checked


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
