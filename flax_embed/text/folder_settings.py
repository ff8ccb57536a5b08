"""Every setting that a model folder may hold, and what we do about it.

No settings file is read but through `read_settings`, which checks it against this table. What is
carried over on saving is what `kept` and `uses` select.
"""

import dataclasses
from collections.abc import Mapping
from types import UnionType
from typing import Any, Literal, get_args, get_origin

from flax_embed._base.downloads import Source
from flax_embed._base.errors import InputError
from flax_embed._base.files import read_json

Settings = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Setting:
    """The values that a key may have, and what becomes of it on saving.

    Attributes:
      kind: The type of its value. A `range` is the whole numbers in it.
      only: If given, any other value asks for something that we do not compute, and is refused.
      saving: "restated" if our writers say it anew, "kept" if it is copied, and "use" if it is
        copied until the weights are trained further.
    """

    kind: Any = object
    only: tuple[object, ...] | None = None
    saving: Literal["restated", "kept", "use"] = "restated"


def _followed(kind: Any, keys: str) -> dict[str, Setting]:
    return dict.fromkeys(keys.split(), Setting(kind))


def _refused(keys: str, *, unless: tuple[object, ...] = ()) -> dict[str, Setting]:
    return dict.fromkeys(keys.split(), Setting(only=unless, saving="kept"))


def _stale(keys: str) -> dict[str, Setting]:
    """These describe the files that were read, and would be false of those that we write."""
    return _followed(object, keys)


_KEPT = Setting(saving="kept")
_KEPT_FLAG = Setting(bool, saving="kept")  # Followed too.
_USE = Setting(saving="use")
_SIZE, _ID = range(1, 2**31), range(2**31)
_LAYERS, _LABELS = range(1, 1001), range(1, 2**20)
_TOKEN = str | dict
_PROBLEM_TYPES = "single_label_classification", "multi_label_classification", "regression"
_ANY = "*"  # Stands for the keys that are not listed.

_CONFIG = {
    _ANY: _KEPT,  # transformers makes an attribute of an unknown key, which no layer reads.
    **_followed(str, "model_type tokenizer_class"),
    **_followed(_SIZE, "vocab_size hidden_size num_attention_heads max_position_embeddings"),
    **_followed(_LAYERS, "num_hidden_layers"),
    **_followed(_LABELS, "num_labels"),
    **_followed(_ID, "pad_token_id"),
    **_followed(bool, "tie_word_embeddings"),
    **_followed(dict, "flax_embed"),
    "architectures": Setting(list[str], saving="use"),
    "id2label": Setting(dict, saving="use"),
    "problem_type": Setting(only=_PROBLEM_TYPES, saving="use"),
    "sentence_transformers": Setting(dict, saving="use"),
    "sbert_ce_default_activation_function": Setting(str, saving="use"),
    **dict.fromkeys(("label2id", "_num_labels", "function_to_apply"), _USE),
    **dict.fromkeys(("finetuning_task", "task_specific_params"), _USE),
    **_refused("is_decoder is_causal add_cross_attention", unless=(False,)),
    **_refused("pruned_heads quantization_config auto_map", unless=({},)),
    **_refused("transformers_weights", unless=("model.safetensors",)),
    **_stale("dtype torch_dtype transformers_version _name_or_path _commit_hash"),
}
_BERT = {
    **_followed(_SIZE, "intermediate_size type_vocab_size"),
    **_followed(str, "hidden_act"),
    **_followed(float, "layer_norm_eps hidden_dropout_prob attention_probs_dropout_prob"),
    **_followed(float, "classifier_dropout"),
    **_refused("position_embedding_type", unless=("absolute",)),
}
_DISTILBERT = {
    **_followed(_SIZE, "dim n_heads hidden_dim"),
    **_followed(_LAYERS, "n_layers"),
    **_followed(str, "activation"),
    **_followed(float, "dropout attention_dropout seq_classif_dropout"),
}
_MODERNBERT = {
    **_followed(_SIZE, "intermediate_size global_attn_every_n_layers"),
    **_followed(_ID, "local_attention sliding_window"),
    **_followed(str, "hidden_activation classifier_activation"),
    **_followed(bool, "attention_bias mlp_bias norm_bias classifier_bias"),
    **_followed(float, "mlp_dropout embedding_dropout attention_dropout classifier_dropout"),
    **_followed(float, "norm_eps global_rope_theta local_rope_theta"),
    **_followed(dict, "rope_parameters rope_scaling"),
    **_followed(list[Literal["full_attention", "sliding_attention"]], "layer_types"),
    "classifier_pooling": Setting(only=("cls", "mean")),
    **_refused("decoder_bias", unless=(True,)),
}
_TOKENIZER = {
    _ANY: _KEPT,
    **_followed(str, "tokenizer_class"),
    **dict.fromkeys(("do_lower_case", "strip_accents", "tokenize_chinese_chars"), _KEPT_FLAG),
    **dict.fromkeys(("add_prefix_space", "trim_offsets", "split_special_tokens"), _KEPT_FLAG),
    **_followed(float, "model_max_length max_len"),
    **_followed(list[str], "model_input_names"),
    **_followed(_TOKEN, "pad_token unk_token cls_token sep_token mask_token bos_token eos_token"),
    **_followed(list[_TOKEN] | dict, "extra_special_tokens additional_special_tokens"),
    **_followed(dict, "added_tokens_decoder model_specific_special_tokens"),
    **_refused("truncation_side", unless=("right",)),
    **_refused("auto_map fast_tokenizer_files init_inputs", unless=([], {})),
    **_stale("add_bos_token add_eos_token backend is_local local_files_only name_or_path"),
    **_stale("tokenizer_file vocab_file merges_file special_tokens_map_file full_tokenizer_file"),
}
_TEXT_ONLY = tuple(
    {"text": {"method": "forward", "method_output_name": output}}
    for output in ("last_hidden_state", "logits")
)

