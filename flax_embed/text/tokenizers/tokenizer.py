"""A tokenizer that knows its model's control tokens, and never finds them in a user's text."""

import copy
import hashlib
import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers

from flax_embed._base import hashing, storage
from flax_embed._base.downloads import open_source
from flax_embed._base.errors import InputError
from flax_embed.text.folder_settings import Settings, read_settings
from flax_embed.text.tokenizers import editing, tokenizer_files
from flax_embed.text.tokenizers.tokenizer_files import BERT_ROLES, ROBERTA_ROLES, template

BERT_SPECIAL_TOKENS = list(BERT_ROLES.values())


class Tokenizer:
    """Wraps a `tokenizers.Tokenizer`, whose own padding and truncation it turns off.

    Args:
      backend: The tokenizer as it is saved. One that does not put [CLS] and [SEP] round its texts
        is made to, so that transformers reads it as we do.
      roles: Special tokens such as `{"mask_token": "<mask>"}`, if not BERT's or RoBERTa's.
      kept: Other settings to save in tokenizer_config.json.

    Attributes:
      size: The number of ids, added tokens included.
      pad_id: The padding token's id. `cls_id`, `sep_id` and `mask_id` are alike.
      unk_id: The unknown token's id, or None if there is none.
      control_ids: The ids above.
      special_ids: Those and the other special tokens', none of which is ever masked.

    Raises:
      InputError: If the vocabulary lacks a padding, first, last or mask token.

    Example:
      >>> vocabulary = {"[PAD]": 0, "[UNK]": 1, "[CLS]": 2, "[SEP]": 3, "[MASK]": 4, "cat": 5}
      >>> tokenizer = Tokenizer(tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary)))
      >>> tokenizer.size, tokenizer.mask_id, tokenizer.encode(["cat"])
      (6, 4, [[5]])
    """

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        roles: Mapping[str, str] | None = None,
        kept: Settings | None = None,
    ) -> None:
        backend.no_padding()
        backend.no_truncation()
        self.backend: Any = backend
        self.kind = type(backend.model).__name__.lower()  # "wordpiece", "bpe" or "unigram".
        self.kept = kept or {}
        self.roles = {role: t for role, t in (roles or {}).items() if self.id(t) is not None}
        for role, usual in BERT_ROLES.items():
            known = [token for token in (usual, ROBERTA_ROLES[role]) if self.id(token) is not None]
            if known:
                self.roles.setdefault(role, known[0])
            elif role not in self.roles and role != "unk_token":
                raise InputError(f"The tokenizer has no {role} such as {usual}; encoders need one.")
        ids: dict[str, Any] = {role: self.id(token) for role, token in self.roles.items()}
        self.pad_id: int = ids["pad_token"]
        self.cls_id: int = ids["cls_token"]
        self.sep_id: int = ids["sep_token"]
        self.mask_id: int = ids["mask_token"]
        self.unk_id: int | None = ids.get("unk_token")
        added = backend.get_added_tokens_decoder()
        self.control_ids = sorted(set(ids.values()))
        self.special_ids = sorted({*self.control_ids, *(i for i in added if added[i].special)})
        self.size = max(backend.get_vocab_size(with_added_tokens=False), max(added, default=0) + 1)

        # RoBERTa doubles the separator inside a pair; BERT marks the second text's segment.
        empty = backend.encode("", "")
        self._extra_separators = max(len(empty.ids) - 3, 0)
        self._second_segment = max(empty.type_ids, default=0)
        self._rewrapped = not self._backend_wraps_alike()
        if self._rewrapped:
            second = ["{last}"] * self._extra_separators + ["$B", "{last}"]
            self.backend.post_processor = template(
                (self.roles["cls_token"], self.cls_id),
                (self.roles["sep_token"], self.sep_id),
                " ".join(f"{part}:{self._second_segment}" for part in second),
            )

    def _backend_wraps_alike(self) -> bool:
        """Whether the backend's post-processor does to a text and to a pair what `wrap` does."""
        stand_ins = [self.size, self.size + 1]
        texts = [self.backend.encode("", add_special_tokens=False) for _ in stand_ins]
        for text, index in zip(texts, stand_ins, strict=True):
            text.pad(1, pad_id=index)
        theirs = [self.backend.post_process(texts[0]), self.backend.post_process(*texts)]
        ours = [self.wrap(stand_ins[:1]), self.wrap(stand_ins[:1], stand_ins[1:])]
        return [(encoding.ids, encoding.type_ids) for encoding in theirs] == ours

    @classmethod
    def load(cls, source: storage.PathLike, *, revision: str | None = None) -> Self:
        """Reads a tokenizer, which then gives the ids that transformers gives.

        Args:
          source: A folder, or a model's name on Hugging Face.
          revision: The branch, tag or commit of such a name.

        Returns:
          The tokenizer.

        Raises:
          InputError: If its files are missing or damaged, or have a setting that is not supported.

        Example::

          tokenizer = fe.Tokenizer.load("google-bert/bert-base-uncased")
        """
        files = open_source(source, revision)
        try:
            config = read_settings(files, "config.json")
            return cls.from_files(tokenizer_files.read_tokenizer(files, config), config)
        except InputError as error:
            raise InputError(f"Cannot load {source}. {error}") from None

    @classmethod
    def from_files(cls, files: tokenizer_files.TokenizerFiles, config: Settings) -> Self:
        """Refuses the tokenizer of a model, with this config.json, that reads another form."""
        tokenizer = cls(files.backend, files.roles, files.kept)
        if tokenizer._rewrapped and config and "flax_embed" not in config:
            first, last = map(tokenizer.token, [tokenizer.cls_id, tokenizer.sep_id])
            raise InputError(
                f"Its tokenizer's `post_processor` does not make `{first} A {last}` of a text and "
                f"`{first} A {last} B {last}` of a pair, and no other form is supported."
            )
        return tokenizer

    def save(
        self, folder: storage.PathLike, *, max_length: int | None = None, segments: bool = False
    ) -> None:
        """Writes the two files from which transformers builds this very tokenizer.

        Args:
          folder: Where to write tokenizer.json and tokenizer_config.json. It is made if need be.
          max_length: The length to which transformers is to truncate.
          segments: Whether transformers is to return `token_type_ids`.

        Raises:
          InputError: If `folder` holds the tokenizer of a run that has not finished.

        Example:
          >>> import tempfile
          >>> tokenizer = Tokenizer(wordpiece_backend([*BERT_SPECIAL_TOKENS, "cat", "##s"]))
          >>> with tempfile.TemporaryDirectory() as folder:
          ...     tokenizer.save(folder)
          ...     Tokenizer.load(folder).encode(["cats"])
          [[5, 6]]
        """
        inputs = ["input_ids", "token_type_ids"] if segments else ["input_ids"]
        settings: Settings = {
            # `BertTokenizer` and its kin would rebuild the normaliser and ignore ours.
            "tokenizer_class": tokenizer_files.GENERIC_CLASS,
            "model_input_names": [*inputs, "attention_mask"],
            # Without this key, added_tokens.json and special_tokens_map.json would be read, which
            # an earlier model may have left in the folder.
            "added_tokens_decoder": {},
            **self.roles,
        }
        if max_length is not None:
            settings["model_max_length"] = max_length
        if isinstance(self.backend.pre_tokenizer, pre_tokenizers.ByteLevel):
            # transformers 4 takes this from here, whatever tokenizer.json says.
            settings["add_prefix_space"] = self.backend.pre_tokenizer.add_prefix_space
        folder = storage.local_path(folder)
        if (folder / "tokenizer.json").exists():
            storage.check_no_unfinished_run(folder)
        folder.mkdir(parents=True, exist_ok=True)
        storage.write_json(folder / "tokenizer_config.json", self.kept | settings)
        storage.write_text(folder / "tokenizer.json", self.backend.to_str())

    def with_backend(self, backend: tokenizers.Tokenizer) -> Self:
        """Returns a tokenizer with this one's settings, and other words or rules."""
        changed = type(self)(backend, self.roles, self.kept)
        changed._second_segment = self._second_segment
        return changed

    def with_one_segment(self) -> Self:
        """Returns a tokenizer that puts both texts of a pair in segment 0."""
        if not self.marks_segments:
            return self
        changed = copy.copy(self)
        changed._second_segment = 0
        return changed

    @property
    def marks_segments(self) -> bool:
        """Whether a pair's second text has a segment of its own."""
        return self._second_segment > 0

    @cached_property
    def lowercased(self) -> Self:
        """A tokenizer that lower-cases its text before any other rule."""
        backend = copy.copy(self.backend)
        editing.normalize_first(backend, normalizers.Lowercase())
        return self.with_backend(backend)

    @cached_property
    def byte_level(self) -> bool:
        """Whether this is BPE over bytes, in which a word's token holds the space before it."""
        return self.kind == "bpe" and "ByteLevel" in repr(self.backend.pre_tokenizer)

    def normalize(self, text: str) -> str:
        """Returns a text as the tokenizer's normaliser leaves it."""
        normalizer = self.backend.normalizer
        return text if normalizer is None else normalizer.normalize_str(text)

    def id(self, token: str) -> int | None:
        """Returns the id of a token, such as "##s" or "Ġcat", or None."""
        return self.backend.token_to_id(token)

    def token(self, index: int) -> str:
        """Returns an id's token, as the vocabulary has it."""
        return self._added_words.get(index) or self.backend.id_to_token(index) or ""

    @cached_property
    def _added_words(self) -> dict[int, str]:
        """The added words as they were added, if `add_words` has chained a decoder for them.

        The backend has them as normalised, such as " 中  国 ".
        """
        if not isinstance(self.backend.decoder, decoders.Sequence):
            return {}
        return {i: token.content for i, token in self.backend.get_added_tokens_decoder().items()}

    def readable(self, index: int) -> str:
        """Returns a token for display: byte-level subwords as their text, and spaces as ␣."""
        text = self.decode([index]) if self.kind == "bpe" else self.token(index)
        if "\ufffd" in text:  # Part of a character.
            return self.token(index)
        return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text).replace(" ", "␣")

    def decode(self, ids: Sequence[int]) -> str:
        """Turns ids back into text.

        Args:
          ids: One sequence's ids.

        Returns:
          Its text as normalised, special tokens included.

        Example:
          >>> tokenizer = Tokenizer(wordpiece_backend([*BERT_SPECIAL_TOKENS, "cat", "##s"]))
          >>> tokenizer.decode([2, 5, 6, 3])
          '[CLS] cats [SEP]'
        """
        tokens = list(filter(None, (self.token(int(index)) for index in ids)))
        decoder = self.backend.decoder
        return " ".join(tokens) if decoder is None else decoder.decode(tokens)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of which token has which id."""
        return hashing.digest(json.dumps(self._tokens), 16)

    @cached_property
    def _tokens(self) -> list[str]:
        return [self.token(index) for index in range(self.size)]

    def extends(self, fingerprint: str) -> bool:
        """Whether this is the vocabulary with that fingerprint, perhaps with added tokens."""
        own = self.backend.get_vocab_size(with_added_tokens=False)
        # `fingerprint` of each prefix, without hashing the whole vocabulary again for each.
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
        return hashing.digest(f"{self.backend.to_str()}{self._inert_ids}")

    @cached_property
    def ordinary_ids(self) -> np.ndarray:
        """Every id but the special ones."""
        return np.setdiff1d(np.arange(self.size, dtype=np.int32), self.special_ids)

    def words(self) -> list[str | None]:
        """Lists the whole words of the vocabulary, as `init.from_vectors` takes them.

        Returns:
          The word for each id, or None for a special token or a subword that continues a word.

        Example:
          >>> tokenizer = Tokenizer(wordpiece_backend([*BERT_SPECIAL_TOKENS, "cat", "##s"]))
          >>> tokenizer.words()[4:]
          [None, 'cat', None]
        """
        words: list[str | None] = [None] * self.size
        ids = self.ordinary_ids.tolist()
        # Whatever the kind of tokenizer, a token that opens a word decodes after a space.
        prefix = self.decode([self.cls_id]) + " "
        pairs = [[self.cls_id, index] for index in ids]
        texts = self.backend.decode_batch(pairs, skip_special_tokens=False)
        for index, text in zip(ids, texts, strict=True):
            if text.startswith(prefix):
                words[index] = text.removeprefix(prefix).strip() or None
        return words

    @property
    def _inert_ids(self) -> list[int]:
        """The tokens that no text gives. Other special tokens, such as [E1], mark up a text."""
        return self.special_ids if self.kept.get("split_special_tokens") else self.control_ids

    @cached_property
    def _plain(self) -> tokenizers.Tokenizer:
        """The backend, set to read "[MASK]" or "</s>" in a text as ordinary characters."""
        plain = self.backend
        inert = set(self._inert_ids)
        added = plain.get_added_tokens_decoder()
        # Unigram itself would match them, as would WordPiece where words keep their punctuation.
        splits_punctuation = isinstance(plain.pre_tokenizer, pre_tokenizers.BertPreTokenizer)
        matchable = self.kind != "bpe" and not splits_punctuation
        if matchable or any(token.special != (i in inert) for i, token in added.items()):
            description = editing.describe(plain)
            for token in description["added_tokens"]:
                token["special"] = token["id"] in inert
            if matchable:
                editing.hide_tokens(description, inert)
            plain = editing.rebuild(description)
        plain.encode_special_tokens = True
        return plain

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Tokenizes texts, on all cores.

        Args:
          texts: A list of texts. "[MASK]" or "</s>" in one is read as ordinary characters.

        Returns:
          Each text's ids, without [CLS] and [SEP], padding or truncation.

        Example:
          >>> tokenizer = Tokenizer(wordpiece_backend([*BERT_SPECIAL_TOKENS, "cat", "##s"]))
          >>> tokenizer.encode(["cats", "cat dog"])  # 1 is [UNK].
          [[5, 6], [5, 1]]
        """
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
        second = [*[self.sep_id] * self._extra_separators, *pair, self.sep_id]
        return first + second, [0] * len(first) + [self._second_segment] * len(second)


def wordpiece_backend(
    vocabulary: Sequence[str], normalizer: normalizers.Normalizer | None = None
) -> tokenizers.Tokenizer:
    """Builds a tokenizer in BERT's manner, whose ids are the positions in `vocabulary`."""
    ids = {token: index for index, token in enumerate(vocabulary)}
    if missing := [token for token in BERT_SPECIAL_TOKENS if token not in ids]:
        raise InputError(f"The vocabulary lacks {', '.join(missing)}.")
    return with_bert_template(tokenizer_files.bert_backend(ids, normalizer))


def with_bert_template(backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """Marks BERT's special tokens as such, and has them wrap texts and pairs."""
    backend.add_special_tokens(BERT_SPECIAL_TOKENS)
    ids = backend.get_vocab()
    backend.post_processor = template(("[CLS]", ids["[CLS]"]), ("[SEP]", ids["[SEP]"]))
    return backend
