"""Real models against transformers. `make test-models` runs the large ones."""

import numpy as np
import pytest
import transformers
from sentence_transformers import SentenceTransformer

import flax_embed as fe
from reference import CHINESE, ENGLISH, PAIR, assert_matches_transformers
from support import BERT_TINY, faults, story

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
LARGE = [
    *(
        f"google-bert/bert-base-{kind}"
        for kind in ("uncased", "cased", "chinese", "multilingual-cased")
    ),
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "distilbert/distilbert-base-uncased",
    "answerdotai/ModernBERT-base",
    "intfloat/e5-small-v2",
    "dslim/bert-base-NER",
]


@pytest.mark.parametrize(
    "name", [BERT_TINY, MINILM, *(pytest.param(n, marks=pytest.mark.large) for n in LARGE)]
)
def test_ids_and_outputs_match_before_and_after_saving(name, tmp_path):
    model, lines = fe.load(name), story(80)
    while len(model.ids(" ".join(lines))) > 410:
        lines.pop()
    assert_matches_transformers(
        model, name, [ENGLISH, CHINESE, PAIR, " ".join(lines)], relative=True
    )
    found = faults(fe.doctor(name))
    assert set(found) <= {"untrained_rows", "untrained_positions"}
    if model.config.family in ("bert", "distilbert"):
        unused = {i for i in range(1000) if model.tokenizer.token(i).startswith("[unused")}
        assert len(unused.difference(found["untrained_rows"]["ids"])) <= 1
    model.save(tmp_path)
    assert_matches_transformers(model, tmp_path, [PAIR], relative=True)
    assert transformers.AutoConfig.from_pretrained(tmp_path).model_type == model.config.family


@pytest.mark.parametrize(
    "name", [MINILM, pytest.param("intfloat/e5-small-v2", marks=pytest.mark.large)]
)
def test_sentence_vectors_match_sentence_transformers(name, tmp_path, caplog):
    model, texts = fe.load(name), [ENGLISH, "", CHINESE, " ".join(story(70)), " padded "]
    ours = model.encode(texts)
    assert f"Cut 1 texts to {model.sentence.max_length}" in caplog.text
    model.save(tmp_path)
    for source in (name, str(tmp_path)):
        assert (ours * SentenceTransformer(source).encode(texts)).sum(1).min() > 0.9999
    assert fe.load(tmp_path).sentence == model.sentence


@pytest.mark.large
def test_entities_are_those_of_transformers_pipeline():
    texts = [
        "My name is Wolfgang and I live in  Berlin.",
        "Angela Merkel visited Microsoft in New York.",
    ]
    pipeline = transformers.pipeline("ner", "dslim/bert-base-NER", aggregation_strategy="first")
    for ours, theirs in zip(
        fe.load("dslim/bert-base-NER").predict(texts), pipeline(texts), strict=True
    ):
        assert [(e["label"], e["start"], e["end"]) for e in ours["entities"]] == [
            (e["entity_group"], e["start"], e["end"]) for e in theirs
        ]


def test_fill_matches_transformers_pipeline():
    text = "The capital of France is [MASK]."
    (ours,), theirs = (
        fe.load(BERT_TINY).fill(text),
        transformers.pipeline("fill-mask", BERT_TINY)(text),
    )
    assert [c["id"] for c in ours] == [c["token"] for c in theirs]
    np.testing.assert_allclose(
        [c["probability"] for c in ours], [c["score"] for c in theirs], atol=1e-4
    )
