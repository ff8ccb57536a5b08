import pytest
from huggingface_hub import hf_hub_download

import flax_embed as fe
from flax_embed.text.tokenizers.wordpiece import train_wordpiece

LOW = ["low lower lowest newer wider", "slow slower widest newest"]


def subwords(tokenizer, text):
    return [tokenizer.token(index) for index in tokenizer.encode([text])[0]]


def test_training_gives_one_file_every_time():
    assert len({train_wordpiece(LOW, 40, min_frequency=1).backend.to_str() for _ in range(20)}) == 1


def test_a_cut_alphabet_goes_by_count_and_then_by_code_point():
    for _ in range(20):
        tokenizer = train_wordpiece(["z " * 1000 + "h g f e d c b a"], 5 + 2 * 4)
        assert [word for word in tokenizer.words() if word] == list("abcz")


def test_word_endings_are_ordinary_tokens():
    tokenizer = train_wordpiece(LOW, 40)
    assert tokenizer.backend.decode(tokenizer.encode(["lows"])[0]) == "lows"
    assert tokenizer.special_ids == [0, 1, 2, 3, 4]


def test_size_is_refused_if_too_small_and_real_if_too_large():
    with pytest.raises(fe.InputError, match=r"vocab_size=8.*at least 25"):  # 5 + 10 letters twice.
        train_wordpiece(LOW, 8)
    tokenizer = train_wordpiece(LOW, 1000)
    assert tokenizer.size == len(tokenizer.backend.get_vocab()) < 50


@pytest.mark.parametrize(
    "word", ["パン", "कुल", "ไม่", "Café", "می\u200cروم", "क्\u200dष", "👩\u200d💻"]
)
def test_marks_and_joiners_survive(word):
    tokenizer = train_wordpiece([word])
    assert tokenizer.decode(tokenizer.encode([word])[0]) == word.lower()


def test_width_form_and_invisible_characters_do_not_matter():
    tokenizer = train_wordpiece(["café 2027, 中文"])
    assert tokenizer.encode(["\ufeffＣafe\u0301\u3000２０\u200b２７，中文"]) == tokenizer.encode(
        ["café 2027, 中文"]
    )
    assert subwords(tokenizer, "中文q") == ["中", "文", "[UNK]"]


def test_text_never_becomes_a_control_token(pretrained, tmp_path):
    original = fe.Tokenizer.load(pretrained)
    original.save(tmp_path)
    for tokenizer in (original, fe.Tokenizer.load(tmp_path)):
        ids = tokenizer.encode(["a [MASK] b [SEP] c <mask> d </s> e <pad><s>"])[0]
        assert not set(ids) & set(tokenizer.special_ids)
        assert tokenizer.fingerprint == original.fingerprint


def test_a_file_s_own_padding_and_truncation_are_off():
    tokenizer = fe.Tokenizer.load("sentence-transformers/all-MiniLM-L6-v2")
    assert list(map(len, tokenizer.encode(["hello", "word " * 300]))) == [1, 300]


def test_vocab_txt_keeps_a_line_separator_as_a_token(tmp_path):
    (tmp_path / "vocab.txt").symlink_to(
        hf_hub_download("google-bert/bert-base-chinese", "vocab.txt")
    )
    tokenizer = fe.Tokenizer.load(tmp_path)
    assert (tokenizer.size, tokenizer.token(343)) == (21128, "\u2028")


@pytest.mark.parametrize(
    ("name", "pad_id"),
    [
        ("google-bert/bert-base-uncased", 0),
        ("FacebookAI/roberta-base", 1),
        ("answerdotai/ModernBERT-base", 50283),
    ],
)
def test_special_ids_are_read_not_assumed(name, pad_id):
    tokenizer = fe.Tokenizer.load(name)
    assert tokenizer.pad_id == pad_id
    assert (0 in tokenizer.ordinary_ids) == (pad_id == 50283)


def test_a_folder_without_a_usable_tokenizer_says_so(tmp_path):
    with pytest.raises(fe.InputError, match="neither"):
        fe.Tokenizer.load(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(fe.InputError, match="damaged"):
        fe.Tokenizer.load(tmp_path)
