"""A model's scores beside the baselines', as a result's keys, as tables and in words."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from flax_embed._base.errors import IN_RESULT
from flax_embed.diagnostics.assessment import Assessment

logger = logging.getLogger(__name__)

Result = Mapping[str, Any]
Table = list[list[str]]

SCORE_NAMES = {
    "f1": "entity F1",
    "micro_f1": "micro-F1",
    "accuracy": "accuracy",
    "macro_f1": "macro-F1",
    "r2": "R²",
    "spearman": "Spearman",
    "rmse": "RMSE",
}
_CLEAR_GAIN = 0.03
_CLEAR_FALL = 0.8
_BASELINES = {"tfidf": "TF-IDF linear model", "majority": "majority class", "mean": "mean value"}


def compared(model: Assessment, baselines: Mapping[str, Assessment], main: str) -> dict[str, Any]:
    """Returns a result's `baseline` and `per_class`. A baseline `wins` by the `main` score."""
    rivals = {
        name: {key: score for key, score in found.scores.items() if key in SCORE_NAMES}
        for name, found in baselines.items()
    }
    per_class = {name: dict(scores) for name, scores in model.per_class.items()}
    if "tfidf" in baselines:
        for name, scores in per_class.items():
            scores["tfidf_f1"] = baselines["tfidf"].per_class.get(name, {}).get("f1", 0.0)
    return {"baseline": rivals | _verdict(model.scores, rivals, main), "per_class": per_class}


def _verdict(scores: Result, rivals: Mapping[str, Result], main: str) -> dict[str, Any]:

    def best(key: str) -> tuple[str, float]:
        name = max(rivals, key=lambda name: rivals[name][key])
        return _BASELINES[name], rivals[name][key]

    (rival, theirs), ours = best(main), scores[main]
    if wins := theirs > ours:
        verdict = (
            f"The baseline wins: the {rival} has {SCORE_NAMES[main]} {theirs:.3f}, and this model "
            f"{ours:.3f}. Try a larger pretrained model or more epochs, or use the simpler one."
        )
        logger.warning(verdict, extra=IN_RESULT)
    else:
        relation = "beats" if round(ours, 3) > round(theirs, 3) else "only ties with"
        figures = f"{SCORE_NAMES[main]} {ours:.3f} against {theirs:.3f}"
        verdict = f"The model {relation} the {rival}: {figures}."
        if "accuracy" in scores and best("accuracy")[1] > scores["accuracy"]:
            verdict += f" On accuracy, the {best('accuracy')[0]} wins."
    return {"wins": wins, "verdict": verdict}


def score_table(result: Result) -> Table:
    """Returns the model's scores above each baseline's."""
    keys = [key for key in SCORE_NAMES if key in result]
    baseline = result["baseline"]
    rows = {"this model": result} | {v: baseline[k] for k, v in _BASELINES.items() if k in baseline}
    return [
        ["", *(SCORE_NAMES[key] for key in keys)],
        *(
            [name, *(f"{row[k]:.4g}" if k == "rmse" else f"{row[k]:.3f}" for k in keys)]
            for name, row in rows.items()
        ),
    ]


def class_table(result: Result) -> Table:
    """Returns each class's scores, from the lowest F1 up, or nothing if there are no classes."""
    if not (classes := result["per_class"]):
        return []
    columns = {"precision": "precision", "recall": "recall", "f1": "F1", "tfidf_f1": "TF-IDF's F1"}
    keys = [key for key in columns if key in next(iter(classes.values()))]
    ranked = sorted(classes.items(), key=lambda item: item[1]["f1"])
    return [
        ["label", "examples", *(columns[key] for key in keys)],
        *([name, f"{row['support']:,}", *(f"{row[k]:.3f}" for k in keys)] for name, row in ranked),
    ]


def notes(result: Result) -> list[str]:
    """Returns what a result comes to, in sentences."""
    found = [result["baseline"]["verdict"]]
    return (
        [*found, still_improving_note(result["epochs"])] if result.get("still_improving") else found
    )


def still_improving(records: Sequence[Mapping[str, float]], main: str) -> bool:
    """Whether a run ended on its best score, after a clear gain over its last third.

    The falling learning rate alone brings a small one. A score that is still 0 shows no gain, so a
    clear fall in the loss counts too.
    """
    scored = [record for record in records if f"valid_{main}" in record]
    if len(scored) < 2:
        return False
    last = scored[-1]
    earlier = [record for record in scored if record["step"] <= 0.7 * last["step"]] or scored[:1]
    best = max(record[f"valid_{main}"] for record in earlier)
    gain = last[f"valid_{main}"] - best
    lowest = min(record.get("valid_loss", 0) for record in earlier)
    is_best = all(record[f"valid_{main}"] <= last[f"valid_{main}"] for record in scored)
    return is_best and (gain > _CLEAR_GAIN or last.get("valid_loss", 0) < _CLEAR_FALL * lowest)


def still_improving_note(epochs: float) -> str:
    """Says that a run of so many epochs was too short."""
    return f"The run was still improving at its end, after {epochs:.3g} epochs. Try twice as many."
