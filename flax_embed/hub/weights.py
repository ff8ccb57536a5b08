"""model.safetensors, to and from an `Encoder`."""

import dataclasses
import logging
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy
from flax import nnx

from flax_embed._base.downloads import Source
from flax_embed._base.errors import InputError
from flax_embed._base.files import check_file
from flax_embed._base.trees import named_leaves
from flax_embed.encoder.config import EncoderConfig
from flax_embed.encoder.encoder import Encoder, abstract_encoder, encoder_from_weights
from flax_embed.hub.families import FAMILIES, plain_name, tensor_names
from flax_embed.text.folder_settings import read_settings

logger = logging.getLogger(__name__)

Tensors = dict[str, np.ndarray]
FILE = "model.safetensors"
_INDEX = f"{FILE}.index.json"

_REDUNDANT = re.compile(r"_ids$|decoder\.|vocab_projector")  # Buffers, and tied tensors' copies.
_LAYER = re.compile(r"(?:encoder\.|transformer\.)?layers?[./](\d+)[./]")


def read_tensors(source: Source) -> Tensors:
    """Reads the one safetensors file of a folder, or its shards."""
    names = [FILE]
    if source.file(FILE) is None:
        shards = read_settings(source, _INDEX).get("weight_map")
        if not shards:
            raise source.lacks(
                f"It has no {FILE}. Pickled weights such as pytorch_model.bin can run code, so "
                "they are never opened: if you trust them, save them again with transformers."
            )
        names = sorted({Path(shard).name for shard in shards.values()})
    tensors: Tensors = {}
    for name in names:
        path = source.file(name) if name.endswith(".safetensors") else None
        if path is None:
            raise source.lacks(f"Its {_INDEX} lists {name}, and it has no such safetensors file.")
        check_file(path)
        try:
            tensors |= safetensors.numpy.load_file(path)
        except safetensors.SafetensorError as error:
            raise InputError(f"Its {name} is damaged: {error}. Fetch or save it again.") from None
    return tensors


def write_tensors(folder: Path, tensors: Tensors) -> None:
    """Writes one safetensors file, in float32."""
    contiguous = {
        name: np.ascontiguousarray(x, np.float32 if jnp.issubdtype(x.dtype, jnp.floating) else None)
        for name, x in tensors.items()
    }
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
    if config.has_masked_lm_head and not (config.tied_head or own_type):
        tensors[_decoder_names(config)[1]] = weights["head/bias"]
    return tensors


def _decoder_names(config: EncoderConfig) -> tuple[str, str]:
    """The names of the output layer's weight and bias. Tied, each is another tensor's alias."""
    weight = FAMILIES[config.family].heads["masked_lm"]["head/table"]
    return weight, weight.removesuffix("weight") + "bias"


def _resolve_head(config: EncoderConfig, tensors: Tensors) -> EncoderConfig:
    """Finds out whether a masked-LM head is there, and gives its tensors their usual names."""
    family = FAMILIES[config.family]
    weight, bias = _decoder_names(config)
    head = family.heads["masked_lm"]
    if head["head/dense"] + ".weight" not in tensors:
        return dataclasses.replace(config, task="none")
    if bias in tensors:
        tensors[head["head/bias"]] = tensors[bias]
    if weight in tensors and config.tied_head:
        table = tensors.setdefault(family.body["embed/embedding"], tensors[weight])
        if not np.array_equal(table, tensors[weight], equal_nan=True):
            return dataclasses.replace(config, tied_head=False)  # As transformers does.
    return config


def _check_depth(config: EncoderConfig, tensors: Tensors) -> None:
    """Comes before any layer is built, which for a wrong count could take hours."""
    depth = max((int(found[1]) + 1 for found in map(_LAYER.match, tensors) if found), default=0)
    if depth != config.num_layers:
        raise InputError(
            f"Its weights have {'more' if depth > config.num_layers else 'fewer'} layers than "
            f"config.json says: {depth}, not {config.num_layers}."
        )


def from_tensors(
    config: EncoderConfig, stored: Tensors, *, own_type: bool
) -> tuple[Encoder, Tensors, Tensors]:
    """Builds the encoder, and sets aside the tensors that it does not use.

    Returns:
      The encoder; BERT's pooler, if it is there and no head uses it; and the tensors of heads that
      we do not run, under their stored names.
    """
    tensors = {plain_name(name, config.family): tensor for name, tensor in stored.items()}
    _check_depth(config, tensors)
    if not own_type and config.has_masked_lm_head:
        config = _resolve_head(config, tensors)
    abstract = abstract_encoder(config)
    shapes = named_leaves(nnx.state(abstract))
    weights = {}
    for full_name, paths in _names(config, list(shapes), own_type).items():
        name = plain_name(full_name, config.family)
        if name not in tensors:
            raise InputError(f"Its weights lack {full_name}.")
        first, *rest = shapes[paths[0]].shape[:: -1 if paths[0].endswith("/kernel") else 1]
        tensor = tensors.pop(name)
        expected = (first * len(paths), *rest)
        if tensor.shape != expected:
            raise InputError(
                f"Its {full_name} has shape {tensor.shape}, but config.json says {expected}."
            )
        if not jnp.issubdtype(tensor.dtype, jnp.floating):
            raise InputError(f"Its {full_name} is {tensor.dtype}: quantised weights are not read.")
        for path, part in zip(paths, np.split(tensor, len(paths)), strict=True):
            weights[path] = jax.device_put(_transposed(path, part.astype(np.float32, copy=False)))
    pooler = {name: tensor for name, tensor in tensors.items() if name.startswith("pooler.")}
    spare = {name for name in tensors.keys() - pooler.keys() if not _REDUNDANT.search(name)}
    if unknown := sorted(name for name in spare if "seq_relationship" not in name):
        logger.warning("Not using %d stored tensors: %s", len(unknown), ", ".join(unknown[:5]))
    others = {name: x for name, x in stored.items() if plain_name(name, config.family) in spare}
    return encoder_from_weights(abstract, weights), pooler, others
