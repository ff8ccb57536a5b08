"""Sets `finetune` up: labelled data says what the task is, and the task gives the model a head."""

import logging

from flax_embed._base.errors import InputError
from flax_embed._base.hashing import digest
from flax_embed._base.outputs import OUTPUTS
from flax_embed._base.storage import PathLike
from flax_embed.encoder import surgery
from flax_embed.hub.inputs import InputRules
from flax_embed.inference.loading import load_to_train
from flax_embed.inference.model import Model
from flax_embed.runner import recipe
from flax_embed.runner.migration.finetuning_tasks import FORMAT_2_TASKS
from flax_embed.runner.opening import Run
from flax_embed.runner.preparation.pretrained import model_digest, refit
from flax_embed.runner.setup import Setup
from flax_embed.runner.tasks import supervised_task
from flax_embed.runner.tasks.supervised import Splits, SupervisedTask
from flax_embed.text.columns import Columns
from flax_embed.text.in_memory import Data
from flax_embed.text.labelled import Labelled
from flax_embed.text.labelled_reading import read_labelled

logger = logging.getLogger(__name__)


def prepare_finetuning(
    run: Run, source: Model | PathLike, train: Data, valid: Data | None
) -> Setup[SupervisedTask]:
    """Reads and splits the data, and loads the model."""
    prediction, splits = _read(run, train, valid)
    parts = {"training data": splits.train, "held-out data": splits.held_out}
    run.folder.depends_on({name: digest(ascii(part.content)) for name, part in parts.items()})
    model = load_to_train(source, revision=run.inputs.revision)
    run.folder.depends_on({"model": model_digest(model)})
    length, specs = refit(model, run)
    if "dropout" in run.asked and not run.folder.began_in_format_2:
        model.encoder = surgery.rebuilt(model.encoder, head_dropout=run.asked.values["dropout"])
    model.inputs = InputRules(
        **{f"{role}_column": name for role, name in splits.train.columns.items()},
        max_length=length,
        long=run.asked.apply(recipe.LabelledInputs()).long,
    )
    task = _task_class(run, prediction.task)(model, splits, run)
    return run.set_up(
        task, model.config, lambda _: task.starting_model(), (*specs, prediction, task.supervision)
    )


def _task_class(run: Run, name: str) -> type[SupervisedTask]:
    return FORMAT_2_TASKS[name] if run.folder.began_in_format_2 else supervised_task(name)


def _read(run: Run, train: Data, valid: Data | None) -> tuple[recipe.Prediction, Splits]:
    inputs, labelled = run.inputs, run.asked.apply(recipe.LabelledInputs())
    names = {
        "text": inputs.text_column,
        "pair": labelled.pair_column,
        "label": labelled.label_column,
    }
    columns = Columns(names, as_format_2=run.folder.began_in_format_2)
    named = run.asked.get("task", "")
    head = supervised_task(named).head if named else None
    whole = read_labelled(train, columns, task=head, encoding=inputs.encoding)
    prediction = recipe.Prediction(task=named or whole.task)
    kind = _task_class(run, prediction.task)
    if valid is None:
        return prediction, _hold_out(run, whole, kind)
    if not columns.as_format_2:
        columns = Columns.for_model(whole.columns, **names)
    known = () if OUTPUTS[kind.head].continuous else sorted(whole.classes())
    held_out = read_labelled(valid, columns, task=kind.head, known=known, encoding=inputs.encoding)
    return prediction, Splits(whole, whole, held_out)


def _hold_out(run: Run, data: Labelled, kind: type[SupervisedTask]) -> Splits:
    if len(data) < 2:
        raise InputError(f"{data.source} has one example: too few to hold any out. Pass `valid`.")
    held_out = set(run.folder.recall_numbers("held_out", lambda: kind.hold_out(data)).tolist())
    logger.info("Held out %d of %d examples", len(held_out), len(data))
    every = range(len(data))
    train = data.subset([index for index in every if index not in held_out])
    return Splits(data, train, data.subset([index for index in every if index in held_out]))
