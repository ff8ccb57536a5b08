"""The scripts and the docs' examples run as they stand."""

import re
import runpy
import sys

import jax
import pytest

import flax_embed as fe
from flax_embed._base.hardware import Hardware
from flax_embed.encoder.config import SIZES
from support import ROOT, output_of


@pytest.fixture
def run_script(monkeypatch, capsys):
    """Runs a script as `__main__` in this process, and returns what it printed."""
    monkeypatch.syspath_prepend(ROOT / "scripts")

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "scripts" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.devices
@pytest.mark.parametrize("script", ["own_model.py", "own_model_pmap.py"])
def test_own_model_learns_to_name_the_neighbour(run_script, script):
    assert float(run_script(script).split()[-1]) < 0.1


def test_the_decoder_learns_to_generate_a_reversal(run_script, tmp_path):
    assert int(run_script("decoder.py", tmp_path).split()[-1].rstrip("%")) > 80


@pytest.mark.devices
def test_the_linen_model_learns_with_its_table_split(run_script):
    out = run_script("linen_mesh.py")
    assert "(32, 64) of the table's (64, 64)" in out
    assert float(out.split()[-1]) < 0.1


def test_the_recommender_learns_its_users_tastes(run_script):
    assert float(run_script("recommender.py", "--items", 1000).split()[-1]) > 0.9


@pytest.mark.parametrize("script", ["train_mlm.py", "../tests/fixtures/train_mlm-7775646.txt"])
def test_train_mlm_beats_the_unigram_loss(run_script, script, corpus, tmp_path, monkeypatch):
    """A released copy of the script stands for the programs that users made from it."""
    monkeypatch.setitem(SIZES, "tiny", (1, 128))
    out = run_script(script, corpus, tmp_path, "--steps", 20)
    loss, unigram = map(float, re.findall(r"loss ([\d.]+)", out)[-2:])
    assert loss < unigram - 1
    assert fe.load(tmp_path).config.features == 128


def test_a_run_killed_at_random_moments_ends_with_the_same_bits(corpus):
    arguments = ("--kills", 3, "--steps", 20, "--corpus", corpus)
    assert output_of(ROOT / "scripts/kill_test.py", *arguments).endswith("identical\n")


@pytest.mark.devices
@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *(
            f"docs/{name}.md"
            for name in ("library", "own-models", "pretrained", "diagnosing", "scaling")
        ),
    ],
)
def test_examples_in_the_docs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = re.findall(
        r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL
    )
    assert examples
    exec(compile("\n".join(examples), page, "exec"), {})


def test_an_accelerator_s_recipe_leaves_the_unigram_plateau(run_script, corpus, tmp_path):
    (config := tmp_path / "short.toml").write_text("max_length = 32\nbatch_size = 8\nsize = 'tiny'")
    arguments = (corpus, tmp_path / "run", "--steps", 30, "--config", config)
    out = run_script("accelerator_recipe.py", *arguments)
    loss, unigram = map(float, re.findall(r"loss ([\d.]+)", out)[-2:])
    assert loss < unigram - 1


@pytest.mark.devices
def test_the_step_compiled_for_a_gpu_has_the_defaults_of_train(corpus, monkeypatch):
    script = runpy.run_path(ROOT / "scripts/compile_for_gpu.py")
    hardware = Hardware(jax.devices(), "gpu", "bfloat16", script["MEMORY"])
    setup = script["planned_step"](hardware, 1000)
    batch = setup.batch(0)
    assert setup.trainer().model.compute == fe.Compute("bfloat16", "gpu", "cudnn")
    assert (batch.rows.ids.shape, batch.targets.shape) == ((4 * 32, 512), (4 * 32, 153))

    monkeypatch.setattr("flax_embed.runner.devices.start_devices", lambda _: hardware)
    monkeypatch.setattr(fe.Trainer, "memory", lambda *_: {})
    assert fe.dry_run(corpus, batch_size=128)["settings"] == setup.plan.settings()


HLO = """
%body (p: f32[]) -> f32[] {
  %x = f32[1000,3000]{1,0} parameter(0)
  ROOT %y = f32[1000,3000]{1,0} negate(%x)
}
ENTRY %main (a: f32[]) -> f32[] {
  %a = bf16[4000,5000]{1,0} parameter(0)
  %q = bf16[2,16,3,8]{3,2,1,0} parameter(1)
  %product = bf16[4000,4000]{1,0} dot(%a, %a), lhs_contracting_dims={1}, rhs_contracting_dims={1}
  %attention = bf16[2,16,3,8]{3,2,1,0} custom-call(%q, %q, %q), custom_call_target="__cudnn$fmha"
  %loop = f32[] while(%a), body=%body, backend_config={"known_trip_count":{"n":"2"}}
}
"""


def test_a_step_s_price():
    script = runpy.run_path(ROOT / "scripts/price_step.py")
    priced = [(k.bytes, k.operations, k.seconds) for k in script["kernels"](script["parse"](HLO))]
    assert priced == [
        (112e6, 160e9, pytest.approx(160e9 / 790e12)),
        (4 * 2 * 768, 4 * 768 * 16, 2e-6),
        *[(24e6, 0, pytest.approx(8e-6))] * 2,
    ]
    with pytest.raises(ValueError, match="host has to wait"):
        list(script["kernels"](script["parse"](HLO.replace("known_", "un"))))


def test_a_gpu_check_that_runs_out_of_time_keeps_what_it_wrote(tmp_path):
    run = runpy.run_path(ROOT / "scripts/gpu_checks.py")["run"]
    run.__globals__["PART_SECONDS"] = 2
    log = tmp_path / "part.log"
    assert run(["-c", "import time; print('so far'); time.sleep(60)"], log) == "out of time"
    assert log.read_text() == "so far\n"
    assert [run(["-c", f"exit({status})"], log) for status in (0, 1)] == ["passed", "failed"]
