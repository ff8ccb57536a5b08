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
from flax_embed.diagnostics.findings import Finding, Severity, counted
from flax_embed.text.corpus import Corpus
from flax_embed.text.tokenizers.cleaning import INVISIBLE, count_characters
from flax_embed.text.tokenizers.discovery import top_words, unknown_among, word_savings
from flax_embed.text.tokenizers.extending import HAN
from flax_embed.text.tokenizers.tokenizer import Tokenizer
from flax_embed.text.tokenizers.wordpiece import sample_passages

# Joiners and controls of text direction are invisible too, but cleaning keeps them.
_JOINERS = "\u200c\u200d"
_UNCLEANED = _JOINERS + "\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069"
_FULL_WIDTH = "０-９Ａ-Ｚａ-ｚ"
# Joiners carry meaning in Persian, Hindi and emoji, but none after a Latin or Chinese character.
_ODD = re.compile(f"[{INVISIBLE}{_FULL_WIDTH}{_UNCLEANED}](?<![^ -~{HAN}][{_JOINERS}])")
_LEAST_REPEATED_LENGTH = 20  # Headings and "Yes." recur in any text.


class _Scan:
    """Reads the lines once, and keeps counts, first occurrences and a hash of each long line."""

    def __init__(self, corpus: Corpus) -> None:
        self.characters = Counter[str]()
        self.odd = Counter[str]()
        self.first_seen: dict[str, str] = {}
        self.hashes = array.array("q")
        for chunk in chunked(corpus.numbered_lines(), lambda line: len(line[2]) + 1, 1 << 20):
            self.characters += count_characters(text for _, _, text in chunk)
            for path, number, text in chunk:
                if len(text) >= _LEAST_REPEATED_LENGTH:
                    self.hashes.append(hash(text))
                if found := _ODD.findall(text):
                    self.odd.update(found)
                    for character in set(found).difference(self.first_seen):
                        self.first_seen[character] = f"{path}, line {number}"


def check_corpus(
    corpus: Corpus, text: TokenizedText, tokenizer: Tokenizer, max_length: int
) -> Iterator[Finding]:
    """Examines characters, words, lines and documents. `text` is `corpus.for_lengths()` as ids."""
    scan = _Scan(corpus)
    yield _check_unknown(scan, text, tokenizer)
    yield from _check_odd_characters(scan, tokenizer, visible=False)
    yield from _check_odd_characters(scan, tokenizer, visible=True)
    yield from _check_words(corpus, text, tokenizer)
    yield from _check_repeats(scan, corpus)
    yield _check_lengths(corpus, text, max_length)


def _printable(character: str) -> str:
    if character.isprintable():
        return character
    return f"U+{ord(character):04X} {unicodedata.name(character, '')}".strip()


def _check_unknown(scan: _Scan, text: TokenizedText, tokenizer: Tokenizer) -> Finding:
    if not (rate := text.unknown_rate(tokenizer)):
        return Finding("unknown_tokens", "info", "The tokenizer knows every token of the corpus.")
    unknown = unknown_among(tokenizer, [c for c, _ in scan.characters.most_common()])
    causes = ", ".join(f"{_printable(c)} × {scan.characters[c]:,}" for c in unknown[:12])
    causes = causes or "words that are very long, or that have no subwords"
    message = f"{rate:.3%} of the tokens are unknown. Behind them: {causes}."
    fix = "`adapt` cleans the text, and gives common unknown characters a token."
    return Finding("unknown_tokens", "warning" if rate > 0.001 else "info", message, fix)


