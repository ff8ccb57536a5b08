"""The commands that train."""

import dataclasses
import shlex
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from flax_embed._base.options import Language
from flax_embed.cli import flags, terminal
from flax_embed.cli.terminal import say
from flax_embed.jobs.settings import FinetuneSettings, TrainSettings


def _summarise(result: dict[str, Any]) -> None:
    gain, out = result["unigram_loss"] - result["valid_loss"], shlex.quote(result["out"])
    say(
        "",
        f"Trained {result['steps']:,} steps ({result['epochs']:.2g} passes over the text) "
        f"at {result['tokens_per_second']:,.0f} tokens/s.",
        f"Held-out loss {result['valid_loss']:.2f}; guessing by frequency alone gives "
        f"{result['unigram_loss']:.2f} ({abs(gain):.2f} {'better' if gain > 0 else 'worse'}).",
    )
    if gain < 0.5:
        remedy = "more text" if result["epochs"] > 10 else "more steps"
        say(f"The model has learned little from context so far. It needs {remedy}.")
    say(
        "",
        f"The model is in {result['out']}. Next:",
        f"  flax-embed fill {out} 'Some text with a [MASK] in it.'",
        f"  flax-embed finetune {out} labelled.csv --out tuned",
    )


def demo(
    out: Annotated[Path | None, Option(help="By default runs/demo-LANGUAGE.")] = None,
    language: Annotated[Language, Option(help="Jane Austen, or Chinese classics.")] = "english",
    minutes: Annotated[float | None, Option(help="Time to train for.")] = None,
    as_json: flags.Json = False,
) -> None:
    """Train for two minutes on text that ships with the package."""
    terminal.start()
    from flax_embed.jobs import demo

    out = out or Path(f"runs/demo-{language}")
    with terminal.training_progress() as progress:
        result = demo.demo(out, language=language, minutes=minutes, progress=progress)
    if as_json:
        return terminal.print_json(result)
    say("")
    for text, candidates in result["filled"].items():
        guesses = ", ".join(f"{c['token']} {c['probability']:.0%}" for c in candidates)
        say(f"{text}  →  {guesses}")
    return _summarise(result)


@flags.with_settings(TrainSettings)
def train(
    corpus: flags.Corpus,
    out: flags.Out,
    valid: flags.Valid = None,
    config: flags.Config = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print sizes and memory; train nothing.")
    ] = False,
    as_json: flags.Json = False,
    **settings: Any,
) -> None:
    """Train a masked language model on text. The same command resumes."""
    terminal.start()
    from flax_embed.jobs import train

    if dry_run:
        plan = train.dry_run(corpus, valid=valid, config=config, **settings)
        if as_json:
            return terminal.print_json(plan)
        memory = [
            (f"{name}, MB a device", n / 1e6) for name, n in plan.pop("bytes_per_device").items()
        ]
        return terminal.print_table(
            ["", ""], [*plan.pop("settings").items(), *plan.items(), *memory]
        )
    with terminal.training_progress() as progress:
        result = train.train(corpus, out, valid=valid, config=config, progress=progress, **settings)
    return (terminal.print_json if as_json else _summarise)(dataclasses.asdict(result))


@flags.with_settings(FinetuneSettings)
def finetune(
    model: flags.Source,
    data: Annotated[
        Path, Argument(metavar="TRAIN", help="CSV, TSV, JSON Lines, Parquet or CoNLL.")
    ],
    out: flags.Out,
    valid: flags.Valid = None,
    config: flags.Config = None,
    as_json: flags.Json = False,
    **settings: Any,
) -> None:
    """Train a classifier, regressor or tagger, and keep its best step."""
    terminal.start()
    from flax_embed.jobs import finetune

    with terminal.training_progress() as progress:
        result = finetune.finetune(
            model, data, out, valid=valid, config=config, progress=progress, **settings
        )
    if as_json:
        return terminal.print_json(result)
    names = ("f1", "accuracy", "macro_f1", "spearman")
    scores = ", ".join(f"{name} {result[name]:.3f}" for name in names if name in result)
    if "rmse" in result:
        scores += f", RMSE {result['rmse']:.4g} (guessing the mean: {result['rmse_of_mean']:.4g})"
    inputs = "pairs.csv" if "pair" in result["columns"] else "texts.txt"
    return say(
        f"Held-out {scores}, at step {result['best_step']:,} of {result['steps']:,}. Next:",
        f"  flax-embed predict {shlex.quote(str(out))} {inputs}",
    )