TABLE: dict[str, Mapping[str, Setting]] = {
    # Enough of config.json to choose a tokenizer class, or one of the sections for a model type.
    "config.json": {_ANY: _KEPT, **_followed(str, "model_type tokenizer_class")},
    "bert": _CONFIG | _BERT,
    "roberta": _CONFIG | _BERT,
    "xlm-roberta": _CONFIG | _BERT,
    "distilbert": _CONFIG | _DISTILBERT,
    "modernbert": _CONFIG | _MODERNBERT,
    "flax_embed": _CONFIG | _followed(dict, "encoder"),
    "own": {
        _ANY: Setting(),
        **_followed(int, "format"),
        **_followed(str, "tokenizer"),
    },
    "rope_parameters": {
        **_followed(dict, "full_attention sliding_attention"),
        **_refused("rope_type", unless=("default",)),
    },
    "rope": {
        **_followed(float, "rope_theta factor"),
        **_refused("rope_type type", unless=("default", "linear", "yarn")),
        **_followed(_SIZE, "original_max_position_embeddings"),
        **_refused("partial_rotary_factor beta_slow", unless=(1,)),
        **_refused("beta_fast", unless=(32,)),
    },
    "tokenizer_config.json": _TOKENIZER,
    "special_tokens_map.json": _TOKENIZER,
    "added_tokens.json": {_ANY: Setting(_ID)},
    "token": {
        **_followed(str, "content __type"),
        **_followed(bool, "single_word lstrip rstrip normalized special"),
        **_followed(_ID, "id"),
    },
    "model.safetensors.index.json": {_ANY: Setting(), **_followed(dict[str, str], "weight_map")},
    "module": {
        **_followed(str, "type path"),
        **_stale("idx name"),
        **_refused("kwargs", unless=([],)),
    },
    "config_sentence_transformers.json": {
        _ANY: _KEPT,
        "model_type": Setting(only=("SentenceTransformer", "CrossEncoder"), saving="kept"),
        "prompts": Setting(dict[str, str | None], saving="kept"),
        "default_prompt_name": Setting(str, saving="kept"),
        "activation_fn": Setting(str, saving="kept"),
        **_followed(_SIZE, "truncate_dim"),
    },
    "sentence_bert_config.json": {
        **_followed(_SIZE, "max_seq_length"),
        **_followed(bool, "do_lower_case"),
        "transformer_task": Setting(only=("feature-extraction", "sequence-classification")),
        "module_output_name": Setting(only=("token_embeddings", "scores")),
        "modality_config": Setting(only=_TEXT_ONLY),
        **dict.fromkeys(("query_length", "document_length", "unpad_inputs"), _KEPT),
        **_refused("model_args tokenizer_args config_args processing_kwargs", unless=({},)),
        **_refused("model_kwargs processor_kwargs config_kwargs", unless=({},)),
        **_stale("backend"),
    },
    "Pooling": {
        **_followed(str | list[str], "pooling_mode"),
        **_followed(bool, "pooling_mode_mean_tokens pooling_mode_cls_token"),
        **_refused("pooling_mode_max_tokens pooling_mode_mean_sqrt_len_tokens", unless=(False,)),
        **_refused("pooling_mode_weightedmean_tokens pooling_mode_lasttoken", unless=(False,)),
        "include_prompt": _KEPT_FLAG,
        **_stale("word_embedding_dimension embedding_dimension"),
    },
    "Normalize": _refused("module_input_name module_output_name", unless=("sentence_embedding",)),
}


