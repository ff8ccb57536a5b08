"""How should the rows of a pretrained model's new words start?"""

import collections
import re
from pathlib import Path
from typing import Any

import jax
import numpy as np

import flax_embed as fe
from experiments import models, runner
from experiments.results import Figures

_NEIGHBOURS = 3
_HELD_OUT_CHARACTERS = 200_000  # So few that `adapt` scores all of them, under any vocabulary.


def _neighbours(tokenizer: fe.Tokenizer, words: list[str], vectors: Path) -> dict[str, list[str]]:
    """Names the tokenizer's words that lie nearest to each of `words`, if it has a vector."""
    names, table = fe.read_word_vectors(vectors)
    units = dict(zip(names, np.asarray(fe.ops.unit_length(table)), strict=True))
    known = [word for word in tokenizer.words() if word is not None and word in units]
    rows = np.array([units[word] for word in known])
    return {
        word: [known[i] for i in np.argsort(-(rows @ units[word]))[:_NEIGHBOURS]]
        if word in units
        else []
        for word in words
    }


def question(
    lab: runner.Lab,
    corpus: Path,
    valid: Path,
    vectors: Path,
    general: Path | None = None,
    model: str = models.BERT_TINY,
    words: int = 1000,
    steps: int = 100,
) -> None:
    """Adds the commonest --words that the model splits, and trains a little.

    --vectors names the neighbours of the words that it has. The score is `adapt`'s fair loss.
    --general is text like the model's own, to show what it forgets.
    """
    tokenizer = fe.Tokenizer.load(model)
    texts = (text.lower() for text, _ in fe.Corpus(corpus).passages())
    counts = collections.Counter(word for text in texts for word in re.findall(r"[a-z]+", text))
    ranked = [word for word, _ in counts.most_common(20 * words)]
    split = [w for w, ids in zip(ranked, tokenizer.encode(ranked), strict=True) if len(ids) > 1]
    named = _neighbours(tokenizer, split[:words], vectors)
    held_out = models.write_lines(lab.work, models.opening(valid, _HELD_OUT_CHARACTERS))

    def extend(source: str, start: str, named: dict[str, list[str]], out: Path) -> Figures:
        grown = fe.load(source)
        encoder: Any = grown.encoder
        table, bias = encoder.embed.embedding[...], encoder.head.bias[...]
        terms = named if start == "neighbours" else [] if start == "none" else list(named)
        added = grown.add_tokens(terms, start="mean" if start == "mean" else "shift")
        if start in ("random", "centre"):
            encoder, rows = grown.encoder, grown.config.vocab_size
            key = jax.random.key(0) if start == "random" else None
            encoder.embed.embedding[...] = fe.tables.resize(table, rows, key=key)
            encoder.head.bias[...] = fe.tables.resize(bias[:, None], rows, key=key)[:, 0]
        grown.save(out)
        return {"new_tokens": len(added)}

    def measure(seed: int, start: str, matched: bool = False) -> Figures:
        if matched:
            only_terms = {"terms": models.write_lines(lab.work, list(named)), "new_tokens": 0}
            options = {"valid": held_out, "new_rows": start, "steps": 0, **only_terms}
            grown = models.once(lab.work, fe.adapt, model, corpus, **options)
        else:
            grown = models.once(lab.work, extend, model, start, named)
        settings = {"valid": held_out, "new_tokens": 0, "seed": seed}
        run = models.finish(lab.work, fe.adapt, str(grown.folder), corpus, steps=steps, **settings)
        return {
            "new_tokens": grown.result["new_tokens"],
            "untrained_fair_loss": run.result["before"]["fair_loss"],
            "fair_loss": run.result["after"]["fair_loss"],
        }

    variants: runner.Variants = {
        "pieces and shift, bias matched (default)": {"start": "shift", "matched": True},
        "mean of the pieces, bias matched": {"start": "mean", "matched": True},
        "pieces and shift": {"start": "shift"},
        "mean of the pieces": {"start": "mean"},
        "mean of named neighbours": {"start": "neighbours"},
        "mean of the table": {"start": "centre"},
        "random": {"start": "random"},
        "no new words": {"start": "none"},
    }
    lab.compare("new rows", measure, variants, "fair_loss")

    def adapted(**settings: Any) -> Figures:
        settings |= {"valid": held_out, "new_tokens": words}
        run = models.finish(lab.work, fe.adapt, model, corpus, steps=3 * steps, **settings)
        figures = {"fair_loss": run.result["after"]["fair_loss"]}
        if general is not None:
            figures["general_loss"] = models.score(fe.load(run.folder), general)["loss"]
        return figures

    stages: runner.Variants = {
        "new rows first, then warm-up (default)": {},
        "warm-up only": {"new_rows_steps": 0},
        "neither": {"new_rows_steps": 0, "embedding_warmup": 0},
    }
    lab.compare("adapt's stages", adapted, stages, "fair_loss")


if __name__ == "__main__":
    runner.main(question)
