"""A folder means what it means to the peers, before and after we load and save it."""

import json
import random

import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers
from flax import nnx
from sentence_transformers import CrossEncoder, SentenceTransformer

import flax_embed as fe
from flax_embed.encoder import surgery
from folders import KINDS, edit_config, edit_json, edit_tensors, peer_folder, peer_tokenizer
from reference import AUTO, assert_matches_transformers
from support import small_encoder

TEXTS = [" The cat ", "a [E1] Covid 中国, the cat. " * 3, ""]
PAIRS = [("the cat", "A cat [E1]"), ("a b " * 9, "the covid cat " * 4)]
GENERAL = "config_sentence_transformers.json"


def read(path):
    return json.loads(path.read_text())


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def values(model):
    return [prediction["value"] for prediction in model.predict(PAIRS)]


def pipeline_values(folder):
    pipeline = transformers.pipeline("text-classification", str(folder))
    pairs = [{"text": first, "text_pair": second} for first, second in PAIRS]
    return [result["score"] for result in pipeline(pairs, truncation=True)]


def sentence_folder(folder, kind="bpe", *, normalize=True):
    peer = SentenceTransformer(str(peer_folder(folder / "plain", kind)), local_files_only=True)
    peer.save(str(folder := folder / "theirs"), create_model_card=False)
    if normalize:
        module = {"name": "2", "path": "2_N", "type": "sentence_transformers.models.Normalize"}
        (folder / "modules.json").write_text(json.dumps([*read(folder / "modules.json"), module]))
    return folder


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", KINDS)
def test_a_random_folder_gives_the_peer_s_outputs_here_and_after_saving(tmp_path, kind, seed):
    pick = random.Random(f"{kind} {seed}").choice
    tokenizer = peer_tokenizer(kind, extra_special_tokens=pick([[], ["[E1]"]]))
    tokenizer.add_tokens(pick([[], ["covid", "中国"]]))
    family = pick([KINDS[kind], "bert", "distilbert", "modernbert"])
    folder = peer_folder(
        tmp_path / "theirs",
        kind,
        pick(list(AUTO)),
        tokenizer=tokenizer,
        family=family,
        tie_word_embeddings=pick([True, False]),
        num_hidden_layers=2 if family == "modernbert" else 1,
    )
    edit_config(folder, sliding_window=pick([2, 5]), team={"notes": None}, initializer_range=0.5)
    edit_json(
        folder / "tokenizer_config.json",
        do_lower_case=pick([True, False]),
        add_prefix_space=pick([True, False]),
        model_input_names=["input_ids", *pick([[], ["token_type_ids"]]), "attention_mask"],
    )
    model = fe.load(folder)
    model.save(tmp_path / "ours")
    for source in (folder, tmp_path / "ours"):
        assert_matches_transformers(model, source, [TEXTS[1], PAIRS[0]])
    saved = read(tmp_path / "ours/config.json")
    assert (saved["team"], saved["initializer_range"]) == ({"notes": None}, 0.5)


@pytest.mark.parametrize(
    ("kind", "pooling", "default", "lowercase", "features", "length"),
    [
        ("wordpiece", "cls", "passage", False, 99, 512),
        ("bpe", "mean", None, True, 8, 12),
        ("unigram", "mean", "passage", True, None, 12),
    ],
)
def test_a_sentence_model_gives_the_peer_s_vectors_here_and_after_saving(
    tmp_path, kind, pooling, default, lowercase, features, length
):
    folder = sentence_folder(tmp_path, kind, normalize=kind != "unigram")
    prompts = {"query": "Query: ", "passage": "a passage: "}
    general = {"prompts": prompts, "default_prompt_name": default, "similarity_fn_name": "dot"}
    edit_json(folder / GENERAL, **general, truncate_dim=features)
    edit_json(folder / "sentence_bert_config.json", do_lower_case=lowercase)
    edit_json(folder / "tokenizer_config.json", model_max_length=length)
    edit_json(folder / "1_Pooling/config.json", pooling_mode=pooling, include_prompt=bool(default))

    model = fe.load(folder, precision="float32")
    model.save(tmp_path / "ours")
    before, after = (
        SentenceTransformer(str(f), local_files_only=True) for f in (folder, tmp_path / "ours")
    )
    for texts in (TEXTS, PAIRS):
        assert_close(model.encode(texts), before.encode(texts))
    assert_close(
        model.encode(TEXTS, normalize=True), after.encode(TEXTS, normalize_embeddings=True)
    )
    for name in (None, "query"):
        assert_close(*(peer.encode(TEXTS, prompt_name=name) for peer in (before, after)))
    assert model.encode([]).shape == (0, after.get_embedding_dimension())
    assert after.similarity_fn_name == "dot"
    assert fe.load(tmp_path / "ours").sentence == model.sentence


