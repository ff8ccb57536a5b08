"""What the flags say of themselves."""

import pytest
import typer

from flax_embed import cli
from flax_embed.cli.flags import with_flags
from flax_embed.runner import recipe

COMMANDS = typer.main.get_command(cli.app).commands


@pytest.mark.parametrize("name", COMMANDS)
def test_help_shows_each_default(name):
    optional = [
        parameter
        for parameter in COMMANDS[name].params
        if not parameter.required and parameter.name not in ("json", "dry_run")
    ]
    assert optional
    assert [p.name for p in optional if "[default: " not in p.help and not p.show_default] == []


@pytest.mark.parametrize("command", ["train", "adapt", "finetune"])
def test_a_derived_default_is_put_in_words(command):
    for name, declared in recipe.declared(command).items():
        description, default = declared.help(command)
        assert description.endswith("."), name
        optional = {"from_model", "terms", "coordinator", "processes", "process_id"}
        assert default != "none" or name in {*optional, "freeze", "word_vectors"}, name


def test_an_error_s_keywords_become_the_command_s_flags():
    message = "`batch_size=6` is odd. Add `from_model`, or `encoding='gbk'`; `text` stays."
    assert with_flags(message, {"batch_size", "from_model", "encoding"}) == (
        "`--batch-size 6` is odd. Add `--from`, or `--encoding gbk`; `text` stays."
    )
