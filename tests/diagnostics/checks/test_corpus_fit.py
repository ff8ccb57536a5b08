import shlex

import pytest

import flax_embed as fe
from support import BERT_TINY, faults, small_encoder

CLEAN = [f"The train from London to Paris leaves at {n} in the morning." for n in range(60)]


@pytest.fixture(scope="module")
def examine(tmp_path_factory):
    path, model = tmp_path_factory.mktemp("texts") / "my text.txt", fe.load(BERT_TINY)

    def examine(lines, model=model):
        path.write_text("\n".join(lines), encoding="utf-8")
        return fe.doctor(model, corpus=path)

    return examine


def by_check(result):
    return {finding["check"]: finding for finding in result["findings"]}


def test_a_clean_corpus_adds_no_warning_and_no_advice(examine):
    result = examine(CLEAN)
    assert list(faults(result)) == ["untrained_rows"]
    assert "adapt" not in by_check(result)


@pytest.mark.parametrize(
    ("extra", "check", "named"),
    [
        (["a 🦜 sat", "🦜 🦜"], "unknown_tokens", "🦜 × 3"),
        (["", "room ４０４"], "full_width_characters", "my text.txt, line 62"),
        ([f"{n} thrombocytopenia" for n in range(30)], "shredded_words", "thrombocytopenia (th·"),
        (["Subscribe to our newsletter today."] * 9, "repeated_lines", "9 times"),
        ([f"{n} word" * 400 for n in range(6)], "lengths", "9.1% of them"),
    ],
)
def test_a_fault_in_the_corpus(examine, extra, check, named):
    assert named in faults(examine(CLEAN + extra))[check]["message"]


def test_invisible_characters_are_a_fault_only_where_the_tokenizer_sees_them(examine):
    lines = [*CLEAN, "wor\u200bld", "می\u200cروم"]
    assert by_check(examine(lines))["invisible_characters"]["severity"] == "info"
    roberta = fe.Tokenizer.load("FacebookAI/roberta-base")
    model = fe.Model(small_encoder(vocab_size=roberta.size, padding_id=1, task="none"), roberta)
    message = faults(examine(lines, model))["invisible_characters"]["message"]
    assert "1 invisible character: U+200B ZERO WIDTH SPACE" in message
    assert message.endswith("line 61.")
    # Cleaning keeps a control of text direction, so `adapt` alone is not the fix.
    finding = faults(examine([*CLEAN, "wor\u202ald"], model))["invisible_characters"]
    assert "delete those" in finding["fix"]


def test_a_model_that_only_knows_frequencies_is_found_out(examine):
    bert = fe.Tokenizer.load(BERT_TINY)
    assert "predictions" in faults(
        examine(CLEAN, fe.Model(small_encoder(vocab_size=bert.size), bert))
    )


def test_a_corpus_of_nothing_but_unknowns_is_examined(examine):
    assert "100.000%" in faults(examine(["🦜 🦜"]))["unknown_tokens"]["message"]


def test_the_advice_is_a_command_with_the_99th_percentile(examine):
    advice = by_check(examine([f"{n} " + "word " * 700 for n in range(9)], BERT_TINY))["adapt"]
    words = shlex.split(advice["fix"])
    assert words[:3] == ["flax-embed", "adapt", BERT_TINY]
    assert words[3].endswith("my text.txt")
    assert words[-2:] == ["--max-length", "704"]  # 703 tokens, rounded up to 16.
