"""`load`, and the `Model` that it returns."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flax_embed._base.errors import InputError, check_choice
from flax_embed._base.hardware import fastest_precision
from flax_embed._base.options import Lengthening, LongText, NewRows, Pooling, Precision
from flax_embed._base.storage import PathLike
from flax_embed.data.examples import text_example
from flax_embed.encoder.config import EncoderConfig
from flax_embed.encoder.encoder import Encoder
from flax_embed.encoder.surgery import with_length
from flax_embed.hub.carried import Carried
from flax_embed.hub.inputs import InputRules
from flax_embed.hub.model_folder import Stored, read_folder, write_folder
from flax_embed.hub.sentence import CrossEncoderRules, SentenceRules
from flax_embed.inference import engine, predictions
from flax_embed.inference.growing import with_new_embeddings
from flax_embed.inference.texts import Reader
from flax_embed.text.columns import Columns
from flax_embed.text.labelled import Text
from flax_embed.text.tokenizers.extending import add_words, term_forms
from flax_embed.text.tokenizers.tokenizer import Tokenizer


class TokenVectors(NamedTuple):
    """A vector for each token of a text, and each token's span of characters in that text."""

    vectors: np.ndarray
    offsets: np.ndarray


@dataclasses.dataclass(eq=False, repr=False)
class Model:
    """A tokenizer and an encoder together.

    Text longer than `max_length` is covered with overlapping windows, unless a method is given
    `long="truncate"`. A pair is cut, longest first. Cut texts are counted in a logged warning.

    Attributes:
      encoder: The NNX module.
      tokenizer: Its tokenizer.
      sentence: A sentence-transformers folder's own rules, which `encode` follows.
      pooler: Tensors of BERT's pooler that no head uses.
      precision: Of the matrix products. None means float32, except in `encode`, which is bulk work
        and takes what is fastest on the device.
      window: A limit on the tokens read at once, below the encoder's own.
      inputs: How a fine-tuned model's training data was read, which `predict` follows.
      cross_encoder: A cross-encoder's own rules, which `predict` follows.
      carried: What its folder held that we do not compute with, which `save` writes again.
    """

    encoder: Encoder
    tokenizer: Tokenizer
    sentence: SentenceRules | None = None
    pooler: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    precision: Precision | None = None
    window: int | None = None
    inputs: InputRules = dataclasses.field(default_factory=InputRules)
    cross_encoder: CrossEncoderRules | None = None
    carried: Carried = dataclasses.field(default_factory=Carried)

    def __post_init__(self) -> None:
        if self.config.num_segments == 1:
            self.tokenizer = self.tokenizer.with_one_segment()

    @property
    def config(self) -> EncoderConfig:
        """The encoder's configuration."""
        return self.encoder.config

    @property
    def max_length(self) -> int:
        """The most tokens that are read at once, special ones included."""
        return self.window or self.inputs.max_length or self.config.max_length

    @property
    def vector_features(self) -> int:
        """The width of `encode`'s vectors, which a sentence model may truncate."""
        features = self.config.features
        return min(features, (self.sentence and self.sentence.truncate_dim) or features)

    def __repr__(self) -> str:
        config = self.config
        return f"Model({config.family}, {config.num_layers} × {config.features}, {config.task})"

    def save(self, folder: PathLike) -> None:
        """Writes a Hugging Face model folder."""
        write_folder(Path(folder), self.stored())

    def stored(self) -> Stored:
        """Returns what this model's folder holds."""
        return Stored(*(getattr(self, name) for name in Stored._fields))

    def forget_uses(self) -> None:
        """Drops the rules that belong to the present weights, before they are trained further."""
        self.sentence = self.cross_encoder = None
        self.inputs = InputRules()
        self.carried = self.carried.without_uses()

    def for_task(self, *tasks: str) -> Encoder:
        """Returns the encoder in this model's precision, if its head is for one of `tasks`."""
        if tasks and self.config.task not in tasks:
            has = "no head" if self.config.task == "none" else f"a {self.config.task} head"
            command = "train --from" if "masked_lm" in tasks else "finetune"
            raise InputError(
                f"This needs a {' or '.join(tasks)} head, and the model has {has}. "
                f"`flax-embed {command}` trains one."
            )
        return self.encoder.in_precision(self.precision or "float32")

    def add_tokens(
        self, terms: Iterable[str] | Mapping[str, Sequence[str]], *, start: NewRows = "shift"
    ) -> list[int]:
        """Makes each term one token, in the tokenizer, table, head and configuration alike.

        A row starts as the mean of the term's old pieces, plus the whole-word shift unless `start`
        is "mean". Where `terms` maps a term to neighbour words, it starts as their mean. Returns
        the new ids: none for a known word, and in byte-level BPE two, with and without its space.
        """
        if isinstance(terms, str):
            raise InputError("`terms` is one string. Pass a list of terms.")
        named = terms if isinstance(terms, Mapping) else dict.fromkeys(terms, ())
        forms = {form: named[term] for term in named for form in term_forms(self.tokenizer, term)}
        return self.add_exact_tokens(forms, forms, start=start)

    def add_exact_tokens(
        self,
        spellings: Iterable[str],
        neighbours: Mapping[str, Sequence[str]] | None = None,
        *,
        start: NewRows = "shift",
    ) -> list[int]:
        """Like `add_tokens`, but adds just these spellings, a leading space being part of one."""
        tokenizer, words = add_words(self.tokenizer, spellings)
        named = {form: names for form, names in (neighbours or {}).items() if names}
        reached = zip(tokenizer.encode(list(named)), named.values(), strict=True)
        by_id = {ids[0]: names for ids, names in reached if ids[0] in words}
        self.encoder = with_new_embeddings(self.encoder, self.tokenizer, words, by_id, start)
        self.tokenizer = tokenizer
        return sorted(words)

    def ids(self, text: str, pair: str | None = None) -> list[int]:
        """Returns the ids that the encoder reads for a text or a pair, special tokens included."""
        return self.tokenizer.wrap(
            *self.tokenizer.encode([text] if pair is None else [text, pair])
        )[0]

    def logits(self, text: str, pair: str | None = None) -> np.ndarray:
        """Returns the head's output for each of `ids(text, pair)`; a classifier's is the first."""
        encoder = self.for_task("masked_lm", "classification", "regression", "tagging")
        parts = self.tokenizer.encode([text] if pair is None else [text, pair])
        example = text_example(self.tokenizer, parts[0], None if pair is None else parts[1])
        if len(example.ids) > (longest := self.window or self.config.max_length):
            raise InputError(f"The text has {len(example.ids)} tokens, the model {longest}.")
        everywhere = example._replace(targets=np.arange(len(example.ids)))
        return engine.run(encoder, engine.logits, [everywhere], share=1)[0]

    def encode(
        self,
        texts: Iterable[Text],
        *,
        pooling: Pooling | None = None,
        normalize: bool | None = None,
        long: LongText | None = None,
    ) -> np.ndarray:
        """Returns a float32 vector for each text, in order.

        By default it is the mean over the text's tokens, not normalised. A sentence-transformers
        folder brings its own defaults, and its own truncation.
        """
        reader = self.sentence_reader(long)
        chunks = list(self.encode_chunks(texts, reader, pooling=pooling, normalize=normalize))
        return np.concatenate([np.empty((0, self.vector_features), np.float32), *chunks])

    def sentence_reader(self, long: LongText | None = None) -> Reader:
        """Returns the length and the handling of long texts that `encode` uses."""
        if self.sentence is None:
            return Reader(self.tokenizer, self.max_length, long or "windows")
        length = self.window or self.sentence.max_length
        return Reader(self._tokenizer_for(self.sentence), length, long or "truncate")

    def _tokenizer_for(self, rules: SentenceRules | CrossEncoderRules | None) -> Tokenizer:
        return self.tokenizer.lowercased if rules and rules.lowercase else self.tokenizer

    def encode_chunks(
        self,
        texts: Iterable[Text],
        reader: Reader,
        *,
        pooling: Pooling | None = None,
        normalize: bool | None = None,
    ) -> Iterator[np.ndarray]:
        """Yields `encode`'s rows a few thousand at a time, in constant memory."""
        rules = self.sentence or SentenceRules("mean", False, self.max_length)
        check_choice("pooling", pooling or rules.pooling, Pooling)
        reading = (
            engine.hidden_states if (pooling or rules.pooling) == "cls" else engine.document_means
        )
        encoder = self.encoder.in_precision(self.precision or fastest_precision())
        for vectors in reader.per_text(encoder, reading, texts, rules.prompt):
            # As in sentence-transformers, a folder normalises before it truncates; a caller, after.
            if normalize is None and rules.normalize:
                vectors = _normalized(vectors)
            vectors = vectors[:, : self.vector_features]
            yield _normalized(vectors) if normalize else vectors
        reader.report()

    def encode_tokens(
        self, texts: Iterable[str], *, long: LongText = "windows"
    ) -> list[TokenVectors]:
        """Returns each text's last hidden states, without those of [CLS] and [SEP]."""
        reader, encoder, results = (
            Reader(self.tokenizer, self.max_length, long),
            self.for_task(),
            [],
        )
        for _, tokenized in reader.tokenized_chunks(texts):
            everywhere = [(tokens.ids, np.arange(len(tokens.ids))) for tokens in tokenized]
            outputs = reader.per_token(encoder, engine.hidden_states, everywhere)
            for tokens, rows in zip(tokenized, outputs, strict=True):
                vectors = np.array(rows, np.float32).reshape(-1, self.config.features)
                results.append(TokenVectors(vectors, tokens.offsets[: len(rows)]))
        reader.report()
        return results

    def fill(
        self,
        text: str,
        *,
        top: int = 5,
        counts: Sequence[int] | np.ndarray | None = None,
        correction: float = 0.5,
        long: LongText = "windows",
    ) -> list[list[dict[str, Any]]]:
        """Returns the `top` candidates for each `[MASK]`: `token`, `id` and `probability`.

        With each token's `counts`, `correction * log(count + 1)` is taken off its logit, which
        gives rare words a chance against frequent ones.
        """
        penalty = 0.0 if counts is None else correction * np.log1p(counts)
        reader = Reader(self.tokenizer, self.max_length, long)
        return predictions.fill(self.for_task("masked_lm"), reader, text, top, penalty)

    def predict(
        self, texts: Iterable[Text], *, long: LongText | None = None
    ) -> list[dict[str, Any]]:
        """Returns a fine-tuned model's prediction for each text or pair.

        A classifier gives `label` and `probability`, and a regressor `value`. A tagger gives
        `words` and `entities`, each with `start` and `end` offsets into the text. Long texts are
        read as they were in training, unless `long` says otherwise.
        """
        reader = self.reader(long)
        results = list(self.predictions(texts, reader))
        reader.report()
        return results

    def reader(self, long: LongText | None = None) -> Reader:
        """Returns the way in which this model's training data was read, and `predict`'s is."""
        tokenizer = self._tokenizer_for(self.cross_encoder)
        columns = Columns.for_model(self.inputs.columns, text=None, pair=None)
        return Reader(tokenizer, self.max_length, long or self.inputs.long, columns)

    def predictions(self, texts: Iterable[Text], reader: Reader) -> Iterator[dict[str, Any]]:
        """Yields `predict`'s results one by one."""
        if self.config.task == "tagging":
            return predictions.tag(self.for_task(), reader, texts)
        return predictions.label(self.config, self.outputs(texts, reader))

    def outputs(self, texts: Iterable[Text], reader: Reader) -> Iterator[np.ndarray]:
        """Yields a classifier's logits or a regressor's values, a few thousand texts at a time.

        A cross-encoder's prompt and activation are applied.
        """
        encoder = self.for_task("classification", "regression", "tagging")
        rules = self.cross_encoder or CrossEncoderRules()
        logits = reader.per_text(encoder, engine.logits, texts, rules.prompt)
        return map(rules.activate, logits)


