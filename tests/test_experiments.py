"""Every question runs for two steps, and the page of findings follows from the result files."""

import importlib
import math
import random
import re

import pytest

import flax_embed as fe
from experiments import findings, runner
from experiments.claims import Claim
from experiments.metrics import METRICS
from experiments.results import Results
from support import ROOT, SOUNDS, small_encoder, story

SCRATCH = "--corpus valid.txt --steps 2 --length 16"
TAGGED = "--tagged tagged.conll --tagged-valid tagged.conll"
LABELLED = "--labelled labelled.tsv --valid labelled.tsv --model bert --steps 2"
# Each question's arguments, and its rows to run: few that need a compilation of their own.
QUESTIONS = {
    "positions": (SCRATCH, ": RoPE"),
    "long_texts": (LABELLED, "as it is|windows"),
    "initialisation": (f"{SCRATCH} --vectors vectors.txt", "Xavier|f$|vectors"),
    "layer": (f"{SCRATCH} {TAGGED}", "default|float32"),
    "overfitting": (f"{SCRATCH} --passes 1", "default"),
    "padding": (SCRATCH, "counted"),
    "optimisation": (f"{SCRATCH} {TAGGED} --model bert", "default|clipped, warm-up"),
    "vocabulary": (
        f"--corpus chinese.txt --valid chinese.txt {TAGGED} --model bert --steps 2 --length 16",
        "units|tokenizer|5",
    ),
    "new_tokens": (
        "--corpus valid.txt --valid valid.txt --vectors vectors.txt --model bert --steps 2",
        "neighbours|random|default",
    ),
    "invisible": (LABELLED, ""),
    "pretrained": ("--corpus valid.txt --model bert --healthy bert", ""),
    "checks": (SCRATCH, ""),
    "arithmetic": ("--size tiny --steps 1", ""),
}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, tokenizer):
    folder, lines, rng = tmp_path_factory.mktemp("inputs"), story(200), random.Random(0)
    chinese = ["中华人民共和国", "合同", "甲方", "区块链", "，", " cat "]
    files = {
        "valid.txt": lines,
        "labelled.tsv": ["label\ttext", *(f"{int('cat' in line)}\t{line}" for line in lines)],
        "tagged.conll": [
            "".join(f"{word}\t{'B-Animal' if word in SOUNDS else 'O'}\n" for word in line.split())
            for line in lines
        ],
        "vectors.txt": [f"{w} {rng.random()} {rng.random()}" for w in [*SOUNDS, *SOUNDS.values()]],
        "chinese.txt": ["".join(rng.choices(chinese, k=9)) for _ in lines],
    }
    for name, content in files.items():
        (folder / name).write_text("\n".join(content), encoding="utf-8")
    encoder = small_encoder("bert", vocab_size=tokenizer.size, num_layers=1, max_length=64)
    fe.Model(encoder, tokenizer).save(folder / "bert")
    return folder


@pytest.mark.parametrize("name", findings.sections())
@pytest.mark.usefixtures("shrunk")
def test_a_question_fills_each_of_its_tables(name, inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(inputs)
    arguments, only = QUESTIONS[name]
    question = importlib.import_module(f"experiments.{name}").question
    flags = [*arguments.split(), "--only", only, "--seeds", "1", "--out", str(tmp_path)]
    results = runner.ask(question, flags)

    published = Results(ROOT / f"experiments/results/{name}.jsonl")
    assert results.tables.keys() == published.tables.keys()
    for rows in results.tables.values():
        for (figures,) in rows.values():
            assert all(math.isfinite(figures[key]) for key in figures.keys() & METRICS.keys())
            assert figures.keys() - METRICS.keys() <= {"curve"}
    findings.write(tmp_path, tmp_path / "page.md")
    assert f"python -m experiments.{name} --" in (tmp_path / "page.md").read_text(encoding="utf-8")


def test_the_published_page_is_what_the_results_give(tmp_path):
    findings.write(ROOT / "experiments/results", tmp_path / "findings.md")
    page = (ROOT / "docs/findings.md").read_text(encoding="utf-8")
    assert (tmp_path / "findings.md").read_text(encoding="utf-8") == page
    assert all((ROOT / "docs" / name).exists() for name in re.findall(r"\((\S+\.svg)\)", page))
    for name, section in findings.sections().items():
        results = Results(ROOT / f"experiments/results/{name}.jsonl")
        for claim in section["claims"]:
            assert f"| {claim.says} |" in page
            assert {*claim.beside} <= results.tables[claim.table].keys()


def comparing(losses, calls):
    def question(lab: runner.Lab, steps: int = 1):
        def measure(seed, row):
            calls.append((row, seed))
            return {"loss": losses[row][seed]}

        lab.compare("table", measure, {row: {"row": row} for row in losses}, "loss")

    return question


def test_only_close_calls_are_repeated_and_a_stopped_question_goes_on(tmp_path, capsys):
    # The baseline's deviation is 0.1, so one seed counts at 2.5 · 0.1 · √(1 + 1/3) = 0.29.
    losses = {"base": [3.9, 4.0, 4.1], "level": [4.1], "far": [5.0], "close": [4.3, 4.2]}
    calls, flags = [], ["--out", str(tmp_path)]
    with pytest.raises(IndexError):  # One that fails at once does not claim the folder.
        runner.ask(comparing({"base": []}, calls), [*flags, "--steps", "9"])
    with pytest.raises(IndexError):
        runner.ask(comparing(losses, calls), flags)
    losses["close"].append(4.4)
    calls.clear()
    results = runner.ask(comparing(losses, calls), flags)
    assert calls == [("close", 2)]
    assert {row: results.values("table", row, "loss") for row in losses} == losses
    assert results.lead("table", "base", "close", "loss") == pytest.approx(
        0.3 / (2.5 * 0.1 * math.sqrt(2 / 3))
    )
    with pytest.raises(SystemExit):
        runner.ask(comparing(losses, calls), [*flags, "--steps", "2"])
    assert "measured with steps 1, not 2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("row", "test", "verdict"),
    [
        ("base", {"beats": "worse"}, "holds"),
        ("worse", {"beats": "base"}, "does not hold"),
        ("base", {"beats": "level"}, "no difference"),
        ("level", {"matches": "base"}, "holds"),
        ("worse", {"matches": "base"}, "does not hold"),
        ("base", {"within": [3, 5]}, "holds"),
        ("worse", {"over": "base", "within": [1.4, 2]}, "holds"),
        ("worse", {"over": "base", "within": [2, 3]}, "does not hold"),
        ("level", {"over": "base", "within": [2, 3]}, "no difference"),
        ("base", {"beats": "worse", "metric": "plateau_steps"}, "holds"),
        ("level", {"beats": "worse", "metric": "plateau_steps"}, "no difference"),
    ],
)
def test_verdicts(tmp_path, row, test, verdict):
    results = Results(tmp_path / "a.jsonl")
    results.add("table", "base", {"loss": 4.0, "plateau_steps": 100})
    results.add("table", "level", {"loss": 4.01})
    results.add("table", "worse", {"loss": 6.0})
    assert Claim("", "table", row, **test).verdict(results) == verdict
