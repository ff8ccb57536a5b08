"""Builds the tokenizer that transformers builds from a folder.

Its classes for BERT, RoBERTa and XLM-R take only the vocabulary from tokenizer.json, and their
rules from tokenizer_config.json. Its generic class takes tokenizer.json as it stands.
"""

import base64
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from flax_embed._base.downloads import Source
from flax_embed._base.errors import InputError
from flax_embed._base.files import read_json, read_lines
from flax_embed.text.folder_settings import Settings, checked, kept, read_settings

GENERIC_CLASS = "PreTrainedTokenizerFast"
BERT_ROLES = {
    "pad_token": "[PAD]",
    "unk_token": "[UNK]",
    "cls_token": "[CLS]",
    "sep_token": "[SEP]",
    "mask_token": "[MASK]",
}
ROBERTA_ROLES = {
    "bos_token": "<s>",
    "eos_token": "</s>",
    "unk_token": "<unk>",
    "sep_token": "</s>",
    "pad_token": "<pad>",
    "cls_token": "<s>",
    "mask_token": "<mask>",
}
_CONFIG = "tokenizer_config.json"
_DESCRIPTION = "tokenizer.json"
_XLMR_UNK_ID = 3


class TokenizerFiles(NamedTuple):
    """What a folder says about its tokenizer."""

    backend: tokenizers.Tokenizer
    roles: dict[str, str]
    kept: Settings
    """What tokenizer_config.json is to hold again on saving."""
    max_length: float | None
    segments: bool
    """Whether the model is told which text of a pair a token belongs to."""


def template(
    first: tuple[str, int], last: tuple[str, int], pair: str = "$B:1 {last}:1"
) -> processors.PostProcessor:
    """Returns a post-processor that puts two tokens, with their ids, round a text; then `pair`."""
    single = f"{first[0]} $A {last[0]}"
    both = f"{single} {pair.format(last=last[0])}"
    return processors.TemplateProcessing(single, both, [first, last])


def bert_backend(
    ids: dict[str, int], normalizer: normalizers.Normalizer | None, unk_token: str = "[UNK]"
) -> tokenizers.Tokenizer:
    """Returns WordPiece with BERT's rules, and as yet no special tokens."""
    backend = tokenizers.Tokenizer(models.WordPiece(ids, unk_token=unk_token))
    backend.normalizer = normalizer
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return backend


def _bert(description: Settings, settings: Settings) -> tokenizers.Tokenizer:
    normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        strip_accents=settings.get("strip_accents"),
        lowercase=settings.get("do_lower_case", True),
    )
    unk_token = _token(settings["unk_token"]).content
    return bert_backend(description["model"]["vocab"], normalizer, unk_token)


def _roberta(description: Settings, settings: Settings) -> tokenizers.Tokenizer:
    model = description["model"]
    merges: Any = [tuple(m.split(" ") if isinstance(m, str) else m) for m in model["merges"]]
    backend = tokenizers.Tokenizer(models.BPE(model["vocab"], merges))
    prefix_space = settings.get("add_prefix_space", False)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)
    backend.decoder = decoders.ByteLevel()
    return backend


def _xlm_roberta(description: Settings, settings: Settings) -> tokenizers.Tokenizer:
    subwords = [(subword, score) for subword, score in description["model"]["vocab"]]
    backend = tokenizers.Tokenizer(models.Unigram(subwords, _XLMR_UNK_ID, byte_fallback=False))
    normalizer = description.get("normalizer") or {}
    for step in normalizer.get("normalizers", [normalizer]):
        if characters := step.get("precompiled_charsmap"):
            backend.normalizer = normalizers.Precompiled(base64.b64decode(characters))
    scheme = "always" if settings.get("add_prefix_space", True) else "never"
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
    )
    backend.decoder = decoders.Metaspace(prepend_scheme=scheme)
    return backend


_RoleTokens = Mapping[str, tuple[str, int]]  # Each role's token and id.


def _bert_processor(roles: _RoleTokens, settings: Settings) -> processors.PostProcessor:
    return template(roles["cls_token"], roles["sep_token"])


def _roberta_processor(roles: _RoleTokens, settings: Settings) -> processors.PostProcessor:
    flags = settings.get("trim_offsets", True), settings.get("add_prefix_space", False)
    return processors.RobertaProcessing(roles["sep_token"], roles["cls_token"], *flags)


