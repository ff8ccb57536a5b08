"""From a user's texts to examples, and from the examples' outputs back to one result a text."""

import dataclasses
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from flax_embed._base.errors import InputError, check_choice
from flax_embed._base.files import well_formed
from flax_embed._base.options import LongText
from flax_embed._base.streams import chunked, prefetched
from flax_embed.data import examples
from flax_embed.encoder.encoder import Encoder
from flax_embed.inference import engine
from flax_embed.text.columns import Columns
from flax_embed.text.corpus import split_passages
from flax_embed.text.entities import Span
from flax_embed.text.in_memory import is_frame
from flax_embed.text.labelled import Text
from flax_embed.text.tokenizers.tokenizer import Tokenizer
from flax_embed.text.unlabelled import Texts
from flax_embed.text.words import tagged_words

logger = logging.getLogger(__name__)

_CHARACTERS_A_TOKEN = 4
# A tokenizer needs over 100 bytes for each character, so longer texts reach it in passages.
_WHOLE_CHARACTERS = 1 << 17


class Tokens(NamedTuple):
    """A text's ids, their character spans, and the index of the first subword of each word."""

    ids: np.ndarray
    offsets: np.ndarray
    word_starts: np.ndarray

    @classmethod
    def of(cls, encoding: Any) -> "Tokens":
        """Takes a result of `Tokenizer.encode_with_offsets`."""
        return cls(
            np.array(encoding.ids, np.int32),
            np.array(encoding.offsets, int).reshape(-1, 2),
            np.flatnonzero(np.diff(np.array(encoding.word_ids, int), prepend=-1)),
        )

    def tagged_words(self, text: str) -> tuple[np.ndarray, list[Span]]:
        """Returns the first token and the span of each part of the text that gets a tag."""
        indices, spans = tagged_words(text, self.offsets.tolist(), set(self.word_starts.tolist()))
        return np.array(indices, int), spans


def _size(text: Text) -> int:
    return 64 + (len(text) if isinstance(text, str) else len(text[0]) + len(text[1]))


