"""`tokenizer`: learns a domain tokenizer from a corpus."""

from pathlib import Path
from typing import Any

from flax_embed._base.errors import InputError
from flax_embed._base.options import Documents, TokenizerKind
from flax_embed._base.storage import PathLike, local_path, refuse_other_files
from flax_embed.diagnostics.comparison import tokenizer_fit
from flax_embed.text.corpus import Corpus, Paths
from flax_embed.text.tokenizers.domain import train_tokenizer
from flax_embed.text.tokenizers.extending import read_terms
from flax_embed.text.tokenizers.tokenizer import Tokenizer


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
    """Learns a tokenizer and saves it in `out`.

    Args:
      corpus: Text files, CSV, JSON Lines or Parquet files, and folders of them.
      out: A new folder.
      kind: "wordpiece", or "bpe" for byte-level BPE.
      vocab_size: By default it follows the size of the corpus.
      min_frequency: The least count of a learned token.
      terms: A file of terms, each to become one token.
      cased: Keeps upper case.
      documents: See `Corpus`.
      text_column: See `Corpus`.
      encoding: See `Corpus`.

    Returns:
      `out`, `vocab_size`, and of the corpus `tokens`, `tokens_per_word`, `unknown_rate`,
      `documents` and `document_lengths`.

    Raises:
      InputError: If a file cannot be read, or `out` holds anything but this same tokenizer.

    Example::

        fe.learn_tokenizer("corpus.txt", "tokenizer", vocab_size=8000)
        fe.train("corpus.txt", "run", tokenizer="tokenizer")
    """
    folder = local_path(out)
    text = Corpus(corpus, documents=documents, text_column=text_column, encoding=encoding)
    text.announce()
    refuse_other_files(folder, own=["tokenizer.json", "tokenizer_config.json"])
    tokenizer = train_tokenizer(
        (passage for passage, _ in text.passages()),
        kind=kind,
        vocab_size=vocab_size,
        min_frequency=min_frequency,
        terms=[] if terms is None else list(read_terms(Path(terms), encoding)),
        lowercase=not cased,
    )
    if (folder / "tokenizer.json").exists() and Tokenizer.load(folder).digest != tokenizer.digest:
        raise InputError(f"{out} holds another tokenizer. Choose a new folder.")
    fit = tokenizer_fit(tokenizer, text)
    tokenizer.save(folder)
    return {"out": str(out), **fit}
