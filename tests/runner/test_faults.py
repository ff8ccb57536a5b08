"""Crashes and full disks at chosen moments. tests/test_scripts.py has the random ones."""

import itertools
import resource
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import flax_embed as fe
from flax_embed._base import files, scratch
from flax_embed.hub.sentence import SentenceRules
from support import QUICK, small_encoder


class Killed(BaseException):
    pass


@contextmanager
def largest_file(size):
    """Fails writes as a full disk does."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("pooled", [0, 1])
def test_a_model_is_replaced_whole_wherever_the_writer_dies(
    tokenizer, tmp_path, monkeypatch, pooled
):
    old, new = (
        fe.Model(small_encoder(arch, num_layers=1), tokenizer) for arch in ("bert", "modern")
    )
    new.add_tokens(["zebra"])
    (old, new)[pooled].sentence = SentenceRules("cls", True, 16)

    def identity(model):
        return model.config.family, model.tokenizer.size, model.sentence

    def mortal(operation, lives):
        def call(*arguments, **options):
            if next(lives) <= 0:
                raise Killed
            return operation(*arguments, **options)

        return call

    seen = []
    for moment in itertools.count():
        old.save(folder := tmp_path / str(moment))
        with monkeypatch.context() as patch:
            lives = itertools.count(moment, -1)
            for name in ("replace", "unlink"):
                patch.setattr(Path, name, mortal(getattr(Path, name), lives))
            patch.setattr(scratch, "_host", lambda: "0" * 8)  # So its lock does not outlive it.
            try:
                new.save(folder)
                break
            except Killed:
                pass
        seen.append(identity(fe.load(folder)))
    assert [kind for kind, _ in itertools.groupby(seen)] == [identity(old), identity(new)]


def test_a_full_disk_leaves_the_old_model(tokenizer, tmp_path):
    fe.Model(small_encoder("bert"), tokenizer).save(tmp_path)
    names, new = set(tmp_path.iterdir()), fe.Model(small_encoder(), tokenizer)
    with largest_file(10_000), pytest.raises(OSError, match=r"model\.safetensors"):
        new.save(tmp_path)
    assert (fe.load(tmp_path).config.family, set(tmp_path.iterdir())) == ("bert", names)


def test_a_full_disk_leaves_no_token_cache(tokenizer, corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("FLAX_EMBED_CACHE", str(tmp_path))
    with largest_file(1000), pytest.raises(OSError, match="too large"):
        fe.tokenize(fe.Corpus(corpus), tokenizer)
    assert [path.suffix for path in tmp_path.glob("tokens/*")] == [".lock"]
    expected = np.concatenate(tokenizer.encode(corpus.read_text().splitlines()))
    np.testing.assert_array_equal(fe.tokenize(fe.Corpus(corpus), tokenizer).ids, expected)


@pytest.mark.usefixtures("shrunk")
def test_a_run_goes_on_after_a_damaged_checkpoint_and_a_full_disk(corpus, tmp_path, caplog):
    fe.train(corpus, run := tmp_path / "run", **QUICK)
    copy = shutil.copytree(run, tmp_path / "copy")
    (copy / "model.safetensors").unlink()
    max((copy / "checkpoints/6").rglob("*"), key=lambda p: p.stat().st_size).write_bytes(b"")
    with largest_file(50_000), pytest.raises(OSError, match="Could not save step 6"):
        fe.train(corpus, copy, **QUICK)
    assert "Skipping a damaged checkpoint" in caplog.text
    assert fe.train(corpus, copy, **QUICK).resumed_from == 4
    assert (copy / "model.safetensors").read_bytes() == (run / "model.safetensors").read_bytes()


def test_a_line_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_LONGEST_LINE", 2 << 20)
    (tmp_path / "a.txt").write_text("short\n" + "word " * (1 << 20))
    with pytest.raises(fe.InputError, match=r"a\.txt, line 2, is longer than the limit"):
        list(fe.Corpus(tmp_path / "a.txt").passages())
