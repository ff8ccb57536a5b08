"""A question's measurements on disk, and the rule for when two of them differ."""

import json
import math
import statistics
from pathlib import Path
from typing import Any

from experiments.metrics import METRICS

Figures = dict[str, Any]
"""What one trial measured: numbers, and lists of them for curves."""

_STANDARD_ERRORS = 2.5


class Results:
    """A JSON Lines file: the set-up, and then a line for each trial.

    Attributes:
      setup: The question's arguments and the machine; empty until `begin`.
      tables: Each table's rows by name, and each row's figures in order of seed.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.tables: dict[str, dict[str, list[Figures]]] = {}
        lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else ["{}"]
        self.setup, *trials = map(json.loads, lines)
        for trial in trials:
            self._keep(trial["table"], trial["row"], trial["figures"])

    def begin(self, arguments: dict[str, Any], **about: Any) -> None:
        """Takes on a set-up, or checks that the trials so far had the same arguments."""
        if not self.tables:
            self.setup = {"arguments": arguments, **about}
        for name, value in arguments.items():
            if (earlier := self.setup["arguments"].get(name)) != value:
                raise ValueError(
                    f"{self.path} was measured with {name} {earlier}, not {value}. "
                    "Choose another `--out`."
                )

    def trials(self, table: str, row: str) -> list[Figures]:
        """Returns a row's figures so far."""
        return self.tables.get(table, {}).get(row, [])

    def _keep(self, table: str, row: str, figures: Figures) -> None:
        self.tables.setdefault(table, {}).setdefault(row, []).append(figures)

    def add(self, table: str, row: str, figures: Figures) -> None:
        """Records a row's next seed."""
        figures = json.loads(json.dumps(figures), parse_float=lambda x: float(f"{float(x):.5g}"))
        if not self.tables:  # Only now, so that a mistaken argument leaves nothing behind.
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._append(self.setup)
        seed = len(self.trials(table, row))
        self._append({"table": table, "row": row, "seed": seed, "figures": figures})
        self._keep(table, row, figures)

    def _append(self, line: dict[str, Any]) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line, ensure_ascii=False) + "\n")

    def values(self, table: str, row: str, metric: str) -> list[float]:
        """Returns a figure for each seed that has it."""
        found = (trial.get(metric, METRICS[metric].absent) for trial in self.trials(table, row))
        return [value for value in found if value is not None]

    def spread(self, table: str, metric: str) -> float:
        """Returns the standard deviation over seeds, pooled over the rows that have several."""
        rows = [self.values(table, row, metric) for row in self.tables[table]]
        repeated = [statistics.variance(v) for v in rows if len(v) > 1 and max(v) < math.inf]
        return math.sqrt(statistics.fmean(repeated or [0]))

    def lead(self, table: str, row: str, other: str, metric: str) -> float:
        """Returns how much better `row` is than `other`, where 1 is the least that counts.

        That is 2.5 standard errors of the difference, or the metric's `least` if that is more.
        """
        ours, theirs = self.values(table, row, metric), self.values(table, other, metric)
        error = self.spread(table, metric) * math.sqrt(1 / len(ours) + 1 / len(theirs))
        gain = METRICS[metric].sign * (statistics.fmean(ours) - statistics.fmean(theirs))
        return gain / max(_STANDARD_ERRORS * error, METRICS[metric].least, 1e-9)