def _check_odd_characters(scan: _Scan, tokenizer: Tokenizer, *, visible: bool) -> Iterator[Finding]:
    """They are a fault only where the tokenizer reads the text differently for them."""
    found = [c for c, _ in scan.odd.most_common() if c.isprintable() == visible]
    plain = {c: unicodedata.normalize("NFKC", c) if visible else "" for c in found}
    encode = tokenizer.encode
    harmful = [c for c in plain if encode([f"a{c}n"]) != encode([f"a{plain[c]}n"])]
    if not (shown := harmful or found):
        return
    firsts = {scan.first_seen[c]: c for c in reversed(shown)}  # One character for each line.
    examples = [c for c in shown if c in firsts.values()][:3]
    where = "; ".join(f"{_printable(c)} first in {scan.first_seen[c]}" for c in examples)
    check = "full_width_characters" if visible else "invisible_characters"
    kind = "full-width character" if visible else "invisible character"
    message = f"The corpus has {counted(sum(scan.odd[c] for c in shown), kind)}: {where}."
    fix = "`adapt` puts cleaning before the tokenizer's own rules."
    if not harmful:
        fix = "Nothing to do: the tokenizer cleans them."
    elif set(harmful) & set(_UNCLEANED):
        fix += " It keeps joiners and controls of text direction, so delete those from the text."
    yield Finding(check, "warning" if harmful else "info", message, fix)


def _check_words(corpus: Corpus, text: TokenizedText, tokenizer: Tokenizer) -> Iterator[Finding]:
    sample, length = sample_passages(passage for passage, _ in corpus.passages())
    savings = word_savings(tokenizer, sample, min_frequency=5)
    if not (words := top_words(savings, 1000)):
        return
    share = sum(savings[w] for w in words) * length / sum(map(len, sample)) / text.num_tokens
    splits = [
        f"{word.strip()} ({'·'.join(tokenizer.decode([i]).strip() for i in ids)})"
        for word, ids in zip(words, tokenizer.encode(words[:8]), strict=False)
    ]
    message = f"Frequent words that split into subwords: {', '.join(splits)}."
    message += f" Tokens for the top {len(words):,} would shorten the text by {share:.1%}."
    yield Finding("shredded_words", _severity(share), message, "`adapt` learns such words.")


def _check_repeats(scan: _Scan, corpus: Corpus) -> Iterator[Finding]:
    hashes, counts = np.unique(np.asarray(scan.hashes), return_counts=True)
    if not (repeats := int((counts - 1).sum())):
        return
    worst = set(hashes[counts == counts.max()].tolist())
    path, number, text = next(line for line in corpus.numbered_lines() if hash(line[2]) in worst)
    share = repeats / counts.sum()
    message = (
        f"Of the lines of {_LEAST_REPEATED_LENGTH} characters or more, {repeats:,} ({share:.1%}) "
        f"repeat an earlier one. The commonest, {counts.max():,} times and first in {path}, "
        f"line {number}: {text[:80]}"
    )
    fix = "Remove the repeats: a model memorises them, and they leak into the held-out text."
    yield Finding("repeated_lines", _severity(share), message, fix)


def recommended_length(text: TokenizedText) -> int:
    """Returns the documents' 99th percentile, special tokens included, rounded up to 16."""
    return 16 * math.ceil(text.length_percentiles()["p99"] / 16)


def _check_lengths(corpus: Corpus, text: TokenizedText, max_length: int) -> Finding:
    excess = (text.ends - text.starts + 2 - max_length).clip(0)
    cut = np.count_nonzero(excess) / len(excess)
    percentiles = ", ".join(f"{name} {n:,}" for name, n in text.length_percentiles().items())
    message = (
        f"Tokens in a document ({' or '.join(text.units)}): {percentiles}. The model's length, "
        f"{max_length:,}, would cut {cut:.1%} of them and {excess.sum() / text.num_tokens:.1%} of "
        "the tokens."
    )
    fix = f"The recommended length is {recommended_length(text):,}."
    if cut:
        fix += " Until then, commands read long documents in windows."
    if corpus.units != corpus.for_lengths().units:
        fix += " If blank lines divide the documents, pass `--documents block`."
    return Finding("lengths", _severity(cut), message, fix)


def _severity(affected: float) -> Severity:
    return "warning" if affected > 0.05 else "info"
