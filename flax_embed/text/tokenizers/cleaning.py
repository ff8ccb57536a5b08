"""Cleaning, as normalisers inside tokenizer.json, so that every reader of it sees the same ids."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import tokenizers
from tokenizers import normalizers

from flax_embed.text.tokenizers.editing import normalize_first
from flax_embed.text.tokenizers.tokenizer import Tokenizer

# U+200C and U+200D are not here: they carry meaning in Persian, Hindi and emoji. Stored
# tokenizers hold this very string, and a resumed run must clean its text as it began.
_INVISIBLE = r"[\x00-\x08\x0e-\x1f\x7f\x{ad}\x{200b}\x{200e}\x{200f}\x{2060}\x{feff}]"
INVISIBLE = re.sub(r"\\x\{(\w+)\}", lambda code: chr(int(code[1], 16)), _INVISIBLE[1:-1])
"""The characters that cleaning drops, as the inside of a character class for Python's `re`."""
_NONCHARACTERS = [chr(point) for point in range(0xFDD0, 0xFDF0)]
_COMMON_SHARE = 1e-4


def cleaning(
    *, keep: Sequence[str] = (), spaces: bool = False, lowercase: bool = False
) -> list[normalizers.Normalizer]:
    """Drops invisible characters, and unifies widths and Unicode forms (NFKC).

    Characters in `keep` stay as they are. `spaces` collapses runs of spaces and tabs, for
    tokenizers that would otherwise see them.
    """
    # NFKC has no exceptions, so those to keep pass through it as code points that no text uses.
    hidden = list(zip(keep, _NONCHARACTERS, strict=False))
    steps = [
        normalizers.Replace(tokenizers.Regex(_INVISIBLE), ""),
        *(normalizers.Replace(character, stand_in) for character, stand_in in hidden),
        normalizers.NFKC(),
        *(normalizers.Replace(stand_in, character) for character, stand_in in hidden),
    ]
    if spaces:
        steps.append(normalizers.Replace(tokenizers.Regex(r"[ \t]{2,}|\t"), " "))
    if lowercase:
        steps.append(normalizers.Lowercase())
    return steps


def count_characters(texts: Iterable[str]) -> Counter[str]:
    """Counts each character, in order of code point."""
    counts = np.bincount(np.frombuffer("".join(texts).encode("utf-32-le"), np.uint32))
    return Counter({chr(point): int(counts[point]) for point in np.flatnonzero(counts)})


def with_cleaning(tokenizer: Tokenizer, sample: Sequence[str]) -> Tokenizer:
    """Puts cleaning before a pretrained tokenizer's own rules, sparing what its model relies on.

    Punctuation that is common in `sample` and has a token of its own, such as "，", keeps its
    width. A vocabulary with no capitals that does not lower its text is made to.
    """
    description = tokenizer.backend.to_str()
    if _INVISIBLE.replace("\\", "\\\\") in description:  # It has been cleaned before.
        return tokenizer
    backend = tokenizer.backend.from_str(description)
    counts = count_characters(sample)
    keep = [
        character
        for character, count in counts.most_common()
        if count > _COMMON_SHARE * counts.total()
        and unicodedata.category(character).startswith("P")
        and (folded := unicodedata.normalize("NFKC", character)) != character
        and tokenizer.encode([character]) not in (tokenizer.encode([folded]), [[tokenizer.unk_id]])
    ]
    capital, small = tokenizer.encode(["Q", "q"])
    lacks_capitals = capital == [tokenizer.unk_id] != small
    # ModernBERT has tokens for runs of spaces, which collapsing would turn into any one space.
    runs = any(token.content.isspace() for token in backend.get_added_tokens_decoder().values())
    spaces = tokenizer.kind == "bpe" and not runs
    normalize_first(backend, *cleaning(keep=keep, spaces=spaces, lowercase=lacks_capitals))
    return tokenizer.with_backend(backend)
