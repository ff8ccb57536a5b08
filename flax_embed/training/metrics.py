"""A run's records: metrics.jsonl, with one JSON object for each logged step, and TensorBoard's."""

import json
import math
import time
from pathlib import Path
from typing import Any

from flax_embed.storage import write_text
from flax_embed.training import hosts

Record = dict[str, float]

_FILE = "metrics.jsonl"


def read_metrics(folder: Path) -> list[Record]:
    """Returns the records in a folder, if it has any."""
    if not (folder / _FILE).exists():
        return []
    # What follows the last line end is nothing, or a line that a crash cut short.
    return [json.loads(line) for line in (folder / _FILE).read_text().split("\n")[:-1]]


class MetricsLog:
    """The log of a run that stands at `step`. Lines from later steps, which were lost, go.

    Every process keeps the records, and only the leader writes them.
    """

    def __init__(self, folder: Path, step: int) -> None:
        self.path = folder / _FILE
        self._events: Any = None
        self.records = [record for record in read_metrics(folder) if record["step"] <= step]
        hosts.on_leader(lambda: self._open(step))

    def _open(self, step: int) -> None:
        # Not `SummaryWriter`, whose thread would swallow a full disk and then block the run.
        from tensorboardX.event_file_writer import EventsWriter  # Imports PyTorch, if installed.

        write_text(self.path, "".join(json.dumps(record) + "\n" for record in self.records))
        folder = self.path.absolute().with_name("tensorboard")
        folder.mkdir(exist_ok=True)
        self._events = EventsWriter(str(folder / "events"), f".{time.time_ns()}")
        self._write_event(step + 1, session_log={"status": "START"})  # Hides the lost steps.

    def add(self, record: Record) -> None:
        """Appends a record, less any value that JSON cannot spell."""
        record = {key: value for key, value in record.items() if math.isfinite(value)}
        self.records.append(record)
        if self._events is None:
            return
        with self.path.open("a") as file:
            file.write(json.dumps(record) + "\n")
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

    def best_step(self, key: str) -> int | None:
        """Returns the first step at which `key` was highest."""
        scored = [record for record in self.records if key in record]
        return int(max(scored, key=lambda record: record[key])["step"]) if scored else None
