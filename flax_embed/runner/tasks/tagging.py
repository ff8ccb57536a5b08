"""A tag for each word."""

import collections
import dataclasses
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from flax_embed._base.streams import chunked
from flax_embed.data.examples import Example, token_examples
from flax_embed.diagnostics import baseline
from flax_embed.diagnostics.assessment import Assessment, Entity, assess_entities
from flax_embed.diagnostics.baseline import Baseline
from flax_embed.inference.model import Model
from flax_embed.inference.texts import Reader
from flax_embed.runner.tasks.supervised import SupervisedTask
from flax_embed.text.entities import Scheme, Span, trimmed
from flax_embed.text.labelled import TaggedSentences
from flax_embed.text.tokenizers.extending import is_unspaced
from flax_embed.text.tokenizers.retiring import without_tokens
from flax_embed.text.words import join_words

logger = logging.getLogger(__name__)

_CROSSING_SHARE = 0.1  # Of a token's uses. Rarer crossings may be slips in the tags.
_ROUNDS = 5
_WORD_COST = 40  # To the baseline, a tagged word costs as much as this many characters of a text.
_CHUNK_WORDS = 100_000


class TaggedTokens(NamedTuple):
    """A sentence's ids, the positions at which `predict` reads a tag, and the right tags there."""

    ids: np.ndarray
    positions: np.ndarray
    tags: list[str]


class Tagging(SupervisedTask[TaggedSentences]):
    """It trains on each sentence as `predict` would divide its raw text."""

    head = "tagging"
    main_score = "f1"

    def examples(self) -> list[Example]:
        model, data = self.model, self.splits.train
        scheme = Scheme(self.splits.whole.classes())
        retired = self.run.folder.recall_numbers(
            "retired_tokens", lambda: crossing_tokens(data, scheme, model.reader())
        )
        if len(retired):
            logger.info("Splitting %d tokens that cross the edges of entities", len(retired))
        model.tokenizer = without_tokens(model.tokenizer, retired.tolist())
        sentences = list(tagged_tokens(data, scheme, model.reader()))
        # Where the tokenizer divides or joins the file's words, it may need tags that they lack.
        self.give_head(self.class_names({tag for sentence in sentences for tag in sentence.tags}))
        return self.windows(sentences)

    def windows(self, sentences: Iterable[TaggedTokens]) -> list[Example]:
        """Returns every window of every sentence, with a target for each word."""
        reader = self.model.reader()
        tag_ids = {name: index for index, name in enumerate(self.model.config.labels)}
        examples = []
        for ids, positions, tags in sentences:
            labels = [tag_ids[tag] for tag in tags]
            covering = reader.cover(len(ids))
            examples += token_examples(reader.tokenizer, ids, covering, positions, labels)
        reader.report()
        return examples

    @classmethod
    def assess(cls, model: Model, data: TaggedSentences, reader: Reader) -> Assessment:
        own = Scheme(model.config.labels)
        results = model.predictions((text for text, _ in data.sentences), reader)
        entities, tags = [], []
        for (_, spans), result in zip(data.sentences, results, strict=True):
            entities.append([Entity(*map(e.get, Entity._fields)) for e in result["entities"]])
            words = result["words"]
            located = [(word["start"], word["end"]) for word in words]
            tags.append(own.retag([word["tag"] for word in words], located, spans))
        return _judge(data, entities, tags)

    @classmethod
    def fit_baseline(cls, data: TaggedSentences, names: tuple[str, ...]) -> Baseline:
        sizes = [_WORD_COST * len(words) for words in data.words]
        sample = data.subset(baseline.affordable(sizes, len(names)))
        counts = baseline.word_counts(sample.words)
        return Baseline.fit(counts, _tag_ids(sample, names), names, balanced=False)

    @classmethod
    def assess_baselines(
        cls, fitted: Baseline | None, data: TaggedSentences, names: tuple[str, ...]
    ) -> dict[str, Assessment]:
        if fitted is None:
            names = tuple(sorted(data.classes()))
        constant = (
            fitted.constant if fitted else baseline.constant(_tag_ids(data, names), len(names))
        )
        guesses = {cls.constant_name: [[names[constant.argmax()]] * len(w) for w in data.words]}
        if fitted:
            chunks = map(baseline.word_counts, chunked(data.words, len, _CHUNK_WORDS))
            ids = (index for counts in chunks for index in fitted.outputs(counts).argmax(1))
            guesses["tfidf"] = [[names[next(ids)] for _ in words] for words in data.words]
        scheme = Scheme(names)
        return {
            key: _judge(data, _entities(data, tags, scheme), tags) for key, tags in guesses.items()
        }


