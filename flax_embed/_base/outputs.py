"""What each kind of head outputs. Code below the runner asks these fields, never a head's name."""

import dataclasses
from typing import Literal

HeadName = Literal["masked_lm", "classification", "multi_label", "regression", "tagging", "none"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Outputs:
    """The structure of a head's outputs.

    Attributes:
      per_token: There is one for each token, not one for the whole text.
      over_vocabulary: It scores the vocabulary's tokens, not labels.
      continuous: It is a number to be read as it is, not the logits of a softmax.
      independent: Each label applies or does not, by the sigmoid of its own logit.
    """

    per_token: bool = False
    over_vocabulary: bool = False
    continuous: bool = False
    independent: bool = False


OUTPUTS: dict[HeadName, Outputs] = {
    "masked_lm": Outputs(per_token=True, over_vocabulary=True),
    "classification": Outputs(),
    "multi_label": Outputs(independent=True),
    "regression": Outputs(continuous=True),
    "tagging": Outputs(per_token=True),
}
"""An encoder whose head is "none" has no entry."""
