"""Domain tokenizers: WordPiece with Chinese words, or byte-level BPE, with protected terms."""

import math
import re
from collections.abc import Iterable, Sequence

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from flax_embed._base.errors import InputError, check_choice, check_positive
from flax_embed._base.options import TokenizerKind
from flax_embed.text.tokenizers.cleaning import cleaning
from flax_embed.text.tokenizers.discovery import best_words
from flax_embed.text.tokenizers.extending import HAN, add_words, with_terms
from flax_embed.text.tokenizers.tokenizer import BERT_SPECIAL_TOKENS, Tokenizer, with_bert_template
from flax_embed.text.tokenizers.wordpiece import default_size, sample_passages, train_wordpiece


def train_bpe(
    sample: Sequence[str], vocab_size: int, *, lowercase: bool, min_frequency: int
) -> Tokenizer:
    """Learns byte-level BPE. Every byte has a token, so no text is unknown."""
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    if vocab_size < (least := len(alphabet) + len(BERT_SPECIAL_TOKENS)):
        raise InputError(f"`vocab_size` leaves {vocab_size} tokens; byte-level BPE needs {least}.")
    backend = tokenizers.Tokenizer(models.BPE())
    backend.normalizer = normalizers.Sequence(cleaning(spaces=True, lowercase=lowercase))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=min_frequency,
        special_tokens=BERT_SPECIAL_TOKENS,
        initial_alphabet=alphabet,
        show_progress=False,
    )
    backend.train_from_iterator(sample, trainer)
    return Tokenizer(with_bert_template(backend))


def train_tokenizer(
    passages: Iterable[str],
    *,
    kind: TokenizerKind = "wordpiece",
    vocab_size: int | None = None,
    min_frequency: int = 5,
    terms: Sequence[str] = (),
    lowercase: bool = True,
) -> Tokenizer:
    """Learns a tokenizer of at most `vocab_size` tokens, with the same result every time.

    Each of `terms` is one token. WordPiece gives Chinese words the share of its room that Chinese
    has of the text.
    """
    check_choice("kind", kind, TokenizerKind)
    check_positive(min_frequency=min_frequency)
    sample, length = sample_passages(passages)
    chinese = re.findall(f"[{HAN}]", "".join(sample))
    alphabet = 256 + len(set(chinese))
    vocab_size = vocab_size or default_size(alphabet, length)
    if kind == "bpe":
        room = vocab_size - 2 * len(terms)  # A term takes a token with its space, and one without.
        tokenizer = train_bpe(sample, room, lowercase=lowercase, min_frequency=min_frequency)
        return with_terms(tokenizer, terms)
    room = vocab_size - len(terms)
    room -= math.floor(len(chinese) / sum(map(len, sample)) * max(room - alphabet, 0))
    tokenizer = train_wordpiece(sample, room, lowercase=lowercase, min_frequency=min_frequency)
    tokenizer = with_terms(tokenizer, terms)
    if not chinese:
        return tokenizer
    words = best_words(tokenizer, sample, vocab_size - tokenizer.size, min_frequency)
    return add_words(tokenizer, words)[0]
