"""A run's records: metrics.jsonl, with one JSON object for each logged step, and TensorBoard's."""

import json
import math
import time
from collections.abc import Container, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from flax_embed._base.storage import write_text
from flax_embed.training import hosts

Record = dict[str, float]

METRICS_FILE = "metrics.jsonl"


def read_metrics(folder: Path) -> list[Record]:
    """Returns the records in a folder, if it has any, less the lines that a crash spoilt."""
    try:
        lines = (folder / METRICS_FILE).read_bytes().splitlines()
    except FileNotFoundError:
        return []
    records = []
    for line in lines:
        with suppress(ValueError):
            records.append(json.loads(line))
    return [record for record in records if isinstance(record, dict) and "step" in record]


def as_lines(records: Iterable[Record]) -> str:
    """Returns records as JSON Lines."""
    return "".join(json.dumps(record) + "\n" for record in records)


def best_step(records: Iterable[Record], key: str, *, lowest: bool = False) -> int | None:
    """Returns the step of the first record in which `key` is a number, and highest or `lowest`."""
    scored = [record for record in records if not math.isnan(record.get(key, math.nan))]
    best = min if lowest else max
    return int(best(scored, key=lambda record: record[key])["step"]) if scored else None


class MetricsLog:
    """The log of a run that stands at `step`. Lines from later steps, which were lost, go.

    Every process keeps the records, and only the leader writes them. By default the `records` so
    far are those in the folder.
    """

    def __init__(self, folder: Path, step: int, records: list[Record] | None = None) -> None:
        self.path = folder / METRICS_FILE
        self._events: Any = None
        written = read_metrics(folder)
        self.records = [r for r in (written if records is None else records) if r["step"] <= step]
        hosts.on_leader(lambda: self._open(step, written))

    def _open(self, step: int, written: list[Record]) -> None:
        # Not `SummaryWriter`, whose thread would swallow a full disk and then block the run.
        from tensorboardX.event_file_writer import EventsWriter  # Imports PyTorch, if installed.

        write_text(self.path, as_lines(self.records))
        folder = self.path.absolute().with_name("tensorboard")
        folder.mkdir(exist_ok=True)
        self._events = EventsWriter(str(folder / "events"), f".{time.time_ns()}")
        # These were logged before a run of another length took their place.
        shared = sum(ours == theirs for ours, theirs in zip(self.records, written, strict=False))
        if brought_back := self.records[shared:]:
            step = int(self.records[shared - 1]["step"]) if shared else 0
        self._write_event(step + 1, session_log={"status": "START"})  # Hides the lost steps.
        for record in brought_back:
            self._write_scalars(record)

    def add(self, record: Record) -> None:
        """Appends a record, less any value that JSON cannot spell."""
        record = {key: value for key, value in record.items() if math.isfinite(value)}
        self.records.append(record)
        if self._events is None:
            return
        with self.path.open("a") as file:
            file.write(as_lines([record]))
        self._write_scalars(record)

    def _write_scalars(self, record: Record) -> None:
        scalars = [{"tag": key, "simple_value": record[key]} for key in record if key != "step"]
        self._write_event(int(record["step"]), summary={"value": scalars})

    def _write_event(self, step: int, **content: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event

        self._events.write_event(Event(wall_time=time.time(), step=step, **content))
        self._events.flush()

    def close(self) -> None:
        """Closes TensorBoard's file."""
        if self._events is not None:
            self._events.close()

    def best_step(
        self, key: str, *, among: Container[float] | None = None, lowest: bool = False
    ) -> int | None:
        """Returns the last step with the best score, of all or `among` some.

        On a few held-out examples an early step often ties with a later one that is far better.
        """
        records = [record for record in self.records if among is None or record["step"] in among]
        return best_step(reversed(records), key, lowest=lowest)
