"""What overfits when a small text is read many times, as it is under the default budget?"""

from pathlib import Path
from typing import Any

from experiments import models, runner
from experiments.results import Figures

_CHARACTERS_A_TOKEN = 4


def question(
    lab: runner.Lab,
    corpus: Path,
    size: str = "tiny",
    steps: int = 600,
    length: int = 64,
    passes: int = 20,
) -> None:
    """Trains on so little of the corpus that the steps make about --passes over it."""
    characters = steps * 2048 * _CHARACTERS_A_TOKEN // passes
    passages = models.opening(corpus, 2 * characters)
    text, valid = (models.write_lines(lab.work, passages[first::2]) for first in (0, 1))
    train = models.from_scratch(lab.work, text, size, steps, length, None)
    width = models.width(size)

    def measure(**settings: Any) -> Figures:
        run = train(valid=valid, batch_size=max(2048 // length, 1), **settings)
        return run.figures() | {"passes": run.result["epochs"]}

    variants: runner.Variants = {
        "MLP 2×, no dropout (default)": {},
        "MLP 4×": {"mlp_features": 4 * width},
        "MLP 8×": {"mlp_features": 8 * width},
        "MLP 2×, a quarter more steps": {"steps": steps + steps // 4},  # As dear as MLP 4×.
        "dropout 0.1 in the input layer": {"embedding_dropout": 0.1},
        "dropout 0.1 throughout": {"dropout": 0.1},
    }
    lab.compare("a small text", measure, variants, "loss")


if __name__ == "__main__":
    runner.main(question)
