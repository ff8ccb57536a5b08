"""The commands that train a model or a tokenizer."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from flax_embed._base.options import MOST_TOKENS, Language, TokenizerKind
from flax_embed.cli import flags, summaries
from flax_embed.cli.flags import Result, command, flag
from flax_embed.cli.terminal import training_progress


@command(
    summaries.demo,
    flag("out", Path, "The run's folder.", "runs/demo-LANGUAGE"),
    flag("minutes", float, "Time to train for.", "2; in Chinese, 500 steps"),
)
def demo(
    language: Annotated[Language, Option(help="Jane Austen, or Chinese classics.")] = "english",
    **keywords: Any,
) -> Result:
    """Train for two minutes on text that ships with the package."""
    from flax_embed.jobs.demo import demo

    out = keywords.pop("out", Path(f"runs/demo-{language}"))
    with training_progress() as progress:
        return demo(out, language=language, progress=progress, **keywords)


@command(summaries.trained, *flags.RUN, *flags.settings("train"))
def train(corpus: flags.Corpus, out: flags.Out, **keywords: Any) -> Result:
    """Train a masked language model on text. The same command resumes."""
    from flax_embed.jobs.train import dry_run, train

    if keywords.pop("dry_run"):
        return dry_run(corpus, **keywords)
    with training_progress() as progress:
        return dataclasses.asdict(train(corpus, out, progress=progress, **keywords))


@command(summaries.adapted, *flags.RUN, *flags.settings("adapt"))
def adapt(model: flags.Source, corpus: flags.Corpus, out: flags.Out, **keywords: Any) -> Result:
    """Give a model a domain's words, train it there, and compare."""
    from flax_embed.jobs.adapt import adapt

    with training_progress() as progress:
        return adapt(model, corpus, out, progress=progress, **keywords)


@command(summaries.finetuned, *flags.RUN, *flags.settings("finetune"))
def finetune(
    model: flags.Source,
    data: Annotated[Path, Argument(metavar="TRAIN", help="CSV, TSV, JSON, Parquet or CoNLL.")],
    out: flags.Out,
    **keywords: Any,
) -> Result:
    """Train a classifier, regressor or tagger, and keep its best step."""
    from flax_embed.jobs.finetune import finetune

    with training_progress() as progress:
        return finetune(model, data, out, progress=progress, **keywords)


@command(
    summaries.tokenizer,
    flag("kind", TokenizerKind, "WordPiece, or byte-level BPE.", "wordpiece"),
    flag("vocab_size", int, "Vocabulary size.", "it follows the corpus", min=1, max=MOST_TOKENS),
    flag("min_frequency", int, "Least count of a learned token.", 5),
    *flags.settings("train", "terms", "cased"),
    *flags.CORPUS,
    computes=False,
)
def tokenizer(
    corpus: flags.Corpus, out: Annotated[Path, Option(help="A new folder.")], **keywords: Any
) -> Result:
    """Learn a domain tokenizer, for `train --tokenizer`."""
    from flax_embed.jobs.learn_tokenizer import learn_tokenizer

    return learn_tokenizer(corpus, out, **keywords)
