"""Adds words to a tokenizer. Old ids keep their meaning, and no word is split from inside."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers

from flax_embed._base.errors import InputError
from flax_embed._base.files import read_lines
from flax_embed.text.tokenizers import editing
from flax_embed.text.tokenizers.editing import Description
from flax_embed.text.tokenizers.tokenizer import Tokenizer

HAN = "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002fa1f"
_UNSPACED = re.compile(f"[{HAN}\u3040-\u30ff\u0e00-\u0e7f]")  # Chinese, Japanese and Thai.
# How a byte-level pre-tokenizer divides text into words.
_BYTE_LEVEL_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_PUNCTUATION = r"[^\s\p{L}\p{N}]"
_WORD_START = "▁"  # Unigram's sign for the space before a word.


def read_terms(path: Path, encoding: str = "utf-8") -> dict[str, list[str]]:
    """Reads a term from each line. After a tab or " = " may come neighbour words, with commas."""
    terms: dict[str, list[str]] = {}
    for line in filter(str.strip, read_lines(path, encoding)):
        term, *rest = re.split(r"\t| = ", line.strip())
        neighbours = re.split("[,，;]", ",".join(rest))
        terms[term.strip()] = [word.strip() for word in neighbours if word.strip()]
    if not terms:
        raise InputError(f"{path} holds no terms.")
    return terms


def is_unspaced(word: str) -> bool:
    """Whether the word is in a script that puts no spaces between words."""
    return bool(_UNSPACED.search(word))


def in_running_text(tokenizer: Tokenizer, word: str) -> str:
    """Returns a word as it stands in mid-sentence: byte-level BPE counts the space before it."""
    return " " + word.lstrip() if _is_looked_up(tokenizer, word) else word


def spells_an_ending(tokenizer: Tokenizer, word: str) -> bool:
    """Whether a spaced word is also Unigram's subword for the inside of a word, as "tern" is."""
    spaced = tokenizer.kind == "unigram" and len(word) > 1 and not is_unspaced(word)
    return spaced and tokenizer.backend.model.token_to_id(word) is not None


def _is_looked_up(tokenizer: Tokenizer, word: str) -> bool:
    """Whether a new word goes into the BPE vocabulary itself, and not among the added tokens."""
    return tokenizer.byte_level and not is_unspaced(word)


def _is_marker(word: str) -> bool:
    """Whether a word, like <e1>, has punctuation at both ends, so that it may touch other words."""
    return not re.search(r"^\w|\w$", word.strip())


def add_words(tokenizer: Tokenizer, words: Iterable[str]) -> tuple[Tokenizer, dict[int, str]]:
    """Returns a tokenizer in which each word is one token, and the word of each new id.

    A word that is one token already, or that normalises to an earlier one, adds nothing. For
    byte-level BPE, " word" and "word" are two words.
    """
    words = list(words)
    fresh: dict[str, str] = {}
    for word, ids in zip(words, tokenizer.encode(words), strict=True):
        normalised = tokenizer.normalize(word)
        if not normalised.strip():
            raise InputError(f"{word!r} has no visible character, so it cannot be a token.")
        if any(word.strip() == tokenizer.token(index) for index in tokenizer.control_ids):
            raise InputError(f"{word!r} is a special token.")
        known_subword = is_unspaced(word) and tokenizer.kind == "unigram" and tokenizer.id(word)
        if (len(ids) > 1 or ids == [tokenizer.unk_id]) and not known_subword:
            fresh.setdefault(normalised, word)

    if not fresh:
        return tokenizer, {}

    whole = [normalised for normalised, word in fresh.items() if _is_looked_up(tokenizer, word)]
    matched = {n: word for n, word in fresh.items() if not _is_looked_up(tokenizer, word)}
    description = editing.describe(tokenizer.backend)
    added = _add_byte_level_words(description, whole, tokenizer.size) if whole else {}
    if any(map(is_unspaced, matched)):
        # Raw text is searched first, where an earlier 检查 would break up a new CT检查.
        for token in description["added_tokens"]:
            token["normalized"] |= is_unspaced(token["content"]) and not token["special"]
    backend = editing.rebuild(description)
    added |= _add_matched_words(backend, tokenizer, matched)
    return tokenizer.with_backend(backend), {i: w for i, w in added.items() if i >= tokenizer.size}


