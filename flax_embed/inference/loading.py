"""From a folder or a name to a `Model`."""

import dataclasses

from flax_embed import lora
from flax_embed._base.errors import InputError, check_choice
from flax_embed._base.options import Lengthening, Precision
from flax_embed._base.storage import PathLike
from flax_embed.encoder import surgery
from flax_embed.hub.model_folder import read_folder
from flax_embed.inference.model import Model


def load(
    source: PathLike,
    *,
    precision: Precision | None = None,
    max_length: int | None = None,
    extend: Lengthening | None = None,
    revision: str | None = None,
) -> Model:
    """Opens a model folder, or a pretrained model on Hugging Face by its name.

    Args:
      source: The folder or name.
      precision: See `Model`.
      max_length: The most tokens to read at once. Past the model's own length it needs `extend`.
      extend: How to stretch the positions. Untrained, every way does worse than windows.
      revision: A branch, tag or commit of a model on Hugging Face.

    Returns:
      The model, with its tokenizer.

    Raises:
      InputError: If it cannot be found, is damaged, or has a setting that we do not follow; or if
        `max_length` and `extend` do not suit it.

    Example::

      model = load("google-bert/bert-base-uncased", precision="bfloat16")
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
        model.encoder = surgery.with_length(model.encoder, max_length, extend)
        model.inputs = dataclasses.replace(model.inputs, max_length=None)
        if model.sentence is not None:
            model.sentence = dataclasses.replace(model.sentence, max_length=max_length)
    return model


def as_model(model: Model | PathLike, revision: str | None = None) -> Model:
    """Returns a `Model` as it is, and loads a folder or a name."""
    if not isinstance(model, Model):
        return load(model, revision=revision)
    if revision is not None:
        raise InputError(f"`revision={revision!r}` needs a Hugging Face name, not a `Model`.")
    return model


def load_to_train(source: Model | PathLike, revision: str | None = None) -> Model:
    """Returns a model that training may use up: of a `Model`, a copy as it would be saved."""
    model = as_model(source, revision)
    if model is not source:
        return model
    merged = lora.merge(model.encoder)
    encoder = surgery.rebuilt(merged, max_length=surgery.described(merged).max_length)
    encoder = surgery.copied(encoder).in_precision("float32")
    return dataclasses.replace(model, encoder=encoder, precision=None, window=None)
