"""A mounted bucket: folders cannot be renamed, and `flock` excludes nobody or is missing."""

import errno
import fcntl
import os
import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import flax_embed as fe
from flax_embed._base import caches, scratch, storage
from flax_embed.hub.sentence import SentenceRules
from flax_embed.runner.opening import claim
from support import QUICK, launch, small_encoder, story

RULES = SentenceRules("cls", True, 16)


@pytest.fixture(autouse=True)
def bucket(monkeypatch, tmp_path):
    def files_only(rename):
        def call(source, target, **options):
            if Path(source).is_dir():
                raise OSError(errno.ENOTSUP, "Cannot rename a folder", source)
            rename(source, target, **options)

        return call

    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, files_only(getattr(os, name)))
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    monkeypatch.setenv("FLAX_EMBED_CACHE", str(tmp_path / "cache"))


def names(folder, pattern="*"):
    return sorted(path.name for path in folder.glob(pattern))


def hold(block):
    """Starts a process that enters a `with` block and stays there."""
    imports = "from pathlib import Path; from flax_embed._base import scratch, storage; import time"
    process = launch("-c", f"{imports}\n{block}: print(flush=True); time.sleep(60)")
    assert process.stdout.readline(), process.stderr.read()
    return process


def kill(process):
    process.kill()
    process.communicate()


def cached(build):
    return caches.cache_entry("things", "key", "last", build)


def test_a_run_trains_lengthens_and_sets_a_damaged_checkpoint_aside(corpus, tmp_path):
    out = tmp_path / "run"
    fe.train(corpus, out, save_every=1, **QUICK)
    assert names(out / "checkpoints") == ["4", "5", "6"]
    assert fe.train(corpus, out, **QUICK | {"steps": 8}).resumed_from == 4
    weights = (out / "model.safetensors").read_bytes()
    (out / "checkpoints/8/_CHECKPOINT_METADATA").write_text("spoilt")
    assert fe.train(corpus, out, **QUICK | {"steps": 8}).resumed_from == 5
    assert (out / "model.safetensors").read_bytes() == weights
    assert names(out / "checkpoints") == ["5-of-8", "8", "8.damaged"]
    assert (out / "checkpoints/8.damaged/_CHECKPOINT_METADATA").read_text() == "spoilt"
    assert names(out, ".*") == [".lock"]


def test_adapt_and_finetune_save_their_models(run, corpus, tmp_path):
    fe.adapt(run, corpus, tmp_path / "adapted", steps=0, new_tokens=0, max_length=64)
    rows = [f"{line},{line[4:7]}" for line in story(40)]
    (tmp_path / "a.csv").write_text("\n".join(["text,label", *rows]))
    fe.finetune(
        tmp_path / "adapted", tmp_path / "a.csv", tmp_path / "tuned", **QUICK | {"steps": 1}
    )
    assert fe.load(tmp_path / "adapted").max_length == 64
    assert fe.load(tmp_path / "tuned").config.task == "classification"


def test_a_model_with_subfolders_replaces_another(tokenizer, tmp_path):
    model = fe.Model(small_encoder(), tokenizer)
    for model.sentence in (SentenceRules("mean", False, 8), RULES, None):
        model.save(tmp_path)
        assert (fe.load(tmp_path).sentence, names(tmp_path, ".*")) == (model.sentence, [])


@pytest.fixture
def committed(tokenizer, tmp_path):
    """A model's folder in which a killed writer has committed another, with pooling rules."""
    fe.Model(small_encoder("bert"), tokenizer).save(tmp_path / "model")
    new = fe.Model(small_encoder(), tokenizer)
    new.sentence = RULES
    new.save(tmp_path / "model/.incoming")
    return tmp_path / "model"


def test_a_host_that_lags_in_finishing_a_model_spoils_nothing(committed, monkeypatch):
    unlink = Path.unlink

    def overtaken(path, **options):
        if path == committed / "modules.json":
            monkeypatch.setattr(Path, "unlink", unlink)
            monkeypatch.setattr(socket, "gethostname", lambda: "faster")
            storage.finish_replacing(committed)
        unlink(path, **options)

    monkeypatch.setattr(Path, "unlink", overtaken)
    model = fe.load(committed)
    assert (model.config.family, model.sentence) == (small_encoder().config.family, RULES)
    assert (socket.gethostname(), names(committed, ".*")) == ("faster", [])


