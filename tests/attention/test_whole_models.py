"""Llama, GPT-2 and T5, built from the public parts with transformers' weights."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from flax import nnx

import flax_embed as fe

PROJECTIONS = ("query", "key", "value", "out")


def weights_of(peer):
    return {name: x.numpy() for name, x in peer.eval().state_dict().items()}


def randomised(peer):
    """Large weights, so that attention is far from uniform and no norm is the identity."""
    torch.manual_seed(0)
    for weight in peer.parameters():
        torch.nn.init.normal_(weight, mean=float(weight.ndim == 1), std=0.2)
    return peer


def attention_with(kernels, biases=None, *, heads, **options):
    layer = fe.Attention(heads, len(kernels[0]), use_bias=bool(biases), rngs=nnx.Rngs(0), **options)
    for index, name in enumerate(PROJECTIONS):
        getattr(layer, name).kernel[...] = kernels[index]
        if biases:
            getattr(layer, name).bias[...] = biases[index]
    return layer


def attended(layer, x, caches, index, mask):
    if caches is None:
        return layer(x, documents=mask)
    y, caches[index] = layer.decode(x, caches[index], documents=mask)
    return y


def llama(peer):
    config, w = peer.config, weights_of(peer)
    embed = fe.TransformerEmbedding.from_tables(w["model.embed_tokens.weight"], "rope")
    layers = [
        attention_with(
            [w[f"model.layers.{i}.self_attn.{x}_proj.weight"].T for x in "qkvo"],
            heads=config.num_attention_heads,
            num_kv_heads=config.num_key_value_heads,
            head_features=config.head_dim,
            positions="rope",
            rope_parameters=config.rope_parameters,
            max_length=config.max_position_embeddings,
            causal=True,
        )
        for i in range(config.num_hidden_layers)
    ]

    def norm(x, name):
        return fe.ops.rms_norm(x, w[f"model.{name}.weight"], epsilon=config.rms_norm_eps)

    def logits(ids, mask, caches=None):
        x = embed(ids)
        for i, layer in enumerate(layers):
            x += attended(layer, norm(x, f"layers.{i}.input_layernorm"), caches, i, mask)
            gate, up, down = (
                w[f"model.layers.{i}.mlp.{x}_proj.weight"].T for x in ("gate", "up", "down")
            )
            y = norm(x, f"layers.{i}.post_attention_layernorm")
            x += (jax.nn.silu(y @ gate) * (y @ up)) @ down
        return embed.attend(norm(x, "norm")), caches

    return logits, layers


def gpt2(peer):
    config, w = peer.config, weights_of(peer.transformer)
    embed = fe.TransformerEmbedding.from_tables(
        w["wte.weight"], w["wpe.weight"], padding_id=config.eos_token_id
    )
    layers = [
        attention_with(
            *(
                [*np.split(w[f"h.{i}.attn.c_attn.{x}"], 3, -1), w[f"h.{i}.attn.c_proj.{x}"]]
                for x in ("weight", "bias")
            ),
            heads=config.n_head,
            causal=True,
        )
        for i in range(config.n_layer)
    ]

    def norm(x, name):
        return fe.ops.layer_norm(x, w[f"{name}.weight"], w[f"{name}.bias"], epsilon=1e-5)

    def dense(x, name):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"][None, None]

    def logits(ids, mask, caches=None):
        start = 0 if caches is None else caches[0].next_position
        x = embed(ids, positions=jnp.maximum(start + jnp.cumsum(mask, 1) - 1, 0))
        for i, layer in enumerate(layers):
            x += attended(layer, norm(x, f"h.{i}.ln_1"), caches, i, mask)
            hidden = jax.nn.gelu(dense(norm(x, f"h.{i}.ln_2"), f"h.{i}.mlp.c_fc"))
            x += dense(hidden, f"h.{i}.mlp.c_proj")
        return embed.attend(norm(x, "ln_f")), caches

    return logits, layers


def check_decoder(peer, build, tolerance, *, cached=True):
    """One sequence is whole, and the other padded on the left."""
    ids = np.random.default_rng(0).integers(0, 50, (2, 24))
    mask = (np.arange(24) >= np.array([[0], [5]])).astype(np.int32)
    places = torch.tensor((mask.cumsum(1) - 1).clip(0))
    with torch.no_grad():
        expected = peer.eval()(
            torch.tensor(ids), attention_mask=torch.tensor(mask), position_ids=places
        )
    logits, layers = build(peer)
    full, real = np.asarray(logits(ids, mask)[0]), mask > 0
    np.testing.assert_allclose(full[real], expected.logits.numpy()[real], atol=tolerance)
    if not cached:
        return
    caches, steps = [layer.init_cache(2, 30) for layer in layers], []
    for part in (slice(10), slice(10, 20), *(slice(i, i + 1) for i in range(20, 24))):
        step, caches = logits(ids[:, part], mask[:, part], caches)
        steps.append(step)
    np.testing.assert_allclose(np.hstack(steps)[real], full[real], atol=tolerance)


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 2.0},
        {"rope_type": "dynamic", "factor": 2.0},
        {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 8},
        {
            "rope_type": "llama3",
            "factor": 2.0,
            "low_freq_factor": 0.2,
            "high_freq_factor": 1.0,
            "original_max_position_embeddings": 8,
        },
    ],
    ids=lambda scaling: scaling["rope_type"],
)
def test_llama(scaling):
    config = transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
        max_position_embeddings=16,
        tie_word_embeddings=True,
        rope_parameters=scaling | {"rope_theta": 100.0},
    )
    peer = randomised(transformers.LlamaForCausalLM(config))
    check_decoder(peer, llama, 1e-4, cached=scaling["rope_type"] != "dynamic")


def test_a_small_gpt2():
    sizes = {"vocab_size": 50, "n_embd": 32, "n_layer": 2, "n_head": 4}
    config = transformers.GPT2Config(**sizes, bos_token_id=7, eos_token_id=7)
    check_decoder(randomised(transformers.GPT2LMHeadModel(config)), gpt2, 1e-4)


@pytest.mark.large
def test_distilgpt2():
    """Its logits are near -100, where float32 has steps of 1e-5."""
    check_decoder(transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2"), gpt2, 5e-4)


@pytest.mark.parametrize(
    "source", ["random", pytest.param("google-t5/t5-small", marks=pytest.mark.large)]
)
def test_t5(source):
    if source == "random":
        sizes = {"vocab_size": 50, "d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 2}
        peer = randomised(transformers.T5Model(transformers.T5Config(**sizes, num_heads=4)))
    else:
        peer = transformers.T5Model.from_pretrained(source)
    config, w = peer.config, weights_of(peer)
    embed = fe.TransformerEmbedding.from_tables(w["shared.weight"])

    def layer(name, **options):
        kernels = [w[f"{name}Attention.{x}.weight"].T for x in "qkvo"]
        return attention_with(
            kernels, heads=config.num_heads, head_features=config.d_kv, scale=1, **options
        )

    def norm(x, name):
        return fe.ops.rms_norm(x, w[f"{name}layer_norm.weight"], epsilon=1e-6)

    def stack(side, ids, mask, encoded=None, caches=None):
        causal = side == "decoder"
        bias = fe.positions.RelativeBias(
            config.num_heads, bidirectional=not causal, rngs=nnx.Rngs(0)
        )
        bias.table[...] = w[f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"]
        x = embed(ids)
        for i in range(config.num_layers):
            at = f"{side}.block.{i}.layer"
            own = layer(f"{at}.0.Self", positions=bias, causal=causal)
            if caches is not None:
                caches.setdefault(i, own.init_cache(2, 6))
            x += attended(own, norm(x, f"{at}.0."), caches, i, None if causal else mask)
            if causal:
                cross, y = layer(f"{at}.1.EncDec"), norm(x, f"{at}.1.")
                if caches is None:
                    x += cross(y, encoded, context_documents=mask)
                else:
                    x += cross(y, cross.cache_context(encoded, documents=mask))
            up, down = (w[f"{at}.{1 + causal}.DenseReluDense.{x}.weight"].T for x in ("wi", "wo"))
            x += jax.nn.relu(norm(x, f"{at}.{1 + causal}.") @ up) @ down
        return norm(x, f"{side}.final_")

    rng = np.random.default_rng(0)
    ids, targets = rng.integers(0, 50, (2, 24)), rng.integers(0, 50, (2, 6))
    mask = (np.arange(24) < np.array([[24], [15]])).astype(np.int32)
    with torch.no_grad():
        expected = peer(*map(torch.tensor, (ids, mask, targets))).last_hidden_state
    encoded, caches = stack("encoder", ids, mask), {}
    np.testing.assert_allclose(stack("decoder", targets, mask, encoded), expected, atol=2e-4)
    steps = [stack("decoder", part, mask, encoded, caches) for part in np.hsplit(targets, 3)]
    np.testing.assert_allclose(np.hstack(steps), expected, atol=2e-4)
