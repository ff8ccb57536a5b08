import json
import logging
import sys
import time
import tomllib

import numpy as np
import pytest

import flax_embed as fe
from flax_embed import cli
from support import QUICK, SHRUNK_COMMAND, flags, launch, output_of


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs a command in this process. Returns its status and what it printed."""
    monkeypatch.setattr("flax_embed._base.hardware.tune_process", lambda: None)
    monkeypatch.setattr(logging.getLogger("flax_embed"), "handlers", [])
    monkeypatch.setattr(logging.getLogger("flax_embed"), "propagate", True)

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["flax-embed", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    return call


def test_help_and_import_do_not_start_jax():
    script = "import sys, flax_embed.cli as c;c.app(['train', '--help'], standalone_mode=False)"
    script += "; print('jax' in sys.modules)"
    out = output_of("-c", script)
    assert "--mask-rate" in out
    assert out.endswith("False\n")


@pytest.mark.usefixtures("shrunk")
def test_train_prints_one_json_object_or_a_summary(command, corpus, tmp_path):
    status, out, err = command("train", corpus, "--out", tmp_path, *flags(QUICK), "--json")
    result = json.loads(out)
    assert (status, result["steps"], result["resumed_from"]) == (0, 6, 0)
    assert result["tokens_per_second"] > 0
    assert "a document is a line" in err
    _, out, err = command("train", corpus, "--out", tmp_path)
    assert (
        f"loss {result['valid_loss']:.2f}; guessing by frequency "
        f"alone gives {result['unigram_loss']:.2f}" in out
    )
    assert "Resuming from step 6" in err


def test_a_dry_run_prints_what_the_run_executes(command, run, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(fe.Trainer, "memory", lambda *_: {"weights": 2e6})  # Spares a compilation.
    arguments = ("train", corpus, "--out", tmp_path / "out", *flags(QUICK | {"steps": 60}))
    planned = json.loads(command(*arguments, "--dry-run", "--json")[1])["settings"]
    executed = tomllib.loads((run / "run.toml").read_text())["settings"]
    assert planned == executed | {
        "mesh": "data=1,fsdp=1",
        "attention": "plain",
        "distributed": False,
    }
    table = " ".join(command(*arguments, "--dry-run")[1].split())
    assert ("learning_rate 0.002" in table, "steps, at most 60" in table) == (True, True)
    assert not (tmp_path / "out").exists()


def test_using_a_model(command, run, corpus, tmp_path):
    model = fe.load(run)

    def result(*arguments):
        status, out, err = command(*arguments, "--json")
        assert status == 0, err
        return json.loads(out)

    assert result("fill", run, "The cat [MASK] in")["predictions"] == model.fill(
        "The cat [MASK] in"
    )
    assert result("evaluate", run, corpus) == fe.evaluate(run, corpus)
    (tmp_path / "a.txt").write_text("cat\n\ndog\n")
    assert result("encode", run, tmp_path / "a.txt", "--out", tmp_path / "a.npy")["texts"] == 3
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), model.encode(["cat", "", "dog"]))
    assert result("vectors", run, "--out", tmp_path / "t.vec")["rows"] == model.tokenizer.size
    np.testing.assert_array_equal(
        fe.read_word_vectors(tmp_path / "t.vec")[1], model.encoder.embed.embedding[...]
    )
    assert "purrs" in command("fill", run, "The cat [MASK] in the barn.", "--counts", corpus)[1]
    assert "frequency rank 1-100" in command("evaluate", run, corpus)[1]


def test_labels_stay_text_in_the_terminal(command, run, tmp_path):
    (tmp_path / "a.csv").write_text("text,label\n" + "cat,[/bold]\x1b[2J\ndog,b\n" * 9)
    settings = flags({"steps": 15, "eval_every": 15, "learning_rate": 1e-3, "report": False})
    command("finetune", run, tmp_path / "a.csv", "--out", tmp_path / "out", *settings)
    assert command("predict", tmp_path / "out", tmp_path / "a.csv")[1] == "[/bold]\\x1b[2J\nb\n" * 9


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "missing.txt", "--out", "run"], "missing.txt does not exist"),
        (["train", "a.txt", "--out", "a.txt"], "is a file"),
        (["train", "a.txt", "--out", "a.txt/run"], "Not a directory"),
        (["train", "a.txt", "--out", "run", "--config", "a.txt"], "not valid TOML"),
        (
            ["train", "a.txt", "--out", "run", "--mask-rate", "30"],
            "`--mask-rate 30.0` is not valid. Expected `float` < 1.0",
        ),
        (["fill", "./missing", "[MASK]"], "does not exist"),
        (["evaluate", ".", "a.txt"], "no config.json"),
    ],
)
def test_a_mistake_is_one_line_and_status_2(command, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text("some words")
    status, out, err = command(*arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert [path.name for path in tmp_path.iterdir()] == ["a.txt"]


def test_sigterm_saves_and_exits(corpus, tmp_path):
    settings = flags(QUICK | {"steps": 100_000})
    process = launch("-c", SHRUNK_COMMAND, "train", corpus, *settings, "--out", tmp_path)
    log = tmp_path / "metrics.jsonl"
    while process.poll() is None and not (log.exists() and log.read_text()):
        time.sleep(0.01)
    process.terminate()
    assert "The same command goes on" in process.communicate()[1]
    stopped_at = json.loads(log.read_text().splitlines()[-1])["step"]
    assert (process.returncode, (tmp_path / f"checkpoints/{stopped_at}").is_dir()) == (130, True)


@pytest.mark.usefixtures("shrunk")
def test_demo_trains_on_the_shipped_text(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, out, err = command("demo", "--language", "chinese", "--minutes", 0.001)
    assert status == 0, err
    assert "君[MASK]不器。  →" in out
    assert fe.load(tmp_path / "runs/demo-chinese").tokenizer.id("君") is not None


def test_doctor_exits_1_on_an_error_and_prints_tokens_as_text(command, run, tmp_path):
    assert command("doctor", run)[0] == 0
    model = fe.load(run)
    (row,) = model.add_tokens(["[/bold]"])
    model.encoder.embed.embedding[...] = model.encoder.embed.embedding[...].at[row].set(np.nan)
    model.save(tmp_path)
    status, out, _ = command("doctor", tmp_path)
    assert (status, "in 1 row: [/bold]." in out) == (1, True)
    first = json.loads(command("doctor", tmp_path, "--json")[1])["findings"][0]
    assert first.keys() >= {"check", "severity", "message", "fix"}
    assert (first["check"], first["severity"], first["ids"]) == ("non_finite", "error", [row])


def test_inspect_follows_a_text(command, run):
    text = "ＣAT\u200b 🦜 [/bold]\x1b[2J"
    result = json.loads(command("inspect", run, text, "--json")[1])
    assert {"from": "Ｃ", "to": "c"} in result["changes"]
    model, (_, cat, parrot, *_) = fe.load(run), result["tokens"]
    assert [token["id"] for token in result["tokens"]] == model.ids(text)
    assert (cat["token"], cat["text"], cat["unknown"], parrot["unknown"]) == (
        "cat",
        "ＣAT",
        False,
        True,
    )
    row = model.encoder.embed.embedding[...][cat["id"]]
    assert cat["token_norm"] == cat["sum_norm"] == pytest.approx(np.linalg.norm(row))
    assert cat["position_norm"] is None
    assert "\x1b" not in command("inspect", run, text)[1]
