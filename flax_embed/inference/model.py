"""`Model`: a tokenizer and an encoder, and all that they do together."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flax_embed._base.errors import InputError, check_choice
from flax_embed._base.hardware import fastest_precision
from flax_embed._base.options import LongText, NewRows, Pooling, Precision
from flax_embed._base.outputs import OUTPUTS, Outputs
from flax_embed._base.storage import PathLike
from flax_embed.data.examples import text_example
from flax_embed.encoder.config import EncoderConfig
from flax_embed.encoder.encoder import Encoder
from flax_embed.hub.carried import Carried
from flax_embed.hub.inputs import InputRules
from flax_embed.hub.model_folder import Stored, write_folder
from flax_embed.hub.provenance import Provenance
from flax_embed.hub.sentence import CrossEncoderRules, Rules, SentenceRules
from flax_embed.inference import engine, predictions
from flax_embed.inference.growing import with_new_embeddings
from flax_embed.inference.texts import Reader
from flax_embed.ops.functions import unit_length_numpy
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
      precision: Of the matrix multiplications. None means float32, except in `encode`, which is
        bulk work and takes what is fastest on the device.
      window: A limit on the tokens read at once, below the encoder's own.
      inputs: How a fine-tuned model's training data was read, which `predict` follows.
      cross_encoder: A cross-encoder's own rules, which `predict` follows.
      provenance: The name that it was loaded by, its model card, and any baseline.
      carried: What its folder held that we do not compute with, which `save` writes again.

    Example::

      Model(trainer.whole_model(), tokenizer).save("my-model")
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
    provenance: Provenance = dataclasses.field(default_factory=Provenance)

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
        """Writes a Hugging Face model folder, with any LoRA adapters merged into its weights.

        Args:
          folder: A new or empty folder, or another model's, which is replaced atomically.

        Raises:
          InputError: If the folder holds other files, the tokenizer does not fit the encoder, or
            the encoder is no longer the one that its configuration describes.

        Example::

          model.save("my-model")
          transformers.AutoModelForMaskedLM.from_pretrained("my-model")
        """
        write_folder(Path(folder), self.stored())

    def stored(self) -> Stored:
        """Returns what this model's folder holds."""
        return Stored(*(getattr(self, name) for name in Stored._fields))

    def forget_uses(self) -> None:
        """Drops the rules that belong to the present weights, before they are trained further."""
        self.sentence = self.cross_encoder = None
        self.inputs = InputRules()
        self.carried = self.carried.without_uses()
        self.provenance = Provenance(self.provenance.base)

    def masked_lm_encoder(self) -> Encoder:
        """Returns the encoder in this model's precision, or raises if it is no masked LM."""
        return self._encoder_with_head(lambda outputs: outputs.over_vocabulary)

    def finetuned_encoder(self) -> Encoder:
        """Returns the encoder in this model's precision, or raises if it has no label head."""
        return self._encoder_with_head(lambda outputs: not outputs.over_vocabulary)

    def _encoder_with_head(self, suits: Callable[[Outputs], bool]) -> Encoder:
        own = self.config.outputs
        if own is not None and suits(own):
            return self._in_precision()
        *others, last = (name for name, outputs in OUTPUTS.items() if suits(outputs))
        needed = f"{', '.join(others)} or {last}" if others else last
        has = "no head" if own is None else f"a {self.config.task} head"
        command = "train --from" if suits(OUTPUTS["masked_lm"]) else "finetune"
        raise InputError(
            f"This needs a {needed} head, and the model has {has}. "
            f"`flax-embed {command}` trains one."
        )

    def _in_precision(self) -> Encoder:
        return self.encoder.in_precision(self.precision or "float32")

    def add_tokens(
        self, terms: Iterable[str] | Mapping[str, Sequence[str]], *, start: NewRows = "shift"
    ) -> list[int]:
        """Makes each term one token, in the tokenizer, embeddings, head and configuration alike.

        Args:
          terms: Words or phrases, each of whose embeddings starts as the mean of its old subwords'.
            Or a mapping from each to neighbour words, whose mean it then takes.
          start: "shift" adds the whole-word shift to a mean of subwords, and "mean" does not.

        Returns:
          The new ids: none for a known word, and in byte-level BPE two, with and without its space.

        Raises:
          InputError: If `terms` is one string, or the model knows none of a term's neighbours.

        Example::

          model.add_tokens(["myocardial"])
          model.add_tokens({"covid": ["virus", "influenza"]})
        """
        if isinstance(terms, str):
            raise InputError("`terms` is one string. Pass a list of terms.")
        named = terms if isinstance(terms, Mapping) else dict.fromkeys(terms, ())
        forms = {form: named[term] for term in named for form in term_forms(self.tokenizer, term)}
        return self.add_exact_tokens(forms, forms, start=start)

    def add_exact_tokens(
        self,
        forms: Iterable[str],
        neighbours: Mapping[str, Sequence[str]] | None = None,
        *,
        start: NewRows = "shift",
    ) -> list[int]:
        """Like `add_tokens`, but adds just these forms, a leading space being part of one."""
        tokenizer, words = add_words(self.tokenizer, forms)
        named = {form: names for form, names in (neighbours or {}).items() if names}
        reached = zip(tokenizer.encode(list(named)), named.values(), strict=True)
        by_id = {ids[0]: names for ids, names in reached if ids[0] in words}
        self.encoder = with_new_embeddings(self.encoder, self.tokenizer, words, by_id, start)
        self.tokenizer = tokenizer
        return sorted(words)

    def ids(self, text: str, pair: str | None = None) -> list[int]:
        """Tokenizes a text or a pair, however long.

        Args:
          text: The text.
          pair: A second text.

        Returns:
          The ids that the encoder reads, special tokens included.

        Example::

          load("google-bert/bert-base-uncased").ids("hello")  # [101, 7592, 102]
        """
        parts = self.tokenizer.encode([text] if pair is None else [text, pair])
        return self.tokenizer.wrap(*parts)[0]

    def logits(self, text: str, pair: str | None = None) -> np.ndarray:
        """Runs the encoder and its head on one text or pair.

        Args:
          text: The text.
          pair: A second text.

        Returns:
          The head's output for each of `ids(text, pair)`. A classifier's logits are the first.

        Raises:
          InputError: If the model has no head, or the text is longer than it reads at once.

        Example::

          model.logits("A cat purrs.").shape  # (tokens, vocab_size)
        """
        encoder = self._encoder_with_head(lambda _: True)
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
        """Computes sentence embeddings. A sentence-transformers folder brings its own defaults.

        Args:
          texts: Strings, or pairs of strings.
          pooling: "mean" over the text's tokens, the default, or "cls".
          normalize: Whether to scale each embedding to unit length; by default not.
          long: "windows" or "truncate", for a text past `max_length`.

        Returns:
          A float32 array of shape `(texts, vector_features)`, in the order of `texts`.

        Raises:
          InputError: If `texts` is one string or holds something else, or an option is unknown.

        Example::

          cat, kitten = model.encode(["A cat purrs.", "A kitten mews."], normalize=True)
          cosine = cat @ kitten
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

    def _tokenizer_for(self, rules: Rules | None) -> Tokenizer:
        return self.tokenizer.lowercased if rules and rules.lowercase else self.tokenizer

    def encode_chunks(
        self,
        texts: Iterable[Text],
        reader: Reader,
        *,
        pooling: Pooling | None = None,
        normalize: bool | None = None,
    ) -> Iterator[np.ndarray]:
        """Yields `encode`'s vectors a few thousand at a time, in constant memory."""
        rules = self.sentence or SentenceRules("mean", False, self.max_length)
        pooling = pooling or rules.pooling
        check_choice("pooling", pooling, Pooling)
        apply_fn = engine.hidden_states if pooling == "cls" else engine.document_means
        encoder = self.encoder.in_precision(self.precision or fastest_precision())
        for vectors in reader.per_text(encoder, apply_fn, texts, rules.prompt):
            # As in sentence-transformers, a folder normalises before it truncates; a caller, after.
            if normalize is None and rules.normalize:
                vectors = unit_length_numpy(vectors)
            vectors = vectors[:, : self.vector_features]
            yield unit_length_numpy(vectors) if normalize else vectors
        reader.report()

    def encode_tokens(
        self, texts: Iterable[str], *, long: LongText = "windows"
    ) -> list[TokenVectors]:
        """Computes each token's contextual embedding: its last hidden state.

        Args:
          texts: Strings.
          long: "windows" or "truncate", for a text past `max_length`.

        Returns:
          For each text, its `vectors` and their `offsets` in the text, without [CLS] and [SEP].

        Raises:
          InputError: If `texts` is one string or holds anything but strings.

        Example::

          ((vectors, offsets),) = model.encode_tokens(["A cat purrs."])
        """
        reader = Reader(self.tokenizer, self.max_length, long)
        encoder = self._in_precision()
        results = []
        for _, tokenized in reader.tokenized_chunks(texts):
            everywhere = [(tokens.ids, np.arange(len(tokens.ids))) for tokens in tokenized]
            outputs = reader.per_token(encoder, engine.hidden_states, everywhere)
            for tokens, states in zip(tokenized, outputs, strict=True):
                vectors = np.array(states, np.float32).reshape(-1, self.config.features)
                results.append(TokenVectors(vectors, tokens.offsets[: len(states)]))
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
        """Suggests tokens for each `[MASK]`.

        Args:
          text: A text with at least one `[MASK]`, whatever the model's own mask token is.
          top: How many candidates to give for each.
          counts: How often each token occurs, to give rare words a chance against frequent ones.
          correction: With `counts`, `correction * log(count + 1)` is taken off each logit.
          long: "windows" or "truncate", for a text past `max_length`.

        Returns:
          For each `[MASK]`, its candidates from the likeliest: `token`, `id` and `probability`.

        Raises:
          InputError: If the model is no masked LM, the text has no `[MASK]` or is cut before one,
            or `counts` does not fit the vocabulary.

        Example::

          (candidates,) = model.fill("The capital of France is [MASK].", top=3)
        """
        penalty = 0.0 if counts is None else correction * np.log1p(counts)
        reader = Reader(self.tokenizer, self.max_length, long)
        return predictions.fill(self.masked_lm_encoder(), reader, text, top, penalty)

    def predict(
        self, texts: Iterable[Text], *, long: LongText | None = None, top: int | None = None
    ) -> list[dict[str, Any]]:
        """Runs a fine-tuned model.

        Args:
          texts: Strings, pairs of strings, or a data frame with the columns that it was trained on.
          long: "windows" or "truncate"; by default long texts are read as they were in training.
          top: Adds `top`: this many of the likeliest labels, each a `label` and a `probability`.

        Returns:
          A dictionary for each text. A classifier gives `label` and `probability`; a multi-label
          one the `labels` that are likelier than not, and their `probabilities`; and a regressor
          `value`. A tagger gives `words` and `entities`, each with `start` and `end` in the text.

        Raises:
          InputError: If the model is not fine-tuned, or was trained on pairs and gets single texts.

        Example::

          load("tuned").predict(["A fine film."])  # [{"label": ..., "probability": ...}]
        """
        reader = self.reader(long)
        results = list(self.predictions(texts, reader, top=top))
        reader.report()
        return results

    def reader(self, long: LongText | None = None) -> Reader:
        """Returns the way in which this model's training data was read, and `predict`'s is."""
        tokenizer = self._tokenizer_for(self.cross_encoder)
        columns = Columns.for_model(self.inputs.columns, text=None, pair=None)
        return Reader(tokenizer, self.max_length, long or self.inputs.long, columns)

    def predictions(
        self, texts: Iterable[Text], reader: Reader, *, top: int | None = None
    ) -> Iterator[dict[str, Any]]:
        """Yields `predict`'s results one by one."""
        predictions.check_top(self.config, top)
        if self.config.has_pooled_head:
            return predictions.label(self.config, self.outputs(texts, reader), top)
        return predictions.tag(self.finetuned_encoder(), reader, texts)

    def outputs(self, texts: Iterable[Text], reader: Reader) -> Iterator[np.ndarray]:
        """Yields a classifier's logits or a regressor's values, a few thousand texts at a time.

        A cross-encoder's prompt and activation are applied, but never to a multi-label head.
        """
        encoder = self.finetuned_encoder()
        rules = self.cross_encoder or CrossEncoderRules()
        logits = reader.per_text(encoder, engine.logits, texts, rules.prompt)
        independent = self.config.outputs is not None and self.config.outputs.independent
        return logits if independent else map(rules.activate, logits)
