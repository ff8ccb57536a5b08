import functools

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

import flax_embed as fe
from flax_embed.text.tokenizers.cleaning import with_cleaning
from flax_embed.text.tokenizers.discovery import best_words, unknown_characters
from flax_embed.text.tokenizers.domain import train_tokenizer
from flax_embed.text.tokenizers.extending import add_words, forced_splits, read_terms, with_terms
from flax_embed.text.tokenizers.retiring import without_tokens
from folders import KINDS, peer_tokenizer
from support import story

BERT, CHINESE = "google-bert/bert-base-uncased", "google-bert/bert-base-chinese"
ROBERTA = "FacebookAI/roberta-base"
load = functools.cache(fe.Tokenizer.load)


def extended(tokenizer, *terms):
    tokenizer = load(tokenizer) if isinstance(tokenizer, str) else tokenizer
    return with_terms(tokenizer, terms)


def subwords(tokenizer, text):
    return [tokenizer.token(index) for index in tokenizer.encode([text])[0]]


def test_a_new_word_does_not_split_others():
    assert subwords(extended(BERT, "tern"), "internal tern ternary") == [
        "internal",
        "tern",
        "ter",
        "##nary",
    ]


def test_known_and_repeated_words_add_nothing():
    known, twice = extended(BERT, "ash"), extended(BERT, "Zzqx", "zzqx")
    assert (known.size, subwords(known, "washing")) == (30522, ["washing"])
    assert (twice.size, twice.encode(["Zzqx zzqx"])) == (30523, [[30522, 30522]])


def test_a_chinese_word_matches_inside_a_sentence():
    tokenizer = extended(CHINESE, "机器学习")
    assert tokenizer.encode(["我爱机器学习啊"]) == [[2769, 4263, 21128, 1557]]
    assert tokenizer.decode([21128]) == "机器学习"


@pytest.mark.parametrize("term", ["zzqx", "naïveté", "AI-driven", "heart attack", "C++ (17)"])
def test_byte_level_words_strand_no_space_and_decode_exactly(term):
    tokenizer, text = extended(ROBERTA, term), f"{term} a {term} b"
    ids = tokenizer.encode([text])[0]
    assert (len(ids), tokenizer.decode(ids)) == (4, text)
    assert max(tokenizer.encode([f"a x{term}x"])[0]) < 50265


def test_extending_twice_survives_saving_and_transformers_agrees(pretrained, tmp_path):
    old = load(pretrained)
    tokenizer = extended(
        extended(with_cleaning(old, ["text"]), "zzqx", "区块猫", "AI-driven"), "qqzv-x"
    )
    tokenizer.save(tmp_path)
    text, plain = (
        "an AI-driven zzqx 区块猫 qqzv-x, ２０\u200b２７",
        "An ordinary sentence, left alone.",
    )
    ids = tokenizer.encode([text])[0]
    assert sum(index >= old.size for index in ids) == 4
    assert tokenizer.encode([plain, "２０\u200b２７"]) == old.encode([plain, "2027"])
    assert [tokenizer.token(i) for i in range(old.size)] == [old.token(i) for i in range(old.size)]
    again = fe.Tokenizer.load(tmp_path)
    assert (again.fingerprint, again.encode([text])) == (tokenizer.fingerprint, [ids])
    assert (
        transformers.AutoTokenizer.from_pretrained(tmp_path)(text)["input_ids"]
        == tokenizer.wrap(ids)[0]
    )
    splits = forced_splits(old)
    assert len(splits) > 500
    assert all(old.decode(ids) == old.decode([word]) for word, ids in splits.items())


def tiny(kind, **settings):
    return fe.Tokenizer(peer_tokenizer(kind, **settings).backend_tokenizer)


def new_spans(tokenizer, old, text, folder):
    """The spans of a text that new tokens cover, once transformers is seen to agree."""
    (encoding,) = tokenizer.encode_with_offsets([text])
    tokenizer.save(folder)
    peer = transformers.AutoTokenizer.from_pretrained(folder)
    assert peer(text, add_special_tokens=False)["input_ids"] == encoding.ids
    placed = zip(encoding.ids, encoding.offsets, strict=True)
    return [text[start:end].strip() for index, (start, end) in placed if index >= old.size]


@pytest.mark.parametrize("kind", KINDS)
def test_a_marker_is_one_token_whatever_it_touches(kind, tmp_path):
    old = tiny(kind)
    tokenizer = extended(extended(old, "<e1>", "@@"), "</e1>", "c++")
    text = "<e1>drug</e1> (<e1>a.</e1>),@@b abc++ c++"
    expected = ["<e1>", "</e1>", "<e1>", "</e1>", "@@", "c++"]
    assert new_spans(tokenizer, old, text, tmp_path) == expected


