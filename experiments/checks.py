"""Do the usual checks on a model in training show what they are said to?"""

from pathlib import Path
from typing import Any

import numpy as np
from sklearn.manifold import TSNE

import flax_embed as fe
from experiments import models, runner
from experiments.results import Figures

_COMMON, _MAP_POINTS = 100, 500


def _errors(subject: Any, **batch: Any) -> int:
    return sum(found["severity"] == "error" for found in fe.doctor(subject, **batch)["findings"])


def question(
    lab: runner.Lab,
    corpus: Path,
    size: str = "tiny",
    steps: int = 600,
    length: int = 64,
    vocab_size: int = 4096,
) -> None:
    """Reads the runs of the default recipe, and plants faults in the first."""
    train = models.from_scratch(lab.work, corpus, size, steps, length, vocab_size)
    model = fe.load(train(seed=0).folder)
    text, held_out = models.split(corpus, model.tokenizer)
    packed = fe.PackedText(held_out, model.tokenizer, length)
    batch = fe.training_batch(packed, 0, batch_size=128, rate=0.15)

    def settling(seed: int, tenth: int) -> Figures:
        """How far the [CLS] statistics move from one tenth of the run to the next."""
        run = train(seed=seed)
        both = np.c_[run.curve("cls_mean_norm"), run.curve("cls_spread_norm")]
        before, after = (
            both[len(both) * t // 10 :][: len(both) // 10 or 1] for t in (tenth, tenth + 1)
        )
        return {"cls_drift": float(np.linalg.norm(after.mean(0) - before.mean(0)))}

    # Both stretches end before the rate falls, which would settle anything.
    stretches = {"the first fifth": {"tenth": 0}, "the middle fifth": {"tenth": 4}}
    lab.repeat("[CLS]", settling, stretches)

    def common(guessed: bool) -> Figures:
        guesses = model.encoder.logits(batch.rows, batch.targets).argmax(-1)
        ids = guesses if guessed else batch.labels
        among = np.isin(ids, np.argsort(-text.counts)[:_COMMON])
        return {"common_share": float(np.average(among, weights=batch.weights))}

    lab.once("guesses", common, {"the text": {"guessed": False}, "guesses": {"guessed": True}})

    def misfed(**fields: np.ndarray) -> Figures:
        rows = batch.rows._replace(**fields)
        total, count = fe.task_loss(model.encoder, batch._replace(rows=rows), None)
        errors = _errors(model, ids=rows.ids, positions=rows.positions)
        return {"loss": float(total / count), "errors": errors}

    faults: runner.Variants = {
        "none": {},
        "position ids all zero": {"positions": 0 * batch.rows.positions},
        "segment ids as token ids": {"ids": batch.rows.segments},
    }
    lab.once("faults in a batch", misfed, faults)

    table = np.asarray(model.encoder.embed.embedding[...])[-_MAP_POINTS:]
    odd = np.arange(len(table)) % 2 == 1

    def mapped(collapsed: np.ndarray) -> Figures:
        shrunk = table.mean(0) + 0.01 * (table - table.mean(0))
        changed = np.where(collapsed[:, None], shrunk, table)
        points = TSNE(random_state=0, perplexity=min(30, len(table) - 1)).fit_transform(changed)
        return {
            "map_spread": float(points.std()),
            "half_spread": float(points[odd].std(0).mean()),
            "errors": _errors(changed),
        }

    shares = {"none": odd & False, "every other row": odd, "all rows": odd | True}
    lab.once("t-SNE, rows collapsed", mapped, {row: {"collapsed": shares[row]} for row in shares})

    def cut(percentile: int) -> Figures:
        lengths = text.ends - text.starts
        limit = np.percentile(lengths, percentile, method="higher")
        kept = np.minimum(lengths, limit)
        return {
            "length": int(limit),
            "tokens_lost": float(1 - kept.sum() / lengths.sum()),
            "padding": float(1 - kept.mean() / limit),
        }

    lab.once("lengths", cut, {f"{p}th percentile": {"percentile": p} for p in (50, 90, 99)})


if __name__ == "__main__":
    runner.main(question)
