"""model.safetensors, to and from an `Encoder`."""

import dataclasses
import logging
import re
from pathlib import Path

import jax
import numpy as np
import safetensors
import safetensors.numpy
from flax import nnx

from flax_embed.errors import InputError
from flax_embed.hub.families import FAMILIES, plain_name, tensor_names
from flax_embed.model.config import EncoderConfig
from flax_embed.model.encoder import Encoder, abstract_encoder, encoder_from_weights
from flax_embed.text.files import check_file, read_json
from flax_embed.trees import named_leaves

logger = logging.getLogger(__name__)

Tensors = dict[str, np.ndarray]
FILE = "model.safetensors"

# Buffers, copies of tied tensors, and pre-training heads: nothing is lost by not using them.
_EXPECTED_SPARE = re.compile(r"_ids$|decoder\.|vocab_projector|seq_relationship|^pooler\.")


def read_tensors(folder: Path) -> Tensors:
    """Reads the one safetensors file of a folder, or its shards."""
    names = [FILE]
    if not (folder / FILE).exists():
        if not (folder / f"{FILE}.index.json").exists():
            raise InputError(
                f"It has no {FILE}. Pickled weights such as pytorch_model.bin can run code, so "
                "they are never opened: if you trust them, save them again with transformers."
            )
        shards = read_json(folder / f"{FILE}.index.json")["weight_map"].values()
        names = sorted({Path(shard).name for shard in shards})
    tensors: Tensors = {}
    for name in names:
        check_file(folder / name)
        try:
            tensors |= safetensors.numpy.load_file(folder / name)
        except safetensors.SafetensorError as error:
            raise InputError(f"Its {name} is damaged: {error}.") from None
    return tensors


def write_tensors(folder: Path, tensors: Tensors) -> None:
    """Writes one safetensors file."""
    contiguous = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    try:  # Some readers refuse a file that does not call itself PyTorch's.
        safetensors.numpy.save_file(contiguous, folder / FILE, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:  # How it reports a full disk.
        raise OSError(f"Could not write {FILE}: {error}") from None
    (folder / FILE).chmod(folder.stat().st_mode & 0o666)  # The library keeps it to its owner.


def _transposed(path: str, tensor: np.ndarray) -> np.ndarray:
    """PyTorch keeps a dense layer as (outputs, inputs), and Flax the other way round."""
    return tensor.T if path.endswith("/kernel") else tensor


def _names(config: EncoderConfig, paths: list[str], own_type: bool) -> dict[str, list[str]]:
    return {path: [path] for path in paths} if own_type else tensor_names(config, paths)


def to_tensors(config: EncoderConfig, weights: Tensors, *, own_type: bool) -> Tensors:
    """Renames our weights as the family does, or keeps our paths for a type of our own."""
    tensors = {
        name: np.concatenate([_transposed(path, weights[path]) for path in paths])
        for name, paths in _names(config, list(weights), own_type).items()
    }
    if config.task == "masked_lm" and not (config.tied_head or own_type):
        tensors[_decoder_names(config)[1]] = weights["head/bias"]
    return tensors


def _decoder_names(config: EncoderConfig) -> tuple[str, str]:
    """The names of the last product's weight and bias. Tied, each is another tensor's alias."""
    weight = FAMILIES[config.family].heads["masked_lm"]["head/table"]
    return weight, weight.removesuffix("weight") + "bias"


def _resolve_head(config: EncoderConfig, tensors: Tensors) -> EncoderConfig:
    """Finds out whether a masked-LM head is there, and gives its tensors their usual names."""
    spelling, (weight, bias) = FAMILIES[config.family], _decoder_names(config)
    head = spelling.heads["masked_lm"]
    if head["head/dense"] + ".weight" not in tensors:
        return dataclasses.replace(config, task="none")
    if bias in tensors:
        tensors[head["head/bias"]] = tensors[bias]
    if weight in tensors and config.tied_head:
        tensors.setdefault(spelling.body["embed/embedding"], tensors[weight])
    return config


def from_tensors(
    config: EncoderConfig, stored: Tensors, *, own_type: bool
) -> tuple[Encoder, Tensors]:
    """Builds the encoder. Also returns BERT's pooler, if it is there and no head uses it."""
    tensors = {plain_name(name, config.family): tensor for name, tensor in stored.items()}
    if not own_type and config.task == "masked_lm":
        config = _resolve_head(config, tensors)
    abstract = abstract_encoder(config)
    shapes = named_leaves(nnx.state(abstract))
    weights = {}
    for full_name, paths in _names(config, list(shapes), own_type).items():
        name = plain_name(full_name, config.family)
        if name not in tensors:
            raise InputError(f"Its weights lack {full_name}.")
        first, *rest = shapes[paths[0]].shape[:: -1 if paths[0].endswith("/kernel") else 1]
        tensor, expected = tensors.pop(name), (first * len(paths), *rest)
        if tensor.shape != expected:
            raise InputError(
                f"Its {full_name} has shape {tensor.shape}, but config.json says {expected}."
            )
        for path, part in zip(paths, np.split(tensor, len(paths)), strict=True):
            weights[path] = jax.device_put(_transposed(path, part.astype(np.float32, copy=False)))
    if deeper := [
        name for name in tensors if re.search(rf"layers?[./]{config.num_layers}[./]", name)
    ]:
        raise InputError(f"Its weights have more layers than config.json says, as in {deeper[0]}.")
    if unknown := sorted(name for name in tensors if not _EXPECTED_SPARE.search(name)):
        logger.warning("Not using %d stored tensors: %s", len(unknown), ", ".join(unknown[:5]))
    pooler = {name: tensor for name, tensor in tensors.items() if name.startswith("pooler.")}
    return encoder_from_weights(abstract, weights), pooler
