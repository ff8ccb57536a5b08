"""The score that is reported is the score that `predict` gets."""

import functools
import itertools
import json
import random
import re

import jax
import numpy as np
import pandas
import pytest
import tokenizers
import torch
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from seqeval import metrics
from sklearn.metrics import f1_score
from tokenizers import decoders, models, pre_tokenizers

import flax_embed as fe
from flax_embed.data.splits import stratified_tenth
from flax_embed.inference import texts
from flax_embed.runner.tasks import tagging, text_labels
from flax_embed.text.columns import Columns
from flax_embed.text.entities import Scheme
from flax_embed.text.labelled_reading import read_labelled
from flax_embed.text.tokenizers.domain import train_tokenizer
from flax_embed.text.tokenizers.extending import with_terms
from flax_embed.text.tokenizers.retiring import without_tokens
from flax_embed.text.tokenizers.tokenizer import BERT_SPECIAL_TOKENS, with_bert_template
from flax_embed.training.metrics import read_metrics
from reference import open_in_transformers
from support import SCHEMES, in_seqeval_s_letters, small_encoder, tiny_tokenizer

FAST = {"learning_rate": 1e-2, "precision": "float32", "report": False}
NAMES = {
    "english": {"ORG": ["coca-cola", "Bank of Leeds"], "PER": ["Al", "Jo O'Neil"]},
    "chinese": {"ORG": ["北京大学", "NBA"], "PER": ["王", "李小明"]},
}
FRAMES = {
    "english": ["{} works at {} .", "We met {} , and {} left .", "Ask {} ( or {} ) today"],
    "chinese": ["{}在{}工作。", "他和{}去{}。", "今天{}说，{}很好"],
}
TERMS = {"english": ["coca-cola", "Leeds"], "chinese": ["北京", "在北京", "工作", "小明"]}
KINDS = ["wordpiece", "bpe", "unigram"]


def sentences(language, letters, count, seed):
    """Returns each sentence's raw text, words and tags. Chinese is tagged by character."""
    pick = random.Random(seed).choice
    divide, space = (str.split, " ") if language == "english" else (list, "")
    result = []
    for _ in range(count):
        words, tags = [], []
        for index, part in enumerate(pick(FRAMES[language]).split("{}")):
            if index:
                label = pick(["ORG", "PER"])
                name = divide(pick(NAMES[language][label]))
                spelled = letters[0] + letters[1] * (len(name) - 2) + letters[2]
                words += name
                tags += [f"{c}-{label}" for c in (spelled if len(name) > 1 else letters[3])]
            words += divide(part)
            tags += ["O"] * len(divide(part))
        result.append((space.join(words), words, tags))
    return result


def write_conll(path, data):
    blocks = ("\n".join(map("\t".join, zip(w, t, strict=True))) for _, w, t in data)
    path.write_text("\n\n".join(blocks), encoding="utf-8")
    return path


@functools.cache
def learned(kind, language, added):
    raw = [text for text, _, _ in sentences(language, "BIIB", 200, 0)]
    if kind == "unigram":  # As XLM-R's: only spaces divide words, and some pieces cross entities.
        words = [f"▁{word}" for word in re.findall("[a-zA-Z]{2,4}", " ".join(raw))]
        pieces = sorted({*"".join(raw).replace(" ", "▁"), "▁", *words, "大学", "去北京", "和王"})
        vocabulary = [(piece, -1.0) for piece in [*BERT_SPECIAL_TOKENS, *pieces]]
        backend = tokenizers.Tokenizer(models.Unigram(vocabulary, unk_id=1))
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        tokenizer = fe.Tokenizer(with_bert_template(backend))
    else:
        tokenizer = train_tokenizer(raw, kind=kind, vocab_size=330 if kind == "bpe" else 90)
    return with_terms(tokenizer, TERMS[language]) if added else tokenizer


def save_model(folder, tokenizer):
    encoder = small_encoder(vocab_size=tokenizer.size, num_layers=1, max_length=64, noise=0.02)
    fe.Model(encoder, tokenizer).save(folder)
    return folder


