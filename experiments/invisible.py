"""How much does a zero-width space cost a classifier, with and without cleaning?"""

import random
import statistics
from pathlib import Path

import tokenizers

import flax_embed as fe
from experiments import models, runner
from experiments.results import Figures

VARIANTS: runner.Variants = {
    "none": {"words": 0, "cleaning": False},
    "one a text, not cleaned": {"words": 1, "cleaning": False},
    "one a word, not cleaned": {"words": None, "cleaning": False},
    "one a word, cleaned": {"words": None, "cleaning": True},
}


def _soiled(text: str, count: int | None, rng: random.Random) -> str:
    """Puts U+200B in the middle of `count` words, or of all."""
    words = text.split()
    for index in rng.sample(range(len(words)), len(words))[:count]:
        middle = len(words[index]) // 2
        words[index] = f"{words[index][:middle]}\u200b{words[index][middle:]}"
    return " ".join(words)


def question(
    lab: runner.Lab, labelled: Path, valid: Path, model: str = models.BERT_TINY, steps: int = 800
) -> None:
    """Fine-tunes an uncased BERT on --labelled, and soils --valid, whose classes are in `label`."""
    texts, labels = (
        [cell for cell, first in fe.Corpus(valid, text_column=column).passages() if first]
        for column in (None, "label")
    )

    def measure(seed: int, words: int | None, cleaning: bool) -> Figures:
        run = models.finish(lab.work, fe.finetune, model, labelled, steps=steps, seed=seed)
        classifier, rng = fe.load(run.folder), random.Random(seed)
        if not cleaning:
            backend = tokenizers.Tokenizer.from_file(str(run.folder / "tokenizer.json"))
            backend.normalizer = tokenizers.normalizers.BertNormalizer(clean_text=False)
            classifier.tokenizer = fe.Tokenizer(backend)
        guesses = classifier.predict([_soiled(text, words, rng) for text in texts])
        right = (guess["label"] == label for guess, label in zip(guesses, labels, strict=True))
        return {"accuracy": statistics.fmean(right)}

    lab.compare("zero-width spaces", measure, VARIANTS, "accuracy")


if __name__ == "__main__":
    runner.main(question)
