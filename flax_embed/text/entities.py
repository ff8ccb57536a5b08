"""Tag schemes, and the entities that tags spell: BIO, IOB1, BIOES, BILOU, BMES and the like."""

import bisect
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

Span = tuple[int, int]
"""The characters `start:end` of a text."""

_OUTSIDE = ("O", "o", "0")
# Each letter's place in an entity: beginning, inside, end, or single.
_PLACES = {"B": "B", "I": "I", "M": "I", "E": "E", "L": "E", "S": "S", "U": "S", "W": "S"}
_LETTER = f"(?P<letter>[{''.join(_PLACES)}])"
_PREFIXED = re.compile(f"{_LETTER}[-_](?P<label>.+)", re.IGNORECASE)
_SUFFIXED = re.compile(f"(?P<label>.+)[-_]{_LETTER}", re.IGNORECASE)
_BARE = re.compile(_LETTER)
_NO_LABEL = "_"


class _Tag(NamedTuple):
    place: str
    label: str
    letter_at: int | None
    """Where the place is spelled, if it is."""


class Scheme:
    """What each of a set of tags means. A run of a plain tag, such as "PER", is one entity."""

    def __init__(self, tags: Iterable[str]) -> None:
        tags = set(tags)
        inside = sorted(tags.difference(_OUTSIDE))
        # "S" or "X-B" may be a plain tag, unless every tag has that form.
        form = next(
            (f for f in (_PREFIXED, _BARE, _SUFFIXED) if all(map(f.fullmatch, inside))), None
        )
        self.has_places = form is not None and bool(inside)
        """Whether every tag but "O" says where in an entity it stands."""
        self._tags = {tag: _parse(tag, form or _PREFIXED) for tag in inside}
        self._letters = {
            parsed.place: tag[parsed.letter_at]
            for tag, parsed in self._tags.items()
            if parsed.letter_at is not None
        }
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
            place, label, _ = self._tags[tag]
            if place in "IE" and label == open_label:
                found[-1] = (label, found[-1][1], index)
            else:
                found.append((label, index, index))
            open_label = label if place in "BI" else None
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
        starts, ends = [start for start, _ in wanted], [end for _, end in wanted]
        taken = 0
        for _, first, last in self.entities(tags):
            low = max(bisect.bisect_right(ends, spans[first][0]), taken)
            taken = bisect.bisect_left(starts, spans[last][1])
            opens, closes = self._tags[tags[first]].place, self._tags[tags[last]].place
            for index in range(low, taken):
                begins = index == low and opens in "BS"
                finishes = index == taken - 1 and closes in "ES"
                result[index] = self._spell(tags[first], "IEBS"[2 * begins + finishes])
        return result

    def _spell(self, like: str, place: str) -> str:
        """Returns the tag for that place in an entity with the label of `like`."""
        at = self._tags[like].letter_at
        if at is None:
            return like
        letter = self._letters.get(place, place if like[at].isupper() else place.lower())
        return like[:at] + letter + like[at + 1 :]


def _parse(tag: str, form: re.Pattern[str]) -> _Tag:
    if not (match := form.fullmatch(tag)):
        return _Tag("I", tag, None)
    label = match.groupdict().get("label", _NO_LABEL)
    return _Tag(_PLACES[match["letter"].upper()], label, match.start("letter"))


def trimmed(text: str, start: int, end: int) -> Span:
    """Returns a span without the white space at its ends."""
    piece = text[start:end]
    start = end - len(piece.lstrip())
    return start, start + len(piece.strip())


def entity_f1(predicted: Iterable[Iterable[object]], gold: Iterable[Iterable[object]]) -> float:
    """Takes each sentence's entities, and returns the F1 of those that are right in full."""
    guessed, wanted = (
        {(number, entity) for number, entities in enumerate(side) for entity in entities}
        for side in (predicted, gold)
    )
    return 2 * len(guessed & wanted) / max(len(guessed) + len(wanted), 1)
