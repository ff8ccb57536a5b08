"""Turns the findings about a corpus into a command to run."""

import shlex
from collections.abc import Iterator, Sequence

from flax_embed.data.tokenized import TokenizedText
from flax_embed.diagnostics.checks.corpus_fit import recommended_length
from flax_embed.diagnostics.findings import Finding
from flax_embed.inference.model import Model
from flax_embed.text.corpus import Corpus

_HELPED_BY_ADAPTING = {
    "unknown_tokens",
    "invisible_characters",
    "full_width_characters",
    "shredded_words",
    "predictions",
    "lengths",
}
_LONGEST_ADVISED = 2048


def adapt_advice(
    findings: Sequence[Finding], source: str, model: Model, corpus: Corpus, text: TokenizedText
) -> Iterator[Finding]:
    """Spells out the `adapt` command that would meet the corpus's warnings."""
    met = {f.check for f in findings if f.severity == "warning"} & _HELPED_BY_ADAPTING
    command = ["flax-embed", "adapt", source, *map(str, corpus.paths), "--out", "adapted"]
    if not met & {"unknown_tokens", "shredded_words"}:
        command += ["--new-tokens", "0"]
    if "lengths" in met and model.max_length < _LONGEST_ADVISED:
        command += ["--max-length", str(min(recommended_length(text), _LONGEST_ADVISED))]
    else:
        met.discard("lengths")
    reading = {
        "--documents": (corpus.documents, "auto"),
        "--text-column": (corpus.text_column, None),
        "--encoding": (corpus.encoding, "utf-8"),
    }
    command += [f"{flag}={value}" for flag, (value, usual) in reading.items() if value != usual]
    if met:
        message = f"Adapting the model would help with: {', '.join(sorted(met))}."
        yield Finding("adapt", "info", message, shlex.join(command))
