"""From a user's texts to examples, and from the examples' outputs back to one result a text."""

import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from flax_embed.data.examples import (
    Example,
    Window,
    cut_pair,
    text_example,
    token_examples,
    windows,
)
from flax_embed.errors import InputError, check_choice
from flax_embed.inference import engine
from flax_embed.model.encoder import Encoder
from flax_embed.options import LongText
from flax_embed.streams import chunked, prefetched
from flax_embed.text.files import well_formed
from flax_embed.text.labelled import Text
from flax_embed.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_CHARACTERS_A_TOKEN = 4


class Tokens(NamedTuple):
    """A text's ids, their character spans, and the places of the first piece of each word."""

    ids: list[int]
    offsets: np.ndarray
    word_starts: np.ndarray


def in_chunks(texts: Iterable[Text]) -> Iterator[list[Text]]:
    """Groups texts into lists that are long enough to pack well and short enough to hold."""
    if isinstance(texts, str):
        raise InputError("`texts` is one string. Pass a list of texts.")

    def checked(text: Text) -> Text:
        if isinstance(text, str):
            return well_formed(text)
        if isinstance(text, tuple | list) and [isinstance(part, str) for part in text] == [
            True,
            True,
        ]:
            return well_formed(text[0]), well_formed(text[1])
        raise InputError(f"A text must be a string or a pair of strings, got {text!r:.60}.")

    def size(text: Text) -> int:
        return 64 + (len(text) if isinstance(text, str) else len(text[0]) + len(text[1]))

    return chunked(map(checked, texts), size, _CHARACTERS_A_TOKEN * engine.chunk_tokens())


@dataclasses.dataclass
class Reader:
    """Fits texts to a model's length, and counts those that it had to cut."""

    tokenizer: Tokenizer
    max_length: int
    long: LongText = "windows"
    texts_cut: int = 0
    tokens: int = 0

    def __post_init__(self) -> None:
        check_choice("long", self.long, LongText)

    def cover(self, tokens: int) -> list[Window]:
        """Returns the windows over a text of so many tokens."""
        covering = windows(tokens, self.max_length, truncate=self.long == "truncate")
        self.texts_cut += covering[-1].end < tokens
        self.tokens += covering[-1].end + 2
        return covering

    def report(self) -> None:
        """Says how many texts were cut, if any."""
        if self.texts_cut:
            logger.warning("Cut %d texts to %d tokens", self.texts_cut, self.max_length)

    def whole_texts(self, texts: Sequence[Text]) -> list[list[tuple[Example, int]]]:
        """Returns each text's windows with their weights. A pair is cut, longest first."""
        parts = [(text,) if isinstance(text, str) else text for text in texts]
        encoded = iter(self.tokenizer.encode(list(itertools.chain.from_iterable(parts))))
        room = self.max_length - len(self.tokenizer.wrap([], [])[0])
        results = []
        for text in texts:
            ids = next(encoded)
            if isinstance(text, str):
                pieces = [(ids[w.start : w.end], w.last - w.first) for w in self.cover(len(ids))]
                results.append([(text_example(self.tokenizer, p), max(n, 1)) for p, n in pieces])
                continue
            if room < 2:
                raise InputError(f"`max_length={self.max_length}` leaves no room for a pair.")
            pair = next(encoded)
            first, second = cut_pair(len(ids), len(pair), room)
            self.texts_cut += first + second < len(ids) + len(pair)
            results.append([(text_example(self.tokenizer, ids[:first], pair[:second]), 1)])
            self.tokens += len(results[-1][0][0].ids)
        return results

    def tokenize(self, texts: Sequence[Text]) -> list[Tokens]:
        """Returns each text's tokens with their places."""
        singles = [text for text in texts if isinstance(text, str)]
        if len(singles) < len(texts):
            raise InputError("Results for each token need single texts, not pairs.")
        return [
            Tokens(
                encoding.ids,
                np.array(encoding.offsets, int).reshape(-1, 2),
                np.flatnonzero(np.diff(np.array(encoding.word_ids, int), prepend=-1)),
            )
            for encoding in self.tokenizer.encode_with_offsets(singles)
        ]

    def tokenized_chunks(self, texts: Iterable[Text]) -> Iterator[tuple[list[Text], list[Tokens]]]:
        """Yields chunks of texts with their tokens. A thread tokenizes the next one meanwhile."""
        return prefetched(lambda chunk: (chunk, self.tokenize(chunk)), in_chunks(texts), ahead=1)

    def per_text(
        self,
        encoder: Encoder,
        reading: engine.Reading,
        texts: Iterable[Text],
        prepare: Callable[[str], str] = str,
    ) -> Iterator[np.ndarray]:
        """Yields, a chunk at a time, one output for each text: the weighted mean over its windows.

        A thread tokenizes the next chunk while the devices work. Single texts pass through
        `prepare` first.
        """

        def split(chunk: list[Text]) -> list[list[tuple[Example, int]]]:
            return self.whole_texts([prepare(t) if isinstance(t, str) else t for t in chunk])

        for groups in prefetched(split, in_chunks(texts), ahead=1):
            examples, sizes = zip(*itertools.chain.from_iterable(groups), strict=True)
            outputs = np.concatenate(engine.run(encoder, reading, examples))
            starts = np.cumsum([0, *map(len, groups[:-1])])
            weights = np.array(sizes, np.float32)[:, None]
            yield np.add.reduceat(outputs * weights, starts) / np.add.reduceat(weights, starts)

    def per_token(
        self,
        encoder: Encoder,
        reading: engine.Reading,
        texts: Sequence[tuple[Sequence[int], np.ndarray]],
        *,
        share: float = 1.0,
    ) -> list[list[np.ndarray]]:
        """Takes each text's ids and places, and returns an output for each uncut place."""
        groups = [
            token_examples(self.tokenizer, ids, self.cover(len(ids)), at) for ids, at in texts
        ]
        examples = list(itertools.chain.from_iterable(groups))
        outputs = iter(engine.run(encoder, reading, examples, share=share))
        return [[row for _ in group for row in next(outputs)] for group in groups]