def _normalized(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)


def load(
    source: PathLike,
    *,
    precision: Precision | None = None,
    max_length: int | None = None,
    extend: Lengthening | None = None,
    revision: str | None = None,
) -> Model:
    """Opens a model folder, or a model on Hugging Face by its name.

    Args:
      source: The folder or name.
      precision: See `Model`.
      max_length: The most tokens to read at once. Past the model's own length it needs `extend`.
      extend: How to stretch the positions. Untrained, every way does worse than windows.
      revision: A branch, tag or commit of a model on Hugging Face.
    """
    if precision is not None:
        check_choice("precision", precision, Precision)
    if extend is not None and max_length is None:
        raise InputError(f"`extend={extend!r}` needs the `max_length` to extend to.")
    stored = read_folder(source, revision)
    model = Model(**stored._asdict(), precision=precision, window=max_length)
    if max_length is not None and max_length > model.config.max_length:
        if extend is None:
            raise InputError(
                f"`max_length={max_length}` is past the model's {model.config.max_length}. "
                "Leave it unset to read long texts in windows, or stretch with `extend`."
            )
        model.encoder = with_length(model.encoder, max_length, extend)
        model.inputs = dataclasses.replace(model.inputs, max_length=None)
        if model.sentence is not None:
            model.sentence = dataclasses.replace(model.sentence, max_length=max_length)
    return model
