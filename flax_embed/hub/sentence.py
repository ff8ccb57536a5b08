"""The files in which sentence-transformers says how a model makes a text's vector."""

import dataclasses
from pathlib import Path
from typing import Self

from flax_embed.errors import InputError
from flax_embed.options import Pooling
from flax_embed.storage import write_json
from flax_embed.text.files import read_json

_POOLING_FLAGS: dict[str, Pooling] = {
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_cls_token": "cls",
}


@dataclasses.dataclass(frozen=True)
class SentenceRules:
    """A sentence-transformers folder's own pooling, normalisation, length and text handling."""

    pooling: Pooling
    normalize: bool
    max_length: int
    lowercase: bool = False
    prompt: str = ""

    @classmethod
    def read(cls, folder: Path, model_length: int) -> Self | None:
        """Returns the folder's rules, or None if it is a plain model."""
        if not (folder / "modules.json").exists():
            return None
        modules = read_json(folder / "modules.json")
        paths = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
        if list(paths) not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
            raise InputError(
                f"Its modules are {list(paths)}; only pooling and Normalize are supported."
            )
        pooling = read_json(folder / paths["Pooling"] / "config.json")
        flags = [key for key, on in pooling.items() if key.startswith("pooling_mode_") and on]
        modes = [_POOLING_FLAGS.get(flag, flag) for flag in flags] or [pooling.get("pooling_mode")]
        if modes not in (["mean"], ["cls"]):
            raise InputError(f"Its pooling is {modes}; only mean and cls are supported.")
        text, general, tokenizer = (
            read_json(folder / name, optional=True)
            for name in (
                "sentence_bert_config.json",
                "config_sentence_transformers.json",
                "tokenizer_config.json",
            )
        )
        prompt = (general.get("prompts") or {}).get(general.get("default_prompt_name")) or ""
        if prompt and not pooling.get("include_prompt", True):
            raise InputError("It leaves its prompt out of the pooling, which is not supported.")
        length = text.get("max_seq_length") or tokenizer.get("model_max_length") or model_length
        return cls(
            pooling="mean" if modes == ["mean"] else "cls",
            normalize="Normalize" in paths,
            max_length=int(min(length, model_length)),
            lowercase=text.get("do_lower_case", False),
            prompt=prompt,
        )

    def prepare(self, text: str) -> str:
        """Returns a text as sentence-transformers would hand it to the tokenizer."""
        text = (self.prompt + text).strip()
        return text.lower() if self.lowercase else text

    def write(self, folder: Path, features: int) -> None:
        """Writes the files that `read` and sentence-transformers read."""
        modules = {"Transformer": "", "Pooling": "1_Pooling"}
        modules |= {"Normalize": "2_Normalize"} if self.normalize else {}
        flags = {flag: mode == self.pooling for flag, mode in _POOLING_FLAGS.items()}
        (folder / "1_Pooling").mkdir(exist_ok=True)
        write_json(
            folder / "1_Pooling/config.json", {"word_embedding_dimension": features, **flags}
        )
        text = {"max_seq_length": self.max_length, "do_lower_case": self.lowercase}
        write_json(folder / "sentence_bert_config.json", text)
        prompts = {"prompts": {"default": self.prompt}, "default_prompt_name": "default"}
        write_json(folder / "config_sentence_transformers.json", prompts if self.prompt else {})
        listing = [
            {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for i, (kind, path) in enumerate(modules.items())
        ]
        write_json(folder / "modules.json", listing)
