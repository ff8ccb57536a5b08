"""`inspect`: what a model's input layer does with a text."""

from typing import Any

from flax_embed._base.storage import PathLike
from flax_embed.diagnostics.tracing import trace
from flax_embed.inference.loading import as_model
from flax_embed.inference.model import Model


def inspect(
    model: Model | PathLike, text: str, pair: str | None = None, *, revision: str | None = None
) -> dict[str, Any]:
    """Follows a text or a pair through cleaning, the tokenizer and the input layer.

    Args:
      model: A `Model`, a folder or a Hugging Face name.
      text: Any text.
      pair: A second text.
      revision: See `load`.

    Returns:
      The `cleaned` texts, cleaning's `changes`, and for each of the `tokens` its subword, id,
      source text, whether it is `unknown`, and the norms of its embeddings and of their sum.

    Raises:
      InputError: If the model cannot be loaded.

    Example::

        [token["token"] for token in fe.inspect("run", "Unbelievable!")["tokens"]]
    """
    return trace(as_model(model, revision), text, pair)
