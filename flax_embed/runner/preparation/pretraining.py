"""Sets `train` up, with a new model or a pretrained one."""

import logging
from pathlib import Path
from typing import Any

from flax import nnx
from jax.sharding import Mesh

from flax_embed._base.errors import InputError
from flax_embed._base.files import check_file
from flax_embed.encoder import surgery
from flax_embed.encoder.config import EncoderConfig
from flax_embed.encoder.initialisation import start_at_unigram
from flax_embed.inference.loading import load_to_train
from flax_embed.inference.model import Model
from flax_embed.runner import recipe
from flax_embed.runner.opening import Run
from flax_embed.runner.preparation.corpus_data import CorpusData
from flax_embed.runner.preparation.new_model import new_model, push_frequent_tokens
from flax_embed.runner.preparation.pretrained import config_changes, model_digest, refit
from flax_embed.runner.setup import Setup
from flax_embed.runner.tasks.masked_lm import MaskedLM
from flax_embed.text.corpus import Paths
from flax_embed.text.tokenizers.extending import with_terms
from flax_embed.text.tokenizers.tokenizer import Tokenizer
from flax_embed.text.tokenizers.wordpiece import corpus_tokenizer

logger = logging.getLogger(__name__)


def prepare_pretraining(
    run: Run, corpus: Paths, valid: Paths | None, from_model: Any = None
) -> Setup[MaskedLM]:
    """Reads the corpus, and learns or loads what the run starts from, unless that is a `Model`."""
    data = CorpusData(run, corpus, valid)
    run.folder.depends_on(data.digests())
    start = run.asked.apply(recipe.StartingPoint())
    if start.from_model is not None:
        source = from_model if isinstance(from_model, Model) else start.from_model
        return _continued(run, data, load_to_train(source, run.inputs.revision))
    if word_vectors := run.asked.get("word_vectors", ""):
        check_file(Path(word_vectors))
    tokenizer = with_terms(_tokenizer(run, data, start), data.terms)
    run.folder.depends_on({"tokenizer": tokenizer.fingerprint, "model": ""})
    length = recipe.sequence_length(run.asked, run.hardware).max_length
    return from_scratch(run, _task(run, data, tokenizer, length))


def from_scratch(run: Run, task: MaskedLM) -> Setup[MaskedLM]:
    """Plans a new model for a task's text. Its weights are made only when they are asked for."""
    tokenizer, text = task.packed.tokenizer, task.packed.text
    shape = recipe.architecture(run.asked, run.hardware)
    regularization = recipe.regularization(run.asked)
    first_weights = recipe.initialization(run.asked, shape)
    config = EncoderConfig.preset(
        shape.arch,
        shape.size,
        vocab_size=tokenizer.size,
        padding_id=tokenizer.pad_id,
        max_length=task.packed.length,
        **config_changes(shape.values() | regularization.values()),
    )

    def build(mesh: Mesh) -> Model:
        model = new_model(config, first_weights, run.inputs.seed, tokenizer, text, mesh)
        return _pushed(run, model, task)

    return run.set_up(task, config, build, (shape, regularization, first_weights, task.masking))


def _continued(run: Run, data: CorpusData, model: Model) -> Setup[MaskedLM]:
    model.add_tokens(data.terms)
    run.folder.depends_on({"tokenizer": model.tokenizer.fingerprint, "model": model_digest(model)})
    length, specs = refit(model, run)
    task = _task(run, data, model.tokenizer, length)
    encoder = surgery.with_head(
        model.encoder, "masked_lm", pooler={}, rngs=nnx.Rngs(run.inputs.seed)
    )
    if encoder is not model.encoder:
        logger.warning("The model has no masked-LM head, so a new one is trained")
        start_at_unigram(encoder, task.packed.text.counts)
        model.encoder = encoder
    _pushed(run, model, task)
    return run.set_up(task, model.config, lambda _: model, (*specs, task.masking))


def _tokenizer(run: Run, data: CorpusData, start: recipe.StartingPoint) -> Tokenizer:
    if start.tokenizer is not None:
        return Tokenizer.load(start.tokenizer, revision=run.inputs.revision)
    if (run.folder.path / "tokenizer.json").exists():
        return Tokenizer.load(run.folder.path)
    logger.info("Learning a tokenizer")
    return corpus_tokenizer(data.corpus, start.vocab_size, lowercase=not start.cased)


def _task(run: Run, data: CorpusData, tokenizer: Tokenizer, length: int) -> MaskedLM:
    task = data.task(tokenizer, length)
    # Unknown tokens are never masked, so no loss would show that most of the text is lost.
    if (unknown := task.packed.text.unknown_rate(tokenizer)) > 0.5 and not run.folder.earlier:
        raise InputError(
            f"{unknown:.0%} of the corpus's tokens are unknown to the tokenizer. Give a pretrained "
            "model the missing characters with `adapt`, or train a new one with a tokenizer from "
            "`flax-embed tokenizer --kind bpe`."
        )
    return task


def _pushed(run: Run, model: Model, task: MaskedLM) -> Model:
    if strength := run.asked.apply(recipe.StartingPoint()).push_from_centre:
        push_frequent_tokens(model, task.packed.text.counts, strength)
    return model
