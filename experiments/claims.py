"""The claims of claims.toml, and the verdict that measurements give each."""

import dataclasses
import math
import statistics
from collections.abc import Sequence
from typing import Literal

from experiments.metrics import METRICS
from experiments.results import Results

Verdict = Literal["holds", "does not hold", "no difference"]


@dataclasses.dataclass(frozen=True)
class Claim:
    """A statement about one figure of one row.

    It has one of four tests. `beats` names a row that this one should be better than, and
    `matches` one that it should be no worse than. `within` bounds the figure itself, or with
    `over`, its ratio to another row's.
    """

    says: str
    table: str
    row: str
    metric: str = "loss"
    beats: str | None = None
    matches: str | None = None
    within: Sequence[float] | None = None
    over: str | None = None
    beside: Sequence[str] = ()
    """More rows to show."""
    also: Sequence[str] = ()
    """More figures to show."""

    @property
    def rows(self) -> list[str]:
        """The rows that the verdict rests on."""
        return [row for row in (self.row, self.beats, self.matches, self.over) if row is not None]

    def measured(self, results: Results) -> bool:
        """Whether the results hold all that the verdict needs."""
        return all(results.values(self.table, row, self.metric) for row in self.rows)

    def verdict(self, results: Results) -> Verdict:
        """Judges a claim that has been `measured`."""
        lead = math.inf
        if len(self.rows) > 1:
            lead = results.lead(self.table, self.row, self.rows[1], self.metric)
        if self.matches is not None:
            return "holds" if lead > -1 else "does not hold"
        if not abs(lead) >= 1:  # Two runs that both never get there have a lead of NaN.
            return "no difference"
        if self.within is None:
            return "holds" if lead > 0 else "does not hold"
        value = self._mean(results, self.row, self.metric)
        if self.over is not None:
            value /= self._mean(results, self.over, self.metric)
        return "holds" if self.within[0] <= value <= self.within[1] else "does not hold"

    def figures(self, results: Results) -> str:
        """Lists the means that bear on the claim."""
        lines = []
        for name in (self.metric, *self.also):
            metric = METRICS[name]
            shown = [
                f"**{metric.show(self._mean(results, row, name))}** {row}"
                for row in (*self.rows, *self.beside)
                if results.values(self.table, row, name)
            ]
            lines += [f"{metric.label}: {'; '.join(shown)}"] if shown else []
        return "<br>".join(lines)

    def _mean(self, results: Results, row: str, metric: str) -> float:
        return statistics.fmean(results.values(self.table, row, metric))