def test_a_plain_model_keeps_the_spaces_round_a_text(tmp_path):
    model = fe.load(peer_folder(tmp_path, "bpe"), precision="float32")
    peer = SentenceTransformer(str(tmp_path), local_files_only=True)
    assert_close(model.encode([" the cat "]), peer.encode([" the cat "]))


def test_sentence_settings_that_cannot_be_followed_are_refused(tmp_path):
    folder = sentence_folder(tmp_path)
    transformer, pooling, _ = read(folder / "modules.json")
    for file, settings, message in [
        ("modules.json", [transformer, pooling | {"path": "../x"}], "outside the folder"),
        ("modules.json", [transformer, pooling | {"path": "/x"}], "outside the folder"),
        ("modules.json", [transformer, pooling | {"type": "own.Pooling"}], "own.Pooling"),
        ("modules.json", [transformer | {"path": "0_T"}, pooling], "is in 0_T"),
        ("modules.json", [transformer, pooling | {"path": "x"}], "no pooling settings"),
        ("modules.json", {}, "not a list"),
        ("1_Pooling/config.json", {"pooling_mode": ["mean", "max"]}, "only mean and cls"),
        ("1_Pooling/config.json", {"pooling_mode_lasttoken": True}, "lasttoken"),
        ("sentence_bert_config.json", {"tokenizer_args": {"do_lower_case": True}}, "_args"),
        ("sentence_bert_config.json", {"a_later_setting": 1}, "a_later_setting"),
        (GENERAL, {"model_type": "SparseEncoder"}, "SparseEncoder"),
        (GENERAL, {"default_prompt_name": "absent"}, "not among its prompts"),
        (GENERAL, {"truncate_dim": 0}, "truncate_dim"),
    ]:
        original = (folder / file).read_bytes()
        (folder / file).write_text(json.dumps(settings))
        with pytest.raises(fe.InputError, match=message):
            fe.load(folder)
        (folder / file).write_bytes(original)


