"""The commands that fit a vocabulary to a domain."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from flax_embed._base.options import MOST_TOKENS, TokenizerKind
from flax_embed.cli import flags, terminal
from flax_embed.cli.terminal import say
from flax_embed.jobs.settings import AdaptSettings

_TOKENS_SHOWN = 15


def _figures(measures: dict[str, Any]) -> dict[str, object]:
    return {
        "vocabulary": measures["vocab_size"],
        "tokens": measures["tokens"],
        "tokens a word": measures["tokens_per_word"],
        "unknown": f"{measures['unknown_rate']:.3%}",
        "a document is a": measures["documents"],
        **{f"document length, {name}": n for name, n in measures["document_lengths"].items()},
    }


def tokenizer(
    corpus: flags.Corpus,
    out: Annotated[Path, Option(help="A folder for the tokenizer.")],
    kind: Annotated[TokenizerKind, Option(help="bpe is byte-level.")] = "wordpiece",
    vocab_size: Annotated[
        int | None, Option(min=1, max=MOST_TOKENS, help="By default, sized to the corpus.")
    ] = None,
    min_frequency: Annotated[int, Option(help="Least count of a learned token.")] = 5,
    terms: Annotated[Path | None, Option(help="A file of terms that stay whole.")] = None,
    cased: Annotated[bool, Option(help="Keep upper case.")] = False,
    documents: flags.Documents = "auto",
    text_column: flags.Column = None,
    encoding: flags.Encoding = "utf-8",
    as_json: flags.Json = False,
) -> None:
    """Learn a domain tokenizer, for `train --tokenizer`."""
    terminal.start(computes=False)
    from flax_embed.jobs.learn_tokenizer import learn_tokenizer

    result = learn_tokenizer(
        corpus,
        out,
        kind=kind,
        vocab_size=vocab_size,
        min_frequency=min_frequency,
        terms=terms,
        cased=cased,
        documents=documents,
        text_column=text_column,
        encoding=encoding,
    )
    if as_json:
        return terminal.print_json(result)
    return terminal.print_table(["", str(out)], _figures(result).items())


@flags.with_settings(AdaptSettings)
def adapt(
    model: flags.Source,
    corpus: flags.Corpus,
    out: flags.Out,
    valid: flags.Valid = None,
    config: flags.Config = None,
    as_json: flags.Json = False,
    **settings: Any,
) -> None:
    """Give a model a domain's words, train it there, and compare."""
    terminal.start()
    from flax_embed.jobs import adapt

    with terminal.training_progress() as progress:
        result = adapt.adapt(
            model, corpus, out, valid=valid, config=config, progress=progress, **settings
        )
    if as_json:
        return terminal.print_json(result)
    if shown := result["neighbours"][:_TOKENS_SHOWN]:
        rows = ([entry["token"], ", ".join(entry["nearest"])] for entry in shown)
        terminal.print_table(["new token", "nearest old tokens"], rows)
        say(f"These are {len(shown)} of {result['new_tokens']:,}; --json lists them all.", "")
    before, after = (
        _figures(result[side]) | {"fair loss a character": result[side]["fair_loss"]}
        for side in ("before", "after")
    )
    terminal.print_table(
        ["held-out text", "before", "after"], ([k, before[k], after[k]] for k in before)
    )
    start, end = (result[side]["fair_loss"] for side in ("before", "after"))
    size = f"{abs(end / start - 1):.1%} (± {result['margin'] / start:.1%})"
    if abs(end - start) <= result["margin"]:
        verdict = f"No clear change: the loss on this text moved by {size}."
    elif end > start:
        remedy = (
            "Train for longer, or add fewer tokens." if result["steps"] else "It needs training."
        )
        verdict = f"The model got worse: its loss on this text is {size} higher. {remedy}"
    else:
        verdict = f"The model got better: its loss on this text is {size} lower."
    return say("", verdict, f"It is in {out}.")
