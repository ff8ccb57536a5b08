"""The command line: flags in, one call to `jobs`, tables and progress out.

Commands import the library inside their bodies, so that `--help` never starts JAX.
"""

import os
import sys

import typer

from flax_embed.cli import adapting, diagnosing, flags, training, using
from flax_embed.errors import InputError

app = typer.Typer(
    help="Train, adapt and use encoders in JAX. MODEL is a folder or a Hugging Face name.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (
    training.demo,
    training.train,
    adapting.adapt,
    adapting.tokenizer,
    training.finetune,
    using.evaluate,
    using.fill,
    using.encode,
    using.predict,
    diagnosing.doctor,
    diagnosing.inspect,
    using.vectors,
):
    app.command()(flags.refusing_urls(command))


def main() -> None:
    """Runs a command. A user's mistake ends in one message and status 2."""
    if "--json" in sys.argv and sys.stdout is sys.__stdout__:
        # Native libraries print too, as Gloo does on joining other processes.
        sys.stdout = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)
    try:
        app(prog_name="flax-embed")
    except (InputError, OSError) as error:
        from flax_embed.cli.terminal import inert

        print(f"Error: {inert(error)}", file=sys.stderr)
        sys.exit(2)
