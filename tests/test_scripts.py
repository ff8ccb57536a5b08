"""The scripts and the docs' examples run as they stand."""

import re

import pytest

import flax_embed as fe
from support import ROOT, output_of


@pytest.mark.parametrize("script", ["own_model.py", "own_model_pmap.py"])
def test_own_model_learns_to_name_the_neighbour(script):
    assert float(output_of(ROOT / "scripts" / script, devices=4).split()[-1]) < 0.1


def test_train_mlm_beats_the_unigram_loss(corpus, tmp_path):
    out = output_of(ROOT / "scripts/train_mlm.py", corpus, tmp_path, "--steps", 40)
    loss, unigram = map(float, re.findall(r"loss ([\d.]+)", out)[-2:])
    assert loss < unigram - 1
    assert fe.load(tmp_path).config.features == 128


def test_a_run_killed_at_random_moments_ends_with_the_same_bits(corpus):
    arguments = ("--kills", 3, "--steps", 90, "--corpus", corpus)
    assert output_of(ROOT / "scripts/kill_test.py", *arguments).endswith("identical\n")


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *(f"docs/{name}.md" for name in ("library", "pretrained", "diagnosing", "scaling")),
    ],
)
def test_examples_in_the_docs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = re.findall(
        r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL
    )
    assert examples
    exec(compile("\n".join(examples), page, "exec"), {})