@pytest.mark.parametrize(
    "stated",
    [
        {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"},
        {"sentence_transformers": {"activation_fn": "torch.nn.Sigmoid"}},
        {},
    ],
)
def test_a_cross_encoder_s_activation_is_followed_and_kept(tmp_path, stated):
    edit_config(folder := peer_folder(tmp_path / "theirs", task="regression"), **stated)
    model = fe.load(folder)
    model.save(tmp_path / "ours")
    before, after = (
        CrossEncoder(str(f), local_files_only=True).predict(PAIRS)
        for f in (folder, tmp_path / "ours")
    )
    assert_close(after, before)
    assert_close(pipeline_values(tmp_path / "ours"), pipeline_values(folder))
    logits = [model.logits(*pair)[0, 0] for pair in PAIRS]
    assert_close(values(model), before if stated else logits)


def test_a_cross_encoder_saved_by_sentence_transformers_loads_until_it_is_retrained(tmp_path):
    peer = CrossEncoder(
        str(peer_folder(tmp_path / "plain", task="regression")),
        activation_fn=torch.nn.Tanh(),
        max_length=20,
        prompts={"rank": "the "},
        default_prompt_name="rank",
        local_files_only=True,
    )
    peer.save(str(tmp_path / "theirs"), create_model_card=False)
    model = fe.load(tmp_path / "theirs")
    model.save(folder := tmp_path / "ours")
    for scores in (
        values(model),
        values(fe.load(folder)),
        CrossEncoder(str(folder)).predict(PAIRS),
    ):
        assert_close(scores, peer.predict(PAIRS))

    model.forget_uses()
    model.save(folder)
    logits = [model.logits(*pair)[0, 0] for pair in PAIRS]
    assert_close(values(fe.load(folder)), logits)
    assert_close(CrossEncoder(str(folder), local_files_only=True).predict(PAIRS), logits)
    assert_close(pipeline_values(folder), logits)


def test_a_pair_is_in_one_segment_for_a_model_that_has_one(tmp_path):
    model = fe.load(peer_folder(tmp_path / "theirs", task="regression", type_vocab_size=1))
    peer = AUTO["regression"].from_pretrained(tmp_path / "theirs")
    expected = [peer(torch.tensor([model.ids(*pair)])).logits.item() for pair in PAIRS]
    assert_close(values(model), expected)
    assert_close(values(fe.Model(model.encoder, fe.Tokenizer.load(tmp_path / "theirs"))), expected)


def test_a_decoder_that_differs_from_the_table_is_not_tied(tmp_path):
    folder = peer_folder(tmp_path / "theirs", task="masked_lm", tie_word_embeddings=False)
    edit_config(folder, tie_word_embeddings=True)
    model = fe.load(folder)
    model.save(tmp_path / "ours")
    for source in (folder, tmp_path / "ours"):
        assert_matches_transformers(model, source, PAIRS[:1])


@pytest.mark.parametrize("name", ["BertForQuestionAnswering", "BertForPreTraining"])
def test_heads_that_we_do_not_run_are_kept(tmp_path, name):
    config = transformers.AutoConfig.from_pretrained(folder := peer_folder(tmp_path / "theirs"))
    getattr(transformers, name)(config).save_pretrained(folder)
    edit_tensors(folder, lambda t: {k: v for k, v in t.items() if "decoder" not in k})
    fe.load(folder).save(tmp_path / "ours")
    before, after = (
        safetensors.numpy.load_file(f / "model.safetensors") for f in (folder, tmp_path / "ours")
    )
    np.testing.assert_equal(after, before)
    assert read(tmp_path / "ours/config.json")["architectures"] == [name]


@pytest.mark.parametrize(
    ("local_layers", "period"), [((), 1), ((1, 3), 2), ((1, 2, 3), 4), ((0, 1), None)]
)
def test_modernbert_is_also_spelled_for_transformers_4(tmp_path, tokenizer, local_layers, period):
    bases = {"position_base": 50.0, "local_position_base": 20.0, "position_scale": 2.0}
    encoder = small_encoder(num_layers=4, local_layers=local_layers, **bases)
    fe.Model(encoder, tokenizer).save(tmp_path)
    settings = read(tmp_path / "config.json")
    assert settings["global_attn_every_n_layers"] == period
    if period:  # The older keys say it all.
        edit_config(tmp_path, layer_types=None, rope_parameters=None)
    assert fe.load(tmp_path).config == encoder.config


def test_a_table_lengthened_in_place_is_saved_whole(tmp_path, tokenizer):
    model = fe.Model(small_encoder("bert", num_layers=1), tokenizer)
    model.encoder.embed.extend_positions(64)
    model.save(tmp_path)
    again = fe.load(tmp_path)
    assert again.max_length == 64
    np.testing.assert_equal(*(arrays_of(m.encoder) for m in (again, model)))


def arrays_of(encoder):
    return {path: np.asarray(weight) for path, weight in surgery.weights(encoder).items()}


def add_adapter(encoder):
    attention = encoder.layers[0].attention
    attention.out = nnx.LoRALinear(32, 32, lora_rank=2, rngs=nnx.Rngs(0))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (add_adapter, "layers/0/attention/out/.* is extra"),
        (lambda e: setattr(e, "head", None), "head/bias is missing"),
        (lambda e: setattr(e.embed, "embedding", nnx.Param(np.ones((70, 32)))), r"\(70, 32\)"),
        (lambda e: setattr(e.embed, "position_scale", 2.0), "position_scale is 2.0"),
    ],
)
def test_an_encoder_that_its_configuration_does_not_describe_is_not_saved(
    tmp_path, tokenizer, change, message
):
    change(encoder := small_encoder("bert", num_layers=1, noise=0))
    with pytest.raises(fe.InputError, match=message):
        fe.Model(encoder, tokenizer).save(tmp_path / "model")
    assert not (tmp_path / "model").exists()


def test_a_tokenizer_larger_than_the_table_is_not_saved(tmp_path, tokenizer):
    with pytest.raises(fe.InputError, match="60 tokens, its table 50"):
        fe.Model(small_encoder("bert", num_layers=1, vocab_size=50), tokenizer).save(tmp_path)


def test_extending_replaces_the_lengths_that_a_folder_states(tmp_path):
    folder = sentence_folder(tmp_path, "wordpiece")
    edit_json(folder / "tokenizer_config.json", model_max_length=16)
    assert fe.load(folder).max_length == 16
    fe.load(folder, max_length=600, extend="tile").save(tmp_path / "ours")
    model = fe.load(tmp_path / "ours")
    assert model.max_length == model.sentence.max_length == 600
    assert read(tmp_path / "ours/tokenizer_config.json")["model_max_length"] == 600
