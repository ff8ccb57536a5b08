"""What every question shares: its command line, seeds, and going on from where it stopped."""

import argparse
import dataclasses
import hashlib
import inspect
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax

import flax_embed as fe
from experiments.results import Figures, Results

logger = logging.getLogger(__name__)

Variants = Mapping[str, Mapping[str, Any]]
"""Each row's name, and the keywords that it is measured with."""

_CLOSE = 2 / 3, 3 / 2  # Leads that more seeds might move across the line.


@dataclasses.dataclass(frozen=True)
class Lab:
    """Measures what `results` still lacks, of the rows that match `only`. Models go in `work`."""

    results: Results
    work: Path
    seeds: int
    only: re.Pattern[str]

    def _run(
        self, table: str, row: str, measure: Callable[..., Figures], variants: Variants, seeds: int
    ) -> None:
        for seed in range(len(self.results.trials(table, row)), seeds):
            figures = measure(seed=seed, **variants[row])
            self.results.add(table, row, figures)
            shown = (f"{k} {v:.4g}" for k, v in figures.items() if not isinstance(v, list))
            logger.info("%s: %s, seed %d: %s", table, row, seed, ", ".join(shown))

    def _wanted(self, table: str, variants: Variants) -> list[str]:
        return [row for row in variants if self.only.search(f"{table}: {row}")]

    def once(self, table: str, measure: Callable[..., Figures], variants: Variants) -> None:
        """Records `measure(**variant)`, for what no seed would change."""
        for row in self._wanted(table, variants):
            self._run(table, row, lambda seed, **variant: measure(**variant), variants, 1)

    def repeat(self, table: str, measure: Callable[..., Figures], variants: Variants) -> None:
        """Records `measure(seed=seed, **variant)` for every seed."""
        for row in self._wanted(table, variants):
            self._run(table, row, measure, variants, self.seeds)

    def compare(
        self, table: str, measure: Callable[..., Figures], variants: Variants, *by: str
    ) -> None:
        """Like `repeat` for the first variant, which is the baseline, and for any default.

        The others get one seed, and the rest only if they are neither clearly level with the
        baseline nor clearly apart from it, `by` one of those metrics.
        """
        baseline, rows = next(iter(variants)), self._wanted(table, variants)
        for row in [baseline, *rows] if rows else []:
            every = row == baseline or row.endswith("(default)")
            self._run(table, row, measure, variants, self.seeds if every else 1)
        for row in rows:
            measured = [name for name in by if self.results.values(table, row, name)]
            leads = [abs(self.results.lead(table, row, baseline, name)) for name in measured]
            if any(_CLOSE[0] < lead < _CLOSE[1] for lead in leads):
                self._run(table, row, measure, variants, self.seeds)


def _recorded(value: Any) -> Any:
    """A file or folder is known by its name and its content, wherever it lies."""
    if not isinstance(value, Path):
        return value
    digests = []
    for path in fe.Corpus(value).files:
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest()[:16])
    return {"file": value.name, "sha256": " ".join(digests)}


def _parser(question: Callable[..., None]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=inspect.getdoc(question), formatter_class=argparse.RawTextHelpFormatter
    )
    for name, keyword in list(inspect.signature(question).parameters.items())[1:]:
        required = keyword.default is keyword.empty
        parser.add_argument(
            f"--{name.replace('_', '-')}",
            type=keyword.annotation if keyword.annotation in (int, str) else Path,
            required=required,
            default=keyword.default,
            help=None if required or keyword.default is None else "default: %(default)s",
        )
    parser.add_argument("--only", default="", help="a regular expression for 'table: row'")
    parser.add_argument("--seeds", type=int, default=3, help="for each baseline; default: 3")
    parser.add_argument("--out", type=Path, default="runs/results", help="default: %(default)s")
    parser.add_argument("--work", type=Path, default="runs/models", help="default: %(default)s")
    return parser


def ask(question: Callable[..., None], arguments: Sequence[str] | None = None) -> Results:
    """Runs a question, whose keywords are its flags, and returns all that it has measured."""
    parser = _parser(question)
    given = vars(parser.parse_args(arguments))
    only, seeds, out, work = (given.pop(name) for name in ("only", "seeds", "out", "work"))
    results = Results(out / f"{Path(inspect.getfile(question)).stem}.jsonl")
    try:
        if seeds < 1:
            raise ValueError(f"`--seeds {seeds}` must be at least 1.")
        lab = Lab(results, work, seeds, re.compile(only))
        results.begin(
            {name: _recorded(value) for name, value in given.items()},
            device=jax.devices()[0].device_kind,
            precision=fe.fastest_precision(),
            jax=version("jax"),
        )
    except (OSError, ValueError, re.error) as error:
        parser.error(str(error))
    try:
        question(lab, **given)
    except fe.InputError as error:
        parser.error(str(error))
    return results


def main(question: Callable[..., None]) -> None:
    """Runs a question from the command line."""
    fe.tune_process()
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    ask(question)
