"""Turns a head's outputs into what a user reads: tokens, labels, numbers and entities."""

from collections.abc import Iterable, Iterator, Sequence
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
            for i in ordinary[_ranked(scores[ordinary], top)]
        ]
        for scores in _softmax(np.array(outputs)[:, : tokenizer.size] - penalty)
    ]


def check_top(config: EncoderConfig, top: int | None) -> None:
    """Raises if `top` asks for the likeliest labels of a model that ranks none."""
    if top is None:
        return
    check_positive(top=top)
    if config.outputs is None or config.outputs.continuous or config.outputs.per_token:
        raise InputError(f"`top` ranks a text's labels, and this is a {config.task} model.")


def probabilities(logits: np.ndarray, *, independent: bool) -> np.ndarray:
    """Returns each label's probability: by a sigmoid if they are `independent`, else a softmax."""
    return np.exp(-np.logaddexp(0, -logits)) if independent else _softmax(logits)


def label(
    config: EncoderConfig, chunks: Iterable[np.ndarray], top: int | None = None
) -> Iterator[dict[str, Any]]:
    """Yields each text's number, its class, or the labels that are likelier than not."""
    assert config.outputs is not None
    independent, names = config.outputs.independent, config.labels
    for outputs in chunks:
        if config.outputs.continuous:
            for values in outputs:
                yield {"value": float(values[0]) if len(values) == 1 else values.tolist()}
            continue
        for logits, scores in zip(
            outputs, probabilities(outputs, independent=independent), strict=True
        ):
            result: dict[str, Any]
            if independent:
                chosen = _ranked(logits, int((logits > 0).sum()))
                result = {
                    "labels": [names[i] for i in chosen],
                    "probabilities": scores[chosen].tolist(),
                }
            else:
                result = {"label": names[logits.argmax()], "probability": float(scores.max())}
            if top:
                ranked = _ranked(logits, top)
                result["top"] = [
                    {"label": names[i], "probability": float(scores[i])} for i in ranked
                ]
            yield result


def _ranked(scores: np.ndarray, count: int) -> np.ndarray:
    return np.argsort(-scores, kind="stable")[:count]


def tag(encoder: Encoder, reader: Reader, texts: Iterable[Text]) -> Iterator[dict[str, Any]]:
    """Yields each text's words, tagged by their first subword, and the entities that they form."""
    labels = encoder.config.labels
    scheme = Scheme(labels)
    for chunk, tokenized in reader.tokenized_chunks(texts):
        words = [t.tagged_words(str(text)) for text, t in zip(chunk, tokenized, strict=True)]
        wanted = [(t.ids, firsts) for t, (firsts, _) in zip(tokenized, words, strict=True)]
        outputs = reader.per_token(encoder, engine.logits, wanted)
        for text, (_, spans), logits in zip(chunk, words, outputs, strict=True):
            yield _tagged(str(text), spans, np.reshape(logits, (-1, len(labels))), labels, scheme)


def _tagged(
    text: str, spans: list[Span], logits: np.ndarray, labels: Sequence[str], scheme: Scheme
) -> dict[str, Any]:
    """A text that was cut has fewer tags than spans. An entity's probability is its words' mean."""
    tags = [labels[index] for index in logits.argmax(1)]
    scores = _softmax(logits).max(1)

    def located(start: int, end: int) -> dict[str, Any]:
        return {"text": text[start:end], "start": start, "end": end}

    return {
        "entities": [
            located(spans[first][0], spans[last][1])
            | {"label": name, "probability": float(scores[first : last + 1].mean())}
            for name, first, last in scheme.entities(tags)
        ],
        "words": [located(*span) | {"tag": tag} for span, tag in zip(spans, tags, strict=False)],
    }
