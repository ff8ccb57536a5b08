"""`demo`: two minutes of training on text that ships with the package."""

import dataclasses
from importlib import resources
from typing import Any

from flax_embed._base.errors import check_choice
from flax_embed._base.options import Language
from flax_embed._base.storage import PathLike
from flax_embed.inference.loading import load
from flax_embed.jobs.train import train
from flax_embed.training.loop import Progress

_CORPORA = {"english": "austen.txt.gz", "chinese": "chinese-classics.txt.gz"}
_SENTENCES = {
    "english": (
        "She could not [MASK] what he had said.",
        "Mr. [MASK] was very glad to see her.",
        "They walked back to the [MASK] together.",
        "It was a great [MASK] of trouble.",
    ),
    "chinese": ("子[MASK]：学而时习之。", "君[MASK]不器。", "举头望明[MASK]，低头思故乡。"),
}
# The Chinese text is small: two minutes would only memorise it.
_DEFAULT_BUDGET: dict[str, dict[str, Any]] = {"english": {"minutes": 2}, "chinese": {"steps": 500}}


def demo(
    out: PathLike,
    *,
    language: Language = "english",
    minutes: float | None = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Trains on Jane Austen's novels or on Chinese classics, then fills in a few sentences."""
    check_choice("language", language, Language)
    budget = _DEFAULT_BUDGET[language] if minutes is None else {"minutes": minutes}
    with resources.as_file(
        resources.files("flax_embed") / "corpora" / _CORPORA[language]
    ) as corpus:
        result = train(corpus, out, size="tiny", progress=progress, **budget)
    model = load(out)
    filled = {text: model.fill(text, top=3)[0] for text in _SENTENCES[language]}
    return dataclasses.asdict(result) | {"filled": filled}
