"""What a stored run depends on. A change here needs a migration and a new format number."""

import hashlib

import numpy as np
import orbax.checkpoint.experimental.v1 as ocp

import flax_embed as fe
from support import tokenized


def test_a_checkpoint_s_names(run):
    names = set(ocp.metadata(run / "checkpoints/60").metadata)
    inner = "optimizer/1/inner_states/{}/inner_state/{}".format
    assert names >= {
        "step",
        "params/embed/embedding",
        "params/embed/norm/scale",
        "params/layers/1/attention/query/bias",
        "params/layers/1/gate/kernel",
        "params/head/bias",
        inner("embedding", "0/mu/embed/embedding"),
        inner("embedding", "2/count"),
        inner("muon", "0/0/trace/layers/0/down/kernel"),
        inner("rest", "0/nu/final_norm/scale"),
    }
    # 31 weights: Muon keeps one array for each of 14, Adam two for the others; and 4 counters.
    assert len(names) == 31 + 14 + 2 * 17 + 4


def test_the_batch_of_a_step(tokenizer):
    text, _ = tokenized([np.arange(size) % 50 + 5 for size in (900, 7, 333)]).hold_out()
    batch = fe.training_batch(fe.PackedText(text, tokenizer, 32), 11, batch_size=4, rate=0.3)
    assert hashlib.sha256(batch.rows.ids.tobytes()).hexdigest()[:12] == "08db6994343f"
