"""The errors that callers catch, and checks that raise them."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any, get_args

IN_RESULT = {"in_result": True}
"""A log record's `extra`, for a warning that the command line shows with the result instead."""


class InputError(ValueError):
    """A bad argument, file or folder. The command line prints it and exits with status 2."""


class DivergedError(RuntimeError):
    """Training stopped because its gradients were no longer finite. Its checkpoints are intact."""


def check_choice(name: str, value: object, choices: Any) -> None:
    """Raises unless `value` is one of `choices`, a `Literal` type."""
    allowed = get_args(choices)
    if value not in allowed:
        raise InputError(f"`{name}={value!r}` is not one of: {', '.join(map(str, allowed))}.")


def suggestion(word: str, known: Iterable[str]) -> str:
    """Returns a sentence that offers the closest known word, or nothing."""
    close = get_close_matches(word, list(known), n=1)
    return f" Did you mean `{close[0]}`?" if close else ""


def check_rate(**values: float) -> None:
    """Raises unless every value is a dropout rate."""
    for name, value in values.items():
        if not 0 <= value < 1:
            raise InputError(f"`{name}={value}` must be at least 0 and below 1.")


def check_positive(**values: float) -> None:
    """Raises unless every value is above zero."""
    for name, value in values.items():
        if not value > 0:
            raise InputError(f"`{name}={value}` must be above 0.")
