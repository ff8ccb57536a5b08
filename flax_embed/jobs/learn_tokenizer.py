"""`tokenizer`: learns a domain tokenizer, and measures how well any tokenizer fits a corpus."""

import re
from pathlib import Path
from typing import Any

from flax_embed._base.errors import InputError
from flax_embed._base.options import Documents, TokenizerKind
from flax_embed._base.storage import PathLike, contents, local_path
from flax_embed.data.tokenized import tokenize
from flax_embed.text.corpus import Corpus, Paths
from flax_embed.text.tokenizers.domain import train_tokenizer
from flax_embed.text.tokenizers.extending import HAN, read_terms
from flax_embed.text.tokenizers.tokenizer import Tokenizer

_WORD = re.compile(rf"[{HAN}]|[^\s{HAN}]+")


def measure(tokenizer: Tokenizer, corpus: Corpus) -> dict[str, Any]:
    """Returns token counts. A word is what spaces divide, or one Chinese character."""
    corpus = corpus.for_lengths()
    text = tokenize(corpus, tokenizer)
    words = sum(len(_WORD.findall(passage)) for passage, _ in corpus.passages())
    return {
        "vocab_size": tokenizer.size,
        "tokens": text.num_tokens,
        "tokens_per_word": text.num_tokens / words,
        "unknown_rate": text.unknown_rate(tokenizer),
        "documents": " or ".join(text.units),
        "document_lengths": text.length_percentiles(),
    }


def learn_tokenizer(
    corpus: Paths,
    out: PathLike,
    *,
    kind: TokenizerKind = "wordpiece",
    vocab_size: int | None = None,
    min_frequency: int = 5,
    terms: PathLike | None = None,
    cased: bool = False,
    documents: Documents = "auto",
    text_column: str | None = None,
    encoding: str = "utf-8",
) -> dict[str, Any]:
    """Learns a tokenizer, saves it in `out`, and returns its `measure` on the corpus."""
    folder = local_path(out)
    text = Corpus(corpus, documents=documents, text_column=text_column, encoding=encoding)
    text.announce()
    held = contents(folder)
    if others := held - {"tokenizer.json", "tokenizer_config.json"}:
        raise InputError(f"{out} holds other files, such as {min(others)}. Choose a new folder.")
    tokenizer = train_tokenizer(
        (passage for passage, _ in text.passages()),
        kind=kind,
        vocab_size=vocab_size,
        min_frequency=min_frequency,
        terms=[] if terms is None else list(read_terms(Path(terms), encoding)),
        lowercase=not cased,
    )
    if "tokenizer.json" in held and Tokenizer.load(folder).digest != tokenizer.digest:
        raise InputError(f"{out} holds another tokenizer. Choose a new folder.")
    measures = measure(tokenizer, text)
    tokenizer.save(folder)
    return {"out": str(out), **measures}
