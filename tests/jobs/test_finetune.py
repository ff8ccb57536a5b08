import json
import re

import numpy as np
import pandas as pd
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


def test_several_labels_from_a_model_and_a_frame_in_memory(pruned_bert, tmp_path):
    sets = [sorted({line[4:7], line.split()[-2]} & {"cat", "barn"}) for line in LINES]
    frame, base = pd.DataFrame({"text": LINES, "labels": sets}), fe.load(pruned_bert)
    before = base.encode(LINES[:2])
    result = fe.finetune(base, frame, tmp_path, **SCORED_ONCE | {"steps": 60, "eval_every": 60})
    np.testing.assert_array_equal(base.encode(LINES[:2]), before)
    assert (result["task"], result["micro_f1"]) == ("multi_label", 1)
    assert result["examples"] == {"train": 108, "held_out": 12}
    model = fe.load(tmp_path)
    assert [sorted(p["labels"]) for p in model.predict(LINES)] == sets
    assert_matches_transformers(model, tmp_path, LINES[:1])
    assert re.search(
        "Base: pruned-bert.*examples: 108.*TF-IDF", (tmp_path / "README.md").read_text(), re.DOTALL
    )

    # The baseline goes with the model, until that is trained further.
    model.save(tmp_path / "copy")
    scores = fe.evaluate(tmp_path / "copy", list(zip(LINES, sets, strict=True)))
    assert scores["baseline"]["tfidf"]["micro_f1"] == 1
    assert scores["baseline"]["majority"]["accuracy"] == np.mean([not own for own in sets])
    model.forget_uses()
    model.save(tmp_path / "copy")
    assert set(fe.evaluate(tmp_path / "copy", frame)["baseline"]) == {"majority", "wins", "verdict"}
    assert not list((tmp_path / "copy").glob("*.npz"))


def test_a_rare_class_is_weighted_up_to_two_thirds_of_an_even_share(tokenizer, tmp_path):
    data = [("cat", "common")] * 95 + [("cat", "rare")] * 5
    model = fe.Model(small_encoder(num_layers=1), tokenizer)
    settings = {"steps": 80, "eval_every": 80, "learning_rate": 3e-3, "report": False}
    fe.finetune(model, data, tmp_path, valid=data, token_dropout=0, batch_size=5, **settings)
    (prediction,) = fe.load(tmp_path).predict(["cat"])
    assert prediction["probability"] == pytest.approx(95 / (95 + 0.67 * 50), abs=0.02)


def test_texts_and_a_model_in_memory_train_as_their_files_do(run, corpus, tmp_path):
    lines, model = corpus.read_text().splitlines(), fe.load(run)
    settings = QUICK | {"steps": 2}
    fe.train(corpus, tmp_path / "files", from_model=run, **settings)
    fe.train(lines, tmp_path / "memory", from_model=model, **settings)
    files, memory = (tmp_path / name / "model.safetensors" for name in ("files", "memory"))
    assert files.read_bytes() == memory.read_bytes()
    assert fe.train(lines, tmp_path / "memory", from_model=model, **settings).resumed_from == 2
    assert fe.evaluate(model, {"text": lines}) == fe.evaluate(run, corpus)
    size = model.tokenizer.size
    added = fe.adapt(model, ["The zebra brays."] * 50 + lines, tmp_path / "adapted", steps=0)
    assert (added["new_tokens"] > 0, model.tokenizer.size) == (True, size)