def by_character(length, entities):
    tags = ["O"] * length
    for label, start, end in entities:
        tags[start:end] = [f"B-{label}", *[f"I-{label}"] * (end - start - 1)]
    return tags


def gold_entities(text, words, tags):
    starts = []
    for word, before in zip(words, ["", *words], strict=False):
        starts.append(text.index(word, starts[-1] + len(before) if starts else 0))
    found = metrics.sequence_labeling.get_entities(in_seqeval_s_letters([tags])[0])
    return [(label, starts[a], starts[b] + len(words[b])) for label, a, b in found]


@pytest.mark.parametrize(
    ("kind", "language", "added", "scheme"),
    [
        ("wordpiece", "english", False, "BIOES"),
        ("wordpiece", "chinese", True, "BIO"),
        ("bpe", "english", True, "BILOU"),
        ("bpe", "chinese", False, "BMES"),
        ("unigram", "english", False, "BIO"),
        ("unigram", "chinese", True, "BIOES"),
    ],
)
def test_a_tagger_s_f1_is_seqeval_s_of_predict_on_raw_text(tmp_path, kind, language, added, scheme):
    data = sentences(language, SCHEMES[scheme], 150, 1)
    # No model gets the first sentence's tags, so that the score is neither 0 nor 1.
    held_out = [(*data[0][:2], ["O"] * len(data[0][1])), *data[1:20]]
    result = fe.finetune(
        save_model(tmp_path / "base", learned(kind, language, added)),
        write_conll(tmp_path / "train.conll", data[20:]),
        tmp_path / "out",
        valid=write_conll(tmp_path / "valid.conll", held_out),
        **FAST | {"steps": 40, "eval_every": 40},
    )
    model = fe.load(tmp_path / "out")
    predictions = model.predict([text for text, _, _ in held_out])
    guessed = [
        by_character(len(text), [(e["label"], e["start"], e["end"]) for e in p["entities"]])
        for (text, _, _), p in zip(held_out, predictions, strict=True)
    ]
    gold = [by_character(len(sentence[0]), gold_entities(*sentence)) for sentence in held_out]
    assert 0.9 < result["f1"] == pytest.approx(metrics.f1_score(gold, guessed))
    assert result["f1"] < 1
    assert fe.predict(model, tmp_path / "valid.conll")["predictions"] == predictions

    text, name = (
        ("王在北京大学工作。", "北京大学")
        if language == "chinese"
        else ("Al works at coca-cola.", "coca-cola")
    )
    assert [e["text"] for e in model.predict([text])[0]["entities"]][1:] == [name]
    assert open_in_transformers(tmp_path / "out", "tagging")[1](text).input_ids == model.ids(text)
    if added and language == "chinese":
        assert model.tokenizer.id("工作") in model.ids(text)


@pytest.mark.parametrize(
    ("kind", "language", "added"), list(itertools.product(KINDS, NAMES, [False, True]))
)
def test_the_training_targets_are_the_file_s_entities(tmp_path, kind, language, added):
    for seed, letters in enumerate(SCHEMES.values()):
        written = sentences(language, letters, 40, seed)
        path = write_conll(tmp_path / "a.conll", written)
        data = read_labelled(path, Columns({"text": None, "label": None}))
        scheme, reader = Scheme(data.classes()), texts.Reader(learned(kind, language, added), 64)
        retired = tagging.crossing_tokens(data, scheme, reader)
        reader.tokenizer = without_tokens(reader.tokenizer, retired)
        # The others have their punctuation closed up.
        targets = list(tagging.tagged_tokens(data, scheme, reader))[::2]
        for (ids, places, tags), sentence in zip(targets, written[::2], strict=True):
            (tokens,) = reader.tokenize([sentence[0]])
            read_at, spans = tokens.tagged_words(sentence[0])
            assert (ids.tolist(), places.tolist()) == (tokens.ids.tolist(), read_at.tolist())
            found = metrics.sequence_labeling.get_entities(in_seqeval_s_letters([tags])[0])
            entities = [(label, spans[a][0], spans[b][1]) for label, a, b in found]
            assert entities == gold_entities(*sentence)