def test_finishing_a_model_writes_through_no_link(committed, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (committed / "1_Pooling").symlink_to(tmp_path / "elsewhere")
    assert (fe.load(committed).sentence, names(tmp_path / "elsewhere")) == (RULES, [])


@pytest.mark.parametrize("code", [None, errno.ENOSYS, errno.ENOTSUP, errno.ENOLCK])
def test_a_second_run_is_refused_until_the_first_is_killed(tmp_path, monkeypatch, code):
    def flock(*_):
        if code is not None:
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)
    first = hold(f"with scratch.lock(Path({str(tmp_path / '.lock')!r}))")
    try:
        with pytest.raises(fe.InputError, match="Another run"), claim(tmp_path):
            pass
    finally:
        kill(first)
    with claim(tmp_path):
        pass
    assert names(tmp_path) == []


@pytest.mark.parametrize("writer", ["replacing", "replacing_model"])
def test_scratch_is_cleared_once_its_writer_is_killed_and_no_sooner(tmp_path, writer):
    def write_again():
        if writer == "replacing":
            storage.write_text(tmp_path / "out", "whole")
        else:
            with storage.replacing_model(tmp_path / "out") as draft:
                storage.write_json(draft / "config.json", {})
        return names(tmp_path, "**/.*")

    block = f"with storage.{writer}(Path({str(tmp_path / 'out')!r})) as path:\n path.touch()\n if 1"
    process = hold(block)
    try:
        assert len(write_again()) == 1
    finally:
        kill(process)
    assert write_again() == []


def test_a_process_id_that_is_used_again_keeps_no_scratch_alive(tmp_path):
    stamp = scratch.stamp()
    assert not scratch.is_abandoned(tmp_path / stamp)
    assert scratch.is_abandoned(tmp_path / f"{stamp[:16]}{0:08x}{stamp[24:]}")


def test_writers_of_a_cache_on_one_host_build_it_once():
    def build(folder):
        builds.append(folder)
        time.sleep(0.1)
        return ""

    builds = []
    with ThreadPoolExecutor(4) as pool:
        folders = set(pool.map(cached, [build] * 4))
    assert list(folders) == builds


def test_two_hosts_build_the_caches_at_once_and_one_copy_stays(corpus, tmp_path, monkeypatch):
    def prepare():
        tokenizer = fe.corpus_tokenizer(fe.Corpus(corpus))
        return tokenizer, fe.tokenize(fe.Corpus(corpus), tokenizer).ids

    def overtaken(self):
        """Another host does all the work while this one is in the middle of it."""
        with monkeypatch.context() as patch:
            patch.setattr(fe.Corpus, "passages", passages)
            patch.setattr(socket, "gethostname", lambda: "faster")
            tokenizer = fe.corpus_tokenizer(self)
            if (tmp_path / "cache/tokens").exists():
                fe.tokenize(self, tokenizer)
        return passages(self)

    passages = fe.Corpus.passages
    monkeypatch.setattr(fe.Corpus, "passages", overtaken)
    tokenizer, ids = prepare()
    expected = np.concatenate(tokenizer.encode(corpus.read_text().splitlines()))
    np.testing.assert_array_equal(ids, expected)
    entries = [path.parent.name for path in tmp_path.glob("cache/*/*") if path.is_dir()]
    assert sorted(entries) == ["tokenizers", "tokens"]


@pytest.mark.parametrize(("hours", "kept"), [(23, True), (25, False)])
def test_another_host_s_draft_is_cleared_after_a_day_without_a_write(hours, kept):
    draft = caches.cache_folder("things") / f"other.{'a' * 32}"
    draft.mkdir()
    (draft / "ids").touch()
    os.utime(draft / "ids", (0, time.time() - 3600 * hours))
    cached(lambda _: "")
    assert draft.exists() == kept


def test_a_cache_entry_named_by_its_key_alone_is_found():
    built = cached(lambda _: "first")
    shutil.copytree(built, built.with_suffix(""))
    shutil.rmtree(built)
    assert (cached(lambda _: "second") / "last").read_text() == "first"
