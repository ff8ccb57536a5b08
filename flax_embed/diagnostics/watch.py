"""Reads a run's records as they come, and says what is going wrong."""

import logging
import math
import statistics
from collections import deque
from collections.abc import Iterator, Mapping

from flax_embed.diagnostics.findings import Finding
from flax_embed.training.loop import Progress

logger = logging.getLogger(__name__)

_EMBEDDING_GRADIENT = "embed/embedding/gradient_norm"
_PATIENCE = 3  # Records: one odd batch is no fault.
_EXPLOSION_FACTOR = 20
_EXPLOSION_FLOOR = 10
_PLATEAU_STEPS = 300
_PLATEAU_MARGIN = 0.1
_OVERFITTING_MARGIN = 0.1

Record = Mapping[str, float]


class Watch:
    """Follows one run. Each check warns once."""

    def __init__(self) -> None:
        self.findings: dict[str, Finding] = {}
        self._recent: deque[Record] = deque(maxlen=_PATIENCE)
        self._early_norms: list[float] = []
        self._first_loss: float | None = None
        self._scored: list[Record] = []

    def see(self, record: Record) -> list[Finding]:
        """Takes the next line of metrics.jsonl, and returns what is new."""
        self._recent.append(record)
        self._first_loss = self._first_loss or record.get("loss")
        if _EMBEDDING_GRADIENT in record and len(self._early_norms) < 5:
            self._early_norms.append(record[_EMBEDDING_GRADIENT])
        found = [*self._gradients(record), *self._positions(), *self._losses(record)]
        new = [
            Finding(check, "warning", f"At step {record['step']:,.0f}, {message}", fix)
            for check, message, fix in found
            if check not in self.findings
        ]
        self.findings |= {finding.check: finding for finding in new}
        return new

    def _lately(self, key: str) -> list[float]:
        """Returns the key's value in each of the last few records, if all have one."""
        values = [record[key] for record in self._recent if key in record]
        return values if len(values) == _PATIENCE else []

    def _gradients(self, record: Record) -> Iterator[tuple[str, str, str]]:
        if record.get("skipped_steps"):
            fix = "If it recurs, lower `--learning-rate` or use `--precision float32`."
            yield "non_finite_steps", "a step was skipped because its gradient was not finite.", fix
        if not (norms := self._lately(_EMBEDDING_GRADIENT)):
            return
        now = statistics.median(norms)
        usual = statistics.median(self._early_norms)
        # A rare class's few examples bring large gradients to a run that is learning well.
        losses = self._lately("loss") or [math.inf]
        learning = statistics.median(losses) < (self._first_loss or 0) / 2
        if now > max(_EXPLOSION_FACTOR * usual, _EXPLOSION_FLOOR) and not learning:
            message = f"the token embeddings' gradient has grown from {usual:.2g} to {now:.3g}."
            fix = "Lower `--learning-rate` or `--embedding-rate`, or raise `--warmup-steps`."
            yield "exploding_gradients", f"{message} The learning rate is probably too high.", fix
        if (totals := self._lately("gradient_norm")) and max(norms) <= 1e-6 * max(totals):
            message = "no gradient reaches the token embeddings. A layer has probably collapsed."
            fix = "Lower `--learning-rate` or `--weight-decay`; `doctor` checks a pretrained model."
            yield "dead_gradients", message, fix

    def _positions(self) -> Iterator[tuple[str, str, str]]:
        if max(self._lately("position_effect"), default=1) < 1e-4:
            message = "positions have no effect: the model reads text as a bag of words."
            fix = "Choose `--positions` other than none; `doctor` checks a pretrained model's."
            yield "dead_positions", message, fix

    def _losses(self, record: Record) -> Iterator[tuple[str, str, str]]:
        if not record.keys() >= {"loss", "valid_sample_loss"}:
            return
        self._scored.append(record)
        loss = _held_out(record)
        best = min(self._scored, key=_held_out)
        unigram = record.get("valid_sample_unigram_loss", math.inf)
        if record["step"] >= _PLATEAU_STEPS and _held_out(best) > unigram - _PLATEAU_MARGIN:
            yield (
                "plateau",
                f"the held-out loss is {loss:.2f}, and guessing by frequency alone gives "
                f"{unigram:.2f}. Attention has probably not found the neighbouring tokens.",
                "Use `--neighbour-init`, RoPE or learned positions, and a lower learning rate.",
            )
        margin = _OVERFITTING_MARGIN + record.get("valid_sample_targets", math.inf) ** -0.5
        risen = min(map(_held_out, self._scored[-2:])) > _held_out(best) + margin
        if risen and record["loss"] < best["loss"]:
            yield (
                "overfitting",
                f"the held-out loss has risen from {_held_out(best):.2f} to {loss:.2f} while the "
                "training loss fell. The model is memorising its text.",
                f"Add text or `--dropout 0.1`, or train for about {best['step']:,.0f} steps.",
            )


def _held_out(record: Record) -> float:
    return record["valid_sample_loss"]


def watching(progress: Progress | None, *, fixes: bool = True) -> Progress:
    """Adds warnings about the run's health to a `progress` callback.

    Their `fixes` name the training commands' flags, which a caller's own `Trainer` does not have.
    """
    watch = Watch()

    def tell(record: dict[str, float], steps: int) -> None:
        for finding in watch.see(record):
            logger.warning("%s", f"{finding.message} {finding.fix}" if fixes else finding.message)
        if progress is not None:
            progress(record, steps)

    return tell
