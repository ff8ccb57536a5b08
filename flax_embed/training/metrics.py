"""metrics.jsonl: one JSON object for each logged step."""

import json
import math
from pathlib import Path

from flax_embed.storage import write_text

Record = dict[str, float]


class MetricsLog:
    """The log of a run that stands at `step`. Lines from later steps, which were lost, go."""

    def __init__(self, path: Path, step: int) -> None:
        # What follows the last line end is nothing, or a line that a crash cut short.
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        self.path = path
        self.records: list[Record] = [r for r in map(json.loads, lines) if r["step"] <= step]
        write_text(path, "".join(json.dumps(record) + "\n" for record in self.records))

    def add(self, record: Record) -> None:
        """Appends a record, less any value that JSON cannot spell."""
        record = {key: value for key, value in record.items() if math.isfinite(value)}
        self.records.append(record)
        with self.path.open("a") as file:
            file.write(json.dumps(record) + "\n")

    def best_step(self, key: str) -> int | None:
        """Returns the first step at which `key` was highest."""
        scored = [record for record in self.records if key in record]
        return int(max(scored, key=lambda record: record[key])["step"]) if scored else None
