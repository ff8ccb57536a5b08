"""One page that needs no other file, no network and no script."""

import base64
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from sklearn.manifold import TSNE

from flax_embed._base.files import well_formed
from flax_embed._base.storage import write_text
from flax_embed.diagnostics.checks.untrained import centred_units
from flax_embed.diagnostics.findings import Finding
from flax_embed.diagnostics.report import charts
from flax_embed.diagnostics.scorecard import SCORE_NAMES

_SCORES = {f"valid_{key}": name for key, name in SCORE_NAMES.items() if key != "rmse"}
_LOSSES = {
    "loss": "training",
    "valid_sample_loss": "held out",
    "valid_loss": "held out",
    "valid_sample_unigram_loss": "frequency alone",
}
_GRADIENTS = {
    "gradient_norm": "all weights",
    "embed/embedding/gradient_norm": "token embeddings",
    "embed/position_table/gradient_norm": "position embeddings",
    "embed/segment_table/gradient_norm": "segment embeddings",
}


def _template() -> str:
    return (resources.files(__package__) / "page.html").read_text(encoding="utf-8")


def is_report(path: Path) -> bool:
    """Whether a file opens as every report does, up to its title."""
    opening = _template().partition("{{")[0]
    with path.open(encoding="utf-8") as file:
        return file.read(len(opening)) == opening


def write_page(path: Path, **content: Any) -> None:
    """Writes the page, from the values that page.html names."""
    template = jinja2.Template(_template(), autoescape=True, trim_blocks=True)
    write_text(path, well_formed(template.render(content)))


def _embedded(drawn: Mapping[str, str | None]) -> dict[str, str]:
    """Returns the charts that there was data for, by title, as SVG in Base64."""
    return {title: base64.b64encode(svg.encode()).decode() for title, svg in drawn.items() if svg}


def draw_curves(records: Sequence[Mapping[str, float]]) -> dict[str, str]:
    """Draws how a run went."""
    drawn = {
        "Held-out scores": charts.curves(records, _SCORES, "score"),
        "Loss": charts.curves(records, _LOSSES, "loss"),
        "Gradients": charts.curves(records, _GRADIENTS, "norm", log=True),
    }
    return _embedded(drawn)


def draw_charts(
    table: np.ndarray, positions: np.ndarray | None, counts: np.ndarray | None
) -> dict[str, str]:
    """Draws the token and position embeddings."""
    norms = np.sqrt(np.einsum("ij,ij->i", table, table, dtype=np.float64))
    drawn = {
        "Embedding norms": charts.norm_histogram(norms),
        "Norm against frequency": charts.norm_by_frequency(norms, counts),
        "Position similarity": None if positions is None else charts.position_similarity(positions),
    }
    return _embedded(drawn)


def map_tokens(
    table: np.ndarray, counts: np.ndarray | None, findings: Sequence[Finding], size: int
) -> list[dict[str, Any]]:
    """Lays out about `size` tokens with t-SNE: the commonest, a sample, and some faulty ones."""
    order = np.arange(len(table)) if counts is None else np.argsort(-counts[: len(table)])
    common = order[: 0 if counts is None else size // 2]
    sample = order[:: -(-len(order) // (size - len(common)))]
    named = [f.ids for f in findings if f.check.endswith(("_rows", "non_finite"))]
    flagged = set().union(*named)
    ids = np.unique([*common, *sample, *(i for some in named for i in some[:20])])
    directions = centred_units(table[ids])
    if min(directions.shape) < 4 or not np.ptp(directions, axis=0).any():
        return []
    tsne = TSNE(perplexity=min(20, len(ids) / 4), max_iter=400, angle=0.8, random_state=0)
    points = tsne.fit_transform(directions)
    points = (points - points.min(0)) / np.ptp(points, axis=0).clip(1e-9)
    return [
        {"x": 20 + 960 * x, "y": 30 + 550 * y, "id": i, "flagged": i in flagged}
        for i, (x, y) in zip(ids.tolist(), points.tolist(), strict=True)
    ]
