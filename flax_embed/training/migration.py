"""What only older checkpoints need.

Earlier versions named the optimiser's arrays by their positions in Optax's chain. Run folders of
format 2 also lack each checkpoint's file checksums, schedule and metrics.
"""

import asyncio
import json
import re
from collections.abc import Collection, Container, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

import tensorstore
from orbax.checkpoint.type_handlers import merge_ocdbt_per_process_files

from flax_embed._base.storage import entries, write_text

if TYPE_CHECKING:
    from flax_embed.training.checkpoints import Checkpoint

# `adapt` wrapped the chain in a pair: its own counter at 0, and the chain at 1.
_GROUP = r"optimizer/(?:1/)?1/inner_states/[^/]+/inner_state/"
_RENAMES = {
    _GROUP + "0/(mu|nu)/": r"adam/\1/",
    _GROUP + "0/0/trace/": "momentum/",
    _GROUP + r"\d/count$": "count",
    "optimizer/0$": "count",
}


def current_keys(stored: Collection[str]) -> dict[str, str]:
    """Maps each stored key to today's, by its name alone. The counters, all equal, become one.

    >>> current_keys(["optimizer/1/inner_states/rest/inner_state/0/mu/head/bias"]).values()
    dict_values(['adam/mu/head/bias'])
    """
    keys = {key: key for key in stored}
    if any(re.match(_GROUP, key) for key in stored):
        for old, new in _RENAMES.items():
            keys = {key: re.sub(f"^{old}", new, renamed) for key, renamed in keys.items()}
    return keys


def damage_in_format_2(path: Path, files: Container[str], reason: str) -> str | None:
    """Says what is damaged, going by Orbax's own files and TensorStore's `reason` for failing."""
    for name in ("_CHECKPOINT_METADATA", "state/_METADATA"):
        if name not in files:
            return f"lacks {name}"
        try:
            json.loads((path / name).read_bytes())
        except ValueError:
            return f"has a garbled {name}"
    lost = reason.startswith(("DATA_LOSS", "NOT_FOUND", "OUT_OF_RANGE"))
    return f"has lost data: {reason}" if lost else None


def add_missing_manifest(path: Path, commit_file: str) -> None:
    """Completes what format 2 saved under a path with `[`: all but the index of the arrays.

    `path` must be of a class whose `glob` takes its folders' names literally.
    """
    held = entries(Path(path, "state"))
    unmerged = "ocdbt.process_0" in held and "manifest.ocdbt" not in held
    if unmerged and commit_file not in entries(Path(path)):
        context = tensorstore.Context({"cache_pool#ocdbt": {}})
        merging = merge_ocdbt_per_process_files(path / "state", context, use_zarr3=True)
        with ThreadPoolExecutor(1) as pool:  # A notebook's thread runs an event loop of its own.
            pool.submit(asyncio.run, merging).result()


def add_missing_histories(checkpoints: Iterable["Checkpoint"]) -> None:
    """Writes the schedule and metrics that format 2's checkpoints take from their run folder."""
    for saved in checkpoints:
        for name, text in saved.history(saved.records()).items():
            if name not in entries(saved.path):
                write_text(saved.path / name, text)
