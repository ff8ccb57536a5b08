"""Checks of a corpus as one tokenizer and one model length see it."""

import array
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator

import numpy as np

from flax_embed._base.streams import chunked
from flax_embed.data.tokenized import TokenizedText
from flax_embed.diagnostics.findings import Finding, counted, some_of
from flax_embed.text.corpus import Corpus
from flax_embed.text.tokenizers.cleaning import count_characters
from flax_embed.text.tokenizers.discovery import word_savings
from flax_embed.text.tokenizers.extending import HAN
from flax_embed.text.tokenizers.tokenizer import Tokenizer
from flax_embed.text.tokenizers.wordpiece import sample_passages

_INVISIBLE = "\x00-\x08\x0e-\x1f\x7f\xad\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff"
_JOINERS = "\u200c\u200d"
_FULL_WIDTH = "０-９Ａ-Ｚａ-ｚ"
# Joiners carry meaning in Persian, Hindi and emoji, but none after a Latin or Chinese character.
_ODD = re.compile(f"[{_INVISIBLE}{_FULL_WIDTH}{_JOINERS}](?<![^ -~{HAN}][{_JOINERS}])")
_LEAST_REPEATED_LENGTH = 20  # Headings and "Yes." recur in any text.
_CLEAN = "`adapt` puts cleaning before the tokenizer's own rules."


class _Scan:
    """One pass over the lines, which keeps counts, first places and a hash of each long line."""

    def __init__(self, corpus: Corpus) -> None:
        self.characters, self.odd = Counter[str](), Counter[str]()
        self.places: dict[str, str] = {}
        self.hashes = array.array("q")
        for chunk in chunked(corpus.numbered_lines(), lambda line: len(line[2]) + 1, 1 << 20):
            self.characters += count_characters(text for _, _, text in chunk)
            for path, number, text in chunk:
                if len(text) >= _LEAST_REPEATED_LENGTH:
                    self.hashes.append(hash(text))
                if found := _ODD.findall(text):
                    self.odd.update(found)
                    for character in set(found).difference(self.places):
                        self.places[character] = f"{path}, line {number}"


def check_corpus(
    corpus: Corpus, text: TokenizedText, tokenizer: Tokenizer, max_length: int
) -> Iterator[Finding]:
    """Examines characters, words, lines and documents. `text` is `corpus.for_lengths()` as ids."""
    scan = _Scan(corpus)
    yield _check_unknown(scan, text, tokenizer)
    yield from _check_odd_characters(scan, tokenizer)
    yield from _check_words(corpus, text, tokenizer)
    yield from _check_repeats(scan, corpus)
    yield _check_lengths(corpus, text, max_length)


def _spelled(character: str) -> str:
    if character.isprintable():
        return character
    return f"U+{ord(character):04X} {unicodedata.name(character, '')}".strip()


def _check_unknown(scan: _Scan, text: TokenizedText, tokenizer: Tokenizer) -> Finding:
    unknown = 0 if tokenizer.unk_id is None else int(text.counts[tokenizer.unk_id])
    if not unknown:
        return Finding("unknown_tokens", "info", "The tokenizer knows every token of the corpus.")
    characters = [character for character, _ in scan.characters.most_common()]
    causes = [
        f"{_spelled(character)} × {scan.characters[character]:,}"
        for character, ids in zip(characters, tokenizer.encode(characters), strict=True)
        if tokenizer.unk_id in ids
    ]
    rate = unknown / text.num_tokens
    return Finding(
        "unknown_tokens",
        "warning" if rate > 0.001 else "info",
        f"{rate:.3%} of the tokens are unknown. Behind them: "
        f"{', '.join(causes[:12]) or 'words that are very long, or that no pieces spell'}.",
        "`adapt` cleans the text, and gives common unknown characters a token.",
    )


