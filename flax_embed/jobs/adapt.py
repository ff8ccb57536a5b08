"""`adapt`: new words, longer texts and more training for a domain, with a before and an after."""

import dataclasses
import logging
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PyTree

from flax_embed import optim
from flax_embed._base.compute import Compute
from flax_embed._base.errors import InputError
from flax_embed._base.hardware import Hardware
from flax_embed._base.storage import PathLike
from flax_embed._base.trees import map_named
from flax_embed.data.masking import evaluation_examples, unigram_log_probabilities
from flax_embed.data.tokenized import TokenizedText, tokenize
from flax_embed.encoder import surgery
from flax_embed.inference.comparing import fair_losses
from flax_embed.inference.growing import with_matched_bias
from flax_embed.inference.model import Model, load
from flax_embed.jobs import masked_lm, starting
from flax_embed.jobs.fitting import start_devices
from flax_embed.jobs.learn_tokenizer import measure
from flax_embed.jobs.resuming import publish
from flax_embed.jobs.run_data import RunData
from flax_embed.jobs.run_folder import RunFolder, claim
from flax_embed.jobs.running import Course, make_optimizer, run
from flax_embed.jobs.settings import AdaptSettings
from flax_embed.text.corpus import Corpus, Paths
from flax_embed.text.tokenizers.cleaning import with_cleaning
from flax_embed.text.tokenizers.discovery import best_words, unknown_characters
from flax_embed.text.tokenizers.extending import read_terms
from flax_embed.text.tokenizers.tokenizer import Tokenizer
from flax_embed.text.tokenizers.wordpiece import sample_passages
from flax_embed.training.loop import Outcome, Progress

logger = logging.getLogger(__name__)

_ENOUGH_LONG_ROWS = 100
_MATCHING_TOKENS = 3072
_NEIGHBOURS = 3
_TABLE = "embed/embedding"


