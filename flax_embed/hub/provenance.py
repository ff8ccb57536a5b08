"""Where a model's weights came from, and what they were measured against."""

import dataclasses
from pathlib import Path
from typing import Self

from flax_embed._base.downloads import Source
from flax_embed._base.errors import InputError
from flax_embed._base.hashing import checksum
from flax_embed._base.storage import PathLike
from flax_embed.hub import model_card
from flax_embed.text.folder_settings import Settings

BASELINE_FILE = "tfidf_baseline.npz"


@dataclasses.dataclass(frozen=True)
class Provenance:
    """What a folder says of its model's past.

    Attributes:
      base: The name that the model was loaded by. Of a folder, that is only its last part.
      card: The model card that we wrote, which holds for as long as the weights are the same.
      baseline: The simple models that `finetune` fitted on the same data, for `evaluate`.
    """

    base: str = ""
    card: str = ""
    baseline: bytes = dataclasses.field(default=b"", repr=False)

    @classmethod
    def read(cls, name: PathLike, source: Source, own: Settings) -> Self:
        """Takes `flax_embed` of config.json, which has the checksum of the model's baseline."""
        base = Path(name).resolve().name if Path(name).is_dir() else str(name)
        if not own:
            return cls(base)
        card = _optional(source, model_card.FILE)
        file = _optional(source, BASELINE_FILE) if "baseline" in own else None
        baseline = file.read_bytes() if file else b""
        intact = checksum([baseline]) == own.get("baseline")
        return cls(base, model_card.read_own(card) if card else "", baseline if intact else b"")


def _optional(source: Source, name: str) -> Path | None:
    """A model loads without these files, as from a cache that never held them."""
    try:
        path = source.file(name)
    except InputError:
        return None
    return path if path is not None and path.is_file() else None
