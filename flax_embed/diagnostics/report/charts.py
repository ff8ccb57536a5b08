"""The report's charts, as SVG. No user's text goes into one."""

import io
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from flax_embed.diagnostics.checks.untrained import units

_MOST_POINTS = 2000


def _axes(x: str, y: str) -> Axes:
    axes = Figure((5, 3.2)).add_axes((0.19, 0.15, 0.77, 0.8), xlabel=x, ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _svg(axes: Axes) -> str:
    file = io.StringIO()
    figure = axes.get_figure(root=True)
    assert figure is not None
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "flax_embed"}):
        figure.savefig(file, format="svg", dpi=120, metadata={"Date": None, "Creator": None})
    return file.getvalue()


def curves(
    records: Sequence[Mapping[str, float]], labels: Mapping[str, str], y: str, *, log: bool = False
) -> str | None:
    """Draws those keys of `labels` that the records have against the step."""
    axes = _axes("step", y)
    for key, label in labels.items():
        points = [(r["step"], r[key]) for r in records if key in r and (r[key] > 0 or not log)]
        if points:
            steps, values = zip(*points[:: len(points) // _MOST_POINTS + 1], strict=True)
            axes.plot(steps, values, label=label, lw=1.2, marker="." if len(points) < 20 else "")
    if not axes.lines:
        return None
    axes.set_yscale("log" if log else "linear")
    axes.legend(frameon=False)
    return _svg(axes)


def norm_histogram(norms: np.ndarray) -> str:
    """Draws how many embeddings have each norm."""
    axes = _axes("norm", "embeddings")
    axes.stairs(*np.histogram(norms[np.isfinite(norms)], 80), fill=True)
    axes.set_yscale("symlog")
    return _svg(axes)


def norm_by_frequency(norms: np.ndarray, counts: np.ndarray | None) -> str:
    """Draws norms against the tokens' counts; without any, against ids, which follow rank."""
    axes = _axes("id" if counts is None else "count in the corpus + 1", "norm")
    x = np.arange(len(norms)) if counts is None else counts[: len(norms)] + 1
    every = slice(None, len(x), len(x) // 20_000 + 1)
    axes.plot(x[every], norms[every], ".", ms=2, alpha=0.4, rasterized=True)
    axes.set_xscale("linear" if counts is None else "log")
    return _svg(axes)


def position_similarity(vectors: np.ndarray) -> str:
    """Draws the cosine between each two positions."""
    axes = _axes("position", "position")
    directions = units(vectors[:: len(vectors) // 1024 + 1])
    extent = (0, len(vectors), len(vectors), 0)
    image = axes.imshow(directions @ directions.T, "RdBu_r", vmin=-1, vmax=1, extent=extent)
    axes.figure.colorbar(image)
    return _svg(axes)
