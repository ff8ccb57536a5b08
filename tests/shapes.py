"""The type checker that pyproject.toml gives to jaxtyping's import hook."""

import contextlib
import typing

import jaxtyping
from beartype import beartype


def _has_shape(hint):
    is_array = isinstance(hint, type) and issubclass(hint, jaxtyping.AbstractArray)
    return is_array or any(map(_has_shape, typing.get_args(hint)))


def check(function):
    """Has beartype check the annotations that hold a shape.

    The others are mypy's. Checked here, a bad choice would never reach the error that users get.
    """
    hints = function.__annotations__
    function.__annotations__ = {name: hint for name, hint in hints.items() if _has_shape(hint)}
    return beartype(function) if function.__annotations__ else function


@contextlib.contextmanager
def unchecked():
    """Lets a bad array through to the library's own error."""
    jaxtyping.config.update("jaxtyping_disable", True)
    try:
        yield
    finally:
        jaxtyping.config.update("jaxtyping_disable", False)
