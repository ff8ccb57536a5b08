"""What a run trains for. Each task is a class with the methods of `protocol.Task`."""

import pkgutil
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from flax_embed.runner.tasks.supervised import SupervisedTask

# The values of `finetune --task`. They are imported on use, so that `--help` loads no JAX.
TASKS = {
    "classification": f"{__name__}.text_labels:Classification",
    "multi_label": f"{__name__}.text_labels:MultiLabel",
    "regression": f"{__name__}.text_labels:Regression",
    "tagging": f"{__name__}.tagging:Tagging",
}


def supervised_task(name: str) -> "type[SupervisedTask]":
    """Returns the class of a task on labelled data."""
    task: type[SupervisedTask] = pkgutil.resolve_name(TASKS[name])
    return task
