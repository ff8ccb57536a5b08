"""Tiny random models of every family, into and out of transformers."""

import json
import shutil

import numpy as np
import pytest
import safetensors
import transformers

import flax_embed as fe
from flax_embed.encoder import surgery
from flax_embed.hub import config_file
from folders import FAMILIES, edit_config, edit_tensors, random_folder
from reference import AUTO, ENGLISH, PAIR, assert_matches_transformers
from support import files_in, small_encoder


@pytest.mark.parametrize("task", AUTO)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_and_head_loads_and_goes_back(tmp_path, tokenizer, family, task):
    model = fe.load(random_folder(tmp_path / "theirs", tokenizer, family, task))
    assert model.config.task == task
    texts = [PAIR, "ab c " * 66]  # 200 tokens reach past ModernBERT's window.
    assert_matches_transformers(model, tmp_path / "theirs", texts)
    model.save(tmp_path / "ours")
    assert_matches_transformers(model, tmp_path / "ours", texts)
    assert fe.load(tmp_path / "ours").config == model.config


@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert", "modernbert"])
def test_untied_heads_and_shards(tmp_path, tokenizer, family):
    folder = random_folder(
        tmp_path / "theirs",
        tokenizer,
        family,
        tie_word_embeddings=False,
        save={"max_shard_size": "20KB"},
    )
    assert not (folder / "model.safetensors").exists()
    model = fe.load(folder)
    assert_matches_transformers(model, folder, [PAIR])
    model.save(tmp_path / "ours")
    assert_matches_transformers(model, tmp_path / "ours", [PAIR])


@pytest.mark.parametrize(
    ("arch", "changes"),
    [
        ("bert", {"positions": "sinusoidal"}),
        ("bert", {"segments": "zeroed", "dropout_order": "before"}),
        ("modern", {"position_scale": 2.0, "position_base": 500.0}),
    ],
)
def test_variants_that_transformers_can_express(tmp_path, tokenizer, arch, changes):
    model = fe.Model(small_encoder(arch, max_length=64, **changes), tokenizer)
    model.save(tmp_path)
    assert_matches_transformers(model, tmp_path, [PAIR])


@pytest.mark.parametrize(
    ("arch", "changes"),
    [
        ("modern", {"positions": "alibi"}),
        ("modern", {"positions": "learned", "segments": "frozen"}),
        ("modern", {"position_layout": "interleaved"}),
        ("modern", {"gated_mlp": False}),
        ("bert", {"pre_norm": True}),
        ("bert", {"head_activation": "relu"}),
        ("bert", {"positions": "rope"}),
        ("bert", {"positions": "sinusoidal", "epsilon": 1e-5}),
        ("bert", {"combine": "concat", "embedding_norm": "off", "tied_head": False}),
    ],
)
def test_other_variants_are_refused_by_transformers_and_open_here(
    tmp_path, tokenizer, arch, changes
):
    model = fe.Model(small_encoder(arch, **changes), tokenizer)
    model.save(tmp_path)
    with pytest.raises(ValueError, match="flax_embed"):
        transformers.AutoModelForMaskedLM.from_pretrained(tmp_path)
    np.testing.assert_array_equal(fe.load(tmp_path).logits("a cat"), model.logits("a cat"))


@pytest.mark.parametrize(
    ("family", "structure"),
    [
        ("bert", (False, False, False, "mlp", "tanh", True)),
        ("roberta", (False, False, False, "gelu", "tanh", False)),
        ("distilbert", (False, False, False, "mlp", "relu", False)),
        ("modernbert", (True, True, True, "mlp", "tanh", False)),
    ],
)
def test_our_own_type_takes_the_structure_that_it_omits_from_its_family(family, structure):
    """Folders that were saved before these fields existed omit them all."""
    names = ["pre_norm", "gated_mlp", "head_norm"]
    names += ["head_activation", "pooler_activation", "reuse_pooler"]
    sizes = ["vocab_size", "features", "num_layers", "num_heads", "mlp_features", "max_length"]
    encoder = dict.fromkeys(sizes, 4) | {"num_heads": 2, "family": family, "positions": "alibi"}
    config = config_file.from_json({"model_type": "flax_embed", "encoder": encoder})
    assert tuple(getattr(config, name) for name in names) == structure
    written = json.loads(json.dumps(config_file.to_json(config)))
    assert not written["encoder"].keys() & names
    assert config_file.from_json(written) == config


