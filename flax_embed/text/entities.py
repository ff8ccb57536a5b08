"""Tag schemes, and the entities that tags mark: BIO, IOB1, BIOES, BILOU, BMES and the like."""

import bisect
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

Span = tuple[int, int]
"""The characters `start:end` of a text."""

_OUTSIDE = ("O", "o", "0")
# Each letter as a BIOES prefix: beginning, inside, end, or single.
_PREFIXES = {"B": "B", "I": "I", "M": "I", "E": "E", "L": "E", "S": "S", "U": "S", "W": "S"}
_LETTER = f"(?P<letter>[{''.join(_PREFIXES)}])"
_PREFIXED = re.compile(f"{_LETTER}[-_](?P<label>.+)", re.IGNORECASE)
_SUFFIXED = re.compile(f"(?P<label>.+)[-_]{_LETTER}", re.IGNORECASE)
_BARE = re.compile(_LETTER)
_NO_LABEL = "_"


class _Tag(NamedTuple):
    prefix: str
    label: str
    letter_at: int | None
    """The index of the prefix's letter in the tag, if it has one."""


class Scheme:
    """What each of a set of tags means. A run of a plain tag, such as "PER", is one entity."""

    def __init__(self, tags: Iterable[str]) -> None:
        tags = set(tags)
        inside = sorted(tags.difference(_OUTSIDE))
        # "S" or "X-B" may be a plain tag, unless every tag has that form.
        forms = [f for f in (_PREFIXED, _BARE, _SUFFIXED) if all(map(f.fullmatch, inside))]
        self.marks_boundaries = bool(forms and inside)
        """Whether every tag but "O" says where in an entity it stands."""
        self._tags = {tag: _parse(tag, forms[0] if forms else _PREFIXED) for tag in inside}
        self._letters = {p: tag[at] for tag, (p, _, at) in self._tags.items() if at is not None}
        self.outside = next((tag for tag in _OUTSIDE if tag in tags), "O")

    def entities(self, tags: Sequence[str]) -> list[tuple[str, int, int]]:
        """Returns each entity's label, first word and last word, as seqeval reads them.

        >>> tags = ["B-PER", "I-PER", "O", "I-LOC", "B-LOC"]
        >>> Scheme(tags).entities(tags)
        [('PER', 0, 1), ('LOC', 3, 3), ('LOC', 4, 4)]
        """
        found: list[tuple[str, int, int]] = []
        open_label = None
        for index, tag in enumerate(tags):
            if tag in _OUTSIDE:
                open_label = None
                continue
            prefix, label, _ = self._tags[tag]
            if prefix in "IE" and label == open_label:
                found[-1] = (label, found[-1][1], index)
            else:
                found.append((label, index, index))
            open_label = label if prefix in "BI" else None
        return found

    def retag(
        self, tags: Sequence[str], spans: Sequence[Span], wanted: Sequence[Span]
    ) -> list[str]:
        """Carries tags over to another division of the same text, keeping its entities.

        A span that overlaps several entities, or an entity and other text, takes the first entity.

        >>> Scheme(["S-ORG", "E-ORG"]).retag(["S-ORG"], [(0, 9)], [(0, 4), (4, 5), (5, 9)])
        ['B-ORG', 'I-ORG', 'E-ORG']
        """
        result = [self.outside] * len(wanted)
        starts = [start for start, _ in wanted]
        ends = [end for _, end in wanted]
        taken = 0
        for _, first, last in self.entities(tags):
            low = max(bisect.bisect_right(ends, spans[first][0]), taken)
            taken = bisect.bisect_left(starts, spans[last][1])
            for index in range(low, taken):
                begins = index == low and self._tags[tags[first]].prefix in "BS"
                finishes = index == taken - 1 and self._tags[tags[last]].prefix in "ES"
                result[index] = self._with_prefix(tags[first], "IEBS"[2 * begins + finishes])
        return result

    def _with_prefix(self, like: str, prefix: str) -> str:
        """Returns the tag with that BIOES prefix and the label of `like`, in this scheme's form."""
        at = self._tags[like].letter_at
        if at is None:
            return like
        letter = self._letters.get(prefix, prefix if like[at].isupper() else prefix.lower())
        return like[:at] + letter + like[at + 1 :]


def _parse(tag: str, form: re.Pattern[str]) -> _Tag:
    if not (match := form.fullmatch(tag)):
        return _Tag("I", tag, None)
    label = match.groupdict().get("label", _NO_LABEL)
    return _Tag(_PREFIXES[match["letter"].upper()], label, match.start("letter"))


def trimmed(text: str, start: int, end: int) -> Span:
    """Returns a span without the white space at its ends."""
    span = text[start:end]
    start = end - len(span.lstrip())
    return start, start + len(span.strip())


def entity_f1(predicted: Iterable[Iterable[object]], gold: Iterable[Iterable[object]]) -> float:
    """Takes each sentence's entities, and returns the F1 of those that are right in full."""
    guessed, wanted = (
        {(number, entity) for number, entities in enumerate(side) for entity in entities}
        for side in (predicted, gold)
    )
    return 2 * len(guessed & wanted) / max(len(guessed) + len(wanted), 1)