def _check_odd_characters(scan: _Scan, tokenizer: Tokenizer) -> Iterator[Finding]:
    """They are a fault only where the tokenizer reads the text differently for them."""
    for check, kind, visible in (
        ("invisible_characters", "invisible character", False),
        ("full_width_characters", "full-width character", True),
    ):
        found = [c for c, _ in scan.odd.most_common() if c.isprintable() == visible]
        plain = {c: unicodedata.normalize("NFKC", c) * visible for c in found}
        harmful = [
            c for c in found if tokenizer.encode([f"a{c}n"]) != tokenizer.encode([f"a{plain[c]}n"])
        ]
        if shown := harmful or found:
            firsts = {scan.places[c]: c for c in reversed(shown)}  # One character for each line.
            examples = [c for c in shown if c in firsts.values()][:3]
            places = "; ".join(f"{_spelled(c)} first in {scan.places[c]}" for c in examples)
            yield Finding(
                check,
                "warning" if harmful else "info",
                f"The corpus has {counted(sum(scan.odd[c] for c in shown), kind)}: {places}.",
                _CLEAN if harmful else "Nothing to do: the tokenizer cleans them.",
            )


def _check_words(corpus: Corpus, text: TokenizedText, tokenizer: Tokenizer) -> Iterator[Finding]:
    sample, length = sample_passages(passage for passage, _ in corpus.passages())
    savings = word_savings(tokenizer, sample, min_frequency=5)
    words = sorted((w for w in savings if savings[w] > 0), key=lambda w: (-savings[w], w))[:1000]
    if not words:
        return
    share = sum(savings[w] for w in words) * length / sum(map(len, sample)) / text.num_tokens
    splits = [
        f"{word.strip()} ({'·'.join(tokenizer.decode([i]).strip() for i in ids)})"
        for word, ids in zip(words, tokenizer.encode(words[:8]), strict=False)
    ]
    yield Finding(
        "shredded_words",
        "warning" if share > 0.05 else "info",
        f"Frequent words that fall into pieces: {', '.join(splits)}. Tokens for the top "
        f"{len(words):,} would shorten the text by {share:.1%}.",
        "`adapt` learns such words.",
    )


def _check_repeats(scan: _Scan, corpus: Corpus) -> Iterator[Finding]:
    hashes, counts = np.unique(np.asarray(scan.hashes), return_counts=True)
    if not (repeats := int((counts - 1).sum())):
        return
    worst, share = set(hashes[counts == counts.max()].tolist()), repeats / counts.sum()
    path, number, text = next(line for line in corpus.numbered_lines() if hash(line[2]) in worst)
    yield Finding(
        "repeated_lines",
        "warning" if share > 0.05 else "info",
        f"Of the lines of {_LEAST_REPEATED_LENGTH} characters or more, {repeats:,} ({share:.1%}) "
        f"repeat an earlier one. The commonest, {counts.max():,} times and first in {path}, "
        f"line {number}: {text[:80]}",
        "Remove the repeats: a model memorises them, and they leak into the held-out text.",
    )


def recommended_length(text: TokenizedText) -> int:
    """Returns the documents' 99th percentile, special tokens included, rounded up to 16."""
    return 16 * math.ceil(text.length_percentiles()["p99"] / 16)


def _check_lengths(corpus: Corpus, text: TokenizedText, max_length: int) -> Finding:
    lengths = text.ends - text.starts + 2
    cut, lost = (
        np.mean(lengths > max_length),
        (lengths - max_length).clip(0).sum() / text.num_tokens,
    )
    percentiles = [f"{name} {length:,}" for name, length in text.length_percentiles().items()]
    advice = [f"The recommended length is {recommended_length(text):,}."]
    if cut:
        advice.append("Until then, commands read long documents in windows.")
    if corpus.units != corpus.for_lengths().units:
        advice.append("If blank lines divide the documents, pass `--documents block`.")
    return Finding(
        "lengths",
        "warning" if cut > 0.05 else "info",
        f"Tokens in a document ({' or '.join(text.units)}): {some_of(percentiles)}. The model's "
        f"length, {max_length:,}, would cut {cut:.1%} of them and {lost:.1%} of the tokens.",
        " ".join(advice),
    )