def test_a_shape_that_its_family_cannot_have_is_saved_under_our_own_type(tmp_path, tokenizer):
    """ModernBERT's RoPE could not rotate these heads, which are three wide."""
    model = fe.Model(small_encoder(positions="alibi", features=24, num_heads=8), tokenizer)
    model.save(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == "flax_embed"
    np.testing.assert_array_equal(fe.load(tmp_path).logits("cat dog"), model.logits("cat dog"))


def test_a_tied_table_is_one_weight_in_memory_and_on_disk(tmp_path, tokenizer):
    model = fe.load(random_folder(tmp_path / "theirs", tokenizer))
    assert [path for path, w in surgery.weights(model.encoder).items() if w.shape == (64, 32)] == [
        "embed/embedding"
    ]
    model.save(tmp_path / "ours")
    with safetensors.safe_open(tmp_path / "ours/model.safetensors", "numpy") as file:
        assert file.metadata() == {"format": "pt"}
        assert "cls.predictions.decoder.weight" not in file.keys()  # noqa: SIM118


def test_old_names_half_precision_and_unknown_tensors(tmp_path, tokenizer, caplog):
    edit_tensors(
        random_folder(tmp_path, tokenizer),
        lambda t: {k: v.astype("bfloat16").astype("float32") for k, v in t.items()},
    )
    expected = fe.load(tmp_path).logits(ENGLISH)

    def old_name(name):
        return name.replace("LayerNorm.weight", "LayerNorm.gamma").replace(
            "LayerNorm.bias", "LayerNorm.beta"
        )

    edit_tensors(
        tmp_path,
        lambda t: (
            {old_name(k): v.astype("bfloat16") for k, v in t.items()} | {"extra.gamma": np.ones(1)}
        ),
    )
    np.testing.assert_array_equal(fe.load(tmp_path).logits(ENGLISH), expected)
    assert "Not using 1 stored tensors: extra.gamma" in caplog.text


@pytest.fixture(scope="module")
def sound_folder(tmp_path_factory, tokenizer):
    return random_folder(tmp_path_factory.mktemp("sound"), tokenizer)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda f: edit_tensors(
                f, lambda t: {k: v for k, v in t.items() if "1.output.dense.w" not in k}
            ),
            "lack bert.encoder.layer.1.output.dense.weight",
        ),
        (lambda f: edit_config(f, vocab_size=70), r"shape \(64, 32\).*\(70, 32\)"),
        (lambda f: edit_config(f, num_hidden_layers=1), "more layers"),
        (lambda f: edit_config(f, num_hidden_layers=900), "fewer layers.*2, not 900"),
        (lambda f: edit_config(f, num_hidden_layers=10**6), "num_hidden_layers=1000000"),
        (lambda f: edit_config(f, hidden_size="128"), "`hidden_size='128'`, where a whole"),
        (lambda f: edit_config(f, tie_word_embeddings="false"), "of type bool"),
        (lambda f: edit_config(f, architectures="BertModel"), "architectures"),
        (lambda f: edit_config(f, model_type=["bert"]), "model_type"),
        (lambda f: edit_config(f, flax_embed=[1]), "JSON object"),
        (lambda f: edit_config(f, is_causal=True), "is_causal"),
        (lambda f: edit_config(f, pruned_heads={"0": [1]}), "pruned_heads"),
        (lambda f: edit_config(f, auto_map={"AutoModel": "own.Model"}), "auto_map"),
        (lambda f: edit_config(f, model_type="flax_embed", encoder={"size": 1}), "encoder.size"),
        (
            lambda f: edit_config(
                f, architectures=["BertForTokenClassification"], id2label={"1": "a", "2": "b"}
            ),
            "id2label",
        ),
        (lambda f: (f / "config.json").write_text("[]"), "JSON object"),
        (lambda f: (f / "adapter_config.json").write_text("{}"), "PEFT adapter"),
        (lambda f: edit_tensors(f, lambda t: {k: t[k].astype("int8") for k in t}), "quantised"),
        (lambda f: edit_config(f, model_type="gpt2"), "'gpt2'; the supported types"),
        (lambda f: edit_config(f, position_embedding_type="relative_key"), "relative_key"),
        (lambda f: edit_config(f, flax_embed={"format": 99}), "newer flax_embed"),
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "Pickled weights"),
        (lambda f: (f / "model.safetensors").write_bytes(b"cut"), "damaged"),
        (lambda f: (f / "config.json").unlink(), "no config.json"),
        (
            lambda f: fe.Tokenizer.load("google-bert/bert-base-uncased").save(f),
            "30,522 tokens, its table 64",
        ),
    ],
)
def test_a_folder_that_cannot_be_read_rightly_is_refused(tmp_path, sound_folder, damage, message):
    damage(shutil.copytree(sound_folder, tmp_path, dirs_exist_ok=True))
    with pytest.raises(fe.InputError, match=message):
        fe.load(tmp_path)


def test_fill_needs_a_trained_head(tmp_path, tokenizer):
    with pytest.raises(fe.InputError, match="has no head"):
        fe.load(random_folder(tmp_path, tokenizer, task="none")).fill("a [MASK]")


def test_saving_spares_a_folder_that_holds_something_else(tmp_path, tokenizer):
    (tmp_path / "config.json").write_text("my own settings")
    before = files_in(tmp_path)
    with pytest.raises(fe.InputError, match="holds other files"):
        fe.Model(small_encoder(), tokenizer).save(tmp_path)
    assert files_in(tmp_path) == before
