"""A masked loss that is fair between models with different vocabularies."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from flax_embed._base.errors import InputError
from flax_embed.data.examples import Example, token_examples, windows
from flax_embed.data.masking import EVALUATION_RATE
from flax_embed.data.randomness import uniform
from flax_embed.inference import engine
from flax_embed.inference.model import Model
from flax_embed.inference.scoring import loss_and_hit
from flax_embed.inference.texts import Reader, Tokens


def _word_ends(tokens: Tokens) -> np.ndarray:
    return tokens.offsets[np.r_[tokens.word_starts[1:], len(tokens.ids)] - 1, 1]


def fair_losses(models: Sequence[Model], texts: Sequence[str], max_length: int) -> np.ndarray:
    """Returns each model's losses on the same masked words, which sum to its nats a character.

    The texts are divided wherever every tokenizer ends a word, and 15% of those units are masked;
    none that holds an unknown token. A unit's probability is that of its subwords from left to
    right, so that a vocabulary gains nothing merely by needing fewer of them. One subword of each
    unit, drawn at random, stands for all, which makes that one forward pass over the text.
    """
    tokenized = [Reader(model.tokenizer, max_length).tokenize(texts) for model in models]
    examples: list[list[Example]] = [[] for _ in models]
    weights: list[list[int]] = [[] for _ in models]
    characters = 0
    for number, (text, *versions) in enumerate(zip(texts, *tokenized, strict=True)):
        if not all(len(tokens.ids) for tokens in versions):
            continue
        shared_ends = set.intersection(*(set(_word_ends(t)) for t in versions))
        ends = np.array(sorted(shared_ends | {len(text)}))
        token_ends = [t.offsets[:, 1] for t in versions]
        bounds: list[Any] = [x.searchsorted(np.r_[-1, ends], side="right") for x in token_ends]
        chosen = uniform(number, np.arange(len(ends))) < EVALUATION_RATE
        if not characters:  # However short the texts, something is scored.
            chosen[0] = True
        for model, tokens, bound in zip(models, versions, bounds, strict=True):
            unknown = np.r_[0, np.cumsum([i == model.tokenizer.unk_id for i in tokens.ids])]
            chosen &= (np.diff(unknown[bound]) == 0) & (np.diff(bound) > 0)
        units = np.flatnonzero(chosen)
        starts = np.r_[0, ends]
        characters += sum(len("".join(text[starts[unit] : ends[unit]].split())) for unit in units)
        for side, (model, tokens, bound) in enumerate(zip(models, versions, bounds, strict=True)):
            ids = np.array(tokens.ids)
            sizes = np.diff(bound)[units]
            masked = bound[units] + (uniform(number, units, 1) * sizes).astype(int)
            labels = ids[masked]
            for start, end in zip(masked, bound[units + 1], strict=True):
                ids[start:end] = model.tokenizer.mask_id
            covering = windows(len(ids), min(max_length, model.max_length))
            examples[side] += token_examples(model.tokenizer, ids, covering, masked, labels)
            weights[side] += sizes.tolist()
    if not characters:
        raise InputError("The held-out text has no word that both tokenizers know.")
    outputs = (
        np.concatenate(engine.run(model.masked_lm_encoder(), loss_and_hit, group, share=0.25))
        for model, group in zip(models, examples, strict=True)
    )
    return np.array([output[:, 0] for output in outputs]) * weights / characters
