"""From a file's words to a sentence as people write it, and from any text to its tagged words.

Training, scoring and predicting all divide raw text with `tagged_words`, so the words of a
training file matter only as spans of characters.
"""

import collections
import functools
import itertools
import re
import unicodedata
from collections.abc import Container, Iterable, Sequence

from flax_embed.text.entities import Span, trimmed
from flax_embed.text.tokenizers.extending import is_unspaced

_WIDE = re.compile("[\u3000-\u303f\uff01-\uff65]")  # Punctuation, digits and letters.
_CLOSES, _OPENS = re.compile(r"[.,;:!?%)\]}]+|['’]s"), re.compile(r"[(\[{]")


@functools.cache
def _takes_no_space(character: str) -> bool:
    return is_unspaced(character) or bool(_WIDE.match(character))


@functools.cache
def _stands_alone(character: str) -> bool:
    return _takes_no_space(character) or unicodedata.category(character).startswith("P")


def by_character(sentences: Iterable[Sequence[str]]) -> bool:
    """Whether these are sentences without spaces, of which each character is tagged."""
    counts = collections.Counter(itertools.chain.from_iterable(sentences))
    single = sum(count for word, count in counts.items() if len(word) == 1)
    return single > 0.9 * counts.total() and any(map(is_unspaced, counts))


def join_words(
    words: Sequence[str], *, characters: bool = False, tight: bool = False, spaced: bool = False
) -> tuple[str, list[Span]]:
    """Returns a sentence and its words' spans. Chinese, Japanese and Thai take no spaces.

    Args:
      words: Its words, none of which is empty.
      characters: The file is tagged `by_character`, so "N", "B", "A" make one word.
      tight: Punctuation touches its word, as in print.
      spaced: All words have a space between them, whatever else is asked.

    >>> join_words(["在", "New", "York", "工作"])[0], join_words(["Hi", ",", "Al"], tight=True)[0]
    ('在New York工作', 'Hi, Al')
    """
    unspaced = characters or 2 * sum(_takes_no_space(word[0]) for word in words) >= len(words)
    parts = []
    spans = []
    end = 0
    for before, word in zip([None, *words], words, strict=False):
        if before is not None:
            sides = _takes_no_space(before[-1]), _takes_no_space(word[0])
            touching = any(sides) if unspaced else all(sides)
            touching |= characters and len(before) == len(word) == 1
            touching |= tight and bool(_CLOSES.fullmatch(word) or _OPENS.fullmatch(before))
            if spaced or not touching:
                parts.append(" ")
                end += 1
        parts.append(word)
        spans.append((end, end + len(word)))
        end += len(word)
    return "".join(parts), spans


def tagged_words(
    text: str, offsets: Iterable[Sequence[int]], word_starts: Container[int]
) -> tuple[list[int], list[Span]]:
    """Returns the first token and the span of each part of a text that gets a tag.

    Those are the tokenizer's words, divided further at punctuation and, in scripts without spaces,
    at every token: to some tokenizers "Paris." or a whole Chinese clause is one word. Tokens that
    share a character stay together.
    """
    spans: list[Span] = []
    firsts: list[int] = []
    for token, span in enumerate(offsets):
        start, end = trimmed(text, *span)  # Some tokens take in the spaces round them.
        first, last = spans[-1] if spans else (0, 0)
        both_visible = first < last and start < end
        divides = both_visible and any(map(_stands_alone, text[start - 1 : start + 1]))
        if not spans or (start >= last and (token in word_starts or divides)):
            firsts.append(token)
            spans.append((start, end))
        elif start < end:
            spans[-1] = (first if first < last else start, max(last, end))
    kept = [index for index, (start, end) in enumerate(spans) if start < end]
    return [firsts[index] for index in kept], [spans[index] for index in kept]
