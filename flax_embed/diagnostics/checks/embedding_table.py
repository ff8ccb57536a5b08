"""Checks of a token table. Rows are judged against their own table, never against a fixed norm."""

from collections.abc import Callable, Iterator

import numpy as np

from flax_embed.diagnostics.checks.untrained import centred_units, units, untrained_rows
from flax_embed.diagnostics.findings import Finding, Severity, counted, some_of
from flax_embed.ops.health import table_health

_LEAST_DIMENSION_SHARE = 0.05
_RESTART = "Start them from related rows with `fe.tables.resize`, and train on text that has them."


def check_table(
    table: np.ndarray, name: Callable[[int], str], padding_id: int | None
) -> Iterator[Finding]:
    """Examines the rows one by one, and then their spread. `name` spells a row for the reader."""

    def about(
        check: str, severity: Severity, ids: np.ndarray, what: str, fix: str
    ) -> list[Finding]:
        listed = [i for i in ids.tolist() if i != padding_id or severity == "error"]
        message = f"{what} in {counted(len(listed), 'row')}: {some_of([name(i) for i in listed])}."
        return [Finding(check, severity, message, fix, listed)] if listed else []

    health = table_health(table)
    yield from about(
        "non_finite",
        "error",
        health.non_finite,
        "NaN or infinity",
        "Go back to an earlier checkpoint, and train with a lower rate or without float16.",
    )
    lone = padding_id is None and len(health.zero) == 1
    yield from about(
        "zero_rows",
        "info" if lone else "warning",
        health.zero,
        "Only zeros",
        "That is right for the padding row. Pass it as `padding_id`." if lone else _RESTART,
    )
    yield from about(
        "duplicate_rows",
        "warning",
        health.duplicate,
        "An exact copy of an earlier row",
        "The model cannot tell these tokens apart. " + _RESTART,
    )
    yield from about(
        "outlying_rows",
        "warning",
        health.outlying,
        "Over ten times the median length",
        "They swamp a tied head. Rescale them; if training grew them, lower `--embedding-rate`.",
    )
    spread = _check_spread(table, health.top_direction_share, collapsed=health.collapsed)
    yield spread
    if spread.check != "collapse":
        yield from about(
            "untrained_rows",
            "warning",
            np.setdiff1d(untrained_rows(table), health.duplicate),
            "Little or no sign of training",
            "Harmless while no text holds these tokens. If yours does, `adapt` the model to it.",
        )


def _check_spread(table: np.ndarray, top_share: float, *, collapsed: bool) -> Finding:
    fix = "Go back to an earlier checkpoint, and train with a lower rate or less weight decay."
    if collapsed and table.shape[1] > 1:
        message = f"The table has collapsed: {top_share:.0%} of it lies along one direction."
        return Finding("collapse", "error", message, fix)
    sample = table[:: max(len(table) // 20_000, 1)]
    offsets = centred_units(sample)
    energies = np.linalg.eigvalsh(offsets.T @ offsets).clip(1e-30)
    shares = energies / energies.sum()
    used, available = float(np.exp(-shares @ np.log(shares))), min(table.shape)
    if used < _LEAST_DIMENSION_SHARE * available:
        message = f"The table has collapsed into about {used:.0f} of {available} dimensions."
        return Finding("collapse", "error", message, fix)
    cosine = float(np.square(units(sample).mean(0)).sum())
    return Finding(
        "anisotropy",
        "warning" if cosine > 0.7 else "info",
        f"Two rows have a mean cosine of {cosine:.2f}. Apart from that shared direction, "
        f"they spread over about {used:.0f} of {available} dimensions.",
        "Subtract the mean row before you compare rows by cosine.",
    )
