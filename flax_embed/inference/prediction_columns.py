"""A prediction as the cells that it adds to a record."""

import re
from typing import Any

from flax_embed.encoder.config import EncoderConfig

PREDICTION = "prediction"
PROBABILITY = "probability"


class PredictionColumns:
    """`prediction`, for labels its `probability`, and a numbered pair for each of the `top` ones.

    A classifier's likeliest label is its prediction, so its numbers begin at 2.
    """

    def __init__(self, config: EncoderConfig, top: int | None) -> None:
        assert config.outputs is not None
        self._outputs = config.outputs
        self._count = len(config.labels)
        self._ranks = range(1 if self._outputs.independent else 2, min(top or 0, self._count) + 1)
        self.names = [PREDICTION]
        if not (self._outputs.continuous or self._outputs.per_token):
            self.names.append(PROBABILITY)
        self.names += [f"{name}_{n}" for n in self._ranks for name in (PREDICTION, PROBABILITY)]

    @staticmethod
    def may_have(name: str) -> bool:
        """Whether some model's predictions have a column of this name."""
        return bool(re.fullmatch(rf"({PREDICTION}|{PROBABILITY})(_\d+)?", name))

    def cells(self, result: dict[str, Any]) -> dict[str, Any]:
        """Takes one result of `Model.predict`."""
        if self._outputs.per_token:
            values = [result["entities"]]
        elif self._outputs.continuous:
            values = [result["value"]]
        elif self._outputs.independent:
            values = [result["labels"], result["probabilities"]]
        else:
            values = [result["label"], result["probability"]]
        for rank in self._ranks:
            values += result["top"][rank - 1].values()
        return dict(zip(self.names, values, strict=True))

    def arrow_types(self) -> dict[str, Any]:
        """Returns each column's type, which a column of empty lists would not show."""
        import pyarrow

        text, number, index = pyarrow.string(), pyarrow.float64(), pyarrow.int64()
        if self._outputs.per_token:
            located = {"text": text, "start": index, "end": index}
            types = [pyarrow.list_(pyarrow.struct(located | {"label": text, PROBABILITY: number}))]
        elif self._outputs.continuous:
            types = [number if self._count == 1 else pyarrow.list_(number)]
        elif self._outputs.independent:
            types = [pyarrow.list_(text), pyarrow.list_(number)]
        else:
            types = [text, number]
        return dict(zip(self.names, types + [text, number] * len(self._ranks), strict=True))
