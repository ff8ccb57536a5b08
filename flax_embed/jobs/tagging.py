"""Tagged sentences as a model trains on them."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from flax_embed.data.examples import Example, token_examples
from flax_embed.inference.texts import Reader
from flax_embed.text.entities import Scheme, Span, trimmed
from flax_embed.text.labelled import TaggedSentences
from flax_embed.text.tokenizers.extending import is_unspaced
from flax_embed.text.tokenizers.retiring import without_tokens
from flax_embed.text.words import join_words

_CROSSING_SHARE = 0.1  # Of a token's uses. Rarer crossings may be slips in the tags.
_ROUNDS = 5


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


class TaggedTokens(NamedTuple):
    """A sentence's ids, the places at which `predict` will read a tag, and the right tags there."""

    ids: np.ndarray
    places: np.ndarray
    tags: list[str]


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
        places, wanted = tokens.tagged_words(text)
        yield TaggedTokens(tokens.ids, places, scheme.retag(tags, spans, wanted))


def tagging_examples(
    sentences: Iterable[TaggedTokens], labels: Sequence[str], reader: Reader
) -> list[Example]:
    """Returns every window of every sentence, with a target for each word."""
    indices = {name: index for index, name in enumerate(labels)}
    examples = []
    for ids, places, tags in sentences:
        # Only a run of format 2 can lack a label for a word's later parts.
        known = [tag in indices for tag in tags]
        wanted = [indices[tag] for tag in tags if tag in indices]
        covering = reader.cover(len(ids))
        examples += token_examples(reader.tokenizer, ids, covering, places[known], wanted)
    return examples
