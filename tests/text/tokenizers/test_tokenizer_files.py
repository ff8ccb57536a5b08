"""A folder's tokenizer gives the ids that transformers gives, or is refused."""

import json
import random

import pytest
import tokenizers
import transformers

import flax_embed as fe
from folders import (
    BYTE_PAIRS,
    KINDS,
    MERGES,
    WORDPIECES,
    edit_config,
    edit_json,
    numbered,
    peer_tokenizer,
)

TEXTS = ["The cat, Café 中国超", " the  cat ", "a[E1]cat[e1] <x> Covid covid.", "", "ternb\ttern"]
OPTIONS = {
    "do_lower_case": [True, False],
    "strip_accents": [True, False, None],
    "tokenize_chinese_chars": [True, False],
    "add_prefix_space": [True, False],
    "split_special_tokens": [False, False, True],
    "additional_special_tokens": [["[E1]"], ["<x>", "[E1]"]],
    "entity_token": ["<x>"],
    "never_split": [["cat,"]],
    "padding_side": ["left"],
}


def their_ids(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return [*tokenizer(TEXTS)["input_ids"], tokenizer(*TEXTS[:2])["input_ids"]]


def our_ids(folder):
    tokenizer = fe.Tokenizer.load(folder)
    encoded = tokenizer.encode(TEXTS)
    return [*(tokenizer.wrap(ids)[0] for ids in encoded), tokenizer.wrap(*encoded[:2])[0]]


def assert_same_ids_before_and_after_saving(folder):
    expected = their_ids(folder)
    assert our_ids(folder) == expected
    fe.Tokenizer.load(folder).save(folder / "saved")
    assert their_ids(folder / "saved") == our_ids(folder / "saved") == expected


def as_older_files(folder, kind, tokenizer):
    """Puts the files that came before tokenizer.json in its place."""
    (folder / "tokenizer.json").unlink()
    if kind == "wordpiece":
        (folder / "vocab.txt").write_text("\n".join(WORDPIECES) + "\n", encoding="utf-8")
    else:
        edit_json(folder / "vocab.json", **numbered(BYTE_PAIRS))
        merges = "\n".join(["#version: 0.2", *map(" ".join, MERGES)])
        (folder / "merges.txt").write_text(merges, encoding="utf-8")
    added = {t: i for t, i in tokenizer.get_added_vocab().items() if i >= tokenizer.vocab_size}
    edit_json(folder / "added_tokens.json", **added)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("kind", KINDS)
def test_any_mixture_of_files_and_settings_gives_the_ids_of_transformers(tmp_path, kind, seed):
    rng, tokenizer = random.Random(f"{kind}{seed}"), peer_tokenizer(kind)
    tokenizer.add_tokens(rng.sample(["Covid", "中国", "cat,"], rng.randrange(3)))
    tokenizer.add_special_tokens({"extra_special_tokens": rng.choice([[], ["[E1]"]])})
    tokenizer.save_pretrained(tmp_path)
    edit_config(tmp_path, model_type=KINDS[kind])
    settings = json.loads((tmp_path / "tokenizer_config.json").read_text())
    settings = rng.choice([settings, {}])
    settings |= {key: rng.choice(OPTIONS[key]) for key in rng.sample(list(OPTIONS), 4)}
    if kind != "unigram" and rng.random() < 0.4:
        as_older_files(tmp_path, kind, tokenizer)
    elif rng.random() < 0.3:
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    if rng.random() < 0.3:
        listed = tokenizer.added_tokens_decoder.items()
        settings["added_tokens_decoder"] = {i: token.__getstate__() for i, token in listed}
    if rng.random() < 0.4:
        edit_json(tmp_path / "special_tokens_map.json", additional_special_tokens=["[E1]"])
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    assert_same_ids_before_and_after_saving(tmp_path)


def test_vocab_txt_comes_with_its_added_tokens(tmp_path):
    tokenizer = peer_tokenizer("wordpiece")
    tokenizer.add_tokens(["covid"])
    tokenizer.save_pretrained(tmp_path)
    as_older_files(tmp_path, "wordpiece", tokenizer)
    assert fe.Tokenizer.load(tmp_path).encode(["Covid"]) == [[len(WORDPIECES)]]
    assert_same_ids_before_and_after_saving(tmp_path)


@pytest.mark.parametrize("lower", [False, True])
def test_do_lower_case_overrides_tokenizer_json(tmp_path, lower):
    peer_tokenizer("wordpiece", do_lower_case=not lower).save_pretrained(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", do_lower_case=lower)
    expected = WORDPIECES.index("the" if lower else "The")
    assert fe.Tokenizer.load(tmp_path).encode(["The"]) == [[expected]]


@pytest.mark.parametrize("kind", KINDS)
def test_only_control_tokens_are_inert_in_text(tmp_path, kind):
    theirs = peer_tokenizer(kind, extra_special_tokens=["[E1]"])
    theirs.save_pretrained(tmp_path)
    tokenizer = fe.Tokenizer.load(tmp_path)
    (ids,) = tokenizer.encode([f"a[E1]{theirs.mask_token} {theirs.sep_token}"])
    assert set(ids) & set(tokenizer.special_ids) == {theirs.convert_tokens_to_ids("[E1]")}


def test_control_tokens_are_inert_where_words_keep_their_punctuation():
    backend = peer_tokenizer("wordpiece", do_lower_case=False).backend_tokenizer
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    subwords = ["[", "##S", "##E", "##P", "##]", "[UNK]"]
    assert fe.Tokenizer(backend).encode(["[SEP] ?"]) == [list(map(WORDPIECES.index, subwords))]


def test_files_of_an_earlier_tokenizer_in_the_folder_count_for_nothing(tmp_path, tokenizer):
    edit_json(tmp_path / "added_tokens.json", covid=60)
    edit_json(tmp_path / "special_tokens_map.json", mask_token="<mask>")
    tokenizer.save(tmp_path)
    assert fe.Tokenizer.load(tmp_path).digest == tokenizer.digest
    assert len(transformers.AutoTokenizer.from_pretrained(tmp_path)) == tokenizer.size


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tokenizer_class": "BertJapaneseTokenizer"}, "class is BertJapaneseTokenizer"),
        ({"tokenizer_class": "OurOwnTokenizer"}, "class is OurOwnTokenizer"),
        ({"tokenizer_class": "RobertaTokenizerFast"}, "for BPE.*for WordPiece"),
        ({"truncation_side": "left"}, "truncation_side"),
        ({"auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}}, "auto_map"),
        ({"do_lower_case": "false"}, "do_lower_case"),
        ({"mask_token": {"lstrip": True}}, "no `content`"),
        ({"added_tokens_decoder": {"first": {"content": "a"}}}, "not ids"),
    ],
)
def test_what_cannot_be_followed_is_refused(tmp_path, settings, message):
    peer_tokenizer("wordpiece").save_pretrained(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", **settings)
    with pytest.raises(fe.InputError, match=message):
        fe.Tokenizer.load(tmp_path)


@pytest.mark.parametrize("form", ["$A", "$A [SEP] [CLS]"])
def test_another_way_to_wrap_texts_is_refused_of_a_model_and_replaced_for_a_new_one(tmp_path, form):
    backend = peer_tokenizer("wordpiece").backend_tokenizer
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        form, special_tokens=[("[CLS]", 2), ("[SEP]", 3)]
    )
    backend.save(str(tmp_path / "tokenizer.json"))
    fe.Tokenizer.load(tmp_path).save(tmp_path / "saved")
    assert their_ids(tmp_path / "saved") == our_ids(tmp_path)
    edit_config(tmp_path, model_type="modernbert")
    with pytest.raises(fe.InputError, match="post_processor"):
        fe.Tokenizer.load(tmp_path)
