"""Labelled data as a model sees it: examples to train on, and the score of its predictions."""

import itertools
from collections.abc import Iterator

import numpy as np

from flax_embed.data.examples import Example, token_examples
from flax_embed.errors import InputError
from flax_embed.inference import engine
from flax_embed.inference.texts import Reader, Tokens
from flax_embed.model.config import EncoderConfig
from flax_embed.model.encoder import Encoder
from flax_embed.options import LabelledTask
from flax_embed.text.entities import continuation, entity_f1
from flax_embed.text.labelled import LabelledTexts, TaggedSentences

Labelled = LabelledTexts | TaggedSentences

MAIN_METRIC = {"classification": "accuracy", "regression": "spearman", "tagging": "f1"}


def label_names(data: Labelled, task: LabelledTask) -> tuple[str, ...]:
    """Returns the name of each of the head's outputs."""
    if task == "regression":
        return ("value",)
    names = set(
        itertools.chain(*data.tags) if isinstance(data, TaggedSentences) else data.classes()
    )
    if len(names) < 2:
        raise InputError(f"{data.path} has one label, {names.pop()!r}: there is nothing to learn.")
    return tuple(sorted(names, key=lambda name: (len(name) if name.isdigit() else 0, name)))


def answers(data: LabelledTexts, config: EncoderConfig) -> np.ndarray:
    """Returns the right output for each text: a number, or a label's index."""
    if config.task == "regression":
        return np.array(data.numbers())
    indices = {name: index for index, name in enumerate(config.labels)}
    for label, line in zip(data.labels, data.lines, strict=True):
        if label not in indices:
            raise InputError(
                f"{data.path}, line {line}, has the label {label!r}. "
                f"The model's labels are {list(config.labels[:20])}."
            )
    return np.array([indices[label] for label in data.labels])


def _aligned(
    data: TaggedSentences, reader: Reader
) -> Iterator[list[tuple[Tokens, np.ndarray, np.ndarray]]]:
    """Yields, in chunks, each sentence's tokens, where each word or part starts, and which word."""

    def align(tokens: Tokens, words: list[str]) -> tuple[Tokens, np.ndarray, np.ndarray]:
        ends = np.cumsum([len(word) + 1 for word in words]) - 1
        owners = np.searchsorted(ends, tokens.offsets[:, 1]).clip(max=len(words) - 1)
        places = np.union1d(tokens.word_starts, np.flatnonzero(np.diff(owners, prepend=-1)))
        return tokens, places, owners[places]

    sentences = iter(data.words)
    for _, tokenized in reader.tokenized_chunks(map(" ".join, data.words)):
        yield [align(tokens, next(sentences)) for tokens in tokenized]


def training_examples(data: Labelled, reader: Reader, config: EncoderConfig) -> list[Example]:
    """Returns every window of every text, with its labels."""
    if isinstance(data, LabelledTexts):
        groups = zip(reader.whole_texts(data.texts), answers(data, config), strict=True)
        return [e._replace(labels=answer[None]) for group, answer in groups for e, _ in group]
    # Later parts of a word are trained too, since in raw text they look like words of their own.
    first = {name: index for index, name in enumerate(config.labels)}
    later = {name: first.get(continuation(name), index) for name, index in first.items()}
    examples = []
    aligned = itertools.chain.from_iterable(_aligned(data, reader))
    for tags, (tokens, places, owners) in zip(data.tags, aligned, strict=True):
        opens = np.diff(owners, prepend=-1) != 0
        labels = [
            (first if new else later)[tags[word]] for word, new in zip(owners, opens, strict=True)
        ]
        examples += token_examples(
            reader.tokenizer, tokens.ids, reader.cover(len(tokens.ids)), places, labels
        )
    return examples


def score(encoder: Encoder, data: Labelled, reader: Reader) -> dict[str, float]:
    """Returns `accuracy` and `loss`, `spearman` and `loss`, or entity `f1` and word `accuracy`."""
    if isinstance(data, TaggedSentences):
        return _score_tags(encoder, data, reader)
    from scipy import special, stats

    wanted = answers(data, encoder.config)
    outputs = np.concatenate(list(reader.per_text(encoder, engine.logits, data.texts)))
    if encoder.config.task == "regression":
        guessed = outputs[:, 0]
        ranked = np.ptp(guessed) > 0 and np.ptp(wanted) > 0
        spearman = stats.spearmanr(guessed, wanted).statistic if ranked else 0
        return {"spearman": float(spearman), "loss": float(np.square(guessed - wanted).mean())}
    losses = -special.log_softmax(outputs, axis=1)[np.arange(len(wanted)), wanted]
    return {"accuracy": float((outputs.argmax(1) == wanted).mean()), "loss": float(losses.mean())}


def _score_tags(encoder: Encoder, data: TaggedSentences, reader: Reader) -> dict[str, float]:
    aligned, outputs = [], []
    for chunk in _aligned(data, reader):
        aligned += chunk
        outputs += reader.per_token(encoder, engine.logits, [(t.ids, at) for t, at, _ in chunk])
    predicted = []
    for words, (_, _, owners), rows in zip(data.words, aligned, outputs, strict=True):
        tags = ["O"] * len(words)  # Stays for a word that was cut, or that has no token.
        for word, row in reversed(list(zip(owners, rows, strict=False))):
            tags[word] = encoder.config.labels[row.argmax()]
        predicted.append(tags)
    right = np.concatenate(predicted) == np.concatenate(data.tags)
    return {"f1": entity_f1(predicted, data.tags), "accuracy": float(right.mean())}
