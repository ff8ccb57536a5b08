"""Finds the words that would save a tokenizer the most tokens on a corpus."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence

import tokenizers
from tokenizers import models, trainers

from flax_embed.text.tokenizers.cleaning import count_characters
from flax_embed.text.tokenizers.extending import HAN, is_unspaced, spells_an_ending
from flax_embed.text.tokenizers.tokenizer import Tokenizer

_WORD = re.compile(rf" ?(?<!\w)[^\W\d_{HAN}]{{2,}}(?!\w)")
_HAN_RUN = re.compile(f"[{HAN}]{{2,}}")
_LONGEST_CHINESE_WORD = 8


def unknown_characters(
    tokenizer: Tokenizer, sample: Sequence[str], min_frequency: int
) -> list[str]:
    """Returns the characters that become the unknown token, commonest first."""
    counts = count_characters(sample).most_common()
    return unknown_among(tokenizer, [c for c, count in counts if count >= min_frequency])


def unknown_among(tokenizer: Tokenizer, texts: Sequence[str]) -> list[str]:
    """Returns the texts that give the unknown token."""
    encoded = zip(texts, tokenizer.encode(texts), strict=True)
    return [text for text, ids in encoded if tokenizer.unk_id in ids]


def best_words(
    tokenizer: Tokenizer, sample: Sequence[str], count: int, min_frequency: int
) -> list[str]:
    """Returns up to `count` words, by the tokens that each would save, and then alphabetically."""
    if count <= 0:
        return []
    savings = word_savings(tokenizer, sample, min_frequency)
    if tokenizer.kind != "unigram":  # There, the text after an added word costs a token more.
        savings |= _chinese_savings(tokenizer, sample, count, min_frequency)
    # The model has a subword for such a word already, which only a user's term is worth doubling.
    return [word for word in top_words(savings, count) if not spells_an_ending(tokenizer, word)]


def top_words(savings: dict[str, int], count: int) -> list[str]:
    """Returns up to `count` words that save tokens: the most first, then alphabetically."""
    return sorted((w for w in savings if savings[w] > 0), key=lambda w: (-savings[w], w))[:count]


def word_savings(tokenizer: Tokenizer, sample: Sequence[str], min_frequency: int) -> dict[str, int]:
    """Returns how many tokens each frequent spaced word would save, were it one token."""
    counts = Counter[str]()
    for word, count in Counter(itertools.chain.from_iterable(map(_WORD.findall, sample))).items():
        counts[tokenizer.normalize(word if tokenizer.byte_level else word.lstrip())] += count
    words = [w for w in counts if counts[w] >= min_frequency and not is_unspaced(w)]
    encoded = zip(words, tokenizer.encode(words), strict=True)
    return {word: counts[word] * (len(ids) - 1) for word, ids in encoded}


def _chinese_savings(
    tokenizer: Tokenizer, sample: Sequence[str], count: int, min_frequency: int
) -> dict[str, int]:
    """As `word_savings`, for the Chinese words that byte-pair merges propose.

    These compete for the same characters, so they are pruned in rounds, each judged by the tokens
    that would be needed without it.
    """
    runs = Counter(itertools.chain.from_iterable(map(_HAN_RUN.findall, sample)))
    if not runs:
        return {}
    characters = sorted(set("".join(runs)))
    learner = tokenizers.Tokenizer(models.BPE())
    trainer = trainers.BpeTrainer(
        vocab_size=len(characters) + 3 * count,
        min_frequency=min_frequency,
        max_token_length=_LONGEST_CHINESE_WORD + 1,
        show_progress=False,
    )
    learner.train_from_iterator(runs.elements(), trainer)
    words = sorted(word for word in learner.get_vocab() if len(word) > 1)
    savings: dict[str, int] = {}
    for kept in (2 * count, 3 * count // 2, 6 * count // 5, count):
        known = set(words)
        uses = Counter[str]()
        for run, times in runs.items():
            for word in _longest_first(run, known, _LONGEST_CHINESE_WORD):
                uses[word] += times
        used = [word for word in words if uses[word] >= min_frequency]
        savings = {
            word: uses[word] * (min(len(ids), len(_longest_first(word, known, len(word) - 1))) - 1)
            for word, ids in zip(used, tokenizer.encode(used), strict=True)
        }
        words = top_words(savings, kept)
    return savings


def _longest_first(text: str, words: set[str], longest: int) -> list[str]:
    """Divides text as added tokens do: from the left, taking the longest word each time."""
    parts = []
    start = 0
    while start < len(text):
        end = min(start + longest, len(text))
        while end > start + 1 and text[start:end] not in words:
            end -= 1
        parts.append(text[start:end])
        start = end
    return parts