def _xlm_roberta_processor(roles: _RoleTokens, settings: Settings) -> processors.PostProcessor:
    return template(roles["bos_token"], roles["eos_token"], "{last} $B {last}")


class _TokenizerClass(NamedTuple):
    """One of transformers' tokenizer classes."""

    kind: str
    build: Callable[[Settings, Settings], tokenizers.Tokenizer]
    post_processor: Callable[[_RoleTokens, Settings], processors.PostProcessor]
    roles: Mapping[str, str]
    segments: bool = False


_BERT = _TokenizerClass("WordPiece", _bert, _bert_processor, BERT_ROLES, segments=True)
_ROBERTA = _TokenizerClass("BPE", _roberta, _roberta_processor, ROBERTA_ROLES)
_XLM_ROBERTA = _TokenizerClass("Unigram", _xlm_roberta, _xlm_roberta_processor, ROBERTA_ROLES)
_CLASSES: dict[str, _TokenizerClass | None] = {
    "BertTokenizer": _BERT,
    "ElectraTokenizer": _BERT,
    "DistilBertTokenizer": _BERT._replace(segments=False),
    "RobertaTokenizer": _ROBERTA,
    "XLMRobertaTokenizer": _XLM_ROBERTA,
    "PreTrainedTokenizer": None,
    "TokenizersBackend": None,
}
_CLASS_OF_TYPE = {
    "bert": "BertTokenizer",
    "distilbert": "BertTokenizer",
    "electra": "BertTokenizer",
    "roberta": "RobertaTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
}
_FORCED_CLASS = {"modernbert": GENERIC_CLASS}  # transformers ignores the class that these name.


def read_tokenizer(source: Source, config: Settings) -> TokenizerFiles:
    """Reads a folder's tokenizer. `config` is its config.json, which may be empty."""
    settings = read_settings(source, _CONFIG)
    if "additional_special_tokens" in settings and not settings.get("extra_special_tokens"):
        settings["extra_special_tokens"] = settings.pop("additional_special_tokens")
    added = _listed_tokens(source, settings)
    name = settings.get("tokenizer_class") or config.get("tokenizer_class")
    own_class = _find_class(name, config.get("model_type"))
    path = source.file(_DESCRIPTION)
    with _reading(path or source.folder):
        if path is not None and own_class is None:
            backend = tokenizers.Tokenizer.from_file(str(path))
            in_file = backend.get_added_tokens_decoder()
            truncation = backend.truncation or {}
        else:
            description = _vocabulary_files(source) if path is None else read_json(path)
            kind = _kind(description["model"])
            own_class = own_class or (_BERT if kind == "WordPiece" else _ROBERTA)
            if own_class.kind != kind:
                raise InputError(
                    f"Its tokenizer class is for {own_class.kind}, but its vocabulary is for "
                    f'{kind}. Set `"tokenizer_class": "{GENERIC_CLASS}"` in {_CONFIG} to use '
                    f"{_DESCRIPTION} as it stands."
                )
            settings = {**own_class.roles, **settings}
            backend = own_class.build(description, settings)
            in_file = {t["id"]: _token(t, special=False) for t in description["added_tokens"]}
            truncation = description.get("truncation") or {}
    if "truncation_side" not in settings:
        side = truncation.get("direction", "right").lower()
        checked({"truncation_side": side}, _CONFIG, _DESCRIPTION)
    if "added_tokens_decoder" not in settings:
        added |= in_file

    named, unnamed = _special_tokens(settings)
    _add_tokens(backend, [added[i] for i in sorted(added)], [*named.values(), *unnamed])
    contents = {role: token.content for role, token in named.items()}
    if own_class is not None:
        with_ids: Any = {role: (t, backend.token_to_id(t)) for role, t in contents.items()}
        backend.post_processor = own_class.post_processor(with_ids, settings)
    roles = {role: token for role, token in contents.items() if role in ROBERTA_ROLES}
    carried = kept(settings, _CONFIG) | {k: t for k, t in contents.items() if k not in roles}
    if unnamed:  # Under the name that both transformers 4 and 5 read.
        carried["additional_special_tokens"] = [token.content for token in unnamed]
    segments = own_class is not None and own_class.segments
    if "model_input_names" in settings:
        segments = "token_type_ids" in settings["model_input_names"]
    max_length = settings.get("model_max_length", settings.get("max_len"))
    return TokenizerFiles(backend, roles, carried, max_length, segments)


