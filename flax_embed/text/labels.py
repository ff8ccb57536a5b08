"""What a column of labels is: classes, numbers, or something that the user must settle."""

import collections
import math
import re
import unicodedata
from collections.abc import Callable, Sequence

from flax_embed._base.errors import InputError
from flax_embed._base.options import LabelledTask

Locate = Callable[[int], str]
"""From a label's index to where it stands in its file."""

_MOST_CLASSES = 50  # More whole numbers than this may be quantities.
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?")
# A number with a unit, a currency or grouped digits.
_QUANTITY = re.compile(r"[<>~]?[+-]?[$€£¥]? ?[+-]?\d[\d.,' ]*(%|[$€£¥元]|(?<=\.\d)\d* ?[^\W\d]+)?")
_MISSING = re.compile(r"(?i)#?n/?a|<na>|nan|null|none|nil|[+-]?inf(inity)?|#[\w/]+[!?]|[-–—?.]+")


def tidy(label: str) -> str:
    """Returns a number in ASCII, and any other label as it is.

    >>> tidy("−０.5"), tidy("Ａ")
    ('-0.5', 'Ａ')
    """
    narrow = unicodedata.normalize("NFKC", label).replace("−", "-").replace("–", "-")
    return narrow if _NUMBER.fullmatch(narrow) else label


def guess_task(labels: Sequence[str], locate: Locate) -> LabelledTask:
    """Returns the task if the labels are unambiguous, or raises."""
    counts = collections.Counter(labels)
    if others := [label for label in counts if not _NUMBER.fullmatch(label)]:
        quantities = [label for label in counts if _NUMBER.fullmatch(label) or _is_quantity(label)]
        if 2 * sum(counts[label] for label in quantities) < len(labels):
            if len(counts) > max(len(labels) / 2, 20):
                raise InputError(
                    f"{locate(0)} and below: most labels, such as {labels[0][:40]!r}, occur once, "
                    "so they seem to be no classes. Name their column with `label_column`, write "
                    "quantities as plain numbers, or pass `task='classification'`."
                )
            return "classification"
        codes = all(re.fullmatch(r"[+-]?\d+", label) for label in quantities)
        if codes and len(quantities) <= _MOST_CLASSES and not any(map(_MISSING.fullmatch, others)):
            return "classification"  # Such as 1, 2, 3 and "other".
        return "regression"  # `numbers` then names the stray cell.

    values = {float(label.replace(",", ".")) for label in counts}
    if not all(value.is_integer() for value in values):
        return "regression"
    recurring = len(labels) >= 2 * len(values)
    if len(values) <= (_MOST_CLASSES if recurring else 10):
        return "classification"
    consecutive = min(values) in (0, 1) and max(values) - min(values) < len(values)
    if len(values) > _MOST_CLASSES and len(labels) < 5 * len(values) and not consecutive:
        return "regression"
    raise InputError(
        f"{locate(0)} and below: the labels are {len(values):,} whole numbers from "
        f"{min(values):.0f} to {max(values):.0f}, which could be classes or quantities. "
        "Pass `task='classification'` or `task='regression'`."
    )


def _is_quantity(label: str) -> bool:
    return bool(_QUANTITY.fullmatch(unicodedata.normalize("NFKC", label).replace("−", "-")))


def class_names(labels: Sequence[str], locate: Locate) -> set[str]:
    """Returns the distinct labels. Two that look like one name typed two ways are an error."""
    variants: dict[str, str] = {}
    for label in dict.fromkeys(labels):
        folded = re.sub(r"\.0*$", "", unicodedata.normalize("NFKC", label).casefold())
        if variants.setdefault(folded, label) != label:
            raise InputError(
                f"{locate(labels.index(label))}, has the label {label!r}, and an earlier one "
                f"{variants[folded]!r}. Spell them alike, or clearly apart."
            )
    return set(variants.values())


def numbers(labels: Sequence[str], locate: Locate) -> list[float]:
    """Returns the labels as numbers. A comma marks decimals unless it may group thousands."""
    for index, label in enumerate(labels):
        if not _NUMBER.fullmatch(label) or not math.isfinite(float(label.replace(",", "."))):
            raise InputError(
                f"{locate(index)}: the label {label!r} is not a plain number. Correct or delete "
                "it; or, if the labels are names, pass `task='classification'`."
            )
    commas = [label for label in labels if "," in label]
    if commas and all(re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", label) for label in commas):
        raise InputError(
            f"{locate(labels.index(commas[0]))}: the comma in {commas[0]!r} may mark decimals or "
            "thousands. Write the numbers with a decimal point and no grouping."
        )
    return [float(label.replace(",", ".")) for label in labels]
