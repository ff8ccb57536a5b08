"""Reads and writes a whole model folder."""

import dataclasses
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from flax_embed.errors import InputError
from flax_embed.hub import config_file, weights
from flax_embed.hub.inputs import InputRules
from flax_embed.hub.sentence import SentenceRules
from flax_embed.model.config import EncoderConfig
from flax_embed.model.encoder import Encoder
from flax_embed.positions import sinusoidal
from flax_embed.storage import (
    PathLike,
    contents,
    finish_replacing,
    local_path,
    replacing_model,
    write_json,
)
from flax_embed.text.files import read_json
from flax_embed.text.sources import locate
from flax_embed.text.tokenizer import Tokenizer
from flax_embed.trees import named_leaves


class Stored(NamedTuple):
    """What a model folder holds."""

    encoder: Encoder
    tokenizer: Tokenizer
    sentence: SentenceRules | None
    pooler: weights.Tensors
    """BERT's pooler where no head uses it, kept for a later classifier and for saving."""
    inputs: InputRules


def read_folder(source: PathLike) -> Stored:
    """Reads a folder or a Hugging Face name, and refuses a tokenizer that is not the weights'."""
    stored, settings = read_unchecked(source)
    tokens, rows = stored.tokenizer.size, stored.encoder.config.vocab_size
    if tokens > rows:
        raise InputError(
            f"Cannot load {source}. Its tokenizer has {tokens:,} tokens, its table {rows:,}."
        )
    fingerprint = settings.get("flax_embed", {}).get("tokenizer")
    if fingerprint and not stored.tokenizer.extends(fingerprint):
        raise InputError(
            f"Cannot load {source}. Its vocabulary is not the one that the weights belong to. "
            "Put that one back or, if you meant the change, delete `flax_embed` from config.json."
        )
    return stored


def read_unchecked(source: PathLike) -> tuple[Stored, dict[str, Any]]:
    """Returns a model whose tokenizer may not fit it, and its config.json."""
    folder = locate(source)
    try:
        if not (folder / "config.json").exists():
            unfinished = " Its run has not finished: run that command again."
            raise InputError("It has no config.json." + unfinished * (folder / "run.toml").exists())
        settings = read_json(folder / "config.json")
        config = config_file.from_json(settings)
        own_type = settings["model_type"] == config_file.OWN_TYPE
        encoder, pooler = weights.from_tensors(
            config, weights.read_tensors(folder), own_type=own_type
        )
        sentence = SentenceRules.read(folder, config.max_length)
        inputs = InputRules.from_json(settings.get("flax_embed", {}).get("inputs", {}))
        return Stored(encoder, Tokenizer.load(folder), sentence, pooler, inputs), settings
    except InputError as error:
        raise InputError(f"Cannot load {source}. {error}") from None


def write_folder(folder: Path, stored: Stored, *, own_run: bool = False) -> None:
    """Writes a model into a new or empty folder, over another model, or into its `own_run`."""
    finish_replacing(local_path(folder))
    held = contents(folder)
    if held and not held & {weights.FILE, "run.toml"}:
        raise InputError(f"{folder} holds other files, such as {min(held)}. Choose a new folder.")
    encoder, tokenizer, sentence, pooler, inputs = stored
    arrays = {path: np.asarray(x) for path, x in named_leaves(nnx.state(encoder)).items()}
    config, arrays = _with_sinusoids_as_table(encoder.config, arrays)
    settings = config_file.to_json(config)
    own_type = settings["model_type"] == config_file.OWN_TYPE
    tensors = pooler if config.task == "none" else {}
    settings |= {
        **dict.fromkeys(("cls_token_id", "bos_token_id"), tokenizer.cls_id),
        **dict.fromkeys(("sep_token_id", "eos_token_id"), tokenizer.sep_id),
        "dtype": "float32",
        "flax_embed": {"format": config_file.FORMAT, "tokenizer": tokenizer.fingerprint},
    }
    if rules := inputs.to_json():
        settings["flax_embed"]["inputs"] = rules
    tensors = tensors | weights.to_tensors(config, arrays, own_type=own_type)
    segments = config.segments != "off" and config.num_segments > 1
    with replacing_model(folder, own_run=own_run) as draft:
        weights.write_tensors(draft, tensors)
        tokenizer.save(draft, max_length=inputs.max_length or config.max_length, segments=segments)
        if sentence is not None:
            sentence.write(draft, config.features)
        write_json(draft / "config.json", settings)  # Last, since it commits the draft.


def _with_sinusoids_as_table(
    config: EncoderConfig, arrays: weights.Tensors
) -> tuple[EncoderConfig, weights.Tensors]:
    """Restates sinusoids as a learned table, where that makes a model that transformers runs."""
    table = dataclasses.replace(config, positions="learned", scale_tokens=False)
    # Under the norm, dividing the other tables equals scaling the tokens, but for epsilon.
    divisor = math.sqrt(config.features) if config.scale_tokens else 1
    exact = not config.scale_tokens or config.epsilon * config.features < 1e-8
    readable = config_file.to_json(table)["model_type"] != config_file.OWN_TYPE
    if not (config.positions == "sinusoidal" and exact and readable):
        return config, arrays
    waves = sinusoidal(
        np.arange(config.max_length),
        config.features,
        base=config.position_base,
        layout=config.position_layout,
        scale=config.position_scale,
    )
    scaled = {"embed/position_table": waves, "embed/segment_table": arrays["embed/segment_table"]}
    return table, arrays | {path: np.asarray(x) / np.float32(divisor) for path, x in scaled.items()}
