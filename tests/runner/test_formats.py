"""What a stored run depends on. A change here needs a migration and a new format number."""

import hashlib

import numpy as np
import orbax.checkpoint.experimental.v1 as ocp

import flax_embed as fe
from support import QUICK, tokenized


def names_in(checkpoint):
    return set(ocp.metadata(checkpoint).metadata)


def test_a_checkpoint_s_names(run):
    names = names_in(run / "checkpoints/60")
    assert names >= {
        "step",
        "count",
        "params/embed/embedding",
        "params/embed/norm/scale",
        "params/layers/1/attention/query/bias",
        "params/layers/1/gate/kernel",
        "params/head/bias",
        "adam/mu/embed/embedding",
        "adam/nu/final_norm/scale",
        "momentum/layers/0/down/kernel",
        "momentum/head/dense/kernel",
    }
    # 31 weights: Muon keeps one array for each of 15, Adam two for the others; and 2 counters.
    assert len(names) == 31 + 15 + 2 * 16 + 2


def test_without_muon_head_adam_takes_the_head(corpus, tmp_path):
    fe.train(corpus, tmp_path, negatives=0, muon_head=False, init="normal", **QUICK)
    names = names_in(tmp_path / "checkpoints/6")
    assert "adam/nu/head/dense/kernel" in names
    assert len(names) == 31 + 14 + 2 * 17 + 2
    assert "negatives = 0" in (tmp_path / "run.toml").read_text()


def test_rope_is_extended_by_yarn_unless_another_way_is_asked_for(run, corpus, tmp_path):
    longer = {"steps": 0, "new_tokens": 0, "max_length": 64}
    fe.adapt(run, corpus, tmp_path / "default", **longer)
    assert fe.load(tmp_path / "default").config.yarn_length == 32

    fe.adapt(run, corpus, tmp_path / "new", extend="extrapolate", **longer)
    text = "The cat purrs in the barn today."
    np.testing.assert_array_equal(fe.load(tmp_path / "new").logits(text), fe.load(run).logits(text))

    for asked in ({"extend": "interpolate"}, {}):  # The second time, the run folder remembers.
        fe.adapt(run, corpus, tmp_path / "scaled", **longer | asked)
        assert fe.load(tmp_path / "scaled").config.position_scale == 2


def test_the_batch_of_a_step(tokenizer):
    text, _ = tokenized([np.arange(size) % 50 + 5 for size in (900, 7, 333)]).hold_out()
    batch = fe.training_batch(fe.PackedText(text, tokenizer, 32), 11, batch_size=4, rate=0.3)
    assert hashlib.sha256(batch.rows.ids.tobytes()).hexdigest()[:12] == "08db6994343f"