def write_rows(path, rows):
    pandas.DataFrame(rows).to_csv(path, index=False)
    return path


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("base"), tiny_tokenizer())


def test_a_regressor_predicts_in_its_labels_unit(base, tmp_path):
    prices = {"cat": 105, "dog": 305, "a": 905}
    rows = [{"text": text, "label": prices[text] + n / 7} for text in prices for n in range(-9, 10)]
    data = write_rows(tmp_path / "a.csv", rows)
    result = fe.finetune(base, data, tmp_path / "out", valid=data, steps=60, **FAST)
    model = fe.load(tmp_path / "out")
    values = [p["value"] for p in model.predict([row["text"] for row in rows])]
    labels = np.array([row["label"] for row in rows])
    np.testing.assert_allclose(values, labels, atol=15)
    assert result["rmse"] == pytest.approx(np.sqrt(np.mean((values - labels) ** 2)), rel=1e-3)
    assert result["rmse_of_mean"] == pytest.approx(labels.std())
    theirs, tokenizer = open_in_transformers(tmp_path / "out", "regression")
    with torch.no_grad():
        value = theirs(**tokenizer("cat", return_tensors="pt")).logits.item()
    assert value == pytest.approx(values[0], abs=0.01)

    again = fe.finetune(
        tmp_path / "out",
        data,
        tmp_path / "more",
        valid=data,
        steps=1,
        **FAST | {"learning_rate": 1e-9},
    )
    assert again["rmse"] == pytest.approx(result["rmse"], abs=0.01)


@pytest.fixture(scope="module")
def pairs(base, tmp_path_factory):
    """A classifier of pairs in unusual columns, cut to 8 tokens, with a rare and a lone class."""
    folder = tmp_path_factory.mktemp("pairs")
    kinds = [("cat", "usual")] * 120 + [("dog", "rare")] * 10 + [("x", "lone")]
    rows = [{"q": "a b c d e f", "r": f"{text} g h i j", "y": label} for text, label in kinds]
    columns = {"text_column": "q", "pair_column": "r", "label_column": "y"}
    settings = FAST | columns | {"max_length": 8, "long": "truncate", "steps": 30}
    tune = functools.partial(fe.finetune, base, write_rows(folder / "a.csv", rows), folder / "out")
    return folder, rows, functools.partial(tune, **settings), tune(**settings)


def test_a_saved_model_reads_as_it_was_trained(pairs):
    folder, rows, _, result = pairs
    assert result["columns"] == {"text": "q", "pair": "r", "label": "y"}
    model, frame = fe.load(folder / "out"), pandas.DataFrame(rows)
    scores = fe.evaluate(folder / "out", folder / "a.csv")
    predictions = model.predict(frame)
    assert predictions == fe.predict(model, folder / "a.csv")["predictions"]
    assert predictions[0] == pytest.approx(model.predict([("a b c", "cat g")])[0])
    guessed = [p["label"] for p in predictions]
    assert scores["macro_f1"] == pytest.approx(f1_score(frame["y"], guessed, average="macro"))
    assert (scores["texts_cut"], guessed[120]) == (len(rows), "rare")
    assert json.loads((folder / "out/tokenizer_config.json").read_text())["model_max_length"] == 8


def test_a_model_of_pairs_refuses_single_texts(pairs, tmp_path):
    model = fe.load(pairs[0] / "out")
    (tmp_path / "a.txt").write_text("cat")
    with pytest.raises(fe.InputError, match="trained on pairs"):
        model.predict(["cat"])
    with pytest.raises(fe.InputError, match="trained on pairs"):
        fe.predict(model, tmp_path / "a.txt")["predictions"]
    with pytest.raises(fe.InputError, match="no column named r"):
        fe.evaluate(model, write_rows(tmp_path / "a.csv", [{"text": "cat", "label": "rare"}]))


