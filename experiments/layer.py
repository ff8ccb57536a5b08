"""Which parts of the input layer and the head earn their place, and which widths are best?"""

from pathlib import Path
from typing import Any

from experiments import models, runner
from experiments.results import Figures

BERT_LAYER: runner.Variants = {
    "norm, segments, no dropout (default)": {},
    "no norm": {"embedding_norm": "off"},
    "no scale and shift": {"embedding_norm": "plain"},
    "segments frozen": {"segments": "frozen"},
    "segments zeroed": {"segments": "zeroed"},
}
DROPOUT: runner.Variants = {
    "0.1 after the norm": {"embedding_dropout": 0.1},
    "0.1 before the norm": {"embedding_dropout": 0.1, "dropout_order": "before"},
    "0.3 after the norm": {"embedding_dropout": 0.3},
    "none (default)": {},
}
EPSILONS: runner.Variants = {
    "1e-5 in float32": {"precision": "float32"},
    "1e-5 in bfloat16": {"precision": "bfloat16"},
    "1e-12 in bfloat16": {"precision": "bfloat16", "epsilon": 1e-12},
}


def question(
    lab: runner.Lab,
    corpus: Path,
    tagged: Path | None = None,
    tagged_valid: Path | None = None,
    size: str = "tiny",
    steps: int = 600,
    length: int = 64,
    vocab_size: int = 4096,
) -> None:
    """Changes one thing at a time. With --tagged, a CoNLL file, dropout is judged by F1 too."""
    train = models.from_scratch(lab.work, corpus, size, steps, length, vocab_size)
    entity_f1 = models.entity_f1(lab.work, tagged, tagged_valid)
    width = models.width(size)

    def modern(**settings: Any) -> Figures:
        return train(**settings).figures()

    def bert(**settings: Any) -> Figures:
        return train(arch="bert", **settings).figures()

    def dropped(seed: int, **settings: Any) -> Figures:
        run = train(arch="bert", seed=seed, **settings)
        return run.figures() | entity_f1(run, seed)

    lab.compare("BERT's layer", bert, BERT_LAYER, "loss")
    lab.compare("dropout", dropped, DROPOUT, "loss", "f1")
    shapes: runner.Variants = {
        "tied, heads of 64, MLP 2× (default)": {},
        "untied head": {"tied_head": False},
        "heads of 32": {"num_heads": width // 32},
        "heads of 128": {"num_heads": width // 128},
        "MLP 4×": {"mlp_features": 4 * width},
        "MLP 8×": {"mlp_features": 8 * width},
    }
    lab.compare("head and widths", modern, shapes, "loss")
    lab.once("epsilon", lambda **settings: modern(seed=0, **settings), EPSILONS)


if __name__ == "__main__":
    runner.main(question)
