"""Optax transformations and schedules that work on any parameter tree.

A parameter is named by its path, such as `layers/0/mlp/up/kernel`. A `Match` picks parameters:
a regular expression that is searched for in the path, or a function of path and array.
"""

from flax_embed.optim.accumulation import mean_gradient
from flax_embed.optim.groups import Group, GroupedTransformation, embedding_groups, grouped
from flax_embed.optim.matching import Match
from flax_embed.optim.muon import scale_by_muon
from flax_embed.optim.scaling import freeze_rows, layerwise_decay, new_rows_first, scale_rows
from flax_embed.optim.schedules import embedding_warmup, warmup_stable_decay
from flax_embed.optim.sparse import lazy_adam, lookup_rows

__all__ = [
    "Group",
    "GroupedTransformation",
    "Match",
    "embedding_groups",
    "embedding_warmup",
    "freeze_rows",
    "grouped",
    "layerwise_decay",
    "lazy_adam",
    "lookup_rows",
    "mean_gradient",
    "new_rows_first",
    "scale_by_muon",
    "scale_rows",
    "warmup_stable_decay",
]
