"""Reads a run's records as they come, and says what is going wrong."""

import math
import statistics
from collections import deque
from collections.abc import Iterator, Mapping

from flax_embed.diagnostics.findings import Finding

TABLE_GRADIENT = "embed/embedding/gradient_norm"
_PATIENCE = 3  # Records: one odd batch is no fault.
_EXPLOSION_FACTOR, _EXPLOSION_FLOOR = 20, 10
_PLATEAU_STEPS, _PLATEAU_MARGIN = 300, 0.1
_OVERFITTING_MARGIN = 0.1

Record = Mapping[str, float]


class Watch:
    """Follows one run. Each check speaks once."""

    def __init__(self) -> None:
        self.findings: dict[str, Finding] = {}
        self._recent: deque[Record] = deque(maxlen=_PATIENCE)
        self._early_norms: list[float] = []
        self._scored: list[Record] = []

    def see(self, record: Record) -> list[Finding]:
        """Takes the next line of metrics.jsonl, and returns what is new."""
        self._recent.append(record)
        if TABLE_GRADIENT in record and len(self._early_norms) < 5:
            self._early_norms.append(record[TABLE_GRADIENT])
        found = [*self._gradients(record), *self._positions(), *self._losses(record)]
        new = [
            Finding(check, "warning", f"At step {record['step']:,.0f}, {message}", fix)
            for check, message, fix in found
            if check not in self.findings
        ]
        self.findings |= {finding.check: finding for finding in new}
        return new

    def _lately(self, key: str) -> list[float]:
        """Returns the key's value in each of the last few records, if all have one."""
        values = [record[key] for record in self._recent if key in record]
        return values if len(values) == _PATIENCE else []

    def _gradients(self, record: Record) -> Iterator[tuple[str, str, str]]:
        if record.get("skipped_steps"):
            yield (
                "non_finite_steps",
                "a step was skipped because its gradient was not finite.",
                "If it recurs, lower `--learning-rate` or use `--precision float32`.",
            )
        if not (norms := self._lately(TABLE_GRADIENT)):
            return
        now, usual = statistics.median(norms), statistics.median(self._early_norms)
        if now > max(_EXPLOSION_FACTOR * usual, _EXPLOSION_FLOOR):
            yield (
                "exploding_gradients",
                f"the token table's gradient has grown from {usual:.2g} to {now:.3g}. "
                "The rate is probably too high.",
                "Lower `--learning-rate` or `--embedding-rate`, or raise `--warmup-steps`.",
            )
        if (totals := self._lately("gradient_norm")) and max(norms) <= 1e-6 * max(totals):
            yield (
                "dead_gradients",
                "no gradient reaches the token table. A layer above it has probably collapsed.",
                "Lower `--learning-rate` or `--weight-decay`; `doctor` checks a starting model.",
            )

    def _positions(self) -> Iterator[tuple[str, str, str]]:
        if max(self._lately("position_effect"), default=1) < 1e-4:
            yield (
                "dead_positions",
                "positions have no effect: the model reads text as a bag of words.",
                "Choose `--positions` other than none; `doctor` checks a starting model's table.",
            )

    def _losses(self, record: Record) -> Iterator[tuple[str, str, str]]:
        if not record.keys() >= {"loss", "valid_sample_loss"}:
            return
        self._scored.append(record)
        loss, best = record["valid_sample_loss"], min(self._scored, key=_held_out)
        unigram = record.get("valid_sample_unigram_loss", math.inf)
        if record["step"] >= _PLATEAU_STEPS and _held_out(best) > unigram - _PLATEAU_MARGIN:
            yield (
                "plateau",
                f"the held-out loss is {loss:.2f}, and guessing by frequency alone gives "
                f"{unigram:.2f}. Attention has probably not found the neighbouring tokens.",
                "Keep `--neighbour-init` on, with RoPE or learned positions, and lower the rate.",
            )
        margin = _OVERFITTING_MARGIN + record.get("valid_sample_targets", math.inf) ** -0.5
        risen = min(map(_held_out, self._scored[-2:])) > _held_out(best) + margin
        if risen and record["loss"] < best["loss"]:
            yield (
                "overfitting",
                f"the held-out loss has risen from {_held_out(best):.2f} to {loss:.2f} while the "
                "training loss fell. The model is memorising its text.",
                f"Add text or `--dropout 0.1`, or train for about {best['step']:,.0f} steps.",
            )


def _held_out(record: Record) -> float:
    return record["valid_sample_loss"]
