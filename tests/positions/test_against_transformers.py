"""RoPE's scalings, T5's buckets and ViT's grids, against transformers."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
import torch
from flax import nnx
from huggingface_hub import hf_hub_download
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.models.gpt_neox.modeling_gpt_neox import apply_rotary_pos_emb
from transformers.models.t5.modeling_t5 import T5Attention
from transformers.models.vit.modeling_vit import ViTEmbeddings
from transformers.models.vit_mae import modeling_vit_mae

import flax_embed as fe
from flax_embed import positions

TRAINED = "original_max_position_embeddings"
SCALINGS = [
    {"rope_type": "linear", "factor": 4.0},
    {"rope_type": "dynamic", "factor": 2.0},
    {"type": "yarn", "factor": 4.0},
    {"rope_type": "yarn", "factor": None, TRAINED: 512},
    {"rope_type": "yarn", "factor": 8.0, TRAINED: 512, "truncate": False, "beta_fast": 16.0},
    {"rope_type": "yarn", "factor": 8.0, TRAINED: 512, "mscale": 1.0, "mscale_all_dim": 0.7},
    {"rope_type": "yarn", "factor": 8.0, TRAINED: 4, "attention_factor": 1.5},
    {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        TRAINED: 512,
    },
]


@pytest.mark.parametrize("scaling", SCALINGS, ids=str)
@given(
    features=st.sampled_from([16, 64, 96]),
    base=st.sampled_from([1e2, 1e4, 5e5]),
    share=st.sampled_from([1.0, 0.5, 0.25]),
    length=st.sampled_from([None, 10, 4097, 20_000]),
)
def test_scalings(scaling, features, base, share, length):
    parameters = scaling | {"rope_theta": base, "partial_rotary_factor": share}
    config = LlamaConfig(
        head_dim=features, max_position_embeddings=4096, rope_parameters=dict(parameters)
    )
    expected = ROPE_INIT_FUNCTIONS[config.rope_parameters["rope_type"]](config, seq_len=length)
    ours = positions.rope_frequencies(features, parameters, max_length=4096, length=length)
    np.testing.assert_allclose(ours[0], expected[0], rtol=1e-5)
    assert ours[1] == pytest.approx(expected[1])


def test_dynamic_scaling_takes_a_traced_length():
    def frequencies(length):
        return positions.rope_frequencies(8, SCALINGS[1], max_length=16, length=length)[0]

    for length in (3, 40):
        np.testing.assert_allclose(jax.jit(frequencies)(length), frequencies(length), rtol=1e-6)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"rope_type": "longrope"}, "not one of"),
        ({"factor": 2}, "'default'` has no `factor`"),
        ({"rope_type": "linear"}, "needs `factor`"),
        ({"rope_type": "linear", "factor": 0}, "above 0"),
        ({"rope_type": "yarn", "factor": 2, "beta_fats": 8}, "Did you mean `beta_fast`"),
        ({"rope_type": "yarn", "factor": 2}, "`max_length`"),
        (SCALINGS[-1], "needs `rope_theta`"),
        ({"full_attention": {}}, "by layer type"),
        ({"partial_rotary_factor": 2}, "at most 1"),
    ],
)
def test_a_scaling_is_followed_or_refused(parameters, message):
    with pytest.raises(fe.InputError, match=message):
        positions.rope_frequencies(8, parameters)


def test_partial_rotary_with_an_amplitude():
    x = np.random.default_rng(0).normal(size=(1, 5, 2, 16)).astype(np.float32)
    angles = torch.outer(torch.arange(5.0), torch.tensor([1, 0.01] * 2))[None]
    tensor = torch.tensor(x)
    expected, _ = apply_rotary_pos_emb(tensor, tensor, 1.2 * angles.cos(), 1.2 * angles.sin(), 2)
    for options in ({"rotary_features": 4}, {"frequencies": np.array([1, 0.01])}):
        ours = positions.rope(x, np.arange(5), amplitude=1.2, **options)
        np.testing.assert_allclose(ours, expected, atol=1e-6)


@pytest.mark.parametrize("options", [{"base": 50.0}, {"rotary_features": 8}])
def test_rope_refuses_what_its_frequencies_contradict(options):
    with pytest.raises(fe.InputError, match=next(iter(options))):
        positions.rope(np.ones(8), 1, frequencies=np.ones(2), **options)


@given(
    st.sampled_from([8, 16, 32, 33, 64, 320]), st.sampled_from([162, 256, 729, 1000]), st.booleans()
)
def test_buckets(num_buckets, max_distance, bidirectional):
    sizes = {
        "num_buckets": num_buckets,
        "max_distance": max_distance,
        "bidirectional": bidirectional,
    }
    expected = T5Attention._relative_position_bucket(torch.arange(-1100, 1100), **sizes)
    ours = positions.relative_buckets(np.array([1100]), np.arange(2200), **sizes)
    np.testing.assert_array_equal(ours[0], expected)


def tensor_of(model, name):
    with safe_open(hf_hub_download(model, "model.safetensors"), "numpy") as file:
        return file.get_tensor(name)


@pytest.mark.parametrize(
    "source", ["random", pytest.param("google-t5/t5-small", marks=pytest.mark.large)]
)
@pytest.mark.parametrize("stack", ["encoder", "decoder"])
def test_relative_bias(source, stack):
    table = np.random.default_rng(0).normal(size=(32, 8)).astype(np.float32)
    if source != "random":
        name = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        table = tensor_of(source, name)
    peer = SimpleNamespace(
        relative_attention_bias=torch.nn.Embedding.from_pretrained(torch.tensor(table)),
        _relative_position_bucket=T5Attention._relative_position_bucket,
        is_decoder=stack == "decoder",
        relative_attention_num_buckets=32,
        relative_attention_max_distance=128,
    )
    ours = positions.RelativeBias(8, bidirectional=stack == "encoder", rngs=nnx.Rngs(0))
    ours.table[...] = table
    expected = T5Attention.compute_bias(peer, 300, 200)[0]
    np.testing.assert_array_equal(ours(np.arange(300), np.arange(200)), expected)


@pytest.mark.parametrize(
    "source", ["random", pytest.param("google/vit-base-patch16-224", marks=pytest.mark.large)]
)
@pytest.mark.parametrize("grid", [(24, 24), (7, 7), (14, 14), (10, 37), (1, 64)])
def test_resized_grid(source, grid):
    table = 3 * np.random.default_rng(0).normal(size=(1, 197, 8)).astype(np.float32)
    if source != "random":
        table = tensor_of(source, "vit.embeddings.position_embeddings")
    peer = SimpleNamespace(position_embeddings=torch.tensor(table), patch_size=1)
    patches = torch.zeros(1, 1 + grid[0] * grid[1], table.shape[-1])
    expected = ViTEmbeddings.interpolate_pos_encoding(peer, patches, *grid)
    np.testing.assert_allclose(
        positions.resize_grid(table, (14, 14), grid), expected, atol=1e-5, rtol=0
    )
    without_cls = positions.resize_grid(table[0, 1:], (14, 14), grid)
    np.testing.assert_allclose(without_cls, expected[0, 1:], atol=1e-5, rtol=0)


@pytest.mark.parametrize(("grid", "reserved"), [((13, 13), None), ((15, 15), None), ((14, 14), 0)])
def test_a_grid_that_is_not_the_table_s_is_refused(grid, reserved):
    with pytest.raises(fe.InputError, match="197 embeddings"):
        positions.resize_grid(np.ones((197, 2)), grid, (4, 4), reserved=reserved)


def test_sinusoids_on_a_grid():
    expected = modeling_vit_mae.build_2d_sinusoidal_position_embedding(3, 5, 16)
    np.testing.assert_allclose(positions.sinusoidal_2d((3, 5), 16), expected, atol=1e-6)
