"""Reads and checks what a user asks for, in keywords and in a TOML file."""

import math
import os
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import msgspec

from flax_embed._base.errors import InputError, check_choice, suggestion
from flax_embed._base.storage import PathLike
from flax_embed.runner import recipe
from flax_embed.runner.recipe import BUDGETS
from flax_embed.runner.run_file import read_config
from flax_embed.runner.settings import Command, Overrides, Setting, Value


def read_overrides(command: Command, config: PathLike | None = None, **given: object) -> Overrides:
    """Combines a TOML file with keywords, which win. A keyword that is None is left out."""
    given = {name: value for name, value in given.items() if value is not None}
    values = {} if config is None else read_config(Path(config))
    if given.keys() & BUDGETS:
        values = {name: value for name, value in values.items() if name not in BUDGETS}
    asked = Overrides(command, checked(command, values | given))
    _check_together(asked)
    return asked


def checked(command: Command, values: Mapping[str, object]) -> dict[str, Value]:
    """Returns settings as plain Python values, each of its declared type and within its limits."""
    declared = recipe.declared(command)
    for name in values:
        if name not in declared:
            raise InputError(f"`{name}` is not a setting.{suggestion(name, declared)}")
    return {name: _converted(name, value, declared[name]) for name, value in values.items()}


def _converted(name: str, value: object, declaration: Setting) -> Value:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif getattr(value, "ndim", None) == 0 and hasattr(value, "item"):  # NumPy's or JAX's scalar.
        value = value.item()
    if typing.get_args(declaration.type):
        check_choice(name, value, declaration.type)
    if isinstance(value, float) and not math.isfinite(value):
        raise InputError(f"`{name}={value}` must be finite.")
    limits = msgspec.Meta(**declaration.limits)  # type: ignore[call-overload]
    try:
        converted: Value = msgspec.convert(value, Annotated[declaration.type, limits])
    except msgspec.ValidationError as error:
        raise InputError(f"`{name}={value!r}` is not valid. {error}.") from None
    return converted


def _check_together(asked: Overrides) -> None:
    if len(budgets := [name for name in BUDGETS if name in asked]) > 1:
        raise InputError(f"Give `{budgets[0]}` or `{budgets[1]}`, not both.")
    if asked.get("steps", 1) == 0 and asked.command != "adapt":
        raise InputError("`steps=0` must be at least 1.")
    if ("processes" in asked or "process_id" in asked) and "coordinator" not in asked:
        raise InputError("`processes` and `process_id` need a `coordinator`.")
    for name, declaration in recipe.declared(asked.command).items():
        if declaration.scratch and name in asked and "from_model" in asked:
            raise InputError(f"`{name}` is fixed by the model of `from_model`. Leave one out.")
    if "tokenizer" in asked and ("vocab_size" in asked or "cased" in asked):
        raise InputError("`vocab_size` and `cased` are fixed by `tokenizer`. Leave one out.")
    if "extend" in asked and recipe.from_scratch(asked):
        raise InputError("`extend` needs a pretrained model: add `from_model`.")
