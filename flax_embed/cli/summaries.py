"""What each training command tells a person when it ends."""

import shlex
from typing import Any

from flax_embed.cli import terminal
from flax_embed.cli.flags import Result
from flax_embed.cli.terminal import say

_TOKENS_SHOWN = 15
_LABELS_SHOWN = 10


def trained(result: Result) -> None:
    """Sets the held-out loss beside the unigram loss."""
    gain, out = result["unigram_loss"] - result["valid_loss"], shlex.quote(result["out"])
    say(
        "",
        f"Trained {result['steps']:,} steps ({result['epochs']:.2g} epochs) "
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


def demo(result: Result) -> None:
    """Shows the filled sentences, then the run."""
    say("")
    for text, candidates in result["filled"].items():
        guesses = ", ".join(f"{c['token']} {c['probability']:.0%}" for c in candidates)
        say(f"{text}  →  {guesses}")
    trained(result)


def _figures(measures: dict[str, Any]) -> dict[str, object]:
    return {
        "vocabulary": measures["vocab_size"],
        "tokens": measures["tokens"],
        "tokens a word": measures["tokens_per_word"],
        "unknown": f"{measures['unknown_rate']:.3%}",
        "a document is a": measures["documents"],
        **{f"document length, {name}": n for name, n in measures["document_lengths"].items()},
    }


def tokenizer(result: Result) -> None:
    """Shows how the tokenizer fits its corpus."""
    terminal.print_table(["", result["out"]], _figures(result).items())


def adapted(result: Result) -> None:
    """Shows some new tokens, the figures before and after, and a verdict."""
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
    say("", verdict, f"It is in {result['out']}.")


def labelled_scores(result: Result) -> None:
    """Shows the weakest labels, the scores beside the baselines', and what they come to."""
    from flax_embed.diagnostics import scorecard

    if classes := scorecard.class_table(result):
        terminal.print_table(classes[0], classes[1 : _LABELS_SHOWN + 1])
        if (count := len(classes) - 1) > _LABELS_SHOWN:
            say(f"These are the {_LABELS_SHOWN} weakest of {count:,}; --json lists them all.")
        say("")
    header, *rows = scorecard.score_table(result)
    terminal.print_table(header, rows)
    say("", *scorecard.notes(result))


def finetuned(result: Result) -> None:
    """Shows the held-out scores."""
    step = f"step {result['best_step']:,} of {result['steps']:,}"
    say("", f"On {result['examples']['held_out']:,} held-out examples, at {step}:", "")
    labelled_scores(result)
    inputs = "pairs.csv" if "pair" in result["columns"] else "texts.txt"
    say(
        "",
        f"The model is in {result['out']}. Next:",
        f"  flax-embed predict {shlex.quote(result['out'])} {inputs} --out predictions.csv",
    )
