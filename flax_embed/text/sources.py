"""Turns a folder or a Hugging Face name into a folder on disk."""

import re
from pathlib import Path

from flax_embed.errors import InputError
from flax_embed.storage import PathLike, finish_replacing, local_path

_TOKENIZER_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "vocab.txt",
]
# Data only: no pickle and no code is ever downloaded.
_MODEL_FILES = [
    "config.json",
    "model*.safetensors",
    "model.safetensors.index.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "*_Pooling/config.json",
]


def locate(source: PathLike, *, weights: bool = True) -> Path:
    """Returns the folder that holds `source`, downloading it if it is a name."""
    path = local_path(source)
    if path.is_dir():
        finish_replacing(path)
        return path
    if path.exists():
        raise InputError(f"{source} is a file. Give the folder that holds it.")
    if not isinstance(source, str) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source):
        raise InputError(f"The folder {source} does not exist.")

    import huggingface_hub

    patterns = _TOKENIZER_FILES + (_MODEL_FILES if weights else [])
    try:
        return Path(huggingface_hub.snapshot_download(source, allow_patterns=patterns))
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{source} is not a folder, and Hugging Face did not provide it: {reason}"
        ) from None