@pytest.mark.parametrize("kind", KINDS)
def test_a_hidden_token_is_never_given_and_no_other_id_moves(kind):
    old = extended(tiny(kind), "zzqx")
    (ids,) = old.encode(["the cat zzqx"])
    hidden = {ids[0], ids[-1]}
    tokenizer = without_tokens(old, hidden)
    assert hidden.isdisjoint(tokenizer.encode(["the cat zzqx"])[0])
    assert tokenizer.size == old.size
    assert {i for i in range(old.size) if tokenizer.token(i) != old.token(i)} == hidden


def test_a_chinese_term_matches_whatever_normalises_to_it(tmp_path):
    old = with_cleaning(tiny("wordpiece"), ["text"])
    tokenizer = extended(extended(old, "检查"), "B超", "CT检查")
    spellings = ["B超", "b超", "Ｂ超", "ct检查", "检\u200b查"]
    assert new_spans(tokenizer, old, "中".join(spellings), tmp_path) == spellings
    assert tokenizer.encode(spellings[:3]) == [[tokenizer.id("B超")]] * 3
    assert subwords(tokenizer, "b超检查") == ["B超", "检查"]
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).decode([old.size]) == "检查"


@pytest.mark.parametrize("term", ["myocardial", "tern", "heart attack"])
def test_a_unigram_term_keeps_the_space_before_it(term, tmp_path):
    old, text = tiny("unigram"), f"{term} a {term} cat b{term}"
    tokenizer = extended(old, term)
    assert new_spans(tokenizer, old, text, tmp_path) == [term, term]
    for reader in (tokenizer, fe.Tokenizer.load(tmp_path)):
        assert reader.decode(reader.encode([text])[0]) == text


def test_a_phrase_adds_no_spaces_under_a_prefix_space(tmp_path):
    old = tiny("bpe", add_prefix_space=True)
    tokenizer = extended(old, "AI-driven")
    assert tokenizer.encode(["the cat, a.", " cat"]) == old.encode(["the cat, a.", " cat"])
    assert new_spans(tokenizer, old, "AI-driven AI-driven.", tmp_path) == ["AI-driven"] * 2


def test_cleaning_spares_the_punctuation_that_a_model_knows_and_repairs_unknowns():
    old, text = fe.Tokenizer.load(CHINESE), "他说，“ＧＤＰ增长８％”"
    tokenizer = with_cleaning(old, [text])
    assert with_cleaning(tokenizer, [text]).digest == tokenizer.digest
    assert unknown_characters(tokenizer, [text], 1) == ["“", "”"]
    assert subwords(extended(tokenizer, "“", "”"), text) == [
        "他",
        "说",
        "，",
        "“",
        "gdp",
        "增",
        "长",
        "8",
        "％",
        "”",
    ]


def test_words_are_ranked_by_the_tokens_that_they_save(tokenizer):
    sample = ["abc " * 6 + "ABCDEFG " * 3 + "xy " * 9 + "rareword cat cat cat"]  # 12, 18 and 9.
    assert best_words(tokenizer, sample, 9, min_frequency=3) == ["abcdefg", "abc", "xy"]
    assert best_words(tokenizer, sample, 1, min_frequency=4) == ["abc"]


@pytest.mark.parametrize("kind", ["wordpiece", "bpe"])
def test_domain_tokenizers_are_deterministic_with_terms_and_chinese_words(kind):
    text = [*story(30), *(f"{a}甲方{b}" for a in "由向对" for b in "付收签")]
    first, *others = (
        train_tokenizer(text, kind=kind, vocab_size=400, terms=["AI-driven", "区块链"])
        for _ in range(5)
    )
    assert {other.digest for other in others} == {first.digest}
    assert first.size <= 400
    assert list(map(len, first.encode(["AI-driven", "区块链", "甲方"]))) == [1, 1, 1]


@given(
    st.text(st.sampled_from("bat é z猫\n👩\u200d"), max_size=12).filter(
        lambda text: "  " not in text
    )
)
def test_byte_level_bpe_loses_no_character(text):
    tokenizer = train_tokenizer(["cat hat"], kind="bpe")
    assert tokenizer.decode(tokenizer.encode([text])[0]) == text


def test_terms_file(tmp_path):
    (tmp_path / "terms.txt").write_bytes(
        "\ufeffheart attack\r\n\r\nstent\ttube, mesh\n区块链 = 账本，加密\n".encode()
    )
    assert read_terms(tmp_path / "terms.txt") == {
        "heart attack": [],
        "stent": ["tube", "mesh"],
        "区块链": ["账本", "加密"],
    }


@pytest.mark.parametrize("word", [" ", "[MASK]"])
def test_what_cannot_be_a_token_is_refused(tokenizer, word):
    with pytest.raises(fe.InputError, match=r"visible|special"):
        add_words(tokenizer, [word])
