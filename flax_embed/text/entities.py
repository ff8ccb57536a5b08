"""Entities: runs of words that their tags bind together."""

from collections.abc import Sequence


def _parts(tag: str) -> tuple[str, str]:
    """Splits "B-PER" into its place and its label. A tag with no place is an entity by itself."""
    return (tag[0], tag[2:]) if tag[:1] in "BIESLU" and tag[1:2] == "-" else ("S", tag)


def entities(tags: Sequence[str]) -> list[tuple[str, int, int]]:
    """Returns each entity's label, first word and last word, for BIO, IOB1 and BIOES tags.

    >>> entities(["B-PER", "I-PER", "O", "I-LOC", "B-LOC"])
    [('PER', 0, 1), ('LOC', 3, 3), ('LOC', 4, 4)]
    """
    found: list[tuple[str, int, int]] = []
    open_label = None
    for index, tag in enumerate(tags):
        place, label = _parts(tag)
        if place in "IEL" and label == open_label:
            found[-1] = (label, found[-1][1], index)
        elif tag != "O":
            found.append((label, index, index))
        open_label = label if place in "BI" else None
    return found


def continuation(tag: str) -> str:
    """Returns the tag of a word's later parts, such as "-" and "driven" in "AI-driven"."""
    return "I" + tag[1:] if tag.startswith("B-") else tag


def entity_f1(predicted: Sequence[Sequence[str]], gold: Sequence[Sequence[str]]) -> float:
    """Returns the F1 of entities whose label and both ends are right, as in CoNLL."""
    guessed, wanted = (
        {(number, *entity) for number, tags in enumerate(side) for entity in entities(tags)}
        for side in (predicted, gold)
    )
    return 2 * len(guessed & wanted) / max(len(guessed) + len(wanted), 1)
