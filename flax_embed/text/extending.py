"""Adds words to a tokenizer. Old ids keep their meaning, and no word is split from inside."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, pre_tokenizers

from flax_embed.errors import InputError
from flax_embed.text.files import read_lines
from flax_embed.text.tokenizer import Tokenizer

HAN = "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002fa1f"
_UNSPACED = re.compile(f"[{HAN}\u3040-\u30ff\u0e00-\u0e7f]")  # Chinese, Japanese and Thai.
# How a byte-level pre-tokenizer divides text into words.
_BYTE_LEVEL_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def read_terms(path: Path, encoding: str = "utf-8") -> dict[str, list[str]]:
    """Reads a term from each line. After a tab or " = " may come neighbour words, with commas."""
    terms: dict[str, list[str]] = {}
    for line in filter(str.strip, read_lines(path, encoding)):
        term, *rest = re.split(r"\t| = ", line.strip())
        terms[term.strip()] = [
            word.strip() for word in re.split("[,，;]", ",".join(rest)) if word.strip()
        ]
    if not terms:
        raise InputError(f"{path} holds no terms.")
    return terms


def is_unspaced(word: str) -> bool:
    """Whether the word is in a script that puts no spaces between words."""
    return bool(_UNSPACED.search(word))


def in_running_text(tokenizer: Tokenizer, word: str) -> str:
    """Returns a word as it stands in mid-sentence: byte-level BPE counts the space before it."""
    return " " + word.lstrip() if tokenizer.kind == "bpe" and not is_unspaced(word) else word


def add_words(tokenizer: Tokenizer, words: Iterable[str]) -> tuple[Tokenizer, dict[int, str]]:
    """Returns a tokenizer in which each word is one token, and the word of each new id.

    A word that is one token already, or that normalises to an earlier one, adds nothing. For
    byte-level BPE, " word" and "word" are two words.
    """
    words, normalizer = list(words), tokenizer.backend.normalizer
    fresh: dict[str, str] = {}
    for word, ids in zip(words, tokenizer.encode(words), strict=True):
        normalised = word if normalizer is None else normalizer.normalize_str(word)
        if not normalised.strip():
            raise InputError(f"{word!r} has no visible character, so it cannot be a token.")
        if any(word.strip() == tokenizer.token(index) for index in tokenizer.special_ids):
            raise InputError(f"{word!r} is a special token.")
        known_piece = is_unspaced(word) and tokenizer.kind == "unigram" and tokenizer.id(word)
        if (len(ids) > 1 or ids == [tokenizer.unk_id]) and not known_piece:
            fresh.setdefault(normalised, word)

    if not fresh:
        return tokenizer, {}

    def looked_up(word: str) -> bool:
        return tokenizer.kind == "bpe" and not is_unspaced(word)

    whole = [normalised for normalised, word in fresh.items() if looked_up(word)]
    description = json.loads(tokenizer.backend.to_str())
    added = _add_byte_level_words(description, whole, tokenizer.size) if whole else {}
    backend: Any = tokenizers.Tokenizer.from_str(json.dumps(description))
    matched = [_added_token(tokenizer, w, n) for n, w in fresh.items() if not looked_up(w)]
    backend.add_tokens(matched)
    added |= {backend.token_to_id(token.content): token.content for token in matched}
    return Tokenizer(backend, tokenizer.roles), {
        i: w for i, w in added.items() if i >= tokenizer.size
    }


def _added_token(tokenizer: Tokenizer, word: str, normalised: str) -> AddedToken:
    """Unspaced words are matched in the raw text: BERT's normaliser spaces their characters."""
    if is_unspaced(word):
        return AddedToken(word, normalized=False, single_word=False)
    spaced = tokenizer.kind == "unigram"  # The space would otherwise be left as a token.
    return AddedToken(normalised, normalized=True, single_word=len(normalised) > 1, lstrip=spaced)


def _add_byte_level_words(
    description: dict[str, Any], words: list[str], start: int
) -> dict[int, str]:
    """Puts words into the BPE vocabulary itself, and has BPE look each word up before merging.

    Added tokens would bypass the byte mapping, and strand the space before them.
    """
    model = description["model"]
    model["vocab"] |= {token["content"]: token["id"] for token in description["added_tokens"]}
    model["ignore_merges"] = True
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
    split = pre_tokenizers.ByteLevel(add_prefix_space=False).pre_tokenize_str
    added = dict(enumerate((w for w in words if spell(w)[0][0] not in model["vocab"]), start))
    model["vocab"] |= {spell(word)[0][0]: index for index, word in added.items()}
    if phrases := sorted((word for word in words if len(split(word)) > 1), key=len, reverse=True):
        steps = description["pre_tokenizer"].get("pretokenizers") or [
            {
                "type": "Split",
                "pattern": {"Regex": _BYTE_LEVEL_WORDS},
                "behavior": "Isolated",
                "invert": False,
            },
            description["pre_tokenizer"] | {"use_regex": False},
        ]
        if "Regex" not in steps[0].get("pattern", ()):
            raise InputError(
                f"This tokenizer cannot keep {phrases[0]!r} whole: it splits text its own way."
            )
        steps[0]["pattern"]["Regex"] = (
            rf"(?:{'|'.join(map(re.escape, phrases))})(?!\w)|" + steps[0]["pattern"]["Regex"]
        )
        description["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
    return added


def term_forms(tokenizer: Tokenizer, term: str) -> list[str]:
    """Returns the spellings that keep a term whole both in mid-sentence and at a text's start."""
    return list(dict.fromkeys([in_running_text(tokenizer, term.strip()), term.strip()]))


def with_terms(tokenizer: Tokenizer, terms: Iterable[str]) -> Tokenizer:
    """Returns a tokenizer in which each term is one token wherever it stands."""
    return add_words(tokenizer, [form for term in terms for form in term_forms(tokenizer, term)])[0]


def forced_splits(tokenizer: Tokenizer) -> dict[int, list[int]]:
    """Returns the pieces that some known words would get if the vocabulary lacked them."""
    words = {i: w for i, w in enumerate(tokenizer.words()) if w and len(w) > 5 and w.isalpha()}
    chosen = dict(list(words.items())[:: max(len(words) // 2000, 4)])
    spellings = {tokenizer.token(index) for index in chosen}
    description = json.loads(tokenizer.backend.to_str())
    model = description["model"]
    if tokenizer.kind == "bpe":
        model["merges"] = [pair for pair in model["merges"] if "".join(pair) not in spellings]
        model["ignore_merges"] = False
    elif tokenizer.kind == "unigram":
        model["vocab"] = [[" " * (p in spellings) + p, score] for p, score in model["vocab"]]
    else:
        model["vocab"] = {" " * (p in spellings) + p: index for p, index in model["vocab"].items()}
    backend = tokenizers.Tokenizer.from_str(json.dumps(description))
    texts = [in_running_text(tokenizer, word) for word in chosen.values()]
    pieces = (e.ids for e in backend.encode_batch_fast(texts, add_special_tokens=False))
    return {index: ids for index, ids in zip(chosen, pieces, strict=True) if len(ids) > 1}
