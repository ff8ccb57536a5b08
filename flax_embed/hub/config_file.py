"""config.json, to and from `EncoderConfig`."""

import dataclasses
import re
from contextlib import suppress
from typing import Any

from flax_embed._base.errors import InputError, check_positive
from flax_embed._base.outputs import HeadName
from flax_embed.encoder.config import EncoderConfig, Family
from flax_embed.encoder.heads import head_activation
from flax_embed.hub.families import FAMILIES
from flax_embed.hub.sentence import IDENTITY
from flax_embed.text.folder_settings import Settings, checked, fits

OWN_TYPE = "flax_embed"
FORMAT = 1
FILE = "config.json"

_CONTINUOUS = "regression"  # transformers' `problem_type` for outputs that are read as they are.
_INDEPENDENT = "multi_label_classification"
_CLASS_SUFFIXES: dict[HeadName, str] = {
    "masked_lm": "ForMaskedLM",
    "classification": "ForSequenceClassification",
    "multi_label": "ForSequenceClassification",
    "regression": "ForSequenceClassification",
    "tagging": "ForTokenClassification",
    "none": "Model",
}
# transformers takes these names in every family, before the family's own.
_ALIASES = {name: FAMILIES["bert"].keys[name] for name in ("features", "num_heads", "num_layers")}
_TRAINING_ONLY = re.compile("dropout|reuse_pooler")  # Searched for in the fields' names.
_FIELDS = {field.name: field for field in dataclasses.fields(EncoderConfig)}
_REQUIRED = [name for name, field in _FIELDS.items() if field.default is dataclasses.MISSING]
_STRUCTURE = {name for table in FAMILIES.values() for name in table.structure}


def check(stored: object) -> Settings:
    """Returns the contents of config.json, and refuses what we would compute differently."""
    settings = checked(stored, FILE, FILE)
    if checked(settings.get("flax_embed") or {}, "own", FILE).get("format", FORMAT) > FORMAT:
        raise InputError("It was written by a newer flax_embed. Upgrade to open it.")
    kind = settings.get("model_type")
    if kind not in (*FAMILIES, OWN_TYPE):
        raise InputError(f"Its type is {kind!r}; the supported types are {', '.join(FAMILIES)}.")
    return checked(settings, str(kind), FILE)


def from_json(settings: Settings) -> EncoderConfig:
    """Reads the settings that `check` returns."""
    kind = settings["model_type"]
    if kind == OWN_TYPE:
        return _own_config(settings.get("encoder", {}))
    table = FAMILIES[kind]
    fields: dict[str, Any] = {"family": kind, **table.structure, **table.defaults}
    for keys in (table.keys, _ALIASES):
        fields |= {field: settings[key] for field, key in keys.items() if key in settings}
    if missing := [name for name in _REQUIRED if name not in fields]:
        raise InputError(f"Its config.json lacks `{table.keys[missing[0]]}`.")
    fields.setdefault("head_dropout", fields.get("dropout", 0.0))
    fields["tied_head"] = settings.get("tie_word_embeddings", True)
    if kind.endswith("roberta"):  # Its positions start after the padding id.
        fields["position_offset"] = fields["padding_id"] + 1
        fields["max_length"] -= fields["position_offset"]
    if kind == "modernbert":
        fields |= _modern_fields(settings, fields)
    return EncoderConfig(**fields, **_task_fields(settings))


def _own_config(stored: Settings) -> EncoderConfig:
    """Reads our own type. A field of structure that it leaves out is as its family has it."""
    for name, value in stored.items():
        if name not in _FIELDS or not fits(value, _FIELDS[name].type):
            raise InputError(f"Its {FILE} has `encoder.{name}={value!r:.100}`, which is not valid.")
    if missing := [name for name in _REQUIRED if name not in stored]:
        raise InputError(f"Its {FILE} lacks `encoder.{missing[0]}`.")
    values: Settings = {k: tuple(v) if isinstance(v, list) else v for k, v in stored.items()}
    return EncoderConfig(**_structure(stored.get("family", EncoderConfig.family)) | values)


def _structure(family: Family) -> Settings:
    """Returns every field that some family's code fixes, as this family has it."""
    return {name: _FIELDS[name].default for name in _STRUCTURE} | dict(FAMILIES[family].structure)


def _task_fields(settings: dict[str, Any]) -> dict[str, Any]:
    name = (settings.get("architectures") or [""])[0]
    if not name.endswith(("ForSequenceClassification", "ForTokenClassification")):
        return {"task": "masked_lm"}  # If the weights turn out to have that head.
    unnamed = {str(i): f"LABEL_{i}" for i in range(settings.get("num_labels", 2))}
    names = settings.get("id2label") or unnamed
    count = settings.get("num_labels", len(names))
    if names.keys() != set(map(str, range(count))):
        raise InputError(f"Its `id2label` does not name the ids from 0 to {count - 1}.")
    labels = tuple(str(names[str(index)]) for index in range(count))
    if name.endswith("ForTokenClassification"):
        return {"task": "tagging", "labels": labels}
    if settings.get("problem_type") == _INDEPENDENT:
        return {"task": "multi_label", "labels": labels}
    regression = len(labels) == 1 or settings.get("problem_type") == _CONTINUOUS
    return {"task": "regression" if regression else "classification", "labels": labels}


