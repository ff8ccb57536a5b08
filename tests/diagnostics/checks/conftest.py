import pytest

from flax_embed._base.hashing import digest
from flax_embed.diagnostics.checks import embedding_table


@pytest.fixture(scope="session")
def searched():
    return {}


@pytest.fixture(autouse=True)
def search_each_table_once(monkeypatch, searched):
    """The search for untrained embeddings takes a second, and most tests leave BERT's alone."""
    search = embedding_table.untrained_ids

    def remembering(table):
        key = table.shape, digest(table.tobytes())
        if key not in searched:
            searched[key] = search(table)
        return searched[key]

    monkeypatch.setattr(embedding_table, "untrained_ids", remembering)
