"""What the checks examine: an embedding table, and as much of a model round it as there is."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx

from flax_embed._base.errors import InputError
from flax_embed.diagnostics.checks.embedding_table import check_table
from flax_embed.diagnostics.checks.input_layer import check_layer, position_vectors
from flax_embed.diagnostics.checks.pairing import check_pairing
from flax_embed.diagnostics.checks.whole_model import check_weights
from flax_embed.diagnostics.findings import Finding
from flax_embed.diagnostics.watch import Watch
from flax_embed.embedding import TransformerEmbedding
from flax_embed.hub.model_folder import read_unchecked
from flax_embed.inference.model import Model
from flax_embed.positions import rope_frequencies
from flax_embed.training.metrics import Record, read_metrics

_CHARTED_LENGTH = 512


@dataclasses.dataclass
class Subject:
    """An embedding table, and as much round it as there is."""

    title: str
    table: np.ndarray
    padding_id: int | None = None
    layer: TransformerEmbedding | None = None
    model: Model | None = None
    stored: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """config.json."""
    records: Sequence[Record] = ()

    @classmethod
    def of(
        cls, subject: Any, padding_id: int | None = None, revision: str | None = None
    ) -> "Subject":
        """Takes a model's name or folder, a model, an input layer or an embedding table."""
        if isinstance(subject, str | os.PathLike):
            stored, settings = read_unchecked(subject, revision)
            whole = cls.of(Model(**stored._asdict()))
            records = read_metrics(Path(subject))
            stated = {**whole.stored, **settings}
            return dataclasses.replace(whole, title=str(subject), stored=stated, records=records)
        if isinstance(subject, Model):
            stated = {"pad_token_id": subject.config.padding_id}
            inner = cls.of(subject.encoder.embed)
            return dataclasses.replace(inner, title=repr(subject), model=subject, stored=stated)
        if isinstance(subject, TransformerEmbedding):
            return dataclasses.replace(cls.of(subject.embedding, subject.padding_id), layer=subject)
        table = np.asarray(subject[...] if isinstance(subject, nnx.Variable) else subject)
        if table.ndim != 2 or not table.size or table.dtype.kind in "OSU":
            raise InputError(f"Expected a model, a layer or a matrix, got {subject!r:.60}.")
        title = f"An embedding table of {len(table):,} × {table.shape[1]}"
        return cls(title, table.astype(np.float32, copy=False), padding_id)

    def name(self, index: int) -> str:
        """Returns an id's token, or else its number."""
        if self.model is None:
            return str(index)
        return self.model.tokenizer.readable(index) or f"id {index}"

    def examine(self) -> Iterator[Finding]:
        """Runs every check that needs no text."""
        watch = Watch()
        for record in self.records:
            yield from watch.see(record)
        if self.model is None:
            yield from check_table(self.table, self.name, self.padding_id)
        else:
            tokenizer = self.model.tokenizer
            yield from check_pairing(self.table, tokenizer, self.stored)
            yield from check_table(self.table[: tokenizer.size], self.name, self.padding_id)
            yield from check_weights(self.model)
        if self.layer is not None:
            yield from check_layer(self.layer)

    def _positions(self) -> np.ndarray | None:
        """Returns a vector for each position. For RoPE, sinusoids with the same angles."""
        if self.model is None or (config := self.model.config).positions != "rope":
            return None if self.layer is None else position_vectors(self.layer, _CHARTED_LENGTH)
        positions = np.arange(min(config.max_length, _CHARTED_LENGTH))
        frequencies, _ = rope_frequencies(config.head_features, config.rope_parameters(local=False))
        angles = np.outer(positions, frequencies)
        return np.stack([np.sin(angles), np.cos(angles)], axis=-1).reshape(len(positions), -1)

    def write_report(
        self,
        path: Path,
        findings: list[Finding],
        counts: np.ndarray | None,
        map_points: int = 2000,
        **task: Any,
    ) -> None:
        """Writes the page, which begins with a run's `training` and `details`, if they are given.

        `counts` come from a corpus, and `map_points` bounds t-SNE's time.
        """
        from flax_embed.diagnostics.report import page  # Plotting takes a second to import.

        charts = page.draw_charts(self.table, self._positions(), counts)
        points = page.map_tokens(self.table, counts, findings, map_points)
        page.write_page(
            path,
            title=self.title,
            findings=findings,
            charts=charts,
            points=points,
            name=self.name,
            curves=page.draw_curves(self.records),
            **task,
        )