def _modern_fields(settings: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
    every = settings.get("global_attn_every_n_layers", 3)
    layers = range(fields["num_layers"])
    kinds = settings.get("layer_types") or ["sliding" if i % every else "full" for i in layers]
    if len(kinds) != len(layers):
        raise InputError(f"Its `layer_types` lists {len(kinds)} layers of its {len(layers)}.")
    full_base, scaling = _rope(settings, "full_attention", "global_rope_theta", 160_000.0)
    local_base, local_scaling = _rope(settings, "sliding_attention", "local_rope_theta", 10_000.0)
    if scaling != local_scaling:
        raise InputError("Its global and local layers scale RoPE differently: not supported.")
    if settings.get("classifier_activation", "gelu") != fields.get("activation", "gelu"):
        raise InputError("Its head and its layers have different activations: not supported.")
    return {
        "embedding_norm": "on" if fields["norm_bias"] else "scale",
        "local_layers": tuple(i for i in layers if kinds[i].startswith("sliding")),
        "local_window": settings.get("sliding_window", settings.get("local_attention", 128) // 2),
        "position_base": full_base,
        "local_position_base": local_base,
        **scaling,
    }


def _rope(
    settings: Settings, layer_type: str, old_key: str, default: float
) -> tuple[float, Settings]:
    """Returns RoPE's base, which transformers 4 kept under `old_key`, and its scaling's fields."""
    parameters = checked(settings.get("rope_parameters", {}), "rope_parameters", FILE)
    rope = checked(parameters.get(layer_type, {}) | settings.get("rope_scaling", {}), "rope", FILE)
    kind = rope.get("rope_type", rope.get("type", "default"))
    base: Any = rope.get("rope_theta", settings.get(old_key, default))
    scale = 1.0 if kind == "default" else rope.get("factor", 0)
    check_positive(rope_theta=base, factor=scale)
    trained = rope.get("original_max_position_embeddings", settings["max_position_embeddings"])
    return base, {"position_scale": scale, "yarn_length": trained if kind == "yarn" else 0}


def _global_period(config: EncoderConfig) -> int | None:
    """Returns the n for which just every nth layer is global. Given None, transformers 4 fails,
    where it would have misread the model."""
    layers = range(config.num_layers)
    for period in range(1, config.num_layers + 1):
        if set(config.local_layers) == {index for index in layers if index % period}:
            return period
    return None


def _family_json(config: EncoderConfig) -> dict[str, Any]:
    table = FAMILIES[config.family]
    settings = {
        "model_type": config.family,
        "architectures": [table.class_prefix + _CLASS_SUFFIXES[config.task]],
        **{key: getattr(config, field) for field, key in table.keys.items()},
        "max_position_embeddings": config.max_length + config.position_offset,
        "tie_word_embeddings": config.tied_head,
    }
    if config.labels:
        settings["id2label"] = {str(index): label for index, label in enumerate(config.labels)}
        settings["label2id"] = {label: index for index, label in enumerate(config.labels)}
    if config.outputs is not None and config.outputs.continuous:
        # Each library would otherwise take a sigmoid of the value.
        settings["problem_type"] = _CONTINUOUS
        settings["sentence_transformers"] = {"activation_fn": IDENTITY}
    if config.outputs is not None and config.outputs.independent:
        settings["problem_type"] = _INDEPENDENT
    if config.family == "modernbert":  # transformers' defaults all differ from ours.
        if config.rope_scaling["rope_type"] != "default":
            settings["rope_scaling"] = config.rope_scaling
        settings |= {
            "classifier_activation": config.activation,
            "local_attention": 2 * config.local_window,
            "layer_types": [
                "sliding_attention" if index in config.local_layers else "full_attention"
                for index in range(config.num_layers)
            ],
            "rope_parameters": {
                "full_attention": config.rope_parameters(local=False),
                "sliding_attention": config.rope_parameters(local=True),
            },
            # transformers 4 reads these and `rope_scaling`, in place of the two above.
            "global_attn_every_n_layers": _global_period(config),
            "global_rope_theta": config.position_base,
            "local_rope_theta": config.local_position_base,
        }
    return settings


def _inference_view(config: EncoderConfig) -> dict[str, Any]:
    """The fields that decide the outputs once training is over."""
    if config.outputs is None:  # config.json does not tell this from a masked LM; the weights do.
        config = dataclasses.replace(config, task="masked_lm")
    fields = {k: v for k, v in dataclasses.asdict(config).items() if not _TRAINING_ONLY.search(k)}
    fields["segments"] = config.segments != "off"
    fields |= dict.fromkeys(("head_activation", "pooler_activation"), head_activation(config))
    if config.positions == "learned":
        fields |= dict.fromkeys(("position_layout", "position_base", "position_scale"))
    return fields


def to_json(config: EncoderConfig) -> dict[str, Any]:
    """Writes the family's own configuration if reading it gives this model back.

    Otherwise the type is "flax_embed", which transformers refuses where it would have misread.
    That states only such structure as differs from the family's, so earlier versions read the rest.
    """
    settings = _family_json(config)
    with suppress(InputError):  # The family's own model may not exist in this shape.
        if _inference_view(from_json(settings)) == _inference_view(config):
            return settings
    implied = (_structure(config.family) | {"yarn_length": 0}).items()
    own = {k: v for k, v in dataclasses.asdict(config).items() if (k, v) not in implied}
    return {"model_type": OWN_TYPE, "encoder": own}