def _find_class(name: str | None, model_type: str | None) -> _TokenizerClass | None:
    """Returns None for the generic class."""
    name = name or _CLASS_OF_TYPE.get(model_type or "", GENERIC_CLASS)
    if name.removesuffix("Fast") not in _CLASSES:
        known = ", ".join(known for known, rules in _CLASSES.items() if rules)
        raise InputError(
            f"Its tokenizer class is {name}; the supported classes are {known} and {GENERIC_CLASS}."
        )
    return _CLASSES[_FORCED_CLASS.get(model_type or "", name).removesuffix("Fast")]


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (InputError, OSError, MemoryError):
        raise
    except Exception as error:  # The library raises nothing narrower.
        raise InputError(f"The tokenizer in {path} is damaged: {error}") from None


def _vocabulary_files(source: Source) -> Settings:
    """Restates the files that came before tokenizer.json in its form."""
    model: Settings
    if path := source.file("vocab.txt"):
        model = {"vocab": {line.rstrip() or line: i for i, line in enumerate(read_lines(path))}}
    elif (path := source.file("vocab.json")) and (merges := source.file("merges.txt")):
        vocabulary, pairs = models.BPE.read_file(str(path), str(merges))
        model = {"vocab": vocabulary, "merges": pairs}
    else:
        raise source.lacks(
            f"It has neither {_DESCRIPTION}, nor vocab.txt, nor vocab.json with merges.txt. "
            "Saving its tokenizer with transformers writes the first."
        )
    return {"model": model, "added_tokens": []}


def _kind(model: Settings) -> str:
    """Older files do not name the type of their model."""
    if "merges" in model:
        return "BPE"
    return "Unigram" if isinstance(model["vocab"], list) else "WordPiece"


def _token(stored: str | Settings, *, special: bool = True) -> AddedToken:
    fields = checked({"content": stored} if isinstance(stored, str) else stored, "token", "token")
    if "content" not in fields:
        raise InputError(f"Its token {stored!r:.100} has no `content`.")
    flags = {k: v for k, v in fields.items() if k not in ("content", "id", "__type")}
    return AddedToken(fields["content"], **flags | ({"special": True} if special else {}))


def _listed_tokens(source: Source, settings: Settings) -> dict[int, AddedToken]:
    """Returns the added tokens outside tokenizer.json. Older files also update `settings`."""
    if "added_tokens_decoder" in settings:
        listed = settings["added_tokens_decoder"]
        if not all(map(str.isdecimal, listed)):
            raise InputError(f"Its {_CONFIG} has `added_tokens_decoder` keys that are not ids.")
        return {int(index): _token(token, special=False) for index, token in listed.items()}
    settings |= read_settings(source, "special_tokens_map.json")
    named, unnamed = _special_tokens(settings | {"additional_special_tokens": []})
    special = {token.content for token in (*named.values(), *unnamed)}
    return {
        index: AddedToken(word, special=word in special, normalized=word not in special)
        for word, index in read_settings(source, "added_tokens.json").items()
    }


def _special_tokens(settings: Settings) -> tuple[dict[str, AddedToken], list[AddedToken]]:
    """Returns the special tokens that have a role's name, and those that have none."""
    named = {role: settings[role] for role in ROBERTA_ROLES if settings.get(role)}
    for key, value in settings.items():
        if key.endswith("_token") and value and isinstance(value, str | dict):
            named[key] = value
    named |= settings.get("model_specific_special_tokens", {})
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens", [])
    if isinstance(extra, dict):
        named |= extra
        extra = []
    return {role: _token(token) for role, token in named.items()}, list(map(_token, extra))


def _add_tokens(backend: Any, listed: list[AddedToken], special: list[AddedToken]) -> None:
    """Adds those that it lacks, in order. A listed token's flags replace those that it had."""
    present = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    fresh = {t.content: t for t in listed if repr(t) != repr(present.get(t.content))}
    for token in special:
        if token.content not in present:
            fresh.setdefault(token.content, token)
    if fresh:
        backend.add_tokens(list(fresh.values()))
