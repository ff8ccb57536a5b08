"""From a run.toml of format 2 to one of format 3."""

from typing import Any

from flax_embed.encoder.config import SIZES, EncoderConfig
from flax_embed.runner.recipe import BUDGETS

_FORMAT_2_FINETUNING = {
    "pooling": "cls",
    "head_init": "pretrained",
    "head_rate": 1.0,
    "token_dropout": 0.0,
    "label_smoothing": 0.0,
    "class_balance": 0.0,
}


def to_format_3(document: dict[str, Any]) -> dict[str, Any]:
    """Adds the tables that format 2 lacks, but for `[finished]`, which depends on the folder."""
    added = {"derived": _format_2_defaults(document), "data": {"first_format": 2}}
    if document.get("command") == "finetune":
        added["settings"] = _FORMAT_2_FINETUNING | document["settings"]
    return document | added


def _format_2_defaults(document: dict[str, Any]) -> dict[str, Any]:
    """Returns what format 2 derived from the other settings, for it did not say which were asked.

    A value that is just what the run would have derived is taken to be derived. Those that came
    from the hardware, the data or a pretrained model cannot be told, and stay.
    """
    settings = document["settings"]
    steps = settings.get("steps", 0)
    evaluations = 6 if document.get("command") == "finetune" else 10
    defaults = {"warmup_steps": round(0.05 * steps), "eval_every": -(-steps // evaluations)}
    defaults |= {"micro_batches": 1, "remat": False}
    if document["run"].keys() & BUDGETS:
        defaults["steps"] = steps
    if settings.keys() >= {"size", "arch", "positions", "init", "max_length"}:
        defaults |= _format_2_new_model(settings)
    return defaults


def _format_2_new_model(settings: dict[str, Any]) -> dict[str, Any]:
    size, arch, positions = settings["size"], settings["arch"], settings["positions"]
    preset = EncoderConfig.preset(arch, size, vocab_size=1, positions=positions)
    narrowing = (128 / SIZES[size][1]) ** 0.5
    informed = settings["init"] == "contexts"
    rate = 2e-3 if arch == "modern" or size == "tiny" else 1e-3
    shape = ("mlp_features", "position_layout", "scale_tokens", "embedding_norm", "segments")
    return {name: getattr(preset, name) for name in (*shape, "epsilon")} | {
        "positions": "rope" if arch == "modern" else "learned",
        "num_heads": max(preset.num_heads, 8) if positions == "alibi" else preset.num_heads,
        "combine": "concat" if (arch, positions) == ("modern", "sinusoidal") else "add",
        "batch_size": 2048 // settings["max_length"],
        "learning_rate": round(rate * narrowing, 5),
        "init": "normal" if "word_vectors" in settings else "contexts",
        "init_stddev": round(0.05 * narrowing, 4) if informed else 0.02,
        "embedding_rate": 0.75 if informed else 3.0,
        "embedding_dropout": settings.get("dropout", 0.0),
    }
