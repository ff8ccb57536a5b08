"""How a fine-tuned model's input was read in training, so that it is read that way afterwards."""

import dataclasses
from typing import Any, Self

from flax_embed._base.errors import InputError
from flax_embed._base.options import LongText
from flax_embed.text.folder_settings import fits


@dataclasses.dataclass(frozen=True)
class InputRules:
    """The defaults of `predict` and `evaluate`. They are `flax_embed.inputs` in config.json.

    Attributes:
      text_column: The column that held the text, or None if the training data had no columns.
      pair_column: The column that held a pair's second text.
      label_column: The column that held the label.
      max_length: The most tokens that were read at once.
      long: What was done with longer texts.
    """

    text_column: str | None = None
    pair_column: str | None = None
    label_column: str | None = None
    max_length: int | None = None
    long: LongText = "windows"

    @property
    def columns(self) -> dict[str, str]:
        """The columns' names, by role."""
        names = {"text": self.text_column, "pair": self.pair_column, "label": self.label_column}
        return {role: name for role, name in names.items() if name is not None}

    @classmethod
    def from_json(cls, stored: Any) -> Self:
        """Reads what `to_json` wrote."""
        kinds = {field.name: field.type for field in dataclasses.fields(cls)}
        if not isinstance(stored, dict) or not all(
            name in kinds and fits(value, kinds[name]) for name, value in stored.items()
        ):
            raise InputError(f"Its `flax_embed.inputs` is not valid: {stored!r:.200}.")
        return cls(**stored)

    def to_json(self) -> dict[str, Any]:
        """Returns the rules that differ from a plain model's."""
        rules = dataclasses.asdict(self)
        return {name: rule for name, rule in rules.items() if rule != getattr(InputRules, name)}