@dataclasses.dataclass
class Reader:
    """Fits texts to a model's length, and counts those that it had to cut.

    Attributes:
      columns: Those to take of a data frame. If the model was trained on a pair, it needs one.
    """

    tokenizer: Tokenizer
    max_length: int
    long: LongText = "windows"
    columns: Columns = dataclasses.field(default_factory=lambda: Columns({"text": None}))
    texts_cut: int = 0
    tokens: int = 0

    def __post_init__(self) -> None:
        check_choice("long", self.long, LongText)

    def cover(self, tokens: int) -> list[examples.Window]:
        """Returns the windows over a text of so many tokens."""
        covering = examples.windows(tokens, self.max_length, truncate=self.long == "truncate")
        self.texts_cut += covering[-1].end < tokens
        self.tokens += covering[-1].end + 2
        return covering

    def report(self) -> None:
        """Says how many texts were cut, if any."""
        if self.texts_cut:
            logger.warning("Cut %d texts to %d tokens", self.texts_cut, self.max_length)

    def in_chunks(self, texts: Iterable[Text]) -> Iterator[list[Text]]:
        """Groups texts into lists that are long enough to pack well and short enough to hold."""
        if isinstance(texts, str):
            raise InputError("`texts` is one string. Pass a list of texts.")
        each = map(self._checked, Texts(texts, self.columns) if is_frame(texts) else texts)
        return chunked(each, _size, _CHARACTERS_A_TOKEN * engine.chunk_tokens())

    def _checked(self, text: Text) -> Text:
        if isinstance(text, str):
            if "pair" in self.columns.trained:
                raise InputError(f"The model was trained on pairs of texts, got {text[:60]!r}.")
            return well_formed(text)
        parts = list(text) if isinstance(text, tuple | list | np.ndarray) else []
        if len(parts) == 2 and all(isinstance(part, str) for part in parts):
            return well_formed(parts[0]), well_formed(parts[1])
        raise InputError(f"A text must be a string or a pair of strings, got {text!r:.60}.")

    def _in_passages(self, text: str, *, cut: bool) -> Iterator[tuple[int, int, Tokens]]:
        """Yields a long text's tokens in parts, each with the characters and tokens before it."""
        characters = tokens = 0
        for passages in chunked(split_passages(text), len, _WHOLE_CHARACTERS):
            encodings = self.tokenizer.encode_with_offsets(passages)
            for passage, part in zip(passages, map(Tokens.of, encodings), strict=True):
                yield characters, tokens, part
                characters += len(passage)
                tokens += len(part.ids)
                if cut and tokens > self.max_length:
                    return

    def _ids(self, texts: Sequence[Text]) -> Iterator[Any]:
        """Yields the ids of each text, and of both texts of a pair."""
        parts: list[tuple[str, bool]] = []  # Each with whether it will be cut.
        for text in texts:
            if isinstance(text, str):
                parts.append((text, self.long == "truncate"))
            else:
                parts += [(text[0], True), (text[1], True)]
        whole = iter(self.tokenizer.encode([t for t, _ in parts if len(t) <= _WHOLE_CHARACTERS]))
        for text, cut in parts:
            if len(text) <= _WHOLE_CHARACTERS:
                yield next(whole)
            else:
                yield np.concatenate([part.ids for _, _, part in self._in_passages(text, cut=cut)])

    def whole_texts(self, texts: Sequence[Text]) -> list[list[tuple[examples.Example, int]]]:
        """Returns each text's windows with their weights. A pair is cut, longest first."""
        encoded = self._ids(texts)
        room = self.max_length - len(self.tokenizer.wrap([], [])[0])
        results = []
        for text in texts:
            ids = next(encoded)
            if isinstance(text, str):
                results.append([self._window(ids, window) for window in self.cover(len(ids))])
                continue
            if room < 2:
                raise InputError(f"`max_length={self.max_length}` leaves no room for a pair.")
            pair = next(encoded)
            first, second = examples.cut_pair(len(ids), len(pair), room)
            self.texts_cut += first + second < len(ids) + len(pair)
            results.append([(examples.text_example(self.tokenizer, ids[:first], pair[:second]), 1)])
            self.tokens += len(results[-1][0][0].ids)
        return results

    def _window(self, ids: Any, window: examples.Window) -> tuple[examples.Example, int]:
        example = examples.text_example(self.tokenizer, ids[window.start : window.end])
        return example, max(window.last - window.first, 1)

    def tokenize(self, texts: Sequence[Text]) -> list[Tokens]:
        """Returns each text's tokens with their spans."""
        singles = [text for text in texts if isinstance(text, str)]
        if len(singles) < len(texts):
            raise InputError("Results for each token need single texts, not pairs.")
        short = [text for text in singles if len(text) <= _WHOLE_CHARACTERS]
        whole = map(Tokens.of, self.tokenizer.encode_with_offsets(short))
        return [
            next(whole) if len(text) <= _WHOLE_CHARACTERS else self._long_tokens(text)
            for text in singles
        ]

    def _long_tokens(self, text: str) -> Tokens:
        parts = [
            (part.ids, part.offsets + characters, part.word_starts + tokens)
            for characters, tokens, part in self._in_passages(text, cut=self.long == "truncate")
        ]
        return Tokens(*map(np.concatenate, zip(*parts, strict=True)))

    def tokenized_chunks(self, texts: Iterable[Text]) -> Iterator[tuple[list[Text], list[Tokens]]]:
        """Yields chunks of texts with their tokens. A thread tokenizes the next one meanwhile."""
        chunks = self.in_chunks(texts)
        return prefetched(lambda chunk: (chunk, self.tokenize(chunk)), chunks, ahead=1)

    def per_text(
        self, encoder: Encoder, apply_fn: engine.ApplyFn, texts: Iterable[Text], prompt: str = ""
    ) -> Iterator[np.ndarray]:
        """Yields, a chunk at a time, one output for each text: the weighted mean over its windows.

        A thread tokenizes the next chunk while the devices work. The `prompt` goes before each
        text, or before a pair's first.
        """

        def split(chunk: list[Text]) -> list[list[tuple[examples.Example, int]]]:
            prompted = [prompt + t if isinstance(t, str) else (prompt + t[0], t[1]) for t in chunk]
            return self.whole_texts(prompted)

        for groups in prefetched(split, self.in_chunks(texts), ahead=1):
            flat, sizes = zip(*itertools.chain.from_iterable(groups), strict=True)
            outputs = np.concatenate(engine.run(encoder, apply_fn, flat))
            starts = np.cumsum([0, *map(len, groups[:-1])])
            weights = np.array(sizes, np.float32)[:, None]
            yield np.add.reduceat(outputs * weights, starts) / np.add.reduceat(weights, starts)

    def per_token(
        self,
        encoder: Encoder,
        apply_fn: engine.ApplyFn,
        texts: Sequence[tuple[Sequence[int] | np.ndarray, np.ndarray]],
        *,
        share: float = 1.0,
    ) -> list[list[np.ndarray]]:
        """Takes each text's ids and indices, and returns an output for each uncut index."""
        groups = [
            examples.token_examples(self.tokenizer, ids, self.cover(len(ids)), at)
            for ids, at in texts
        ]
        flat = list(itertools.chain.from_iterable(groups))
        outputs = iter(engine.run(encoder, apply_fn, flat, share=share))
        return [[output for _ in group for output in next(outputs)] for group in groups]
