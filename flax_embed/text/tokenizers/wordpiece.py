"""Learns a WordPiece vocabulary from a corpus, with the same result every time."""

import math
import unicodedata
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from tokenizers import normalizers, pre_tokenizers, trainers

from flax_embed._base.caches import cache_entry
from flax_embed._base.errors import InputError
from flax_embed.text.corpus import Corpus
from flax_embed.text.tokenizers.cleaning import cleaning, count_characters
from flax_embed.text.tokenizers.tokenizer import BERT_SPECIAL_TOKENS, Tokenizer, wordpiece_backend
from flax_embed.text.tokenizers.tokenizer_files import bert_backend

_METHOD = 2  # Part of the cache key: raise it when the same corpus would give another result.
_SAMPLE_CHARACTERS = 16_000_000
_LARGEST_DEFAULT = 32_768
_COVERAGES = (0.99, 0.9999)  # Of the text, by the alphabet: the least, and what is wanted.


def _normalizer(lowercase: bool) -> normalizers.Normalizer:
    # `clean_text` would delete the joiners, and `strip_accents` the marks of Hindi or Thai.
    bert = normalizers.BertNormalizer(clean_text=False, strip_accents=False, lowercase=lowercase)
    return normalizers.Sequence([*cleaning(), bert])


def default_size(alphabet: int, characters: int) -> int:
    """The alphabet plus twice the square root of the text's length, up to 32,768."""
    return min(64 * math.ceil((alphabet + 2 * characters**0.5) / 64), _LARGEST_DEFAULT)


def sample_passages(passages: Iterable[str]) -> tuple[list[str], int]:
    """Returns passages spread evenly over the text, of bounded size, and the text's length."""
    kept: list[str] = []
    stride = 1
    held = total = 0
    for index, passage in enumerate(passages):
        total += len(passage)
        if index % stride == 0:
            kept.append(passage)
            held += len(passage)
            if held > _SAMPLE_CHARACTERS:
                kept = kept[::2]
                stride *= 2
                held = sum(map(len, kept))
    return kept, total


def _alphabet(sample: list[str], normalizer: normalizers.Normalizer) -> list[tuple[list[str], int]]:
    """Returns each character's tokens and count: commonest first, then by code point."""
    counts: Counter[str] = Counter()
    for raw, count in count_characters(unicodedata.normalize("NFKC", t) for t in sample).items():
        for character in "".join(normalizer.normalize_str(raw).split()):
            counts[character] += count
    split = pre_tokenizers.BertPreTokenizer().pre_tokenize_str

    def tokens(character: str) -> list[str]:
        continues_words = len(split(normalizer.normalize_str("a" + character))) == 1
        return [character, "##" + character] if continues_words else [character]

    return [(tokens(c), counts[c]) for c in sorted(counts, key=lambda c: (-counts[c], c))]


def train_wordpiece(
    passages: Iterable[str],
    vocab_size: int | None = None,
    *,
    lowercase: bool = True,
    min_frequency: int = 2,
) -> Tokenizer:
    """Learns a tokenizer of at most `vocab_size` tokens. Chinese characters are a token each.

    The rarest characters, 0.01% of the text, get a token only if there is room to spare.
    """
    normalizer = _normalizer(lowercase)
    sample, length = sample_passages(passages)
    alphabet = _alphabet(sample, normalizer)
    if not alphabet:
        raise InputError("The corpus holds no visible text.")
    sizes = len(BERT_SPECIAL_TOKENS) + np.cumsum([len(tokens) for tokens, _ in alphabet])
    covered = np.cumsum([count for _, count in alphabet])
    least, wanted = np.searchsorted(covered / covered[-1], _COVERAGES)
    if vocab_size is None:
        vocab_size = default_size(sizes[wanted], length)
    if vocab_size < sizes[least]:
        raise InputError(
            f"`vocab_size={vocab_size}` cannot hold the characters of this corpus. "
            f"Use at least {sizes[wanted]}, or leave it unset."
        )
    count = min(wanted + 1, np.searchsorted(sizes, vocab_size, side="right"))
    common = [tokens for tokens, _ in alphabet[:count]]

    # The trainer numbers `##` subwords, and cuts the alphabet, in hash order, which then breaks
    # ties between merges. Given both, the subwords as special tokens, it is deterministic.
    trainer = trainers.WordPieceTrainer(
        vocab_size=vocab_size,
        min_frequency=min_frequency,
        special_tokens=BERT_SPECIAL_TOKENS + [token for tokens in common for token in tokens[1:]],
        initial_alphabet=[tokens[0] for tokens in common],
        limit_alphabet=len(common),
        show_progress=False,
    )
    learner = bert_backend({}, normalizer)
    learner.train_from_iterator(sample, trainer)
    ids = learner.get_vocab()
    rare = [token for tokens, _ in alphabet[count:] for token in tokens]
    vocabulary = [*sorted(ids, key=ids.__getitem__), *rare][:vocab_size]
    return Tokenizer(wordpiece_backend(vocabulary, normalizer))


def corpus_tokenizer(
    corpus: Corpus, vocab_size: int | None = None, *, lowercase: bool = True
) -> Tokenizer:
    """Learns the WordPiece tokenizer that `train` would, or finds it in the cache.

    The result is the same every time. It cleans its text, and each Chinese character is a token.

    Args:
      corpus: The text, of which an even sample of up to 16 million characters is used.
      vocab_size: The most tokens. Default: the alphabet plus twice the square root of the number
        of characters, up to 32,768.
      lowercase: Whether the tokenizer lower-cases its text.

    Returns:
      A tokenizer with BERT's special tokens at ids 0 to 4.

    Raises:
      InputError: If the corpus has no visible text, or `vocab_size` cannot hold its alphabet.

    Example::

      tokenizer = fe.corpus_tokenizer(fe.Corpus("books/"), vocab_size=8000)
    """
    key = f"{_METHOD} {corpus.cache_key} {vocab_size} {lowercase}"

    def learn(_: Path) -> str:
        passages = (text for text, _ in corpus.passages())
        tokenizer = train_wordpiece(passages, vocab_size, lowercase=lowercase)
        corpus.check_unchanged()
        return tokenizer.backend.to_str()

    return Tokenizer.load(cache_entry("tokenizers", key, "tokenizer.json", learn))
