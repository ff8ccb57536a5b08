"""The command line: flags in, one call to `jobs`, tables and progress out.

Commands import the library inside their bodies, so that `--help` never starts JAX.
"""

import os
import sys

import typer

from flax_embed._base.errors import DivergedError, InputError
from flax_embed.cli import diagnostic_commands, model_commands, terminal, training_commands

app = typer.Typer(
    help="Train, adapt and use encoders in JAX. MODEL is a folder or a Hugging Face name.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (
    training_commands.demo,
    training_commands.train,
    training_commands.adapt,
    training_commands.tokenizer,
    training_commands.finetune,
    model_commands.evaluate,
    model_commands.fill,
    model_commands.encode,
    model_commands.predict,
    diagnostic_commands.doctor,
    diagnostic_commands.inspect,
    model_commands.vectors,
):
    app.command()(command)


def main() -> None:
    """Runs a command. A user's mistake ends in one message and status 2."""
    if "--json" in sys.argv and sys.stdout is sys.__stdout__:
        # Native libraries print too, as Gloo does on joining other processes.
        sys.stdout = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)
    try:
        app(prog_name="flax-embed")
    except (InputError, DivergedError, OSError) as error:
        print(f"Error: {terminal.inert(error)}", file=sys.stderr)
        sys.exit(2)