def _setting(section: str, key: str) -> Setting:
    """An unknown key is refused, unless the peer is known to pass over those of its section."""
    settings = TABLE[section]
    return settings.get(key) or settings.get(_ANY, Setting(only=()))


def fits(value: object, kind: Any) -> bool:
    """Whether a value from JSON has a type. A whole number is a float, and `True` is not a number.

    >>> fits([1, 2.5], list[float]), fits(True, int), fits(0, range(1, 9))
    (True, False, False)
    """
    origin, parts = get_origin(kind), get_args(kind)
    if isinstance(kind, range):
        return type(value) is int and value in kind
    if origin is Literal:
        return value in parts
    if origin is UnionType:
        return any(fits(value, part) for part in parts)
    if origin in (list, tuple):
        return isinstance(value, list | tuple) and all(fits(item, parts[0]) for item in value)
    if origin is dict:
        return isinstance(value, dict) and all(fits(item, parts[1]) for item in value.values())
    if kind in (int, float):
        return type(value) in (int, kind)
    return isinstance(value, kind)


def checked(settings: object, section: str, file: str) -> Settings:
    """Returns the settings of `file` if we can follow them all. Null stands for the default."""
    if not isinstance(settings, dict):
        raise InputError(f"Its {file} has {settings!r:.60} where a JSON object should be.")
    for key, value in settings.items():
        if value is None:
            continue
        setting, stated = _setting(section, key), f"Its {file} has `{key}={value!r:.100}`"
        if setting.only is not None and value not in setting.only:
            allowed = " or ".join(map(repr, setting.only))
            way_out = f"it is {allowed} or absent" if allowed else "it is absent"
            raise InputError(f"{stated}, which is not supported. A model loads if {way_out}.")
        if not fits(value, setting.kind):
            raise InputError(f"{stated}, where {_described(setting.kind)} should be.")
    return {
        key: value
        for key, value in settings.items()
        if value is not None or _setting(section, key) is _KEPT
    }


def _described(kind: Any) -> str:
    if isinstance(kind, range):
        return f"a whole number from {kind.start} to {kind.stop - 1:,}"
    return f"a value of type {kind.__name__ if isinstance(kind, type) else kind}"


def read_settings(source: Source, file: str, section: str | None = None) -> Settings:
    """Returns a file's checked settings, which are none if it is absent."""
    path = source.file(file)
    return {} if path is None else checked(read_json(path), section or file, file)


def kept(settings: Settings, section: str) -> Settings:
    """Returns the settings that are saved as they were read."""
    return {k: v for k, v in settings.items() if _setting(section, k).saving == "kept"}


def uses(settings: Settings, section: str) -> Settings:
    """Returns the settings that say what the present weights are for."""
    return {k: v for k, v in settings.items() if _setting(section, k).saving == "use"}
