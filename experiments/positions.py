"""Which position scheme learns best, and which survives rows longer than it was trained on?"""

from pathlib import Path
from typing import Any

import flax_embed as fe
from experiments import models, runner
from experiments.results import Figures

SCHEMES: runner.Variants = {
    "RoPE": {"positions": "rope"},
    "ALiBi, 8 heads": {"positions": "alibi", "num_heads": 8},
    "learned": {"positions": "learned"},
    "sinusoidal": {"positions": "sinusoidal", "combine": "add"},
    "none": {"positions": "none"},
    "sinusoidal, tokens not scaled": {
        "positions": "sinusoidal",
        "combine": "add",
        "scale_tokens": False,
    },
    "sinusoidal, concatenated": {"positions": "sinusoidal", "combine": "concat"},
    "learned, concatenated": {"positions": "learned", "combine": "concat"},
}
EXTEND: dict[str, Any] = {
    "in windows": None,
    "extrapolated": "extrapolate",
    "interpolated": "interpolate",
    "with YaRN": "yarn",
}
_WAYS = {
    "rope": ("extrapolated", "interpolated", "with YaRN"),
    "sinusoidal": ("extrapolated", "interpolated"),
    "learned": ("interpolated",),
    "alibi": ("extrapolated",),
    "none": ("extrapolated",),
}


def question(
    lab: runner.Lab,
    corpus: Path,
    size: str = "tiny",
    steps: int = 1000,
    length: int = 64,
    vocab_size: int = 4096,
) -> None:
    """Trains each scheme without the neighbour initialisation, which only some of them have."""
    train = models.from_scratch(lab.work, corpus, size, steps, length, vocab_size)

    def learning(**settings: Any) -> Figures:
        return train(neighbour_init=False, **settings).figures()

    def reading(way: str, **settings: Any) -> Figures:
        folder = train(neighbour_init=False, seed=0, **settings).folder

        def loss(times: int) -> float:
            model = fe.load(folder, max_length=times * length, extend=EXTEND[way])
            return models.score(model, corpus)["loss"]

        if EXTEND[way] is None:
            return dict.fromkeys(("loss_2x", "loss_4x"), loss(1))
        return {"loss_2x": loss(2), "loss_4x": loss(4)}

    def lengthened(seed: int, way: str, **settings: Any) -> Figures:
        source = train(neighbour_init=False, seed=0, **settings).folder
        rows = {"max_length": 4 * length, "extend": EXTEND[way]} if EXTEND[way] else {}
        more = {"from_model": source, "seed": seed, **rows}
        run = models.finish(lab.work, fe.train, corpus, steps=-(-steps // 10), **more)
        return {"loss": run.result["valid_loss"]}

    wide_heads = {"positions": "alibi", "num_heads": models.width(size) // 64}
    schemes = {**SCHEMES, "ALiBi, heads 64 wide": wide_heads}
    lab.compare("schemes", learning, schemes, "loss")
    # Two variants of sinusoids are judged against this one, so it is a baseline too.
    lab.repeat("schemes", learning, {"sinusoidal": SCHEMES["sinusoidal"]})
    ways = {
        f"{name}, {way}": {"way": way, **settings}
        for name, settings in schemes.items()
        for way in ("in windows", *_WAYS[settings["positions"]])
    }
    lab.once("longer rows", reading, ways)
    computed = {row: ways[row] for row in ways if row.rpartition(", ")[0] in ("RoPE", "sinusoidal")}
    lab.compare("rows of 4×, trained on", lengthened, computed, "loss")
    rivals = {row: ways[row] for row in ("RoPE, extrapolated", "RoPE, with YaRN")}
    lab.repeat("rows of 4×, trained on", lengthened, rivals)  # The default rests on these.


if __name__ == "__main__":
    runner.main(question)
