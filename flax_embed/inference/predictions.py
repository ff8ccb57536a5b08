"""Turns a head's outputs into what a user reads: tokens, labels, numbers and entities."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from flax_embed._base.errors import InputError, check_positive
from flax_embed._base.files import well_formed
from flax_embed.encoder.config import EncoderConfig
from flax_embed.encoder.encoder import Encoder
from flax_embed.inference import engine
from flax_embed.inference.texts import Reader
from flax_embed.text.entities import Scheme, Span
from flax_embed.text.labelled import Text

MASK = "[MASK]"


def _softmax(logits: np.ndarray) -> np.ndarray:
    """SciPy has this too, but importing it would slow every command that predicts."""
    exps = np.exp(logits - logits.max(-1, keepdims=True))
    return exps / exps.sum(-1, keepdims=True)


def fill(
    encoder: Encoder, reader: Reader, text: str, top: int, penalty: np.ndarray | float
) -> list[list[dict[str, Any]]]:
    """Returns the likeliest ordinary tokens for each masked position."""
    check_positive(top=top)
    tokenizer = reader.tokenizer
    if np.shape(penalty) not in ((), (tokenizer.size,)):
        raise InputError(f"`counts` has shape {np.shape(penalty)}, for {tokenizer.size} tokens.")
    *before, last = well_formed(text).split(MASK)
    if not before:
        raise InputError(f"The text has no {MASK} to fill.")
    # The mask takes the space before it, as the word that it hides would have.
    parts = tokenizer.encode([*(part.rstrip() for part in before), last])
    ids = [index for part in parts for index in (*part, tokenizer.mask_id)][:-1]
    masked = np.flatnonzero(np.equal(ids, tokenizer.mask_id))
    (outputs,) = reader.per_token(encoder, engine.logits, [(ids, masked)], share=0.125)
    if len(outputs) < len(masked):
        raise InputError(f"Cutting the text to {reader.max_length} tokens loses a {MASK}.")
    reader.report()
    ordinary = tokenizer.ordinary_ids
    return [
        [
            {"token": tokenizer.decode([i]).strip(), "id": int(i), "probability": float(scores[i])}
            for i in ordinary[np.argsort(-scores[ordinary], kind="stable")[:top]]
        ]
        for scores in _softmax(np.array(outputs)[:, : tokenizer.size] - penalty)
    ]


def label(config: EncoderConfig, chunks: Iterable[np.ndarray]) -> Iterator[dict[str, Any]]:
    """Yields each text's class or number."""
    labels = config.labels
    for outputs in chunks:
        if config.outputs is not None and config.outputs.continuous:
            for values in outputs:
                yield {"value": float(values[0]) if len(values) == 1 else values.tolist()}
        else:
            for scores in _softmax(outputs):
                yield {"label": labels[scores.argmax()], "probability": float(scores.max())}


def tag(encoder: Encoder, reader: Reader, texts: Iterable[Text]) -> Iterator[dict[str, Any]]:
    """Yields each text's words, tagged by their first subword, and the entities that they form."""
    labels = encoder.config.labels
    scheme = Scheme(labels)
    for chunk, tokenized in reader.tokenized_chunks(texts):
        words = [t.tagged_words(str(text)) for text, t in zip(chunk, tokenized, strict=True)]
        wanted = [(t.ids, firsts) for t, (firsts, _) in zip(tokenized, words, strict=True)]
        outputs = reader.per_token(encoder, engine.logits, wanted)
        for text, (_, spans), logits in zip(chunk, words, outputs, strict=True):
            yield _tagged(str(text), spans, [labels[scores.argmax()] for scores in logits], scheme)


def _tagged(text: str, spans: list[Span], tags: list[str], scheme: Scheme) -> dict[str, Any]:
    """A text that was cut has fewer tags than spans."""

    def located(start: int, end: int) -> dict[str, Any]:
        return {"text": text[start:end], "start": start, "end": end}

    return {
        "entities": [
            located(spans[first][0], spans[last][1]) | {"label": name}
            for name, first, last in scheme.entities(tags)
        ],
        "words": [located(*span) | {"tag": tag} for span, tag in zip(spans, tags, strict=False)],
    }
