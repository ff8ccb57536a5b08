"""Scores against scikit-learn's and seqeval's, and the simple models against closed forms."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special
from seqeval import metrics as sequences
from sklearn import metrics
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge

from flax_embed.diagnostics import assessment, baseline, scorecard
from flax_embed.diagnostics.assessment import Assessment, Entity
from flax_embed.diagnostics.baseline import Baseline
from flax_embed.text.entities import Scheme
from support import story

NAMES = ("a", "b", "c", "d")
SEEDS = st.integers(0, 2**31)


def as_report(per_class):
    return {name: pytest.approx(list(scores.values())) for name, scores in per_class.items()}


@given(SEEDS, st.integers(1, 30))
def test_classes_score_as_in_scikit_learn(seed, size):
    rng = np.random.default_rng(seed)
    labels, logits = rng.integers(0, 4, size), rng.normal(size=(size, 4))
    guesses, probabilities = logits.argmax(1), special.softmax(logits, 1)
    found = assessment.assess_classes(list(map(str, range(size))), labels, logits, NAMES)
    assert found.scores == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(labels, guesses),
            "macro_f1": metrics.f1_score(labels, guesses, average="macro"),
            "loss": metrics.log_loss(labels, probabilities, labels=range(4)),
        }
    )
    table = np.transpose(metrics.precision_recall_fscore_support(labels, guesses, zero_division=0))
    present = [NAMES[i] for i in np.union1d(labels, guesses)]
    assert dict(zip(present, table.tolist(), strict=True)) == as_report(found.per_class)
    matrix = metrics.confusion_matrix(labels, guesses, labels=range(4)) * (1 - np.eye(4))
    assert [[found.confusions[a, b] for b in NAMES] for a in NAMES] == matrix.tolist()
    wrong = [i for i in np.argsort(-probabilities.max(1)) if labels[i] != guesses[i]]
    assert [int(mistake.text) for mistake in found.mistakes] == wrong[:25]


@given(SEEDS, st.integers(1, 30))
def test_label_sets_score_as_in_scikit_learn(seed, size):
    rng = np.random.default_rng(seed)
    labels, logits = rng.random((size, 4)) < 0.3, rng.normal(size=(size, 4))
    labels[0] = True
    found = assessment.assess_label_sets([""] * size, labels, logits, NAMES)
    assert found.scores == pytest.approx(
        {
            "micro_f1": metrics.f1_score(labels, logits > 0, average="micro"),
            "macro_f1": metrics.f1_score(labels, logits > 0, average="macro"),
            "accuracy": metrics.accuracy_score(labels, logits > 0),
            "loss": 4
            * metrics.log_loss(labels.ravel(), special.expit(logits).ravel(), labels=[0, 1]),
        }
    )


@given(SEEDS)
def test_entity_types_score_as_in_seqeval(seed):
    tags = ["O", "B-X", "I-X", "B-Y", "I-Y"]
    gold, guesses = np.random.default_rng(seed).choice(tags, (2, 5, 8)).tolist()
    sides = (
        [[Entity(label, a, b + 1) for label, a, b in Scheme(tags).entities(own)] for own in side]
        for side in (gold, guesses)
    )
    found = assessment.assess_entities(["abcdefgh"] * 5, *sides, accuracy=0)
    report = sequences.classification_report(gold, guesses, output_dict=True, zero_division=0)
    assert {name: list(report[name].values()) for name in "XY"} == as_report(found.per_class)
    assert found.scores["macro_f1"] == pytest.approx(report["macro avg"]["f1-score"])


def test_a_wrong_entity_is_shown_beside_the_right_one():
    gold = [Entity("LOC", 0, 8), Entity("PER", 13, 16)]
    found = assessment.assess_entities(
        ["New York and Ann"], [gold], [[Entity("LOC", 4, 8, 0.9)]], 0
    )
    assert found.confusions == {("LOC", "LOC, with other ends"): 1, ("PER", "(none)"): 1}
    assert found.mistakes == [("New York and Ann", "LOC: New York", "LOC: York", 0.9)]


def test_the_linear_model_is_scikit_learn_s_on_its_own_tfidf():
    texts, values = story(60), np.random.default_rng(0).normal(size=60)
    fitted = Baseline.fit(baseline.text_counts(texts, subwords=False), values, ("value",))
    vectorizer = TfidfVectorizer(token_pattern=r"\w+|\.", ngram_range=(1, 2), sublinear_tf=True)
    ridge = Ridge().fit(vectorizer.fit_transform(texts), values)
    new = [*story(9, seed=1), "unseen", ""]
    stored = Baseline.from_bytes(fitted.to_bytes())
    expected = ridge.predict(vectorizer.transform(new))
    np.testing.assert_allclose(stored.outputs_for(new)[:, 0], expected, atol=2e-3)
    assert b"purrs" not in fitted.to_bytes()


@pytest.mark.parametrize(
    ("texts", "targets"),
    [
        (["他很高兴", "他很难过"], np.array([2, 0])),
        (["cat", "dog", "owl"], np.array([[1, 0, 1], [0, 0, 1], [1, 0, 1]], bool)),
        ([("a b", "a b"), ("a b", "c d")], np.array([1, 0])),
    ],
)
def test_the_linear_model_learns_what_words_give_away(texts, targets):
    repeated = np.concatenate([targets] * 9)
    fitted = Baseline.fit(baseline.text_counts(texts * 9, subwords=True), repeated, NAMES[:3])
    outputs = fitted.outputs_for(texts)
    np.testing.assert_array_equal(outputs.argmax(1) if targets.ndim == 1 else outputs > 0, targets)


@pytest.mark.parametrize(
    ("ours", "wins", "words"),
    [
        ((0.6, 0.9), True, "The baseline wins"),
        ((0.7, 0.9), False, "only ties"),
        ((0.8, 0.7), False, "On accuracy, the majority class wins"),
    ],
)
def test_the_verdict_is_plain(ours, wins, words, caplog):
    model, tfidf, majority = (
        Assessment({"macro_f1": f1, "accuracy": accuracy})
        for f1, accuracy in (ours, (0.7, 0.7), (0.4, 0.8))
    )
    found = scorecard.compared(model, {"tfidf": tfidf, "majority": majority}, "macro_f1")[
        "baseline"
    ]
    assert (found["wins"], words in found["verdict"], "wins" in caplog.text) == (wins, True, wins)


@pytest.mark.parametrize(
    ("scores", "losses", "expected"),
    [
        ([0.2, 0.4, 0.5], [3, 2, 1.9], True),
        ([0, 0, 0], [3, 2, 1], True),
        ([0.5, 0.8, 0.805], [3, 1, 0.99], False),
        ([0.9, 0.5, 0.8], [3, 2, 1], False),
        ([0.2, 0.3, 0.9, 0.8], [4, 3, 2, 1], False),
        ([0.5], [1], False),
    ],
)
def test_a_run_is_still_improving_if_its_last_third_gained(scores, losses, expected):
    steps = enumerate(zip(scores, losses, strict=True), 1)
    records = [{"step": step, "valid_f1": f1, "valid_loss": loss} for step, (f1, loss) in steps]
    assert scorecard.still_improving(records, "f1") == expected
