"""The files in which sentence-transformers says how a model makes a vector, or scores a pair."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path, PureWindowsPath

import numpy as np

from flax_embed._base.downloads import Source
from flax_embed._base.errors import InputError
from flax_embed._base.files import read_json
from flax_embed._base.options import Pooling
from flax_embed._base.storage import write_json
from flax_embed.text.folder_settings import Settings, checked, kept, read_settings

IDENTITY = "torch.nn.modules.linear.Identity"

_MODULES = "modules.json"
_GENERAL = "config_sentence_transformers.json"
_TEXT = "sentence_bert_config.json"
_TEXT_FILES = [
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
_POOLING_FLAGS: dict[str, Pooling] = {
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_cls_token": "cls",
}
_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "Identity": np.asarray,
    "Sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
}


@dataclasses.dataclass(frozen=True)
class SentenceRules:
    """A sentence model's own pooling, normalisation, length and text handling.

    Attributes:
      truncate_dim: How many of a vector's first features are returned, after it is normalised.
      kept: For each section of the folder's settings, those that are saved as they were read.
    """

    pooling: Pooling
    normalize: bool
    max_length: int
    lowercase: bool = False
    prompt: str = ""
    truncate_dim: int | None = None
    kept: Mapping[str, Settings] = dataclasses.field(default_factory=dict, compare=False)

    def write(self, folder: Path, features: int) -> None:
        """Writes the files that `read_rules` and sentence-transformers read."""
        modules = {"Transformer": "", "Pooling": "1_Pooling"}
        if self.normalize:
            modules["Normalize"] = "2_Normalize"
        flags = {flag: mode == self.pooling for flag, mode in _POOLING_FLAGS.items()}
        (folder / "1_Pooling").mkdir(exist_ok=True)
        pooling = {"word_embedding_dimension": features, **flags, **self.kept.get("Pooling", {})}
        write_json(folder / "1_Pooling/config.json", pooling)
        general = {} if self.truncate_dim is None else {"truncate_dim": self.truncate_dim}
        _write_common(folder, self, modules, {"max_seq_length": self.max_length}, general)


@dataclasses.dataclass(frozen=True)
class CrossEncoderRules:
    """How a cross-encoder's texts are prepared, and what is applied to its logits.

    Attributes:
      activation: The name of a PyTorch module. Only one that the folder states is applied.
      kept: As in `SentenceRules`. It is empty for a folder with no modules.json.
    """

    activation: str = "Identity"
    max_length: int | None = None
    lowercase: bool = False
    prompt: str = ""
    kept: Mapping[str, Settings] = dataclasses.field(default_factory=dict, compare=False)

    def activate(self, logits: np.ndarray) -> np.ndarray:
        """Returns the scores."""
        return _ACTIVATIONS[self.activation](logits)

    def write(self, folder: Path) -> None:
        """Writes the files that it was read from. Its length is saved as the tokenizer's."""
        if self.kept:
            task = {"transformer_task": "sequence-classification"}
            _write_common(folder, self, {"Transformer": ""}, task, {})


Rules = SentenceRules | CrossEncoderRules


def _write_common(
    folder: Path, rules: Rules, modules: Mapping[str, str], text: Settings, general: Settings
) -> None:
    general = rules.kept.get(_GENERAL, {}) | general
    if _default_prompt(general) != rules.prompt:
        prompts = general.get("prompts", {}) | {"default": rules.prompt}
        general |= {"prompts": prompts, "default_prompt_name": "default"}
    write_json(folder / _GENERAL, general)
    text = rules.kept.get(_TEXT, {}) | text | {"do_lower_case": rules.lowercase}
    write_json(folder / _TEXT, text)
    listing = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (kind, path) in enumerate(modules.items())
    ]
    write_json(folder / _MODULES, listing)


