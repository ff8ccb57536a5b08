"""Reads and writes a whole model folder."""

import dataclasses
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from flax_embed import lora
from flax_embed._base import storage
from flax_embed._base.downloads import Source, open_source
from flax_embed._base.errors import InputError, check_positive
from flax_embed._base.files import read_json
from flax_embed._base.hashing import checksum
from flax_embed.encoder import surgery
from flax_embed.encoder.config import EncoderConfig
from flax_embed.encoder.encoder import Encoder
from flax_embed.hub import config_file, model_card, weights
from flax_embed.hub.carried import Carried
from flax_embed.hub.families import FAMILIES
from flax_embed.hub.inputs import InputRules
from flax_embed.hub.provenance import BASELINE_FILE, Provenance
from flax_embed.hub.sentence import CrossEncoderRules, SentenceRules, read_rules
from flax_embed.text.folder_settings import Settings, kept, uses
from flax_embed.text.tokenizers.tokenizer import Tokenizer
from flax_embed.text.tokenizers.tokenizer_files import read_tokenizer

_ADAPTER = "adapter_config.json"  # transformers applies a PEFT adapter that it finds in a folder.


class Stored(NamedTuple):
    """What a model folder holds."""

    encoder: Encoder
    tokenizer: Tokenizer
    sentence: SentenceRules | None
    pooler: weights.Tensors
    """BERT's pooler where no head uses it, kept for a later classifier and for saving."""
    inputs: InputRules
    cross_encoder: CrossEncoderRules | None
    carried: Carried
    provenance: Provenance


def read_folder(source: storage.PathLike, revision: str | None = None) -> Stored:
    """Reads a folder or a Hugging Face name, and refuses a tokenizer that is not the weights'."""
    stored, settings = read_unchecked(source, revision)
    if fault := _mismatch(stored.tokenizer, stored.encoder.config):
        raise InputError(f"Cannot load {source}. {fault}")
    fingerprint = settings.get("flax_embed", {}).get("tokenizer")
    if fingerprint and not stored.tokenizer.extends(fingerprint):
        raise InputError(
            f"Cannot load {source}. Its vocabulary is not the one that the weights belong to. "
            "Put that one back or, if you meant the change, delete `flax_embed` from config.json."
        )
    return stored


def _mismatch(tokenizer: Tokenizer, config: EncoderConfig) -> str | None:
    """Says why a tokenizer cannot serve an encoder, if it cannot."""
    if tokenizer.size > config.vocab_size:
        return f"Its tokenizer has {tokenizer.size:,} tokens, its table {config.vocab_size:,}."
    if config.position_offset and config.padding_id in (tokenizer.cls_id, tokenizer.sep_id):
        return (
            f"Its `pad_token_id` is that of {tokenizer.token(config.padding_id)}, "
            "to which transformers would give no position."
        )
    return None


def read_unchecked(
    source: storage.PathLike, revision: str | None = None
) -> tuple[Stored, Settings]:
    """Returns a model whose tokenizer may not fit it, and its config.json."""
    files = open_source(source, revision)
    try:
        settings = _read_config(files)
        return _read_model(files, settings, source), settings
    except InputError as error:
        raise InputError(f"Cannot load {source}. {error}") from None


def _read_config(source: Source) -> Settings:
    path = source.file(config_file.FILE)
    if source.file(_ADAPTER):
        raise InputError("It holds a PEFT adapter. Merge that with `merge_and_unload`, and save.")
    if path is not None:
        return config_file.check(read_json(path))
    if source.file("run.toml"):
        raise InputError("It has no config.json. Its run has not finished: run that command again.")
    raise source.lacks("It has no config.json.")


def _read_model(source: Source, settings: Settings, name: storage.PathLike) -> Stored:
    """The weights come last, so that nothing large is downloaded for a model that is refused."""
    config = config_file.from_json(settings)
    kind = settings["model_type"]
    files = read_tokenizer(source, settings)
    tokenizer = Tokenizer.from_files(files, settings)
    if not files.segments:
        tokenizer = tokenizer.with_one_segment()
    inputs = InputRules.from_json(settings.get("flax_embed", {}).get("inputs", {}))
    limit = files.max_length or inputs.max_length or math.inf
    check_positive(model_max_length=limit)
    length = int(min(config.max_length, limit))
    sentence, cross_encoder = read_rules(source, settings, length, config.max_length)
    if cross_encoder is not None:
        length = cross_encoder.max_length or length
    if length < config.max_length or inputs.max_length:
        inputs = dataclasses.replace(inputs, max_length=length)

    encoder, pooler, others = weights.from_tensors(
        config, weights.read_tensors(source), own_type=kind == config_file.OWN_TYPE
    )
    head = encoder.config.task, config.labels
    carried = Carried(config.family, kept(settings, kind), head, uses(settings, kind), others)
    provenance = Provenance.read(name, source, settings.get("flax_embed") or {})
    return Stored(encoder, tokenizer, sentence, pooler, inputs, cross_encoder, carried, provenance)