def adapt(
    model: PathLike,
    corpus: Paths,
    out: PathLike,
    *,
    valid: Paths | None = None,
    config: PathLike | None = None,
    progress: Progress | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Adapts a masked language model to a corpus and saves it in `out`. The same call resumes.

    The arguments are those of `train`, and `settings` are fields of `AdaptSettings`.

    Returns:
      The number of `new_tokens`, their `neighbours`, and the held-out text's `tokens_per_word`,
      `unknown_rate` and `fair_loss`, both `before` and `after`. `margin` is two standard errors
      of the change in `fair_loss`.
    """
    asked = AdaptSettings.create(config, **settings)
    hardware = start_devices(asked)
    terms = {} if asked.terms is None else read_terms(Path(asked.terms), asked.encoding)
    with claim(out) as path:
        folder = RunFolder(path, "adapt", asked, {})
        data = RunData(folder.settings, folder)
        text, held_out = data.open(corpus, valid)
        if held_out is None:
            text, held_out = data.split(text)
        data.depends_on(text, held_out)
        original = load(model, revision=asked.revision)
        original.for_task("masked_lm")
        chosen: Any = masked_lm.for_trained_weights(folder.settings, original.config, hardware)
        chosen = starting.with_extension(chosen, original.config, folder.format)
        before = measure(original.tokenizer, held_out)

        adapted = dataclasses.replace(original)
        _grow_vocabulary(adapted, text, terms, chosen)
        folder.depends_on(
            model=starting.model_digest(original), tokenizer=adapted.tokenizer.fingerprint
        )
        _match_frequencies(adapted, text, original.tokenizer.size)
        starting.refit(adapted, chosen)
        if chosen.steps == 0:
            if folder.earlier.get("steps"):
                raise InputError(f"{out} holds a trained run. Choose a new folder.")
            folder.record(chosen, decay_start=0)
            if not folder.has_finished(0):
                publish(folder, adapted, kept_step=0)
            steps, outcome = 0, Outcome(resumed_from=0, tokens_per_second=0, kept_step=0)
        else:
            texts = masked_lm.prepare_text(
                data, text, held_out, adapted.tokenizer, whole_word=chosen.whole_word
            )
            chosen, course = _course(original, adapted, *texts, chosen, hardware)
            adapted.encoder = surgery.copied(adapted.encoder)  # Training reuses its arrays.
            plan, outcome = run(folder, chosen, adapted, course, hardware, progress)
            steps = plan.steps

        logger.info("Comparing the two models on held-out text")
        losses = fair_losses(
            [original, adapted],
            _comparison_texts(held_out, before, original, steps),
            chosen.max_length,
        )
        neighbours = _nearest_old_tokens(adapted, original.tokenizer)
        return {
            "out": str(out),
            "steps": steps,
            "resumed_from": outcome.resumed_from,
            "tokens_per_second": outcome.tokens_per_second,
            "new_tokens": len(neighbours),
            "before": before | {"fair_loss": float(losses[0].sum())},
            "after": measure(adapted.tokenizer, held_out) | {"fair_loss": float(losses[1].sum())},
            "margin": float(2 * np.std(losses[1] - losses[0]) * losses.shape[1] ** 0.5),
            "neighbours": neighbours,
        }


def _grow_vocabulary(
    model: Model, corpus: Corpus, terms: dict[str, list[str]], settings: Any
) -> None:
    sample, _ = sample_passages(passage for passage, _ in corpus.passages())
    model.tokenizer = with_cleaning(model.tokenizer, sample)
    model.add_tokens(terms, start=settings.new_rows)
    size = model.tokenizer.size
    unknown = unknown_characters(model.tokenizer, sample, settings.min_frequency)
    model.add_exact_tokens(unknown[: settings.new_tokens], start=settings.new_rows)
    room = settings.new_tokens - (model.tokenizer.size - size)
    model.add_exact_tokens(
        best_words(model.tokenizer, sample, room, settings.min_frequency), start=settings.new_rows
    )


def _match_frequencies(model: Model, corpus: Corpus, first_new: int) -> None:
    """Has the model guess each new token as often as the corpus holds it."""
    tokenizer = model.tokenizer
    if tokenizer.size > first_new:
        text, new = tokenize(corpus, tokenizer), slice(first_new, tokenizer.size)
        _, sample = text.hold_out(min(_MATCHING_TOKENS / text.num_tokens, 0.5))
        examples = list(evaluation_examples(sample, tokenizer, min(model.max_length, 128)))
        if examples:
            shares = np.exp(unigram_log_probabilities(text.counts))[new]
            model.encoder = with_matched_bias(model.encoder, examples, new, shares)


def _course(
    original: Model,
    adapted: Model,
    text: TokenizedText,
    held_out: TokenizedText,
    settings: Any,
    hardware: Hardware,
) -> tuple[Any, Course]:
    """Masked-LM training in which the new rows move first."""
    tokenizer, old_size = adapted.tokenizer, original.tokenizer.size
    _check_long_documents(text, original, adapted)
    first_new = dict.fromkeys(surgery.vocabulary_weights(adapted.encoder), old_size)
    settings, course = masked_lm.course(settings, tokenizer, text, held_out, hardware, epochs=5)
    return settings, dataclasses.replace(
        course,
        optimizer=partial(_staged_optimizer, first_new),
        decide=lambda settings, steps: settings.decide(
            new_rows_steps=min(100, steps // 5) if tokenizer.size > old_size else 0
        ),
    )


def _staged_optimizer(
    first_new: dict[str, int], settings: Any, compute: Compute
) -> optax.GradientTransformation:
    """The table's warm-up lasts from when its old rows begin to move, and spares the new ones."""
    slowed = settings.new_rows_steps + settings.embedding_warmup
    warmup = optim.embedding_warmup(slowed, settings.embedding_warmup_factor)
    old_rows_move = settings.embedding_rate > 0
    unslowed = dataclasses.replace(
        settings, embedding_warmup=0, embedding_rate=settings.embedding_rate or 1.0
    )
    staged = optim.new_rows_first(
        make_optimizer(unslowed, compute),
        first_new,
        settings.new_rows_steps,
        rates=dict.fromkeys(first_new, settings.new_rows_rate),
    )

    def update(gradients: PyTree, state: Any, params: PyTree = None) -> tuple[PyTree, Any]:
        count, _ = state  # Sharing this count keeps the checkpoints' layout.

        def slow_old_rows(path: str, x: Array) -> Array:
            if path != _TABLE:
                return x
            is_old = jax.lax.broadcasted_iota(jnp.int32, x.shape, 0) < first_new[path]
            return jnp.where(is_old, x * jnp.asarray(old_rows_move * warmup(count), x.dtype), x)

        updates, state = staged.update(gradients, state, params)
        return map_named(slow_old_rows, updates), state

    return optax.GradientTransformation(staged.init, update)


def _check_long_documents(text: TokenizedText, original: Model, adapted: Model) -> None:
    old, new = original.config.max_length, adapted.config.max_length
    if new > old:
        middle = (old + new) // 2
        if (long := int(((text.ends - text.starts) // middle).sum())) < _ENOUGH_LONG_ROWS:
            logger.warning(
                "The documents fill only %d rows of %d tokens: too few to train the new positions",
                long,
                middle,
            )


def _comparison_texts(
    held_out: Corpus, sizes: dict[str, Any], model: Model, steps: int
) -> list[str]:
    """Returns passages spread over the text: without training, few enough to be quick."""
    cost = model.config.num_layers * model.config.features**2
    tokens = 65_536 if steps else min(65_536, 4e10 / cost)
    return [passage for passage, _ in held_out.passages()][
        :: max(round(sizes["tokens"] / tokens), 1)
    ]


def _nearest_old_tokens(model: Model, before: Tokenizer) -> list[dict[str, Any]]:
    """A new token's own pieces are left out: it starts from them, so they say nothing."""
    old_size = before.size
    tokenizer, table = model.tokenizer, np.array(model.encoder.embed.embedding[...])
    old = tokenizer.ordinary_ids[tokenizer.ordinary_ids < old_size]
    table -= table[old].mean(0)  # Rows share a direction, which says nothing about any of them.
    table /= np.linalg.norm(table, axis=1, keepdims=True).clip(1e-12)
    candidates, listing = table[old].T, []
    for start in range(old_size, tokenizer.size, 256):
        for index, row in enumerate(
            table[start : min(start + 256, tokenizer.size)] @ candidates, start
        ):
            word = tokenizer.decode([index])
            row[np.isin(old, before.encode([word])[0])] = -1
            best = np.argpartition(-row, _NEIGHBOURS)[:_NEIGHBOURS]
            nearest = [tokenizer.decode([i]).strip() for i in old[best[np.argsort(-row[best])]]]
            listing.append({"id": index, "token": word.strip(), "nearest": nearest})
    return listing
