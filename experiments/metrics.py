"""Every figure that a question records: its name in a table, and which way is better."""

import dataclasses
import math


@dataclasses.dataclass(frozen=True)
class Metric:
    """How to show a figure, and how to compare two."""

    label: str
    form: str
    sign: int = -1
    """1 where more is better, and -1 where less is."""
    least: float = 0
    """The least difference that matters."""
    absent: float | None = None
    """What it means for a trial to lack the figure."""

    def show(self, value: float) -> str:
        """Formats a value."""
        return "never" if value == math.inf else format(value, self.form)


METRICS = {
    "loss": Metric("loss", ".2f", least=0.02),
    "loss_2x": Metric("loss at 2×", ".2f", least=0.02),
    "loss_4x": Metric("loss at 4×", ".2f", least=0.02),
    "general_loss": Metric("loss on general text", ".2f", least=0.02),
    "training_loss": Metric("last training loss", ".2f", least=0.02),
    "unigram_loss": Metric("unigram loss", ".2f"),
    "plateau_steps": Metric("steps on the plateau", ".0f", least=20, absent=math.inf),
    "skipped_steps": Metric("steps not finite", ".0f"),
    "passes": Metric("passes", ".0f"),
    "untrained_fair_loss": Metric("fair loss, untrained", ".3f", least=0.005),
    "fair_loss": Metric("fair loss, trained", ".3f", least=0.005),
    "f1": Metric("entity F1", ".1%", 1, least=0.01),
    "accuracy": Metric("accuracy", ".1%", 1, least=0.01),
    "rare": Metric("rare-token accuracy", ".1%", 1, least=0.01),
    "common_share": Metric("share of the 100 commonest tokens", ".0%", least=0.05),
    "table_gradient": Metric("largest table gradient", ".1f"),
    "table_drift": Metric("change in the table", ".1%"),
    "cls_norm": Metric("[CLS] norm", ".1f", least=0.5),
    "cls_drift": Metric("change in the [CLS] norms", ".2f"),
    "row_norm": Metric("mean row norm", ".2f"),
    "rows_within": Metric("rows of norm 0.5 to 2", ".1%"),
    "output_spread": Metric("output spread", ".2f"),
    "variance_swing": Metric("largest swing in variance", ".0%", least=0.01),
    "nans": Metric("NaN outputs", ".0%"),
    "megabytes": Metric("MB", ".1f"),
    "tokens_per_second": Metric("tokens a second", ",.0f", 1),
    "errors": Metric("errors from `doctor`", ".0f"),
    "map_spread": Metric("spread of the map", ".1f"),
    "half_spread": Metric("spread of every other row on it", ".1f"),
    "unknown": Metric("unknown", ".3%", least=1e-4),
    "tokens": Metric("tokens", ",.0f"),
    "entries": Metric("entries", ",.0f"),
    "new_tokens": Metric("new tokens", ",.0f"),
    "whole_terms": Metric("terms left whole", ".0%", 1, least=0.01),
    "length": Metric("length", ",.0f"),
    "tokens_lost": Metric("tokens cut off", ".1%"),
    "padding": Metric("padding, unpacked", ".0%"),
}