def test_the_kept_step_is_the_last_with_the_best_macro_f1(pairs):
    folder, _, _, result = pairs
    scored = [r for r in read_metrics(folder / "out") if "valid_macro_f1" in r]
    best = max(record["valid_macro_f1"] for record in scored)
    assert result["macro_f1"] == best == 1
    assert result["best_step"] == max(r["step"] for r in scored if r["valid_macro_f1"] == best)


def test_a_run_keeps_its_split_when_the_rule_changes(pairs, monkeypatch):
    _, _, tune, result = pairs
    monkeypatch.setattr(text_labels, "stratified_tenth", lambda labels, classes: np.arange(3))
    assert tune()["loss"] == pytest.approx(result["loss"])


@given(st.lists(st.integers(1, 200), min_size=2, max_size=12))
def test_each_class_is_held_out_in_proportion_and_keeps_an_example(sizes):
    sizes = np.array([*sizes, 2])
    labels = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    held = np.bincount(labels[stratified_tenth(labels, classes=True)], minlength=len(sizes))
    assert (held < sizes).all()
    shares = sizes * (sizes > 1) / sizes[sizes > 1].sum()
    np.testing.assert_array_less(np.abs(held - held.sum() * shares), 1 + 1e-9)


def test_a_model_whose_logits_all_tie_scores_chance(base, tmp_path):
    model = fe.load(base)
    nnx.update(model.encoder, jax.tree.map(lambda x: 0 * x, nnx.state(model.encoder, nnx.Param)))
    (tmp_path / "a.txt").write_text("cat dog. " * 20)
    accuracy = fe.evaluate(model, tmp_path / "a.txt")["accuracy"]
    assert accuracy == pytest.approx(1 / model.config.vocab_size)


def test_cutting_documents_never_rests_on_a_stray_blank_line(base, tmp_path):
    (tmp_path / "a.txt").write_text("cat dog.\n" * 50 + "\n" + "dog cat.\n" * 50)
    with pytest.raises(fe.InputError, match="`documents"):
        fe.evaluate(base, tmp_path / "a.txt", long="truncate")
    assert (
        fe.evaluate(base, tmp_path / "a.txt", long="truncate", documents="line")["texts_cut"] == 0
    )


@pytest.mark.parametrize("kind", KINDS)
def test_a_huge_text_reaches_the_tokenizer_in_passages(kind, monkeypatch):
    tokenizer = learned(kind, "english", True)
    text = "We met Jo O'Neil, and coca-cola left. " * 4000
    (whole,) = tokenizer.encode_with_offsets([text])
    sizes, encode = [], tokenizer.encode_with_offsets
    monkeypatch.setattr(tokenizer, "encode", lambda t: sizes.append(sum(map(len, t))) or [])
    monkeypatch.setattr(
        tokenizer, "encode_with_offsets", lambda t: sizes.append(sum(map(len, t))) or encode(t)
    )
    (tokens,) = texts.Reader(tokenizer, 64).tokenize([text])
    assert tokens.ids.tolist() == whole.ids
    assert tokens.tagged_words(text)[1] == texts.Tokens.of(whole).tagged_words(text)[1]
    assert max(sizes) < len(text)

    sizes.clear()
    reader = texts.Reader(tokenizer, 64, "truncate")
    (((example, _),),) = reader.whole_texts([text * 100])
    assert (example.ids[1:-1].tolist(), reader.texts_cut) == (whole.ids[:62], 1)
    assert sum(sizes) < len(text)


@given(st.lists(st.text("cat dog.\n\0中", max_size=90), max_size=5))
def test_each_text_gets_its_own_vector_however_it_is_passed(base, given_texts):
    model = load_once(base)
    given_texts = [text.strip() for text in given_texts]
    alone = np.reshape([model.encode([text])[0] for text in given_texts], (-1, 32))
    columns = {"id": range(len(given_texts)), "text": given_texts}
    for together in (given_texts, columns, pandas.DataFrame(columns)):
        np.testing.assert_allclose(model.encode(together), alone, atol=1e-5)


@functools.cache
def load_once(folder):
    return fe.load(folder, precision="float32")
