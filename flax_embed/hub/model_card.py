"""README.md: what a model is, what it was trained on, how it scores, and how to run it."""

import dataclasses
import json
import logging
import re
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path

from flax_embed._base.files import well_formed
from flax_embed._base.hashing import checksum
from flax_embed._base.storage import write_text
from flax_embed.encoder.config import EncoderConfig

logger = logging.getLogger(__name__)

FILE = "README.md"

Table = Sequence[Sequence[str]]
"""Rows of text, of which the first is the header."""

_SEAL = "<!-- flax_embed card {}, weights {} -->\n"
_SEALED = re.compile("(.*)" + _SEAL.format(r"(\w+)", r"(\w+)"), re.DOTALL)
_HUB_NAME = re.compile(r"[\w.-]+/[\w.-]+", re.ASCII)
_MARKUP = re.compile(r"[\\`*\[\]<>|#&~!$]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|@")
_LABELS_SHOWN = 100


@dataclasses.dataclass(frozen=True)
class Training:
    """What a run has to say of its model.

    Attributes:
      facts: Such as the sizes of the data, by name.
      scores: On the held-out data, beside the baselines.
      notes: What those come to, in sentences.
    """

    facts: Mapping[str, str]
    scores: Table = ()
    notes: Sequence[str] = ()


@dataclasses.dataclass(frozen=True)
class Card:
    """All that a card says.

    Attributes:
      config: The model's.
      base: The name of the model that it started from, if any.
      pairs: Whether it reads pairs of texts.
      sentence: Whether it is a sentence model.
      portable: Whether transformers can open it.
      training: What the run that made it found, if one did.
    """

    config: EncoderConfig
    base: str
    pairs: bool
    sentence: bool
    portable: bool
    training: Training | None = None

    def text(self, weights_checksum: str) -> str:
        """Returns the card, sealed with its own checksum and that of the weights' file."""
        import jinja2

        environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True)
        environment.filters["text"] = _as_text
        template = (resources.files(__package__) / "model_card.md").read_text(encoding="utf-8")
        hub_name = json.dumps(self.base) if _HUB_NAME.fullmatch(self.base) else ""
        body = environment.from_string(template).render(
            vars(self), outputs=self.config.outputs, hub_name=hub_name, shown=_LABELS_SHOWN
        )
        body = well_formed(body)
        return body + _SEAL.format(checksum([body.encode()]), weights_checksum)


def _as_text(text: str) -> str:
    """Keeps a user's label from being read as Markdown or HTML."""
    return _MARKUP.sub(r"\\\g<0>", re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", text))


def read_own(path: Path) -> str:
    """Returns a card that is just as we wrote it, or else nothing."""
    text = path.read_text(encoding="utf-8", errors="replace")
    match = _SEALED.fullmatch(text)
    return text if match and checksum([match[1].encode()]) == match[2] else ""


def describes(card: str, weights_checksum: str) -> bool:
    """Whether one of our cards was written for these weights."""
    match = _SEALED.fullmatch(card)
    return match is not None and match[3] == weights_checksum


def may_write(folder: Path) -> bool:
    """Whether a folder has no README.md that someone else wrote or edited."""
    return not (folder / FILE).exists() or bool(read_own(folder / FILE))


def write(folder: Path, text: str) -> None:
    """Writes a card, unless that would replace someone's own words."""
    if may_write(folder):
        write_text(folder / FILE, text)
    else:
        logger.warning("%s has been edited, so it stays, and may be out of date", folder / FILE)
