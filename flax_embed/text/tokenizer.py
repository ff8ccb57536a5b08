"""A tokenizer that knows its special tokens, and never finds them in a user's text."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from flax_embed.errors import InputError
from flax_embed.storage import PathLike, local_path, write_json, write_text
from flax_embed.text.files import read_json, read_lines
from flax_embed.text.sources import locate

# Each role's usual spellings: BERT's, then RoBERTa's.
_SPELLINGS = {
    "pad_token": ("[PAD]", "<pad>"),
    "unk_token": ("[UNK]", "<unk>"),
    "cls_token": ("[CLS]", "<s>"),
    "sep_token": ("[SEP]", "</s>"),
    "mask_token": ("[MASK]", "<mask>"),
}
BERT_SPECIAL_TOKENS = [spellings[0] for spellings in _SPELLINGS.values()]


class Tokenizer:
    """Wraps a `tokenizers.Tokenizer`, whose own padding and truncation it turns off.

    Args:
      backend: The tokenizer as it is saved.
      roles: Spellings such as `{"mask_token": "<mask>"}`, where they are not the usual ones.
    """

    def __init__(
        self, backend: tokenizers.Tokenizer, roles: Mapping[str, str] | None = None
    ) -> None:
        backend.no_padding()
        backend.no_truncation()
        self.backend: Any = backend
        self.kind = type(backend.model).__name__.lower()  # "wordpiece", "bpe" or "unigram".
        self.roles: dict[str, str] = {}
        for role, usual in _SPELLINGS.items():
            candidates = [(roles or {}).get(role, ""), *usual]
            known = [token for token in candidates if token and self.id(token) is not None]
            if known:
                self.roles[role] = known[0]
            elif role != "unk_token":
                raise InputError(
                    f"The tokenizer has no {role} such as {usual[0]}; encoders need one."
                )
        ids: dict[str, Any] = {
            role: self.backend.token_to_id(token) for role, token in self.roles.items()
        }
        self.pad_id: int = ids["pad_token"]
        self.cls_id: int = ids["cls_token"]
        self.sep_id: int = ids["sep_token"]
        self.mask_id: int = ids["mask_token"]
        self.unk_id: int | None = ids.get("unk_token")
        added = backend.get_added_tokens_decoder()
        self.special_ids = sorted({*ids.values(), *(i for i in added if added[i].special)})
        self.size = max(backend.get_vocab_size(with_added_tokens=False), max(added, default=0) + 1)

    @classmethod
    def load(cls, source: PathLike) -> Self:
        """Reads `tokenizer.json`, or else `vocab.txt`, from a folder or a Hugging Face name."""
        folder = locate(source, weights=False)
        settings: dict[str, Any] = {}
        for name in ("special_tokens_map.json", "tokenizer_config.json"):
            settings |= read_json(folder / name, optional=True)
        spelled = {role: settings[role] for role in _SPELLINGS if settings.get(role)}
        roles = {role: t["content"] if isinstance(t, dict) else t for role, t in spelled.items()}
        if (folder / "tokenizer.json").exists():
            try:
                return cls(tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")), roles)
            except InputError:
                raise
            except Exception as error:  # The library raises nothing narrower.
                raise InputError(f"{folder / 'tokenizer.json'} is damaged: {error}") from None
        if (folder / "vocab.txt").exists():
            normalizer = normalizers.BertNormalizer(
                handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
                strip_accents=settings.get("strip_accents"),
                lowercase=settings.get("do_lower_case", True),
            )
            return cls(wordpiece_backend(list(read_lines(folder / "vocab.txt")), normalizer), roles)
        raise InputError(f"{source} has neither tokenizer.json nor vocab.txt.")

    def save(self, folder: Path, *, max_length: int | None = None, segments: bool = False) -> None:
        """Writes the files from which transformers builds this very tokenizer."""
        settings: dict[str, Any] = {
            # `BertTokenizer` and its kin would rebuild the normaliser and ignore ours.
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": ["input_ids", *["token_type_ids"] * segments, "attention_mask"],
            **({} if max_length is None else {"model_max_length": max_length}),
            **self.roles,
        }
        local_path(folder).mkdir(parents=True, exist_ok=True)
        write_json(folder / "tokenizer_config.json", settings)
        write_text(folder / "tokenizer.json", self.backend.to_str())

    def id(self, token: str) -> int | None:
        """Returns the id of a token as the vocabulary spells it."""
        return self.backend.token_to_id(token)

    def token(self, index: int) -> str:
        """Returns the vocabulary's spelling of an id."""
        return self.backend.id_to_token(index) or ""

    def readable(self, index: int) -> str:
        """Spells an id for a reader: byte-level pieces as their text, and spaces as ␣."""
        text = self.decode([index]) if self.kind == "bpe" else self.token(index)
        if "\ufffd" in text:  # Part of a character.
            return self.token(index)
        return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text).replace(" ", "␣")

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text of `ids`, special tokens included."""
        return self.backend.decode([int(i) for i in ids], skip_special_tokens=False)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of which token has which id."""
        return hashlib.sha256(json.dumps(self._tokens).encode()).hexdigest()[:16]

    @cached_property
    def _tokens(self) -> list[str]:
        return [self.token(index) for index in range(self.size)]

    def extends(self, fingerprint: str) -> bool:
        """Whether this is the vocabulary with that fingerprint, perhaps with added tokens."""
        own = self.backend.get_vocab_size(with_added_tokens=False)
        running = hashlib.sha256(json.dumps(self._tokens[:own]).removesuffix("]").encode())
        for token in [*self._tokens[own:], ""]:
            closed = running.copy()
            closed.update(b"]")
            if closed.hexdigest().startswith(fingerprint):
                return True
            running.update(f", {json.dumps(token)}".encode())
        return False

    @cached_property
    def digest(self) -> str:
        """A hash of the vocabulary and of every rule."""
        return hashlib.sha256(self.backend.to_str().encode()).hexdigest()[:32]

    @cached_property
    def ordinary_ids(self) -> np.ndarray:
        """Every id but the special ones."""
        return np.setdiff1d(np.arange(self.size, dtype=np.int32), self.special_ids)

    def words(self) -> list[str | None]:
        """Returns the word that each id spells, or None for special tokens and word endings.

        >>> vocabulary = [*BERT_SPECIAL_TOKENS, "cat", "##s"]
        >>> Tokenizer(wordpiece_backend(vocabulary, None)).words()[4:]
        [None, 'cat', None]
        """
        words: list[str | None] = [None] * self.size
        ids = self.ordinary_ids.tolist()
        # Whatever the kind of tokenizer, a token that opens a word decodes after a space.
        prefix = self.decode([self.cls_id]) + " "
        texts = self.backend.decode_batch(
            [[self.cls_id, i] for i in ids], skip_special_tokens=False
        )
        for index, text in zip(ids, texts, strict=True):
            if text.startswith(prefix):
                words[index] = text.removeprefix(prefix).strip() or None
        return words

    @cached_property
    def _plain(self) -> tokenizers.Tokenizer:
        """The backend, set to read "[MASK]" or "</s>" in a text as ordinary characters."""
        plain = self.backend
        if self.kind == "unigram":  # Its own pieces spell the special tokens.
            description = json.loads(plain.to_str())
            pieces = description["model"]["vocab"]
            for index in filter(lambda index: index < len(pieces), self.special_ids):
                pieces[index][0] = " " + pieces[index][0]  # No piece of text holds a space.
            description["added_tokens"] = [
                {**token, "content": " " * token["special"] + token["content"]}
                for token in description["added_tokens"]
            ]
            plain = tokenizers.Tokenizer.from_str(json.dumps(description))
        plain.encode_special_tokens = True
        return plain

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Returns each text's ids, with no special token in or round them."""
        return [e.ids for e in self._plain.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_with_offsets(self, texts: Sequence[str]) -> list[Any]:
        """Like `encode`, but slower, with each token's `offsets` and `word_ids`."""
        return self._plain.encode_batch(texts, add_special_tokens=False)

    def wrap(
        self, ids: Sequence[int], pair: Sequence[int] | None = None
    ) -> tuple[list[int], list[int]]:
        """Puts the special tokens round a text or a pair. Returns the ids and their segments."""
        first = [self.cls_id, *ids, self.sep_id]
        if pair is None:
            return first, [0] * len(first)
        extra_separators, segment = self._pair_form
        second = [*[self.sep_id] * extra_separators, *pair, self.sep_id]
        return first + second, [0] * len(first) + [segment] * len(second)

    @cached_property
    def _pair_form(self) -> tuple[int, int]:
        """RoBERTa doubles the separator inside a pair; BERT marks the second text's segment."""
        empty = self.backend.encode("", "")
        return max(len(empty.ids) - 3, 0), max(empty.type_ids, default=0)


def wordpiece_backend(
    vocabulary: Sequence[str], normalizer: normalizers.Normalizer | None
) -> tokenizers.Tokenizer:
    """Builds a tokenizer in BERT's manner, whose ids are the positions in `vocabulary`."""
    ids = {token: index for index, token in enumerate(vocabulary)}
    if missing := [token for token in BERT_SPECIAL_TOKENS if token not in ids]:
        raise InputError(f"The vocabulary lacks {', '.join(missing)}.")
    backend = tokenizers.Tokenizer(models.WordPiece(ids, unk_token="[UNK]"))
    backend.normalizer = normalizer
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return with_bert_template(backend)


def with_bert_template(backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """Marks BERT's special tokens as such, and has them wrap texts and pairs."""
    backend.add_special_tokens(BERT_SPECIAL_TOKENS)
    backend.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]",
        pair="[CLS] $A [SEP] $B:1 [SEP]:1",
        special_tokens=[(token, backend.token_to_id(token)) for token in ("[CLS]", "[SEP]")],
    )
    return backend
