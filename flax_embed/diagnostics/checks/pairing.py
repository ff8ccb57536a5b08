"""Checks that a tokenizer and weights belong together."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from flax_embed.diagnostics.checks.untrained import centred_units
from flax_embed.diagnostics.findings import Finding
from flax_embed.text.tokenizers.tokenizer import Tokenizer

_USE_ITS_OWN = "Put back the tokenizer files that were saved with these weights."
_SHIFTS = [shift for size in range(1, 9) for shift in (size, -size)]
_MOST_PAIRS = 1500
_LEAST_PAIRS = 20
_CLEAR_SIGNAL = 6  # Standard errors.
# Within each group, tokens occur in like contexts. Chinese has no endings or capitals to go by.
_ENGLISH = """he/she his/her is/was are/were has/had the/a in/at will/would can/could this/that
two/three/four man/woman good/great and/or said/told my/your from/to ./? ,/;"""
_CHINESE = """他她 我你 东西南北 大小 上下 前后 年月 多少 高低 男女 左右 内外 春秋冬夏
二三四五六七八九 百千万 省市县 来去 买卖 父母 江河湖 红黄白黑 好坏 新旧 和与及 这那 不没 很更最"""
_RELATED = [*(group.split("/") for group in _ENGLISH.split()), *map(list, _CHINESE.split())]


def check_pairing(
    table: np.ndarray, tokenizer: Tokenizer, stored: Mapping[str, Any]
) -> Iterator[Finding]:
    """Compares sizes, special ids and fingerprints, then related words' embeddings.

    `stored` is config.json.
    """
    spare = len(table) - tokenizer.size
    sizes = f"The tokenizer has {tokenizer.size:,} tokens, and the model {len(table):,} embeddings."
    # Embedding tables are often padded to a round size, for the hardware's sake.
    if 0 < spare < (1024 if len(table) % 64 == 0 else 8):
        yield Finding("vocabulary_size", "info", sizes, "Nothing to do: the size is rounded up.")
    elif spare:
        fix = f"{_USE_ITS_OWN} To add tokens, use `Model.add_tokens`, which grows both."
        yield Finding("vocabulary_size", "error", sizes, fix)
    roles = {"pad": tokenizer.pad_id, "cls": tokenizer.cls_id, "sep": tokenizer.sep_id}
    for role, own in roles.items():
        if (stated := stored.get(f"{role}_token_id")) not in (None, own):
            token = tokenizer.token(own)
            message = f"The model's `{role}_token_id` is {stated}, but {token} has the id {own}."
            fix = f"{_USE_ITS_OWN} If they are the right ones, correct config.json."
            yield Finding("special_ids", "error", message, fix)
    fingerprint = stored.get("flax_embed", {}).get("tokenizer")
    if fingerprint and not tokenizer.extends(fingerprint):
        message = "The tokenizer's vocabulary is not the one that the weights were saved with."
        yield Finding("fingerprint", "error", message, _USE_ITS_OWN)
    yield from _check_alignment(table, tokenizer, own=bool(fingerprint))


def _related_pairs(tokenizer: Tokenizer, size: int) -> np.ndarray:
    """Returns ids of words that training puts close together, such as cat, cats and Cat."""
    ids = {word: i for i, word in enumerate(tokenizer.words()[:size]) if word}
    inflected = [
        (word, other)
        for word in ids
        if len(word) > 3 and word.isalpha() and word.islower()
        for other in (word + "s", word + "ed", word.capitalize())
    ]
    listed = [(a, b) for group in _RELATED for a in group for b in group if a < b]
    pairs = [(ids[a], ids[b]) for a, b in listed if a in ids and b in ids]
    found = [(ids[a], ids[b]) for a, b in inflected if b in ids]
    pairs += found[:: max(len(found) // _MOST_PAIRS, 1)]
    return np.array(pairs, int).reshape(-1, 2)


def _check_alignment(table: np.ndarray, tokenizer: Tokenizer, *, own: bool) -> Iterator[Finding]:
    """Looks for shifted ids. `own` says that a fingerprint has settled whose tokenizer this is."""
    pairs = _related_pairs(tokenizer, len(table))
    if len(pairs) < _LEAST_PAIRS:
        return
    directions = centred_units(table)

    def cosines(ids: np.ndarray) -> np.ndarray:
        return np.einsum("ij,ij->i", *directions[ids.T % len(table)])

    def standard_errors(gains: np.ndarray) -> float:
        return float(gains.mean() * np.sqrt(len(gains)) / (gains.std() + 1e-6))

    as_given = cosines(pairs)
    # A line lost from a vocabulary file, or added to it, moves only the ids after it.
    for first in (0, len(table) // 2, len(table) * 3 // 4):
        moved = pairs.max(1) >= first
        if moved.sum() < _LEAST_PAIRS:
            continue
        tried = {s: cosines(pairs[moved] + s * (pairs[moved] >= first)) for s in _SHIFTS}
        shift = max(tried, key=lambda s: tried[s].mean())
        if standard_errors(tried[shift] - as_given[moved]) > _CLEAR_SIGNAL:
            message = (
                f"Ids are shifted: related words' embeddings agree (cosine "
                f"{tried[shift].mean():.2f}, against {as_given[moved].mean():.2f}) if {shift:+} is "
                f"added to {'the later' if first else 'the'} ids."
            )
            fix = f"{_USE_ITS_OWN} A line lost from vocab.txt, or added to it, does this."
            yield Finding("shifted_ids", "error", message, fix)
            return
    unrelated = cosines(np.c_[pairs[:, 0], np.roll(pairs[:, 1], len(pairs) // 2)])
    if not own and standard_errors(as_given - unrelated) < _CLEAR_SIGNAL / 2:
        message = (
            "Related words' embeddings are no closer than unrelated words': the weights are barely "
            "trained, or were trained with another tokenizer."
        )
        yield Finding("shifted_ids", "warning", message, _USE_ITS_OWN)