def _add_matched_words(backend: Any, old: Tokenizer, words: dict[str, str]) -> dict[int, str]:
    """Makes added tokens of `words`, by normalised form. They are matched in normalised text."""
    unspaced = [word for word in words.values() if is_unspaced(word)]
    spaced = [normalised for normalised, word in words.items() if not is_unspaced(word)]
    # A word that is spelled like an ending needs another spelling to get an id of its own.
    marked = {word: _WORD_START + word for word in spaced if spells_an_ending(old, word)}
    if marked:
        editing.normalize_first(backend, normalizers.Replace(Regex(rf"\A{_WORD_START}"), ""))

    takes_space = old.kind == "unigram"  # The space would otherwise be left as a token.
    added = {}
    for normalised, word in words.items():
        if is_unspaced(word):
            token = AddedToken(word, normalized=True)
        else:
            word = normalised
            alone = len(word) > 1 and not _is_marker(word)
            spelling = marked.get(word, word)
            token = AddedToken(spelling, normalized=True, single_word=alone, lstrip=takes_space)
        added[word] = token
    backend.add_tokens(list(added.values()))

    steps = []
    if unspaced:  # BERT's normaliser puts spaces round each Chinese character.
        steps.append(decoders.Replace(Regex(f"(?<=[{HAN}]) +| +(?=[{HAN}])"), ""))
    if spaced and takes_space:
        plain = _any_of(word for word in spaced if word not in marked)
        steps.append(decoders.Replace(Regex(rf"\A(?={plain}\z)"), _WORD_START))
    if steps and backend.decoder is not None:
        backend.decoder = decoders.Sequence([*steps, backend.decoder])
    return {backend.token_to_id(token.content): word for word, token in added.items()}


def _any_of(words: Iterable[str]) -> str:
    return f"(?:{'|'.join(map(re.escape, words))})"


def _add_byte_level_words(description: Description, words: list[str], start: int) -> dict[int, str]:
    """Puts words into the BPE vocabulary itself, and has BPE look each word up before merging.

    Added tokens would bypass the byte mapping, and strand the space before them.
    """
    model = description["model"]
    model["vocab"] |= {token["content"]: token["id"] for token in description["added_tokens"]}
    model["ignore_merges"] = True
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
    split = pre_tokenizers.ByteLevel(add_prefix_space=False).pre_tokenize_str
    added = dict(enumerate((w for w in words if to_bytes(w)[0][0] not in model["vocab"]), start))
    model["vocab"] |= {to_bytes(word)[0][0]: index for index, word in added.items()}
    if phrases := [word for word in words if len(split(word)) > 1 or _is_marker(word)]:
        description["pre_tokenizer"] = _keeping_whole(description["pre_tokenizer"], phrases)
    return added


def _keeping_whole(pre_tokenizer: Description, phrases: list[str]) -> Description:
    """Returns a byte-level pre-tokenizer that takes each phrase for one word."""
    steps = pre_tokenizer.get("pretokenizers") or _byte_level_steps(pre_tokenizer)
    patterns = [step["pattern"] for step in steps if "Regex" in step.get("pattern", ())]
    if len(patterns) != 1:
        raise InputError(f"This tokenizer's own splitting rules cannot keep {phrases[0]!r} whole.")
    (pattern,) = patterns
    phrases = sorted(phrases, key=len, reverse=True)
    if markers := list(filter(_is_marker, phrases)):
        # A run of punctuation stops at a marker, as in "drug.</e1>".
        stopping = f"(?:(?!{_any_of(markers)}){_PUNCTUATION})"
        pattern["Regex"] = pattern["Regex"].replace(_PUNCTUATION, stopping)
    choices = [re.escape(p) if _is_marker(p) else rf"{re.escape(p)}(?!\w)" for p in phrases]
    pattern["Regex"] = "|".join([*choices, pattern["Regex"]])
    return {"type": "Sequence", "pretokenizers": steps}


def _byte_level_steps(byte_level: Description) -> list[Description]:
    """Takes ByteLevel apart. After the split, its prefix space would go before every word."""
    prefix = {"type": "Metaspace", "replacement": " ", "prepend_scheme": "always", "split": False}
    pattern = {"Regex": _BYTE_LEVEL_WORDS}
    split = {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}
    steps = [split, byte_level | {"use_regex": False, "add_prefix_space": False}]
    return [prefix, *steps] if byte_level["add_prefix_space"] else steps


def term_forms(tokenizer: Tokenizer, term: str) -> list[str]:
    """Returns the spellings that keep a term whole both in mid-sentence and at a text's start."""
    return list(dict.fromkeys([in_running_text(tokenizer, term.strip()), term.strip()]))


def with_terms(tokenizer: Tokenizer, terms: Iterable[str]) -> Tokenizer:
    """Returns a tokenizer in which each term is one token wherever it stands."""
    return add_words(tokenizer, [form for term in terms for form in term_forms(tokenizer, term)])[0]


def forced_splits(tokenizer: Tokenizer) -> dict[int, list[int]]:
    """Returns the subwords that some known words would get if the vocabulary lacked them."""
    words = [(i, w) for i, w in enumerate(tokenizer.words()) if w and len(w) > 5 and w.isalpha()]
    added = tokenizer.backend.get_added_tokens_decoder()
    chosen = {i: word for i, word in words[:: max(len(words) // 2000, 4)] if i not in added}
    backend = editing.rebuild(editing.hide_tokens(editing.describe(tokenizer.backend), chosen))
    texts = [in_running_text(tokenizer, word) for word in chosen.values()]
    subwords = (e.ids for e in backend.encode_batch_fast(texts, add_special_tokens=False))
    return {index: ids for index, ids in zip(chosen, subwords, strict=True) if len(ids) > 1}