def write_folder(folder: Path, stored: Stored, *, own_run: bool = False) -> None:
    """Writes a model into a new or empty folder, over another model, or into its `own_run`."""
    stored = stored._replace(encoder=lora.merge(stored.encoder))
    config = surgery.described(stored.encoder)
    tokenizer = stored.tokenizer
    if fault := _mismatch(tokenizer, config):
        raise InputError(f"This model would not load again. {fault}")
    storage.finish_replacing(storage.local_path(folder))
    ours = () if _ADAPTER in storage.contents(folder) else (weights.FILE, storage.RUN_FILE)
    storage.refuse_other_files(folder, unless=ours)
    stored = stored._replace(carried=stored.carried.fitting(config))
    config, arrays = _portable(config, stored.encoder)
    settings = _settings(config, stored)
    own_type = settings["model_type"] == config_file.OWN_TYPE
    tensors = _tensors(config, arrays, stored, own_type=own_type)
    length = stored.inputs.max_length or config.max_length
    segments = config.segments != "off" and config.num_segments > 1 and tokenizer.marks_segments
    with storage.replacing_model(folder, own_run=own_run) as draft:
        weights.write_tensors(draft, tensors)
        tokenizer.save(draft, max_length=length, segments=segments)
        if stored.sentence is not None:
            stored.sentence.write(draft, config.features)
        elif stored.cross_encoder is not None:
            stored.cross_encoder.write(draft)
        if baseline := stored.provenance.baseline:
            (draft / BASELINE_FILE).write_bytes(baseline)
        if model_card.may_write(folder):
            model_card.write(draft, _card(stored, storage.file_checksum(draft / weights.FILE)))
        storage.write_json(draft / config_file.FILE, settings)  # Last, since it commits the draft.
    if not baseline:
        (folder / BASELINE_FILE).unlink(missing_ok=True)  # That of a model which was here before.


def write_card(folder: Path, stored: Stored, training: model_card.Training) -> None:
    """Gives the folder of a model that a run has made a card with what the run found."""
    model_card.write(folder, _card(stored, storage.file_checksum(folder / weights.FILE), training))


def _card(
    stored: Stored, weights_checksum: str, training: model_card.Training | None = None
) -> str:
    """The card that a model was loaded with holds for as long as its weights are the same."""
    if training is None and model_card.describes(stored.provenance.card, weights_checksum):
        return stored.provenance.card
    config = stored.encoder.config
    card = model_card.Card(
        config,
        stored.provenance.base,
        pairs=stored.inputs.pair_column is not None or stored.cross_encoder is not None,
        sentence=stored.sentence is not None,
        portable=config_file.to_json(config)["model_type"] != config_file.OWN_TYPE,
        training=training,
    )
    return card.text(weights_checksum)


def _settings(config: EncoderConfig, stored: Stored) -> Settings:
    """Returns config.json."""
    tokenizer = stored.tokenizer
    described = config_file.to_json(config)
    if stored.carried.head is not None:  # Other libraries go on reading the head as they did.
        described.pop("problem_type", None)
        described.pop("sentence_transformers", None)
    own: Settings = {"format": config_file.FORMAT, "tokenizer": tokenizer.fingerprint}
    if rules := stored.inputs.to_json():
        own["inputs"] = rules
    if stored.provenance.baseline:
        own["baseline"] = checksum([stored.provenance.baseline])
    return {
        "bos_token_id": tokenizer.cls_id,
        "eos_token_id": tokenizer.sep_id,
        **stored.carried.settings,
        **described,
        **stored.carried.uses,
        "cls_token_id": tokenizer.cls_id,
        "sep_token_id": tokenizer.sep_id,
        "dtype": "float32",
        "flax_embed": own,
    }


def _tensors(
    config: EncoderConfig, arrays: weights.Tensors, stored: Stored, *, own_type: bool
) -> weights.Tensors:
    """Returns the encoder's tensors with those that are carried, under their stored names."""
    tensors = weights.to_tensors(config, arrays, own_type=own_type)
    others = stored.carried.tensors
    prefix = FAMILIES[config.family].body_prefix
    if config.outputs is None:
        body = stored.pooler | tensors
        return others | {prefix + name: x for name, x in body.items()} if others else body
    if config.has_masked_lm_head or stored.carried.head is not None:
        others = others | {prefix + name: x for name, x in stored.pooler.items()}
    return others | tensors


def _portable(config: EncoderConfig, encoder: Encoder) -> tuple[EncoderConfig, weights.Tensors]:
    """Returns what to save. Sinusoids become learned positions, if transformers can run that."""
    arrays = {path: np.asarray(x) for path, x in surgery.weights(encoder).items()}
    if config.positions != "sinusoidal":
        return config, arrays
    learned = dataclasses.replace(config, positions="learned", scale_tokens=False)
    # Under the norm, dividing the other embeddings equals scaling the tokens, but for epsilon.
    divisor = math.sqrt(config.features) if config.scale_tokens else 1
    exact = not config.scale_tokens or config.epsilon * config.features < 1e-8
    readable = config_file.to_json(learned)["model_type"] != config_file.OWN_TYPE
    if not (exact and readable):
        return config, arrays
    _, _, sinusoids = encoder.embed.parts(np.zeros(config.max_length, int))
    segments = arrays["embed/segment_table"]
    scaled = {"embed/position_table": sinusoids, "embed/segment_table": segments}
    return learned, arrays | {p: np.asarray(x) / np.float32(divisor) for p, x in scaled.items()}
