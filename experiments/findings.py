"""Writes the page of findings, and its plots, from result files.

python -m experiments.findings experiments/results docs/findings.md
"""

import argparse
import shlex
import statistics
import tomllib
from pathlib import Path
from typing import Any

import jinja2
import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure

from experiments.claims import Claim
from experiments.metrics import METRICS
from experiments.results import Results

HERE = Path(__file__).parent
_LOGGED_EVERY, _SMOOTHING = 10, 3


def sections() -> dict[str, Any]:
    """Returns each question's part of claims.toml, with its `claims` as objects."""
    parts = tomllib.loads((HERE / "claims.toml").read_text(encoding="utf-8"))
    return {
        name: part | {"claims": [Claim(**claim) for claim in part["claims"]]}
        for name, part in parts.items()
    }


def command(question: str, results: Results) -> str:
    """Returns the command line that measured the results, with every argument spelled out."""
    words = ["python", "-m", f"experiments.{question}"]
    for name, value in results.setup["arguments"].items():
        if value is not None:
            words += [
                f"--{name.replace('_', '-')}",
                value["file"] if type(value) is dict else value,
            ]
    return shlex.join(map(str, words))


def grid(results: Results, table: str) -> tuple[list[str], list[list[str]]]:
    """Returns a table's header and cells: means, with the deviation over several seeds."""
    rows = results.tables[table]
    recorded = {name for trials in rows.values() for trial in trials for name in trial}
    names = [name for name in METRICS if name in recorded]

    def cell(row: str, name: str) -> str:
        values, show = results.values(table, row, name), METRICS[name].show
        if len(set(values)) > 1 and np.isfinite(values).all():
            return f"{show(statistics.fmean(values))} ± {show(statistics.stdev(values))}"
        return show(statistics.fmean(values)) if values else ""

    header = [table, "seeds", *(METRICS[name].label for name in names)]
    return header, [[row, str(len(rows[row])), *(cell(row, n) for n in names)] for row in rows]


def plot(results: Results, table: str, path: Path) -> None:
    """Draws each row's training loss, as the mean over its seeds."""
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    axes = figure.subplots()
    for index, (row, trials) in enumerate(results.tables[table].items()):
        curve = np.mean([trial["curve"] for trial in trials], axis=0)
        span = min(_SMOOTHING, len(curve))
        steps, losses = (
            np.convolve(values, np.full(span, 1 / span), "valid")
            for values in (_LOGGED_EVERY * np.arange(1, len(curve) + 1), curve)
        )
        axes.plot(steps, losses, "-" if index < 10 else "--", label=row, linewidth=1.2)
    axes.axhline(trials[0]["unigram_loss"], color="grey", linestyle=":", label="unigram loss")
    axes.set(xlabel="step", ylabel="training loss")
    figure.legend(loc="outside right upper", frameon=False, fontsize="small")
    with mpl.rc_context({"svg.hashsalt": table, "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def write(folder: Path, page: Path) -> None:
    """Writes `page`, and its plots beside it, for the questions that have results in `folder`."""
    shown = []
    for name, section in sections().items():
        results = Results(folder / f"{name}.jsonl")
        if not results.tables:
            continue
        picture = None
        if section.get("plot") in results.tables:
            picture = f"{page.stem}-{name}.svg"
            plot(results, section["plot"], page.with_name(picture))
        claims = [claim for claim in section["claims"] if claim.measured(results)]
        grids = [grid(results, table) for table in results.tables]
        parts = {"command": command(name, results), "picture": picture, "grids": grids}
        shown.append(section | parts | {"claims": claims, "results": results})
    if not shown:
        raise FileNotFoundError(f"{folder} holds no results.")
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(HERE), trim_blocks=True, undefined=jinja2.StrictUndefined
    )
    text = environment.get_template("findings.md.jinja").render(
        sections=shown, ours=folder.resolve() == (HERE / "results").resolve()
    )
    page.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path, help="the questions' --out")
    parser.add_argument("page", type=Path, help="the Markdown file to write")
    given = parser.parse_args()
    try:
        write(given.results, given.page)
    except OSError as error:
        parser.error(str(error))
