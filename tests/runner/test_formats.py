"""What a stored run depends on. A change here needs a migration and a new format number."""

import hashlib
import re
import shutil

import numpy as np
import orbax.checkpoint.experimental.v1 as ocp

import flax_embed as fe
from support import QUICK, tokenized

inner = "optimizer/1/inner_states/{}/inner_state/{}".format


def names_in(checkpoint):
    return set(ocp.metadata(checkpoint).metadata)


def test_a_checkpoint_s_names(run):
    names = names_in(run / "checkpoints/60")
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
        inner("muon", "0/0/trace/head/dense/kernel"),
        inner("rest", "0/nu/final_norm/scale"),
    }
    # 31 weights: Muon keeps one array for each of 15, Adam two for the others; and 4 counters.
    assert len(names) == 31 + 15 + 2 * 16 + 4


def test_a_run_of_format_1_goes_on_as_it_began(corpus, tmp_path):
    """It took the whole softmax and gave the head to Adam, and its run.toml says neither."""
    fe.train(corpus, tmp_path, negatives=0, muon_head=False, init="normal", **QUICK)
    names = names_in(tmp_path / "checkpoints/6")
    assert inner("rest", "0/nu/head/dense/kernel") in names
    assert len(names) == 31 + 14 + 2 * 17 + 4
    file, weights = tmp_path / "run.toml", (tmp_path / "model.safetensors").read_bytes()
    older = re.sub(r"(negatives|muon_head|remat|report) = .*\n", "", file.read_text())
    file.write_text(older.replace("format = 3", "format = 1"))
    shutil.rmtree(tmp_path / "checkpoints/6")
    assert fe.train(corpus, tmp_path, **QUICK).resumed_from == 4
    assert (tmp_path / "model.safetensors").read_bytes() == weights
    assert "negatives = 0" in file.read_text()


def test_rope_runs_on_to_a_longer_length_but_a_run_of_format_1_stays_interpolated(
    run, corpus, tmp_path
):
    longer = {"steps": 0, "new_tokens": 0, "max_length": 64}
    fe.adapt(run, corpus, tmp_path / "new", **longer)
    text = "The cat purrs in the barn today."
    np.testing.assert_array_equal(fe.load(tmp_path / "new").logits(text), fe.load(run).logits(text))

    fe.adapt(run, corpus, tmp_path / "old", extend="interpolate", **longer)
    file = tmp_path / "old/run.toml"
    older = file.read_text().replace('extend = "interpolate"\n', "")
    file.write_text(older.replace("format = 3", "format = 1"))
    for _ in range(2):  # The second time it is of today's format.
        fe.adapt(run, corpus, tmp_path / "old", **longer)
        assert fe.load(tmp_path / "old").config.position_scale == 2


def test_the_batch_of_a_step(tokenizer):
    text, _ = tokenized([np.arange(size) % 50 + 5 for size in (900, 7, 333)]).hold_out()
    batch = fe.training_batch(fe.PackedText(text, tokenizer, 32), 11, batch_size=4, rate=0.3)
    assert hashlib.sha256(batch.rows.ids.tobytes()).hexdigest()[:12] == "08db6994343f"
