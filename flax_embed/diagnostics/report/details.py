"""The tables of a fine-tuned model's report that go past its scores."""

from typing import NamedTuple, Self

from flax_embed.diagnostics import scorecard
from flax_embed.diagnostics.assessment import Assessment
from flax_embed.diagnostics.scorecard import Table
from flax_embed.text.labelled import Text

_CONFUSIONS = 12
_CHARACTERS = 300


class Details(NamedTuple):
    """Each table has a header, or else is empty."""

    confusions: Table
    mistakes_title: str
    mistakes: Table
    classes: Table

    @classmethod
    def of(cls, found: Assessment, result: scorecard.Result) -> Self:
        """Takes the held-out assessment, and the result that was made of it."""
        title, size = "Most confident mistakes", "probability"
        if not found.per_class:
            title, size = "Largest errors", "error"
        confusions = [[*pair, f"{n:,}"] for pair, n in found.confusions.most_common(_CONFUSIONS)]
        mistakes = [
            [_short(m.text), m.right, m.predicted, f"{m.size:#.3g}"] for m in found.mistakes
        ]
        return cls(
            confusions and [["label", "predicted", "times"], *confusions],
            title,
            mistakes and [["text", "label", "predicted", size], *mistakes],
            scorecard.class_table(result),
        )


def _short(text: Text) -> str:
    if not isinstance(text, str):
        return " ‖ ".join(map(_short, text))
    return text if len(text) <= _CHARACTERS else text[:_CHARACTERS] + "…"
