import json
import re

import numpy as np
import pytest
import torch

import flax_embed as fe
from flax_embed.cli import app, terminal
from flax_embed.hub.sentence import SentenceRules
from reference import PAIR, assert_matches_transformers, open_in_transformers
from support import BERT_TINY, QUICK, SOUNDS, flags, small_encoder, story

FAST = {"steps": 40, "learning_rate": 1e-3, "precision": "float32", "batch_size": 4}
SCORED_ONCE = FAST | {"eval_every": 40, "dropout": 0.0, "report": False}
LINES = story(120)


def write(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def test_a_classifier_keeps_its_label_names_and_its_best_step(run, tmp_path):
    rows = [
        {"text": line, "label": "pet" if line[4:7] in ("cat", "dog") else "其他"} for line in LINES
    ]
    data = write(tmp_path / "a.jsonl", rows)
    result = fe.finetune(run, data, tmp_path / "out", **FAST)
    logged = [
        json.loads(line) for line in (tmp_path / "out/metrics.jsonl").read_text().splitlines()
    ]
    assert result["best_step"] == max(r["step"] for r in logged if r.get("valid_macro_f1") == 1)
    model = fe.load(tmp_path / "out")
    assert [p["label"] for p in model.predict(LINES)] == [row["label"] for row in rows]
    assert fe.evaluate(model, data)["accuracy"] == result["accuracy"] == 1
    assert_matches_transformers(model, tmp_path / "out", [PAIR])
    assert fe.finetune(run, data, tmp_path / "out", **FAST) | {"tokens_per_second": 0} == result | {
        "resumed_from": 40,
        "tokens_per_second": 0,
    }


def test_regression_on_pairs(pruned_bert, tmp_path):
    scores = {animal: index / 2 for index, animal in enumerate(SOUNDS)}
    rows = [{"sentence1": "a", "sentence2": line, "score": scores[line[4:7]]} for line in LINES]
    data = write(tmp_path / "a.jsonl", rows)
    result = fe.finetune(pruned_bert, data, tmp_path / "out", valid=data, **SCORED_ONCE)
    assert result["spearman"] > 0.9
    theirs, tokenizer = open_in_transformers(tmp_path / "out", "regression")
    with torch.no_grad():
        expected = theirs(**tokenizer("a", LINES[0], return_tensors="pt")).logits.item()
    assert fe.load(tmp_path / "out").predict([("a", LINES[0])]) == [
        {"value": pytest.approx(expected, abs=1e-4)}
    ]


def test_tags_come_back_with_offsets_even_past_the_model_s_length(pruned_bert, tmp_path):
    def tagged(line):
        the, animal, sound, *rest = line.replace(".", " .").split()
        return "\n".join(
            [f"{the} O", f"{animal}-x B-ACT", f"{sound} I-ACT", *(f"{word} O" for word in rest)]
        )

    (tmp_path / "a.conll").write_text(
        "\n\n".join("today O\n. O\n" * (i % 7) + tagged(line) for i, line in enumerate(LINES))
    )
    result = fe.finetune(pruned_bert, tmp_path / "a.conll", tmp_path / "out", **SCORED_ONCE)
    assert result["f1"] == 1
    model = fe.load(tmp_path / "out", max_length=20)
    text = "Thé   Owl-x  hoots in the wood today. The cow-x moos in the barn today."
    found, nothing = model.predict([text, ""])
    assert [(text[e["start"] : e["end"]], e["label"]) for e in found["entities"]] == [
        ("Owl-x  hoots", "ACT"),
        ("cow-x moos", "ACT"),
    ]
    assert nothing == {"entities": [], "words": []}
    assert_matches_transformers(fe.load(tmp_path / "out"), tmp_path / "out")


@pytest.mark.parametrize(
    ("train", "valid", "message"),
    [("aa", "a", "one label"), ("ab", "c", "line 1, has the label 'c'")],
)
def test_labels_that_cannot_be_learned_are_refused(run, tmp_path, train, valid, message):
    first, second = (
        write(tmp_path / f"{n}.jsonl", [{"text": "cat", "label": c} for c in n])
        for n in (train, valid)
    )
    with pytest.raises(fe.InputError, match=message):
        fe.finetune(run, first, tmp_path / "out", valid=second)
    assert not (tmp_path / "out").exists()


def test_a_sentence_model_that_is_trained_further_does_not_pass_for_one(
    tokenizer, corpus, tmp_path, capsys, monkeypatch
):
    model = fe.Model(small_encoder(num_layers=1), tokenizer)
    model.sentence = SentenceRules("cls", normalize=True, max_length=16)
    model.save(base := tmp_path / "base")
    data = write(tmp_path / "a.jsonl", [{"text": "a", "text_pair": c, "label": c} for c in "abab"])
    monkeypatch.setattr(terminal, "start", lambda **_: None)
    for command in (["train", corpus, "--from", base], ["finetune", base, data]):
        out = tmp_path / command[0]
        arguments = [*command, "--out", out, *flags(QUICK | {"steps": 1})]
        app(list(map(str, arguments)), standalone_mode=False)
        assert not re.search("encode|search", capsys.readouterr().out)
        assert not (out / "modules.json").exists()
        assert fe.load(out).sentence is None


@pytest.mark.devices
def test_a_new_bert_classifier_starts_from_the_stored_pooler(tmp_path):
    data = write(tmp_path / "a.jsonl", [{"text": "cat", "label": c} for c in "abab"])
    fe.finetune(BERT_TINY, data, tmp_path / "out", steps=1, freeze="head/dense", report=False)
    kernel = fe.load(tmp_path / "out").encoder.head.dense.kernel[...]
    np.testing.assert_array_equal(
        kernel.T, open_in_transformers(BERT_TINY, "none")[0].pooler.dense.weight.detach()
    )