def read_rules(
    source: Source, config: Settings, default_length: int, longest: int
) -> tuple[SentenceRules | None, CrossEncoderRules | None]:
    """Returns the rules of a folder whose config.json is `config`. A plain model has neither."""
    stated = config.get("sentence_transformers", {}).get("activation_fn")
    activation = stated or config.get("sbert_ce_default_activation_function")
    path = source.file(_MODULES)
    if path is None:
        return None, CrossEncoderRules(_activation_name(activation)) if activation else None

    general = read_settings(source, _GENERAL)
    scores_pairs = general.get("model_type") == "CrossEncoder"
    paths = _module_paths(read_json(path), scores_pairs)
    text = next(filter(None, (read_settings(source, name, _TEXT) for name in _TEXT_FILES)), {})
    task = "sequence-classification" if scores_pairs else "feature-extraction"
    if text.get("transformer_task", "feature-extraction") != task:
        raise InputError(f"Its modules need `transformer_task={task!r}` in {_TEXT}.")
    carried = {_GENERAL: kept(general, _GENERAL), _TEXT: kept(text, _TEXT)}
    length = min(text.get("max_seq_length", default_length), longest)
    lowercase = text.get("do_lower_case", False)
    prompt = _default_prompt(general)
    if scores_pairs:
        name = _activation_name(general.get("activation_fn") or activation or IDENTITY)
        return None, CrossEncoderRules(name, length, lowercase, prompt, carried)

    pooling = _module_settings(source, paths, "Pooling")
    if not pooling:
        raise source.lacks(f"It has no pooling settings in {paths['Pooling']}/config.json.")
    if prompt and not pooling.get("include_prompt", True):
        raise InputError("It leaves its prompt out of the pooling, which is not supported.")
    if normalize := "Normalize" in paths:
        _module_settings(source, paths, "Normalize")
    carried["Pooling"] = kept(pooling, "Pooling")
    mode = _pooling_mode(pooling)
    features = general.get("truncate_dim")
    return SentenceRules(mode, normalize, length, lowercase, prompt, features, carried), None


def _module_paths(listing: object, scores_pairs: bool) -> dict[str, str]:
    """Returns each module's subfolder."""
    if not isinstance(listing, list):
        raise InputError(f"Its {_MODULES} is not a list of modules.")
    kinds = []
    paths = []
    for module in (checked(module, "module", _MODULES) for module in listing):
        kind = module.get("type", "")
        path = PureWindowsPath(module.get("path", ""))
        if path.anchor or ".." in path.parts:
            raise InputError(f"Its {_MODULES} has the path {module['path']!r}, outside the folder.")
        kinds.append(kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind)
        paths.append("/".join(path.parts))
    pooled = ["Transformer", "Pooling"]
    if kinds not in ([["Transformer"]] if scores_pairs else [pooled, [*pooled, "Normalize"]]):
        raise InputError(
            f"Its modules are {kinds}; only pooling and Normalize are supported, "
            "and for a cross-encoder the Transformer alone."
        )
    if paths[0]:
        raise InputError(
            f"Its Transformer is in {paths[0]}. Save it again with sentence-transformers."
        )
    return dict(zip(kinds, paths, strict=True))


def _module_settings(source: Source, paths: Mapping[str, str], kind: str) -> Settings:
    return read_settings(source, f"{paths[kind]}/config.json", kind) if paths[kind] else {}


def _pooling_mode(settings: Settings) -> Pooling:
    flagged = [mode for flag, mode in _POOLING_FLAGS.items() if settings.get(flag)]
    modes = settings.get("pooling_mode", flagged or "mean")
    for mode in _POOLING_FLAGS.values():
        if modes in (mode, [mode]):
            return mode
    raise InputError(f"Its pooling is {modes}; only mean and cls are supported.")


def _default_prompt(general: Settings) -> str:
    name = general.get("default_prompt_name")
    prompts = general.get("prompts", {})
    if name not in (None, "query", "document", *prompts):  # The two are always defined.
        raise InputError(f"Its default prompt {name!r} is not among its prompts, {list(prompts)}.")
    return prompts.get(name) or ""


def _activation_name(path: object) -> str:
    name = str(path).rpartition(".")[2]
    if not str(path).startswith("torch.nn.") or name not in _ACTIVATIONS:
        raise InputError(
            f"Its activation is {path!r}; those supported are torch.nn's {', '.join(_ACTIVATIONS)}."
        )
    return name
