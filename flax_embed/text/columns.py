"""Which column of a data file holds the text, a pair's second text, and the label."""

import dataclasses
import re
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from flax_embed._base.errors import InputError
from flax_embed.text.tokenizers.extending import HAN

USUAL_NAMES = {
    "text": ("text", "sentence", "sentence1", "text_a", "premise", "review", "content"),
    "pair": ("text_pair", "sentence2", "text_b", "hypothesis"),
    "label": ("label", "score", "class", "category", "target", "labels"),
    "words": ("tokens", "words", "text", "sentence"),
    "tags": ("ner_tags", "tags", "labels", "label", "ner", "upos", "pos_tags"),
}
_FLAGS = {"text": "text", "pair": "pair", "label": "label", "words": "text", "tags": "label"}
# Names that make a pair only together.
_PAIRS = (
    ("question", "sentence"),
    ("question1", "question2"),
    ("text1", "text2"),
    ("sentence_a", "sentence_b"),
)
_TEXT_NAMES = {*USUAL_NAMES["text"], *USUAL_NAMES["pair"], *(name for p in _PAIRS for name in p)}
_TEXT_NAMES |= {"query", "answer", "passage", "context", "body", "claim"}
_WORD = re.compile(rf"[{HAN}]{{1,2}}|(?<!\S)[^\W\d_]+")
_PROSE_WORDS = 3  # Names and dates have fewer.

Sample = Callable[[str], Sequence[Any]]
"""From a column's name to its first few cells."""


def fold(name: str) -> str:
    """Returns what variants of a column's name have in common."""
    return name.strip().casefold()


@dataclasses.dataclass(frozen=True)
class Columns:
    """The columns that are wanted of a data file, by role: a key of `USUAL_NAMES`.

    Attributes:
      named: Each wanted role, and the name that the user gave it or None. Only "pair" is optional.
      trained: The names that the roles had in a model's training data. They come before the usual
        ones, and a "pair" among them is required.
      as_format_2: Reads what a run folder of format 2 began with, where today's readers would
        refuse a file or read it otherwise. That is the first usual names, unchecked; the line that
        names most columns as the header, and a repeat of it as a record; a binary cell's `repr`;
        and a CoNLL line's first and last cell.
    """

    named: Mapping[str, str | None]
    trained: Mapping[str, str] = dataclasses.field(default_factory=dict)
    as_format_2: bool = False

    @classmethod
    def for_model(cls, trained: Mapping[str, str], **named: str | None) -> "Columns":
        """Wants no pair of a model that was trained on single texts, unless the user names one."""
        if trained and "pair" not in trained and named.get("pair") is None:
            named.pop("pair", None)
        return cls(named, {role: name for role, name in trained.items() if role in named})

    def find(self, header: Sequence[str]) -> dict[str, str]:
        """Returns the name of each role's column, for the roles that seem to have one."""
        free = {fold(name): name for name in reversed(header)}
        found: dict[str, str] = {}

        def take(role: str, *names: str | None) -> None:
            present = [fold(name) for name in names if name is not None and fold(name) in free]
            if present and role not in found:
                found[role] = free.pop(present[0])

        for role, name in self.named.items():
            take(role, name)
        open_roles = [role for role, name in self.named.items() if name is None]
        for role in open_roles:
            take(role, self.trained.get(role))
        if {"text", "pair"} <= set(open_roles) - set(found) and not self.as_format_2:
            for first, second in _PAIRS:
                if {first, second} <= free.keys() and "text" not in free:
                    take("text", first)
                    take("pair", second)
        for role in open_roles:
            take(role, *USUAL_NAMES[role])
        return {role: found[role] for role in self.named if role in found}

    def choose(self, where: str, header: Sequence[str], sample: Sample) -> dict[str, str]:
        """As `find`, but raises if a column is missing, or if another might as well be meant."""
        found = self.find(header)
        for role, name in self.named.items():
            if role in found and header.count(found[role]) > 1:
                raise InputError(f"{where} has two columns named {found[role]!r}.")
            if role not in found and (role != "pair" or name is not None or role in self.trained):
                raise self._missing(where, role, header)
        others = [name for name in header if name.strip() and name not in found.values()]
        if self._is_guess("label", found):
            rivals = [name for name in others if fold(name) in USUAL_NAMES["label"]]
            _refuse(where, "label", found["label"], rivals, "Name it with `label_column`.")
        if self._is_guess("text", found) and "pair" not in found:
            # A lesser text, such as a title, matters only where it could be half of a pair.
            may_pair = "pair" in self.named
            least = max(_PROSE_WORDS, 0 if may_pair else _words(sample(found["text"])))
            rivals = [n for n in others if fold(n) in _TEXT_NAMES or _words(sample(n)) >= least]
            remedy = ", and a pair's second text with `pair_column`." if may_pair else "."
            _refuse(where, "text", found["text"], rivals, f"Name it with `text_column`{remedy}")
        return found

    def _missing(self, where: str, role: str, header: Sequence[str]) -> InputError:
        usual = " or ".join(USUAL_NAMES[role][:2])
        trained = self.trained.get(role, usual)
        wanted = self.named[role] or (usual if trained.isdecimal() else trained)  # As in CoNLL.
        fix = f"Name the {role} column with `{_FLAGS[role]}_column`."
        if role == "label":
            fix += " If each label has a column of 0 and 1, name them all, with commas between."
        if role == "text" and "label" in self.named:
            fix += " For a CoNLL file, pass `task='tagging'`."
        return InputError(f"{where} has no column named {wanted}; it has {listing(header)}. {fix}")

    def _is_guess(self, role: str, found: Mapping[str, str]) -> bool:
        if role not in found or self.named[role] is not None or self.as_format_2:
            return False
        return fold(found[role]) not in (role, fold(self.trained.get(role, role)))


def _refuse(where: str, role: str, first: str, rivals: Sequence[str], remedy: str) -> None:
    if rivals:
        raise InputError(f"In {where}, {first!r} or {rivals[0]!r} could be the {role}. {remedy}")


def _words(cells: Sequence[Any]) -> float:
    """Returns the number of words in a usual cell, or 0 if all cells are the same."""
    texts = [cell[:10_000] for cell in cells if isinstance(cell, str) and cell.strip()]
    if len(set(texts)) < min(2, len(texts)) or not texts:
        return 0
    return statistics.median(len(_WORD.findall(text)) for text in texts)


def listing(names: Sequence[str], most: int = 20) -> str:
    """Lists names for a message, the first few of many."""
    shown = str([name[:30] for name in names[:most]])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"
