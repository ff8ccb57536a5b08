"""config.json, to and from `EncoderConfig`."""

import dataclasses
from typing import Any

from flax_embed.errors import InputError
from flax_embed.hub.families import FAMILIES
from flax_embed.model.config import EncoderConfig, Task

OWN_TYPE = "flax_embed"
FORMAT = 1

_CLASS_SUFFIXES: dict[Task, str] = {
    "masked_lm": "ForMaskedLM",
    "classification": "ForSequenceClassification",
    "regression": "ForSequenceClassification",
    "tagging": "ForTokenClassification",
    "none": "Model",
}
# Settings that change what a model computes, and the values that we implement.
_IMPLEMENTED: dict[str, tuple[object, ...]] = {
    "position_embedding_type": ("absolute", "sans_pos"),
    "is_decoder": (False,),
    "add_cross_attention": (False,),
    "decoder_bias": (True,),
    "quantization_config": (),
    "problem_type": ("single_label_classification", "regression"),
}
_TRAINING_ONLY = (
    "dropout",
    "attention_dropout",
    "embedding_dropout",
    "head_dropout",
    "dropout_order",
)


def from_json(settings: dict[str, Any]) -> EncoderConfig:
    """Reads a configuration, and refuses one that we would compute differently."""
    if settings.get("flax_embed", {}).get("format", FORMAT) > FORMAT:
        raise InputError("It was written by a newer flax_embed. Upgrade to open it.")
    kind = settings.get("model_type")
    if kind == OWN_TYPE:
        stored = settings["encoder"].items()
        return EncoderConfig(**{k: tuple(v) if isinstance(v, list) else v for k, v in stored})  # type: ignore[arg-type]
    if kind not in FAMILIES:
        raise InputError(f"Its type is {kind!r}; the supported types are {', '.join(FAMILIES)}.")
    for key, allowed in _IMPLEMENTED.items():
        if settings.get(key) not in (None, *allowed):
            raise InputError(f"It has `{key}={settings[key]!r}`, which is not supported.")

    spelling = FAMILIES[kind]
    fields: dict[str, Any] = {"family": kind, **spelling.defaults}
    fields |= {
        f: settings[key] for f, key in spelling.keys.items() if settings.get(key) is not None
    }
    for field in dataclasses.fields(EncoderConfig):
        if field.default is dataclasses.MISSING and field.name not in fields:
            raise InputError(f"Its config.json lacks `{spelling.keys[field.name]}`.")
    fields.setdefault("head_dropout", fields.get("dropout", 0.0))
    fields["tied_head"] = settings.get("tie_word_embeddings", True)
    if kind.endswith("roberta"):  # Its positions start after the padding id.
        fields["position_offset"] = fields["padding_id"] + 1
        fields["max_length"] -= fields["position_offset"]
    if kind == "modernbert":
        fields |= _modern_fields(settings, fields)
    return EncoderConfig(**fields, **_task_fields(settings))


def _task_fields(settings: dict[str, Any]) -> dict[str, Any]:
    name = (settings.get("architectures") or [""])[0]
    if not name.endswith(("ForSequenceClassification", "ForTokenClassification")):
        return {"task": "masked_lm"}  # If the weights turn out to have that head.
    unnamed = {str(i): f"LABEL_{i}" for i in range(settings.get("num_labels", 2))}
    names = settings.get("id2label") or unnamed
    labels = tuple(str(names[key]) for key in sorted(names, key=int))
    if name.endswith("ForTokenClassification"):
        return {"task": "tagging", "labels": labels}
    regression = len(labels) == 1 or settings.get("problem_type") == "regression"
    return {"task": "regression" if regression else "classification", "labels": labels}


def _modern_fields(settings: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
    every = settings.get("global_attn_every_n_layers", 3)
    layers = range(fields["num_layers"])
    kinds = settings.get("layer_types") or ["sliding" if i % every else "full" for i in layers]
    given = settings.get("rope_parameters") or {}
    full, local = (
        {
            "rope_theta": settings.get(old_key) or base,
            **(given.get(kind) or {}),
            **(settings.get("rope_scaling") or {}),
        }
        for kind, old_key, base in (
            ("full_attention", "global_rope_theta", 160_000.0),
            ("sliding_attention", "local_rope_theta", 10_000.0),
        )
    )
    types = {rope.get("rope_type", rope.get("type", "default")) for rope in (full, local)}
    if not types <= {"default", "linear"} or full.get("factor") != local.get("factor"):
        raise InputError(f"Its RoPE settings are not supported: {full}, {local}.")
    if settings.get("classifier_activation", "gelu") != fields.get("activation", "gelu"):
        raise InputError("Its head and its layers have different activations: not supported.")
    return {
        "embedding_norm": "on" if fields["norm_bias"] else "scale",
        "local_layers": tuple(i for i in layers if kinds[i].startswith("sliding")),
        "local_window": settings.get("local_attention", 128) // 2,
        "position_base": full["rope_theta"],
        "local_position_base": local["rope_theta"],
        "position_scale": full.get("factor", 1.0),
    }


def _family_json(config: EncoderConfig) -> dict[str, Any]:
    spelling = FAMILIES[config.family]
    settings = {
        "model_type": config.family,
        "architectures": [spelling.class_prefix + _CLASS_SUFFIXES[config.task]],
        **{key: getattr(config, field) for field, key in spelling.keys.items()},
        "max_position_embeddings": config.max_length + config.position_offset,
        "tie_word_embeddings": config.tied_head,
    }
    if config.labels:
        settings["id2label"] = {str(index): label for index, label in enumerate(config.labels)}
        settings["label2id"] = {label: index for index, label in enumerate(config.labels)}
    if config.task == "regression":
        settings["problem_type"] = "regression"
    if config.modern:  # Every default of transformers' here differs from ours, so all is written.
        scaling: dict[str, Any] = {"rope_type": "default"}
        if config.position_scale != 1:
            scaling = {"rope_type": "linear", "factor": float(config.position_scale)}
        settings |= {
            "classifier_activation": config.activation,
            "local_attention": 2 * config.local_window,
            "layer_types": [
                "sliding_attention" if index in config.local_layers else "full_attention"
                for index in range(config.num_layers)
            ],
            "rope_parameters": {
                "full_attention": {**scaling, "rope_theta": config.position_base},
                "sliding_attention": {**scaling, "rope_theta": config.local_position_base},
            },
        }
    return settings


def _inference_view(config: EncoderConfig) -> dict[str, Any]:
    """The fields that decide the outputs once training is over."""
    fields = {k: v for k, v in dataclasses.asdict(config).items() if k not in _TRAINING_ONLY}
    fields["segments"] = config.segments != "off"
    fields["task"] = "masked_lm" if config.task == "none" else config.task
    if config.positions == "learned":
        fields |= dict.fromkeys(("position_layout", "position_base", "position_scale"))
    return fields


def to_json(config: EncoderConfig) -> dict[str, Any]:
    """Writes the family's own configuration if reading it gives this model back.

    Otherwise the type is "flax_embed", which transformers refuses where it would have misread.
    """
    settings = _family_json(config)
    if _inference_view(from_json(settings)) == _inference_view(config):
        return settings
    return {"model_type": OWN_TYPE, "encoder": dataclasses.asdict(config)}
