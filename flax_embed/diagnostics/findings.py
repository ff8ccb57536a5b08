"""What a check reports."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Literal, get_args

Severity = Literal["error", "warning", "info"]

_SHOWN = 8


@dataclasses.dataclass(frozen=True)
class Finding:
    """One observation. An error means that the model's outputs are wrong."""

    check: str
    severity: Severity
    message: str
    fix: str = "Nothing to do."
    ids: Sequence[int] = ()
    """All the token ids or positions concerned; the message names only a few."""


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    """Sorts by severity."""
    return sorted(findings, key=lambda finding: get_args(Severity).index(finding.severity))


def some_of(names: Sequence[str]) -> str:
    """Lists a few names, spread over all of them.

    >>> some_of(list("abcdefghijklmnop"))
    'a, c, e, g, i, k, m, o and 8 more'
    """
    shown = names[:: max(len(names) // _SHOWN, 1)][:_SHOWN]
    rest = len(names) - len(shown)
    return ", ".join(shown) + (f" and {rest:,} more" if rest else "")


def counted(count: int, noun: str) -> str:
    """Puts a number before a noun.

    >>> counted(1, "token"), counted(1200, "token")
    ('1 token', '1,200 tokens')
    """
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
