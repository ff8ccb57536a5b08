"""`predict --out`: the input's columns come back, beside what transformers would predict."""

import csv
import datetime
import json
import tracemalloc

import numpy as np
import pandas as pd
import pyarrow.parquet
import pytest
import transformers

import flax_embed as fe
from flax_embed.inference import engine
from flax_embed.text import result_files
from support import small_encoder

TEXTS = ["cat", "=cat+1", "", 'a "dog",\nand a cat', "猫"]
LABELS = ("=a", "b", "丙")
READ = {
    ".csv": lambda path: pd.read_csv(path, keep_default_na=False),
    ".jsonl": lambda path: pd.read_json(path, lines=True),
    ".parquet": pd.read_parquet,
}


def model_for(task, tokenizer, labels=LABELS):
    return fe.Model(
        small_encoder("bert", num_layers=1, noise=0.5, task=task, labels=labels), tokenizer
    )


@pytest.fixture(scope="module")
def classifier(tokenizer):
    return model_for("classification", tokenizer)


@pytest.mark.parametrize("source", READ)
@pytest.mark.parametrize("target", READ)
def test_each_format_keeps_the_columns_of_each_other(classifier, tmp_path, source, target):
    frame = pd.DataFrame({"id": [-1, 2, 3, 4, 5], "text": TEXTS})
    file, out = tmp_path / f"in{source}", tmp_path / f"out{target}"
    frame.to_csv(tmp_path / "in.csv", index=False)
    frame.to_json(tmp_path / "in.jsonl", orient="records", lines=True)
    frame.to_parquet(tmp_path / "in.parquet")
    assert fe.predict(classifier, file, out, top=2)["predictions"] == 5
    written = READ[target](out)
    assert list(written) == [
        "id",
        "text",
        "prediction",
        "probability",
        "prediction_2",
        "probability_2",
    ]

    def shown(text):
        return "'" + text if target == ".csv" and text.startswith("=") else text

    assert written["id"].astype(int).tolist() == [-1, 2, 3, 4, 5]
    assert written["text"].tolist() == list(map(shown, TEXTS))
    for suffix, rank in (("", 0), ("_2", 1)):
        ranked = [result["top"][rank] for result in classifier.predict(TEXTS, top=2)]
        assert written[f"prediction{suffix}"].tolist() == [shown(r["label"]) for r in ranked]
        assert written[f"probability{suffix}"].tolist() == pytest.approx(
            [r["probability"] for r in ranked]
        )


@pytest.mark.parametrize("task", ["classification", "multi_label"])
def test_probabilities_are_those_of_transformers_pipeline(task, tokenizer, tmp_path):
    model_for(task, tokenizer).save(tmp_path)
    model = fe.load(tmp_path)
    assert model.config.task == task
    theirs = transformers.pipeline("text-classification", str(tmp_path), top_k=None)(TEXTS)
    for ours, ranked in zip(model.predict(TEXTS, top=9), theirs, strict=True):
        assert ours["top"] == [
            {"label": r["label"], "probability": pytest.approx(r["score"], abs=1e-5)}
            for r in ranked
        ]
        if task == "multi_label":
            assert ours["labels"] == [r["label"] for r in ranked if r["score"] > 0.5]


@pytest.mark.parametrize(
    ("task", "labels", "key"),
    [
        ("multi_label", LABELS, "labels"),
        ("regression", ("value",), "value"),
        ("tagging", ("B-X", "I-X", "O"), "entities"),
    ],
)
def test_every_task_s_prediction_is_written(task, labels, key, tokenizer, tmp_path):
    model = model_for(task, tokenizer, labels)
    expected = [result[key] for result in model.predict(TEXTS)]
    for name in ("a.csv", "a.parquet"):
        fe.predict(model, TEXTS, tmp_path / name)
    assert pyarrow.parquet.read_table(tmp_path / "a.parquet")["prediction"].to_pylist() == expected
    cells = pd.read_csv(tmp_path / "a.csv", dtype=str)["prediction"]
    assert list(map(json.loads, cells)) == expected


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t=1", "\r=1", "＝1"])
def test_a_spreadsheet_runs_no_cell_or_heading(text, tmp_path):
    result_files.write_csv(tmp_path / "a.csv", [text], [{text: text}])
    with (tmp_path / "a.csv").open(encoding="utf-8-sig", newline="") as file:
        assert list(csv.reader(file)) == [["'" + text]] * 2


def test_odd_columns_are_kept(classifier, tmp_path):
    (tmp_path / "a.csv").write_text("Export\n,text,x,x\n0,cat,007,b\n")
    fe.predict(classifier, tmp_path / "a.csv", tmp_path / "a.jsonl")
    assert (
        json.loads((tmp_path / "a.jsonl").read_text()).items()
        >= {"": "0", "x": "007", "x.1": "b"}.items()
    )
    day = datetime.date(2020, 1, 2)
    records = [{"text": "cat", "mixed": 1, "day": day}] * 60 + [
        {"text": "a", "mixed": "b", "late": [1]}
    ]
    fe.predict(classifier, records, tmp_path / "a.parquet")
    columns = pyarrow.parquet.read_table(tmp_path / "a.parquet").to_pydict()
    assert [columns[name][-2:] for name in ("mixed", "day", "late")] == [
        ["1", "b"],
        [day, None],
        [None, [1]],
    ]


def test_only_untouched_predictions_are_replaced(classifier, tmp_path):
    file, out = tmp_path / "a.csv", tmp_path / "out.csv"
    file.write_text("text\ncat\n")
    for _ in range(2):
        fe.predict(classifier, file, out)
    pd.read_csv(out).assign(corrected="b").to_csv(out, index=False)
    for source, target, message in [
        (file, file, "not a file of predictions"),
        (file, out, "not a file of predictions"),
        (out, tmp_path / "b.csv", "column named 'prediction'"),
        (file, tmp_path / "b.xlsx", "must end in"),
    ]:
        with pytest.raises(fe.InputError, match=message):
            fe.predict(classifier, source, target)
    assert (sorted(tmp_path.iterdir()), file.read_text()) == ([file, out], "text\ncat\n")


def test_memory_does_not_grow_with_the_file(classifier, tmp_path, monkeypatch):
    monkeypatch.setattr(engine, "chunk_tokens", lambda: 2000)
    peaks = []
    for count in (500, 500, 4000):  # The first compiles.
        (tmp_path / "a.csv").write_text("text,note\n" + f"cat,{'x' * 4000}\n" * count)
        tracemalloc.start()
        fe.predict(classifier, tmp_path / "a.csv", tmp_path / "a.jsonl")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert np.diff(peaks[1:]) < 3500 * 4000 / 4
