"""Builders that several test files share."""

import json
import os
import random
import string
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file, save_file
from tokenizers import normalizers

import flax_embed as fe
from flax_embed.attention import dispatch
from flax_embed.attention.softmax import Coordinates
from flax_embed.data.examples import Example, collate
from flax_embed.data.tokenized import TokenizedText
from flax_embed.text.tokenizers.tokenizer import BERT_SPECIAL_TOKENS, wordpiece_backend

ROOT = Path(__file__).parent.parent
BERT_TINY = "google/bert_uncased_L-2_H-128_A-2"
ON_CPU = pytest.mark.skipif(jax.default_backend() != "cpu", reason="Runs a CPU's own kernels.")
SHRUNK = (1, 64)
"""Layers and width to put in place of `tiny`'s, for tests that any model would pass."""
SHRUNK_COMMAND = f"""
from flax_embed import cli
from flax_embed.encoder.config import SIZES

SIZES["tiny"] = {SHRUNK}
cli.main()
"""
QUICK = {
    "steps": 6,
    "max_length": 32,
    "batch_size": 8,
    "precision": "float32",
    "log_every": 1,
    "report": False,
}
SOUNDS = {
    "cat": "purrs",
    "dog": "barks",
    "owl": "hoots",
    "cow": "moos",
    "bee": "hums",
    "hen": "clucks",
}


def story(lines, seed=0):
    """Sentences in which the animal and its sound give each other away."""
    pick = random.Random(seed).choice
    places = ["barn", "field", "garden", "wood"]
    animals = [pick(list(SOUNDS)) for _ in range(lines)]
    return [f"The {animal} {SOUNDS[animal]} in the {pick(places)} today." for animal in animals]


def tiny_tokenizer():
    letters = "abcdefghijklmnopqrstuvwxyz"
    vocabulary = [*BERT_SPECIAL_TOKENS, *letters, *(f"##{c}" for c in letters), "cat", "dog", "."]
    return fe.Tokenizer(wordpiece_backend(vocabulary, normalizers.BertNormalizer()))


def tokenized(documents, size=60):
    ids = np.concatenate(documents).astype(np.uint16)
    ends = np.cumsum([len(document) for document in documents])
    return TokenizedText(ids, np.r_[0, ends[:-1]], ends, np.bincount(ids, minlength=size))


def small_encoder(arch="modern", *, dtype="float32", noise=0.1, **changes):
    """An encoder in which no weight is a plain 0 or 1, so that a misplaced one shows."""
    changes = {"features": 32, "num_heads": 2, "max_length": 32} | changes
    config = fe.EncoderConfig.preset(arch, vocab_size=changes.pop("vocab_size", 60), **changes)
    encoder = fe.Encoder(config, dtype=dtype, rngs=nnx.Rngs(0))
    rng = np.random.default_rng(0)
    shaken = jax.tree.map(
        lambda x: jax.device_put(np.asarray(x) + rng.normal(0, noise, x.shape).astype("float32")),
        nnx.state(encoder, nnx.Param),
    )
    nnx.update(encoder, shaken)
    return encoder


def save_pruned_bert(folder):
    """Saves BERT-Tiny without most of its embedding table, which is nine tenths of its weights."""
    names = ["config.json", "vocab.txt", "model.safetensors"]
    config, vocabulary, weights = (Path(hf_hub_download(BERT_TINY, name)) for name in names)
    tokens = vocabulary.read_text(encoding="utf-8").removesuffix("\n").split("\n")
    subwords = {i for ids in fe.Tokenizer.load(BERT_TINY).encode(story(400)) for i in ids}
    characters = {*string.ascii_lowercase, *string.punctuation}
    kept = [
        i
        for i, token in enumerate(tokens)
        if i in subwords or token in BERT_SPECIAL_TOKENS or token.removeprefix("##") in characters
    ]
    folder.mkdir()
    settings = json.loads(config.read_text()) | {"vocab_size": len(kept)}
    (folder / config.name).write_text(json.dumps(settings))
    (folder / vocabulary.name).write_text("\n".join(tokens[i] for i in kept))
    pruned = {
        name: x[kept] if len(x) == len(tokens) else x for name, x in load_file(weights).items()
    }
    save_file(pruned, folder / weights.name, metadata={"format": "pt"})


def batch_of(rows, length):
    """Packs rows of documents, each a list of ids, with every token a target for itself."""
    examples = [
        [
            Example(np.array(ids), np.zeros(len(ids), int), np.arange(len(ids)), np.array(ids))
            for ids in row
        ]
        for row in rows
    ]
    return collate(examples, length, length, pad_id=0)


def flags(settings):
    def words(name, value):
        return (
            [f"--{'' if value else 'no-'}{name}"] if type(value) is bool else [f"--{name}", value]
        )

    return [word for k, v in settings.items() for word in words(k.replace("_", "-"), v)]


@contextmanager
def on_one_device():
    """Has JAX list only its first device."""
    first = jax.devices()[0]
    with pytest.MonkeyPatch.context() as patch:
        for name in ("devices", "local_devices"):
            patch.setattr(jax, name, lambda *_, **__: [first])
        for name in ("device_count", "local_device_count"):
            patch.setattr(jax, name, lambda *_, **__: 1)
        yield


def launch(*arguments, devices=1, cwd=None, **variables):
    """Starts Python in a process of its own, which cannot import PyTorch."""
    env = os.environ | variables
    env["XLA_FLAGS"] = os.environ["XLA_FLAGS"].replace("count=4", f"count={devices}")
    paths = [str(ROOT / "tests/startup"), env.get("PYTHONPATH")]
    env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    return subprocess.Popen([sys.executable, *map(str, arguments)], env=env, cwd=cwd, **pipes)


def output_of(*arguments, **options):
    process = launch(*arguments, **options)
    out, err = process.communicate(timeout=600)
    assert process.returncode == 0, err
    return out


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def faults(result):
    """A doctor's warnings and errors, by check."""
    return {f["check"]: f for f in reversed(result["findings"]) if f["severity"] != "info"}


SCHEMES = {"IO": "IIII", "BIO": "BIIB", "BIOES": "BIES", "BMES": "BMES", "BILOU": "BILU"}
"""The letters of an entity's first, middle and last word, and of an entity of one word."""


def in_seqeval_s_letters(sentences):
    letters = {"M": "I", "L": "E", "U": "S"}
    return [[letters.get(tag[0], tag[0]) + tag[1:] for tag in tags] for tags in sentences]


def one_device_mesh():
    return jax.sharding.Mesh(jax.devices()[:1], ("one",), (jax.sharding.AxisType.Auto,))


def attend(query, key, value, rows, targets, **options):
    """Attention from `targets`, or from every token, within the documents of `rows`."""
    indices = jnp.broadcast_to(jnp.arange(key.shape[1]), rows.documents.shape)
    keys = Coordinates(indices, rows.documents, rows.positions)
    queries = None
    if targets is not None:
        queries = Coordinates(*(dispatch.take_targets(x, targets) for x in keys))
    return dispatch.attend(query, key, value, keys, queries, **options)
