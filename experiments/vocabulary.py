"""What should a Chinese vocabulary be made of: words, characters or pieces, and how rare?"""

import collections
import statistics
from pathlib import Path
from typing import Any

import rjieba

import flax_embed as fe
from experiments import models, runner
from experiments.results import Figures


def _closed(train: list[str], valid: list[str], size: int) -> Figures:
    """A vocabulary of the commonest units, in which any other unit is unknown."""
    known = dict(collections.Counter(train).most_common(size))
    unknown = statistics.fmean(unit not in known for unit in valid)
    return {"unknown": unknown, "tokens": len(valid), "entries": len(known)}


def question(
    lab: runner.Lab,
    corpus: Path,
    valid: Path,
    tagged: Path | None = None,
    tagged_valid: Path | None = None,
    model: str = "google-bert/bert-base-chinese",
    size: str = "tiny",
    steps: int = 600,
    length: int = 64,
    vocab_size: int = 21128,
) -> None:
    """Learns vocabularies from --corpus and measures them on --valid. jieba divides the words.

    With --tagged, a CoNLL file, a model is trained and fine-tuned for each least frequency.
    """
    train = models.from_scratch(lab.work, corpus, size, steps, length, None)
    entity_f1 = models.entity_f1(lab.work, tagged, tagged_valid)
    texts = [[text for text, _ in fe.Corpus(path).passages()] for path in (corpus, valid)]
    words = [[w for text in part for w in rjieba.cut(text) if w.strip()] for part in texts]
    terms = sorted({word for word in words[1] if len(word) >= 3})

    def learned(**settings: Any) -> Path:
        settings = {"vocab_size": vocab_size} | settings
        return models.once(lab.work, fe.learn_tokenizer, corpus, **settings).folder

    def fit(tokenizer: fe.Tokenizer) -> Figures:
        text = fe.tokenize(fe.Corpus(valid), tokenizer)
        unknown = float(text.counts[tokenizer.unk_id] / text.num_tokens) if tokenizer.unk_id else 0
        whole = statistics.fmean(len(ids) == 1 for ids in tokenizer.encode(terms))
        return {
            "unknown": unknown,
            "tokens": text.num_tokens,
            "entries": tokenizer.size,
            "whole_terms": whole,
        }

    units = {"words": words, "characters": [list("".join(part)) for part in words]}
    lab.once(
        "units",
        lambda parts: _closed(*parts, vocab_size),  # type: ignore[call-arg]
        {row: {"parts": parts} for row, parts in units.items()},
    )
    kinds: runner.Variants = {
        "WordPiece": {},
        "WordPiece with a list of terms": {"terms": models.write_lines(lab.work, terms)},
        "byte-level BPE": {"kind": "bpe"},
    }
    lab.once("units", lambda **settings: fit(fe.Tokenizer.load(learned(**settings))), kinds)

    def cleaned(side: str, **settings: Any) -> Figures:
        run = models.once(lab.work, fe.adapt, model, corpus, valid=valid, steps=0, **settings)
        return {"unknown": run.result[side]["unknown_rate"]}

    sides: runner.Variants = {
        "as it comes": {"side": "before", "new_tokens": 0},
        "cleaned": {"side": "after", "new_tokens": 0},
        "cleaned, with 100 new tokens": {"side": "after", "new_tokens": 100},
    }
    lab.once("a pretrained tokenizer", cleaned, sides)

    def threshold(seed: int, min_frequency: int) -> Figures:
        # In a smaller vocabulary there would be no room for the rare words anyway.
        folder = learned(min_frequency=min_frequency, vocab_size=3 * vocab_size)
        f1 = entity_f1(train(tokenizer=folder, seed=seed), seed)
        return f1 | {"entries": fe.Tokenizer.load(folder).size}

    if tagged is not None:
        least = {"5 (default)": {"min_frequency": 5}, "1": {"min_frequency": 1}}
        lab.compare("least frequency", threshold, least, "f1")


if __name__ == "__main__":
    runner.main(question)
