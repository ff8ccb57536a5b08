"""`fit`: the training commands' loop, for a `Trainer` of the caller's own."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
from flax import nnx
from jaxtyping import PyTree

from flax_embed._base.errors import InputError, check_positive
from flax_embed._base.storage import PathLike, write_json
from flax_embed.diagnostics.watch import watching
from flax_embed.runner.opening import claim
from flax_embed.training import hosts
from flax_embed.training.checkpoints import FOLDER, Checkpoints
from flax_embed.training.loop import FitResult, LoopConfig, Progress, run_loop
from flax_embed.training.metrics import Record
from flax_embed.training.trainer import Trainer

_MARKER = "fit.json"
_FORMAT = 1


def fit(
    trainer: Trainer,
    batches: Callable[[int], PyTree] | Iterable[PyTree],
    out: PathLike,
    *,
    steps: int,
    warmup_steps: int = 0,
    decay_steps: int = 0,
    evaluate: Callable[[Any], Mapping[str, Any]] | None = None,
    eval_every: int | None = None,
    minimize: str | None = None,
    maximize: str | None = None,
    log_every: int = 10,
    save_every: int = 0,
    progress: Progress | None = None,
) -> FitResult:
    """Trains for `steps` steps, with checkpoints and logs. Calling it again resumes the run.

    `out` gets the checkpoints, and metrics.jsonl and TensorBoard's files with the loss, the
    monitors and any auxiliary figures. Ctrl-C and SIGTERM save, then raise `KeyboardInterrupt`.

    Args:
      trainer: Holds the trained model afterwards. Its state is replaced by any checkpoint in `out`.
      batches: A function from a step, counted from 0, to its batch. Or an iterable, which a resumed
        run reads again from its start, passing over the batches that it has trained on. Either is
        read in order, a step ahead, by another thread.
      out: A new or empty folder, or that of an earlier call for the same model and optimiser.
      steps: The length of the run. A finished run can be given more.
      warmup_steps: Over these first steps, a factor on the learning rate rises linearly to 1.
      decay_steps: Over these last steps, it falls to 0. A longer run goes on from before them.
      evaluate: From the model, sharded as in training and in `eval()` mode, to scores by name.
      eval_every: The steps between evaluations; by default a tenth of the run.
      minimize: One of those scores. The trainer ends at the evaluated step where it was lowest.
      maximize: The same, for where it was highest.
      log_every: The steps between records, each of which waits for the devices.
      save_every: The steps between checkpoints. By default one is saved every two minutes.
      progress: Is called with each record, and `steps`.

    Returns:
      The `records`, the step that the run was `resumed_from`, and the `kept_step`.

    Raises:
      InputError: If `out` holds other files or another model's run, has no checkpoint that this
        run can go on from, or is in use; or if `batches` ends early.
      DivergedError: If the gradient is not finite for three steps in a row.

    Example::

      trainer = fe.Trainer(model, optax.adamw(1e-3), objective)
      result = fe.fit(trainer, batch_at, "run", steps=1000, warmup_steps=50, progress=print)
      model = trainer.whole_model()
    """
    eval_every = max(steps // 10, 1) if eval_every is None else eval_every
    check_positive(steps=steps, eval_every=eval_every, log_every=log_every)
    if min(warmup_steps, decay_steps, save_every) < 0 or decay_steps > steps:
        raise InputError("`warmup_steps`, `decay_steps` and `save_every` count steps of the run.")
    best = minimize or maximize
    if (minimize and maximize) or (best and evaluate is None):
        raise InputError("Give one of `minimize` and `maximize`, and an `evaluate` that scores it.")
    loop = LoopConfig(
        steps=steps,
        learning_rate=None,
        warmup_steps=warmup_steps,
        decay_steps=decay_steps,
        log_every=log_every,
        eval_every=steps if evaluate is None else eval_every,
        save_every=save_every,
        best=best,
        lowest_is_best=bool(minimize),
        batch_threads=1,
    )

    def scores() -> Record:
        if evaluate is None:
            return {}
        model = nnx.clone(trainer.model)
        model.eval()
        with jax.set_mesh(callers_mesh):
            return _checked_scores(evaluate(model), best)

    callers_mesh = jax.sharding.get_mesh()  # Its axes may be of another type than the trainer's.
    with jax.set_mesh(None), claim(out, _MARKER) as folder:
        checkpoints = Checkpoints(folder / FOLDER, loop.schedule)
        _restore(trainer, checkpoints)
        hosts.on_leader(lambda: write_json(folder / _MARKER, {"format": _FORMAT}))
        batch_at = batches if callable(batches) else _in_turn(batches, int(trainer.state.step))
        progress = watching(progress, fixes=False)
        result = run_loop(trainer, batch_at, loop, folder, evaluate=scores, progress=progress)
        checkpoints.prune(keep={result.kept_step})
    return result


def _restore(trainer: Trainer, checkpoints: Checkpoints) -> None:
    """Gives the trainer the newest checkpoint, unless that would throw away anyone's steps."""
    done, steps, folder = int(trainer.state.step), checkpoints.schedule.steps, checkpoints.folder
    if done > steps:
        raise InputError(f"The trainer is at step {done}, past `steps={steps}`.")
    if not (saved := checkpoints.saved()):
        return
    if not (usable := checkpoints.steps()):
        raise InputError(
            f"{folder} holds steps {[x.step for x in saved]}, from none of which a run of "
            f"`steps={steps}` with these `decay_steps` can go on. Choose a new folder."
        )
    if done > saved[-1].step:
        raise InputError(
            f"The trainer is at step {done}, and {folder} at {usable[-1]}. To go on from the "
            "trainer, choose a new folder; to go on from the folder, build a new trainer."
        )
    # An untrained state makes room for the checkpoint. One with steps outlives a failure to load.
    trainer.state = checkpoints.resume(trainer.shapes if done else trainer.release())


def _in_turn(batches: Iterable[PyTree], start: int) -> Callable[[int], PyTree]:
    rest = itertools.islice(batches, start, None)

    def batch_at(step: int) -> PyTree:
        for batch in rest:
            return batch
        raise InputError(f"`batches` has no batch for step {step}. Repeat it, or lower `steps`.")

    return batch_at


def _checked_scores(scores: Mapping[str, Any], best: str | None) -> Record:
    if not isinstance(scores, Mapping) or (best is not None and best not in scores):
        wanted = "scores by name" if best is None else f"a dictionary with {best!r}"
        raise InputError(f"`evaluate` must return {wanted}, and returned {scores!r:.100}.")
    if taken := scores.keys() & {"loss", "step"}:
        raise InputError(f"The records have a `{min(taken)}`. Name the score `valid_{min(taken)}`.")
    return {name: float(value) for name, value in scores.items()}
