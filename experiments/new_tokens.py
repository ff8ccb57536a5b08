"""How should the rows of a pretrained model's new words start?"""

import collections
import itertools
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
    """Names the tokenizer's words that lie nearest to each of `words` that has a vector."""
    names, table = fe.read_word_vectors(vectors)
    units = dict(zip(names, np.asarray(fe.ops.unit_length(table)), strict=True))  # type: ignore[arg-type]
    known = [word for word in tokenizer.words() if word is not None and word in units]
    rows = np.array([units[word] for word in known])
    return {
        word: [known[i] for i in np.argsort(-(rows @ units[word]))[:_NEIGHBOURS]]
        for word in words
        if word in units
    }


def question(
    lab: runner.Lab,
    corpus: Path,
    valid: Path,
    vectors: Path,
    model: str = models.BERT_TINY,
    words: int = 500,
    steps: int = 100,
) -> None:
    """Adds the commonest --words that the model splits and --vectors has, and trains a little.

    The vectors name each word's neighbours. The score is `adapt`'s fair loss on --valid.
    """
    tokenizer = fe.Tokenizer.load(model)
    texts = (text.lower() for text, _ in fe.Corpus(corpus).passages())
    counts = collections.Counter(word for text in texts for word in re.findall(r"[a-z]+", text))
    ranked = [word for word, _ in counts.most_common(20 * words)]
    split = [w for w, ids in zip(ranked, tokenizer.encode(ranked), strict=True) if len(ids) > 1]
    named = dict(itertools.islice(_neighbours(tokenizer, split, vectors).items(), words))
    held_out = models.opening(valid, _HELD_OUT_CHARACTERS)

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

    def measure(seed: int, start: str) -> Figures:
        grown = models.once(lab.work, extend, model, start, named)
        settings = {"valid": models.write_lines(lab.work, held_out), "new_tokens": 0, "seed": seed}
        run = models.finish(lab.work, fe.adapt, str(grown.folder), corpus, steps=steps, **settings)
        return grown.result | {
            "untrained_fair_loss": run.result["before"]["fair_loss"],
            "fair_loss": run.result["after"]["fair_loss"],
        }

    starts = {
        "pieces and shift (default)": "shift",
        "mean of the pieces": "mean",
        "mean of named neighbours": "neighbours",
        "mean of the table": "centre",
        "random": "random",
        "no new words": "none",
    }
    variants = {row: {"start": start} for row, start in starts.items()}
    lab.compare("new rows", measure, variants, "fair_loss")


if __name__ == "__main__":
    runner.main(question)
