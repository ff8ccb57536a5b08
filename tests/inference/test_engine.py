"""Inference on several devices, with tokenizing beside it."""

import threading

import jax
import numpy as np
import pytest

import flax_embed as fe
from flax_embed.data.examples import text_example
from flax_embed.encoder.encoder import abstract_encoder
from flax_embed.inference import engine
from support import small_encoder, story


@pytest.mark.devices
def test_many_texts_use_every_device_and_get_the_vectors_of_one(tokenizer, monkeypatch):
    model, texts = fe.Model(small_encoder(), tokenizer, precision="float32"), story(150)
    compiled, devices = engine._compiled, []

    def spy(apply_fn, mesh):
        def read(*arguments):
            outputs = compiled(apply_fn, mesh)(*arguments)
            devices.append(len({shard.index[0].start for shard in outputs.addressable_shards}))
            return outputs

        return read

    monkeypatch.setattr(engine, "_compiled", spy)
    together = model.encode(texts)
    assert set(devices) == {4}
    devices.clear()
    alone = [model.encode([text])[0] for text in texts[::30]]
    assert set(devices) == {1}
    np.testing.assert_allclose(together[::30], alone, atol=1e-5)


@pytest.mark.parametrize("task", ["none", "classification", "tagging"])
def test_the_next_chunk_is_tokenized_while_this_one_runs(tokenizer, monkeypatch, task):
    model = fe.Model(small_encoder(task=task, labels=("O", "B-X")), tokenizer)
    second_tokenized, calls, overlapped, run = threading.Event(), [], [], engine.run

    def counting(method):
        def call(*arguments):
            calls.append(None)
            if len(calls) == 2:
                second_tokenized.set()
            return method(*arguments)

        return call

    def waiting(*arguments, **options):
        overlapped.append(second_tokenized.wait(10))
        return run(*arguments, **options)

    for name in ("encode", "encode_with_offsets"):
        monkeypatch.setattr(fe.Tokenizer, name, counting(getattr(fe.Tokenizer, name)))
    monkeypatch.setattr(engine, "run", waiting)
    monkeypatch.setattr(engine, "chunk_tokens", lambda: 1)
    assert len((model.encode if task == "none" else model.predict)(["a cat", "a dog", "a"])) == 3
    assert overlapped == [True] * 3


@pytest.mark.parametrize(
    ("gigabytes", "vocabulary", "task", "tokens"),
    [(64, 30522, "none", 32768), (64, 250_002, "masked_lm", 4096), (8, 30522, "none", 4096)],
)
def test_a_batch_is_sized_to_the_accelerator(
    tokenizer, monkeypatch, gigabytes, vocabulary, task, tokens
):
    monkeypatch.setattr(engine, "device_memory", lambda: gigabytes * 10**9)
    config = fe.EncoderConfig.preset("bert", "base", vocab_size=vocabulary, task=task, num_layers=1)
    encoder = abstract_encoder(config, fe.Compute("bfloat16", "gpu"))
    examples = [text_example(tokenizer, [7] * 510)] * 300
    first = next(engine._batches(encoder, examples, 0.25))
    assert len(first.sequences) * first.length == tokens * jax.local_device_count()
