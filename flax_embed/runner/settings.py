"""How a setting is declared, and how what a user asks for overrides its default.

The settings themselves stand in `recipe.py`, beside their defaults.
"""

import ast
import dataclasses
import functools
import inspect
import itertools
import re
import sys
import typing
from collections.abc import Collection, Mapping
from typing import Literal, Self, TypeVar

Value = bool | int | float | str
Command = Literal["train", "adapt", "finetune"]

T = TypeVar("T")
SomeSpec = TypeVar("SomeSpec", bound="Spec")


@dataclasses.dataclass(frozen=True)
class Setting:
    """One keyword, flag and TOML key.

    Attributes:
      default: A constant, or None if there is none.
      limits: `ge`, `gt`, `le` and `lt`, as in `msgspec.Meta`.
      choices: The allowed strings, where they are not a `Literal` type.
      scope: A "free" setting may change when a run resumes. So may a "local" one, which belongs
        to the devices at hand and is left out of run.toml.
      scratch: It shapes a new model, so it cannot go with a pretrained one.
      only: The one command that has it, where others share its spec.
      type: That of a value, from its field's annotation.
      docstring: Its field's.
    """

    default: Value | None
    limits: Mapping[str, float]
    choices: Collection[str] = ()
    scope: Literal["fixed", "free", "local"] = "fixed"
    scratch: bool = False
    only: Command | None = None
    type: object = None
    docstring: str = ""

    def help(self, command: Command) -> tuple[str, Value]:
        """Returns the description, and the default in one command: in words, or as a constant."""
        description, *parts = re.split(
            r" Default(?: in (\w+))?: ", " ".join(self.docstring.split())
        )
        rules = dict(zip(parts[::2], parts[1::2], strict=True))
        if rule := rules.get(command) or rules.get(None):
            return description, rule.removesuffix(".")
        return description, "none" if self.default is None or self.default == "" else self.default


def setting(default: T | None = dataclasses.MISSING, **declared: object) -> T:  # type: ignore[assignment]
    """Declares a field of a `Spec` to be a setting, with the attributes and limits of `Setting`.

    Without a `default`, the function that builds the spec must give a value.
    """
    limits = {name: declared.pop(name) for name in declared.keys() & {"ge", "gt", "le", "lt"}}
    constant = default if isinstance(default, Value) else None
    metadata = {Setting: Setting(constant, limits, **declared)}  # type: ignore[arg-type]
    return typing.cast(T, dataclasses.field(default=default, metadata=metadata))


@functools.cache
def _field_docstrings(module: str) -> dict[tuple[str, str], str]:
    """Returns the string below each field in a module's classes, which Python does not keep."""
    definitions = ast.parse(inspect.getsource(sys.modules[module])).body
    return {
        (spec.name, ast.unparse(field.target)): ast.literal_eval(below.value)
        for spec in definitions
        if isinstance(spec, ast.ClassDef)
        for field, below in itertools.pairwise(spec.body)
        if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr)
    }


@typing.dataclass_transform(frozen_default=True, kw_only_default=True)
class Spec:
    """Some settings that belong together, each with its value. A subclass is a frozen dataclass."""

    __dataclass_fields__: typing.ClassVar[dict[str, dataclasses.Field[object]]]

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(cls, frozen=True, kw_only=True)

    @classmethod
    def declared(cls) -> dict[str, Setting]:
        """Returns the fields that are settings."""

        def completed(field: dataclasses.Field[object]) -> Setting:
            declaration: Setting = field.metadata[Setting]
            kind: object = field.type
            if declaration.choices:
                kind = Literal[tuple(declaration.choices)]
            elif type(None) in typing.get_args(kind):
                kind = typing.get_args(kind)[0]
            docstring = _field_docstrings(cls.__module__)[cls.__name__, field.name]
            return dataclasses.replace(declaration, type=kind, docstring=docstring)

        return {field.name: completed(field) for field in dataclasses.fields(cls) if field.metadata}

    def values(self) -> dict[str, Value]:
        """Returns each setting's value."""
        return {name: getattr(self, name) for name in self.declared()}


@dataclasses.dataclass(frozen=True)
class Overrides:
    """The settings that a user gave a command, and no others."""

    command: Command
    values: Mapping[str, Value]

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def get(self, name: str, default: T) -> T:
        """Returns one setting as it was given, or else `default`."""
        return typing.cast(T, self.values.get(name, default))

    def apply(self, defaults: SomeSpec) -> SomeSpec:
        """Returns a spec in which whatever was given has replaced its default."""
        given = {name: self.values[name] for name in defaults.declared() if name in self}
        return dataclasses.replace(defaults, **given)

    def over(self, others: Mapping[str, Value]) -> Self:
        """Returns these overrides, and `others` for the settings that they leave out."""
        return dataclasses.replace(self, values={**others, **self.values})
