import numpy as np
import pytest
import tokenizers
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import flax_embed as fe
from flax_embed.data.examples import cut_pair
from flax_embed.encoder.encoder import abstract_encoder
from support import BERT_TINY, batch_of, small_encoder, tiny_tokenizer

LETTERS = " ".join("abcdefghijklmnopqrstuvwxyz" * 2)  # 52 tokens, for a model of 32.
encode = nnx.jit(lambda encoder, rows: encoder(rows))
logits_of = nnx.jit(lambda encoder, rows: encoder.logits(rows))


@pytest.fixture(scope="module")
def model(tokenizer):
    return fe.Model(small_encoder("bert"), tokenizer, precision="float32")


def hidden(model, text):
    ids = model.ids(text)
    return np.asarray(encode(model.encoder, batch_of([[ids]], 32).rows))[0, : len(ids)]


def test_vectors_come_in_input_order_whatever_the_packing(model):
    texts = [LETTERS[:n] for n in (59, 0, 7, 1, 33)]
    states = [hidden(model, text) for text in texts]
    np.testing.assert_allclose(
        model.encode(iter(texts * 90)), [s.mean(0) for s in states] * 90, atol=1e-5
    )
    unit = [s[0] / np.linalg.norm(s[0]) for s in states]
    np.testing.assert_allclose(model.encode(texts, pooling="cls", normalize=True), unit, atol=1e-5)
    assert model.encode([]).shape == (0, 32)


def test_a_long_text_is_covered_by_windows_or_cut_with_a_notice(model, caplog):
    first, second = (
        hidden(model, LETTERS[:59]),
        hidden(model, LETTERS[44:]),
    )  # Tokens 0:30 and 22:52.
    np.testing.assert_allclose(
        model.encode([LETTERS])[0], (first.mean(0) + second.mean(0)) / 2, atol=1e-5
    )
    ((vectors, offsets),) = model.encode_tokens([LETTERS])
    np.testing.assert_allclose(vectors, np.vstack([first[1:27], second[5:31]]), atol=1e-5)
    assert [LETTERS[a:b] for a, b in offsets] == LETTERS.split()
    assert not caplog.text
    np.testing.assert_allclose(
        model.encode([LETTERS], long="truncate")[0], first.mean(0), atol=1e-5
    )
    assert "Cut 1 texts to 32 tokens" in caplog.text


def test_fill_reaches_a_mask_past_the_model_s_length(model):
    near, far = model.fill(f"[MASK] {LETTERS} [MASK]")
    assert [c["id"] for c in near] == [c["id"] for c in model.fill(f"[MASK] {LETTERS[:57]}")[0]]
    assert [c["id"] for c in far] == [c["id"] for c in model.fill(f"{LETTERS[-57:]} [MASK]")[0]]
    with pytest.raises(fe.InputError, match="loses a"):
        model.fill(f"{LETTERS} [MASK]", long="truncate")


def test_frequency_correction_divides_by_the_root_of_the_count(model):
    counts = np.arange(60) ** 2
    plain, corrected = (
        {c["id"]: c["probability"] for c in model.fill("a [MASK]", top=99, counts=seen)[0]}
        for seen in (None, counts)
    )
    ratios = [corrected[i] / plain[i] * np.sqrt(counts[i] + 1) for i in range(5, 60)]
    np.testing.assert_allclose(ratios, ratios[0], rtol=1e-4)
    assert set(plain) == set(range(5, 60))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.encode("one string"), "one string"),
        (lambda m: m.encode([None]), "None"),
        (lambda m: m.encode(["a"], long="cut"), "long='cut'"),
        (lambda m: m.fill("no gap"), r"no \[MASK\]"),
        (lambda m: m.predict(["a"]), "finetune"),
        (lambda m: m.logits(LETTERS), "54 tokens"),
    ],
)
def test_misuse_is_named(model, call, message):
    with pytest.raises(fe.InputError, match=message):
        call(model)


@pytest.mark.parametrize(
    ("task", "method", "message"),
    [
        ("none", "masked_lm_encoder", "a masked_lm head, and the model has no head.*train --from"),
        ("tagging", "masked_lm_encoder", "a masked_lm head, and the model has a tagging head"),
        (
            "masked_lm",
            "finetuned_encoder",
            "classification, multi_label, regression or tagging.*finetune",
        ),
    ],
)
def test_the_wrong_head_is_named_with_the_command_that_trains_one(tokenizer, task, method, message):
    config = fe.EncoderConfig.preset(vocab_size=60, task=task, labels=("a", "b"))
    with pytest.raises(fe.InputError, match=message):
        getattr(fe.Model(abstract_encoder(config), tokenizer), method)()


def test_a_stretched_table_reads_the_text_at_once(tmp_path, model):
    model.save(tmp_path)
    with pytest.raises(fe.InputError, match="`extend"):
        fe.load(tmp_path, max_length=64)
    with pytest.raises(fe.InputError, match="cannot be extrapolated"):
        fe.load(tmp_path, max_length=64, extend="extrapolate")
    longer = fe.load(tmp_path, max_length=64, extend="tile")
    np.testing.assert_allclose(longer.logits("a cat"), model.logits("a cat"), atol=1e-5)
    assert len(longer.logits(LETTERS)) == 54


@given(st.integers(1, 20), st.integers(1, 20), st.integers(2, 25))
def test_pairs_are_cut_as_the_tokenizers_library_cuts_them(first, second, room):
    backend = tokenizers.Tokenizer.from_str(tiny_tokenizer().backend.to_str())
    backend.enable_truncation(room + 3, strategy="longest_first")
    sides = backend.encode("a " * first, "b " * second).sequence_ids
    assert cut_pair(first, second, room) == (sides.count(0), sides.count(1))


def test_evaluate_agrees_with_the_logits_and_ignores_batching(model, tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("\n".join(LETTERS[: 2 * n + 9] for n in range(25)))
    text, losses = fe.tokenize(fe.Corpus(tmp_path), model.tokenizer), []
    for example in fe.evaluation_examples(text, model.tokenizer, 32):
        rows = batch_of([[example.ids]], 32).rows
        logits = np.asarray(logits_of(model.encoder, rows))[0, example.targets]
        losses += list(np.log(np.exp(logits).sum(1)) - logits[range(len(logits)), example.labels])
    for tokens in (128, 320):
        monkeypatch.setattr("flax_embed.inference.engine._CPU_TOKENS", tokens)
        result = fe.evaluate(model, tmp_path)
        assert (result["targets"], result["loss"]) == (
            len(losses),
            pytest.approx(np.mean(losses), abs=1e-5),
        )


def test_frequent_tokens_are_easier(tmp_path):
    (tmp_path / "a.txt").write_text(
        fe.optim.embedding_groups.__doc__ + fe.TransformerEmbedding.__doc__ * 3
    )
    result = fe.evaluate(BERT_TINY, tmp_path)
    assert sum(band["targets"] for band in result["bands"].values()) == result["targets"]
    assert result["bands"]["1-100"]["loss"] < result["bands"]["101-1000"]["loss"]