def _tag_ids(data: TaggedSentences, names: Sequence[str]) -> np.ndarray:
    ids = {name: index for index, name in enumerate(names)}
    return np.array([ids[tag] for tags in data.tags for tag in tags])


def _entities(data: TaggedSentences, tags: list[list[str]], scheme: Scheme) -> list[list[Entity]]:
    """Returns the entities that a tag for each of the file's words marks."""
    return [
        [
            Entity(label, *trimmed(text, spans[first][0], spans[last][1]))
            for label, first, last in scheme.entities(own)
        ]
        for (text, spans), own in zip(data.sentences, tags, strict=True)
    ]


def _judge(
    data: TaggedSentences, entities: list[list[Entity]], tags: list[list[str]]
) -> Assessment:
    gold = _entities(data, data.tags, Scheme(data.classes()))
    right = [
        a == b for both in zip(tags, data.tags, strict=True) for a, b in zip(*both, strict=True)
    ]
    texts = [text for text, _ in data.sentences]
    return assess_entities(texts, gold, entities, accuracy=float(np.mean(right)))


def crossing_tokens(data: TaggedSentences, scheme: Scheme, reader: Reader) -> list[int]:
    """Returns the tokens that a tagger must do without, since they cross the edges of entities.

    A token has one tag, so with the Chinese word "在北京" no model could find "北京". The tokens
    that take its place may cross an edge too, so this takes a few rounds.
    """
    edges = [
        (text, {at for _, a, b in scheme.entities(tags) for at in (spans[a][0], spans[b][1])})
        for (text, spans), tags in zip(data.sentences, data.tags, strict=True)
        if is_unspaced(text)
    ]
    retired: list[int] = []
    for _ in range(_ROUNDS):
        tokenizer = without_tokens(reader.tokenizer, retired)
        chunks = dataclasses.replace(reader, tokenizer=tokenizer).tokenized_chunks(
            t for t, _ in edges
        )
        tokenized = (tokens for _, chunk in chunks for tokens in chunk)
        uses, crossings = np.zeros(tokenizer.size, int), collections.Counter[int]()
        for (text, places), (ids, offsets, _) in zip(edges, tokenized, strict=True):
            np.add.at(uses, ids, 1)
            for place in places:
                for index in np.flatnonzero((offsets[:, 0] < place) & (place < offsets[:, 1])):
                    start, end = trimmed(text, *offsets[index])
                    crossings[int(ids[index])] += start < place < end and is_unspaced(
                        text[start:end]
                    )
        found = [
            index
            for index, count in crossings.items()
            if count >= _CROSSING_SHARE * uses[index] and index not in tokenizer.special_ids
        ]
        if not found:
            break
        retired += found
    return sorted(retired)


def tagged_tokens(
    data: TaggedSentences, scheme: Scheme, reader: Reader, *, spaced: bool = False
) -> Iterator[TaggedTokens]:
    """Yields each sentence as `predict` would divide its raw text.

    Most tokenizers tell "Paris ." from "Paris.". Files have the first and users' texts the second,
    so every other sentence is written tight. `spaced` puts a space between all words instead.
    """

    def raw(index: int, words: list[str]) -> tuple[str, list[Span]]:
        return join_words(words, characters=data.characters, tight=index % 2 == 1, spaced=spaced)

    sentences = [raw(index, words) for index, words in enumerate(data.words)]
    chunks = reader.tokenized_chunks(text for text, _ in sentences)
    tokenized = (tokens for _, chunk in chunks for tokens in chunk)
    for (text, spans), tags, tokens in zip(sentences, data.tags, tokenized, strict=True):
        positions, wanted = tokens.tagged_words(text)
        yield TaggedTokens(tokens.ids, positions, scheme.retag(tags, spans, wanted))
