"""Checks of the token embeddings. Each is judged against the others, never by a fixed norm."""

from collections.abc import Callable, Iterator

import numpy as np

from flax_embed.diagnostics.checks.untrained import centred_units, units, untrained_ids
from flax_embed.diagnostics.findings import Finding, Severity, counted, some_of
from flax_embed.ops.health import table_health

_LEAST_DIMENSION_SHARE = 0.05
_RESTART = "Initialise them from related tokens with `fe.tables.resize`, and train on their text."
_ROLL_BACK = "Go back to an earlier checkpoint, and train with a lower learning rate"
NON_FINITE_FIX = f"{_ROLL_BACK} or without float16."
# For each check of single embeddings: what it found, and the fix.
_FAULTS = {
    "non_finite": ("NaN or infinity", NON_FINITE_FIX),
    "zero_rows": ("only zeros", _RESTART),
    "duplicate_rows": ("an exact duplicate", f"The model cannot tell them apart. {_RESTART}"),
    "outlying_rows": (
        "over ten times the median norm",
        "They swamp a tied head. Rescale them; if training grew them, lower `--embedding-rate`.",
    ),
    "untrained_rows": (
        "little or no sign of training",
        "Harmless while no text holds these tokens. If yours does, `adapt` the model to it.",
    ),
}


def check_table(
    table: np.ndarray, name: Callable[[int], str], padding_id: int | None
) -> Iterator[Finding]:
    """Examines the embeddings one by one, and then their geometry. `name` gives an id's token."""

    def about(check: str, severity: Severity, ids: np.ndarray, fix: str = "") -> Iterator[Finding]:
        what, usual_fix = _FAULTS[check]
        if listed := [i for i in ids.tolist() if i != padding_id or severity == "error"]:
            names = some_of([name(i) for i in listed])
            message = f"The embedding table has {what} in {counted(len(listed), 'row')}: {names}."
            yield Finding(check, severity, message, fix or usual_fix, listed)

    health = table_health(table)
    yield from about("non_finite", "error", health.non_finite)
    if padding_id is None and len(health.zero) == 1:
        fix = "That is right for the padding token. Pass it as `padding_id`."
        yield from about("zero_rows", "info", health.zero, fix)
    else:
        yield from about("zero_rows", "warning", health.zero)
    yield from about("duplicate_rows", "warning", health.duplicate)
    yield from about("outlying_rows", "warning", health.outlying)
    geometry = _check_geometry(table, health.top_direction_share, collapsed=health.collapsed)
    yield geometry
    if geometry.check != "collapse":
        untrained = np.setdiff1d(untrained_ids(table), health.duplicate)
        yield from about("untrained_rows", "warning", untrained)


def _check_geometry(table: np.ndarray, top_share: float, *, collapsed: bool) -> Finding:
    fix = f"{_ROLL_BACK} or less weight decay."
    if collapsed and table.shape[1] > 1:
        message = f"The embedding table has collapsed: {top_share:.0%} lies along one direction."
        return Finding("collapse", "error", message, fix)
    sample = table[:: max(len(table) // 20_000, 1)]
    offsets = centred_units(sample)
    variances = np.linalg.eigvalsh(offsets.T @ offsets).clip(1e-30)
    shares = variances / variances.sum()
    effective_rank = float(np.exp(-shares @ np.log(shares)))
    used = f"about {effective_rank:.0f} of {min(table.shape)} dimensions"
    if effective_rank < _LEAST_DIMENSION_SHARE * min(table.shape):
        return Finding("collapse", "error", f"The embedding table has collapsed into {used}.", fix)
    cosine = float(np.square(units(sample).mean(0)).sum())
    message = f"Two embeddings have a mean cosine of {cosine:.2f}. Centred, they span {used}."
    fix = "Subtract the mean embedding before you compare embeddings by cosine."
    return Finding("anisotropy", "warning" if cosine > 0.7 else "info", message, fix)
