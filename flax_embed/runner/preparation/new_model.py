"""A new model, whose first weights already know something of its corpus."""

import logging

import numpy as np
from flax import nnx
from jax.sharding import Mesh

from flax_embed import init, tables
from flax_embed.data.tokenized import TokenizedText
from flax_embed.encoder.config import EncoderConfig
from flax_embed.encoder.contexts import from_contexts
from flax_embed.encoder.encoder import Encoder
from flax_embed.encoder.initialisation import start_at_neighbours, start_at_unigram
from flax_embed.inference.model import Model
from flax_embed.runner.recipe import Initialization
from flax_embed.text.tokenizers.tokenizer import Tokenizer
from flax_embed.text.word_vectors import read_word_vectors
from flax_embed.training.placement import born_sharded

logger = logging.getLogger(__name__)


def new_model(
    config: EncoderConfig,
    spec: Initialization,
    seed: int,
    tokenizer: Tokenizer,
    text: TokenizedText,
    mesh: Mesh,
) -> Model:
    """Returns an untrained model, laid out on the mesh."""
    embedding_init = _embedding_init(spec, tokenizer, text)
    if spec.word_vectors:
        embedding_init = _from_word_vectors(spec, tokenizer, text.counts, embedding_init)

    def build() -> Encoder:
        encoder = Encoder(config, embedding_init=embedding_init, rngs=nnx.Rngs(seed))
        start_at_unigram(encoder, text.counts)
        if spec.neighbour_init:
            start_at_neighbours(encoder)
        return encoder

    return Model(born_sharded(build, mesh), tokenizer)


def _embedding_init(
    spec: Initialization, tokenizer: Tokenizer, text: TokenizedText
) -> init.Initializer:
    stddev = spec.init_stddev
    match spec.init:
        case "contexts":
            return from_contexts(text.sample(), stddev)
        case "normal":
            return init.normal(stddev)
        case "truncated":
            return init.truncated_normal(stddev)
        case "xavier":
            return init.xavier_uniform()
    rule: init.FrequencyRule = "relative" if spec.init == "frequency" else "inverse_sqrt"
    special_ids = tokenizer.special_ids
    return init.frequency_weighted(text.counts, stddev, rule=rule, special_ids=special_ids)


def _from_word_vectors(
    spec: Initialization, tokenizer: Tokenizer, counts: np.ndarray, fallback: init.Initializer
) -> init.Initializer:
    initializer = init.from_vectors(
        tokenizer.words(),
        *read_word_vectors(spec.word_vectors),
        project=True,
        stddev=spec.init_stddev if spec.rescale_vectors else None,
        fallback=fallback,
    )
    logger.info(
        "Word vectors cover %.1f%% of the vocabulary and %.1f%% of the text",
        100 * initializer.coverage,
        100 * counts[initializer.found].sum() / counts.sum(),
    )
    return initializer


def push_frequent_tokens(model: Model, counts: np.ndarray, strength: float) -> None:
    """Pushes the embeddings of the commonest tenth of the tokens away from the mean embedding."""
    ordinary, table = model.tokenizer.ordinary_ids, model.encoder.embed.embedding
    frequent = ordinary[np.argsort(-counts[ordinary], kind="stable")[: len(ordinary) // 10]]
    table[...] = tables.push_from_centre(table[...], strength, rows=frequent)
