"""Training runs that questions share, and the figures that are read from them."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

import flax_embed as fe
from experiments.results import Figures

BERT_TINY = "google/bert_uncased_L-2_H-128_A-2"
_OFF_PLATEAU = 1.5  # Nats under the unigram loss. A bag of words stays above this.


@dataclasses.dataclass(frozen=True)
class Run:
    """A finished run, and what its job returned."""

    folder: Path
    result: dict[str, Any]

    def curve(self, name: str) -> np.ndarray:
        """Returns one figure of each logged step."""
        lines = (self.folder / "metrics.jsonl").read_text(encoding="utf-8").splitlines()
        return np.array([record[name] for record in map(json.loads, lines) if name in record])

    def figures(self) -> Figures:
        """Returns a masked LM's held-out loss, and how its training went."""
        steps, losses = self.curve("step"), self.curve("loss")
        off = steps[losses < self.result["unigram_loss"] - _OFF_PLATEAU]
        return {
            "loss": self.result["valid_loss"],
            "unigram_loss": self.result["unigram_loss"],
            "training_loss": float(losses[-3:].mean()),
            **({"plateau_steps": int(off[0])} if len(off) else {}),
            "skipped_steps": int(self.curve("skipped_steps").sum()),
            "table_gradient": float(self.curve("embed/embedding/gradient_norm").max()),
            "curve": losses.round(2).tolist(),
        }


def _digest(content: Any) -> str:
    spelled = json.dumps(content, sort_keys=True, default=str)
    return hashlib.sha256(spelled.encode()).hexdigest()[:16]


def once(work: Path, job: Callable[..., Any], *inputs: Any, **settings: Any) -> Run:
    """Runs `job(*inputs, folder, **settings)` once, however many questions ask for it."""
    versions = [path.stat().st_mtime for path in inputs if isinstance(path, Path)]
    folder = work / _digest([job.__name__, inputs, versions, settings])
    returned = folder.with_suffix(".json")
    with FileLock(folder.with_suffix(".lock")):
        if not returned.exists():
            result = job(*inputs, folder, **settings)
            returned.write_text(json.dumps(result, default=vars), encoding="utf-8")
    return Run(folder, json.loads(returned.read_text(encoding="utf-8")))


def finish(work: Path, job: Callable[..., Any], *inputs: Any, steps: int, **settings: Any) -> Run:
    """Trains for so many steps, with no report and no score on the way."""
    return once(work, job, *inputs, steps=steps, eval_every=steps, report=False, **settings)


def opening(corpus: Path, characters: int) -> list[str]:
    """Returns a corpus's first passages, up to the one that reaches so many characters."""
    passages = []
    for passage, _ in fe.Corpus(corpus).passages():
        passages.append(passage)
        if (characters := characters - len(passage)) <= 0:
            break
    return passages


def write_lines(work: Path, lines: list[str]) -> Path:
    """Returns a text file of these lines, named for its content."""
    path = work / f"{_digest(lines)}.txt"
    if not path.exists():
        work.mkdir(parents=True, exist_ok=True)
        path.write_text("\n".join(lines), encoding="utf-8")
    return path


def width(size: Any) -> int:
    """Returns how wide a model of that size is."""
    return fe.EncoderConfig.preset("modern", size, vocab_size=1).features


def from_scratch(
    work: Path, corpus: Path, size: str, steps: int, length: int, vocab_size: int | None
) -> Callable[..., Run]:
    """Returns `train(**settings)`, which changes these settings and the defaults."""
    return functools.partial(
        finish,
        work,
        fe.train,
        corpus,
        size=size,
        steps=steps,
        max_length=length,
        vocab_size=vocab_size,
    )


def tagger(
    work: Path, model: Any, tagged: Path, valid: Path | None, steps: int, **settings: Any
) -> Run:
    """Fine-tunes on a CoNLL file, for half of `steps`."""
    return finish(
        work, fe.finetune, str(model), tagged, valid=valid, steps=-(-steps // 2), **settings
    )


def entity_f1(work: Path, tagged: Path | None, valid: Path | None) -> Callable[[Run, int], Figures]:
    """Returns a function from a run and a seed to its fine-tuned F1, if there is a CoNLL file."""

    def measure(run: Run, seed: int) -> Figures:
        if tagged is None:
            return {}
        steps = run.result["steps"]
        tuned = tagger(work, run.folder, tagged, valid, steps, learning_rate=1e-3, seed=seed)
        return {"f1": tuned.result["f1"]}

    return measure


def split(corpus: Path, tokenizer: fe.Tokenizer) -> tuple[Any, Any]:
    """Returns the training text and the held-out text, as `fe.train` divides them."""
    return fe.tokenize(fe.Corpus(corpus), tokenizer).hold_out()


def score(model: fe.Model, corpus: Path, length: int | None = None) -> Figures:
    """Scores held-out text in rows of `length`. Rare tokens are all but the commonest thousand."""
    text, held_out = split(corpus, model.tokenizer)
    examples = fe.evaluation_examples(held_out, model.tokenizer, length or model.max_length)
    scores = fe.score_tokens(model.encoder, examples)
    rare = scores.bands(text.counts).get("1001+")
    return {"loss": scores.summary()["loss"]} | ({"rare": rare["accuracy"]} if rare else {})
