"""One page that needs no other file, no network and no script."""

import base64
import dataclasses
from collections.abc import Callable, Mapping, Sequence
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

_LOSSES = {
    "loss": "training",
    "valid_sample_loss": "held out",
    "valid_loss": "held out",
    "valid_sample_unigram_loss": "frequency alone",
}
_GRADIENTS = {
    "gradient_norm": "all weights",
    **{
        f"embed/{table}/gradient_norm": name
        for table, name in (
            ("embedding", "token table"),
            ("position_table", "position table"),
            ("segment_table", "segment table"),
        )
    },
}


def _template() -> str:
    return (resources.files(__package__) / "page.html").read_text(encoding="utf-8")


def is_report(path: Path) -> bool:
    """Whether a file opens as every report does, up to its title."""
    opening = _template().partition("{{")[0]
    with path.open(encoding="utf-8") as file:
        return file.read(len(opening)) == opening


@dataclasses.dataclass(frozen=True, kw_only=True)
class Report:
    """What the page shows. `name` spells a row; `map_points` bounds t-SNE's time."""

    title: str
    findings: Sequence[Finding]
    table: np.ndarray
    name: Callable[[int], str]
    positions: np.ndarray | None = None
    counts: np.ndarray | None = None
    records: Sequence[Mapping[str, float]] = ()
    map_points: int = 2000

    def write(self, path: Path) -> None:
        """Writes the page."""
        page = jinja2.Template(_template(), autoescape=True, trim_blocks=True).render(
            title=self.title, findings=self.findings, charts=self._charts(), points=self._map()
        )
        write_text(path, well_formed(page))

    def _charts(self) -> dict[str, str]:
        norms = np.sqrt(np.einsum("ij,ij->i", self.table, self.table, dtype=np.float64))
        drawn = {
            "Loss": charts.curves(self.records, _LOSSES, "loss"),
            "Gradients": charts.curves(self.records, _GRADIENTS, "norm", log=True),
            "Row norms": charts.norm_histogram(norms),
            "Norm against frequency": charts.norm_by_frequency(norms, self.counts),
        }
        if self.positions is not None:
            drawn["Position similarity"] = charts.position_similarity(self.positions)
        return {
            title: base64.b64encode(svg.encode()).decode() for title, svg in drawn.items() if svg
        }

    def _map(self) -> list[dict[str, Any]]:
        """Places the commonest tokens, a spread of the others, and some that findings name."""
        rows = len(self.table)
        order = np.arange(rows) if self.counts is None else np.argsort(-self.counts[:rows])
        common = order[: 0 if self.counts is None else self.map_points // 2]
        spread = order[:: -(-len(order) // (self.map_points - len(common)))]
        named = [f.ids for f in self.findings if f.check.endswith(("_rows", "non_finite"))]
        flagged = set().union(*named)
        ids = np.unique([*common, *spread, *(i for some in named for i in some[:20])])
        directions = centred_units(self.table[ids])
        if min(directions.shape) < 4 or not np.ptp(directions, axis=0).any():
            return []
        tsne = TSNE(perplexity=min(20, len(ids) / 4), max_iter=400, angle=0.8, random_state=0)
        places = tsne.fit_transform(directions)
        places = (places - places.min(0)) / np.ptp(places, axis=0).clip(1e-9)
        return [
            {"x": 20 + 960 * x, "y": 30 + 550 * y, "token": self.name(i), "flagged": i in flagged}
            for i, (x, y) in zip(ids.tolist(), places.tolist(), strict=True)
        ]
