"""Caches are private, are rebuilt when damaged, and need no writable home."""

import os
import stat
import tempfile
from pathlib import Path

import numpy as np
import pytest

import flax_embed as fe
from flax_embed._base import caches
from support import launch

AS_ROOT = pytest.mark.skipif(os.geteuid() != 0, reason="Gives a folder to another user.")
DAMAGE = {
    "halved": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 4 * 2]),
    "emptied": lambda path: path.write_bytes(b""),
    "one bit": lambda path: path.write_bytes(bytes([(b := path.read_bytes())[0] ^ 1]) + b[1:]),
    "deleted": Path.unlink,
}


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    monkeypatch.setenv("FLAX_EMBED_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def ids(tmp_path, tokenizer):
    """Tokenizes a small file through the cache."""
    (tmp_path / "a.txt").write_text("cat dog\ndog .")
    return lambda: fe.tokenize(fe.Corpus(tmp_path / "a.txt"), tokenizer).ids.tolist()


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def make_open(*folders):
    for folder in folders:
        folder.mkdir()
        folder.chmod(0o755)


def test_new_caches_are_private(root, ids):
    ids()
    assert mode(root) == mode(root / "tokens") == 0o700


def test_any_command_closes_all_old_caches_but_not_the_folder_that_holds_them(root):
    old = [root / name for name in ("compiled", "tokenizers", "tokens")]
    make_open(root, *old, root / "tokens" / ("a" * 32), root / "notes")
    (root / "tokens" / f"{'a' * 32}.lock").touch()
    (root / "compiled" / f"jit_step-{'a' * 64}-cache").touch()
    assert caches.cache_folder("compiled") == root / "compiled"
    assert [mode(folder) for folder in (*old, root, root / "notes")] == [0o700] * 3 + [0o755] * 2


def test_a_folder_that_only_shares_a_cache_s_name_is_left_alone(root, ids):
    old_entry = root / "tokens" / ("a" * 32)
    make_open(root, root / "tokens", root / "tokens/mine", old_entry)
    assert ids() == [57, 58, 58, 59]
    assert {path.name: mode(path) for path in root.glob("tokens/*")} == {
        "mine": 0o755,
        old_entry.name: 0o700,
    }
    assert (mode(root / "tokens"), mode(caches.cache_folder("tokens"))) == (0o755, 0o700)


@AS_ROOT
def test_another_user_s_cache_is_neither_used_nor_changed(root, ids):
    make_open(root, root / "tokens")
    os.chown(root / "tokens", 12345, 12345)
    assert ids() == [57, 58, 58, 59]
    assert (mode(root / "tokens"), list(root.glob("tokens/*"))) == (0o755, [])
    assert mode(root / "tokens-0") == 0o700


def test_a_mount_without_permissions_still_holds_the_cache(root, monkeypatch):
    def refuse(*_):
        raise PermissionError

    make_open(root, root / "tokens")
    monkeypatch.setattr(Path, "chmod", refuse)
    assert caches.cache_folder("tokens") == root / "tokens"


def test_a_home_that_cannot_be_written_to_moves_the_cache(tmp_path, ids, monkeypatch):
    monkeypatch.delenv("FLAX_EMBED_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "a.txt"))
    assert ids() == [57, 58, 58, 59]
    assert [mode(folder) for folder in tmp_path.glob("temporary/*")] == [0o700]
    monkeypatch.delattr(fe.Tokenizer, "encode")
    assert ids() == [57, 58, 58, 59]


def test_with_nowhere_to_write_the_error_names_the_variable(root, tmp_path, ids):
    root.touch()
    (tmp_path / f"temporary/flax_embed-tokens-{os.geteuid()}").symlink_to(tmp_path)
    with pytest.raises(fe.InputError, match="FLAX_EMBED_CACHE"):
        ids()


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(
    "name", ["ids", "starts", "counts", "words", "units.json", "checksums", "tokenizer.json"]
)
def test_a_damaged_entry_is_rebuilt_once(root, tmp_path, name, damage, monkeypatch):
    def prepare():
        corpus = fe.Corpus(tmp_path / "a.txt")
        tokenizer = fe.corpus_tokenizer(corpus)
        text = fe.tokenize(corpus, tokenizer, words=True)
        assert tokenizer.decode(text.ids) == "cat dog dog."
        return tokenizer.digest, {key: np.array(value) for key, value in vars(text).items()}

    (tmp_path / "a.txt").write_text("cat dog\ndog.")
    whole = prepare()
    DAMAGE[damage](max(root.glob(f"*/*/{name}")))
    np.testing.assert_equal(prepare(), whole)
    monkeypatch.delattr(fe.Corpus, "passages")
    np.testing.assert_equal(prepare(), whole)


def test_a_file_that_changes_while_it_is_read_spoils_no_entry(tmp_path, tokenizer, ids):
    corpus = fe.Corpus(tmp_path / "a.txt")
    assert corpus.digest
    (tmp_path / "a.txt").write_text("other text, and more")
    with pytest.raises(fe.InputError, match="changed while"):
        fe.tokenize(corpus, tokenizer)
    with pytest.raises(fe.InputError, match="changed while"):
        fe.corpus_tokenizer(corpus)
    (tmp_path / "a.txt").write_text("cat dog\ndog .")
    assert ids() == [57, 58, 58, 59]


COMPILING = """
import os, pathlib, tempfile, jax, flax_embed as fe

root = os.environ["FLAX_EMBED_CACHE"]
os.environ["FLAX_EMBED_CACHE"] = tempfile.tempdir = os.devnull
fe.tune_process()  # With nowhere to write, it goes without.
os.environ["FLAX_EMBED_CACHE"] = root
fe.tune_process()

jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_raise_persistent_cache_errors", True)
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))

def compile_again():
    jax.clear_caches()
    events.clear()
    assert int(jax.jit(lambda x: 2 * x)(3)) == 6
    print("hit" if "/jax/compilation_cache/cache_hits" in events else "miss")

compile_again()
(entry,) = pathlib.Path(root, "compiled").iterdir()
whole = entry.read_bytes()
for damaged in (whole[:99], b"", bytes(4), whole[:99] + bytes([whole[99] ^ 1]) + whole[100:]):
    entry.write_bytes(damaged)
    compile_again()
    compile_again()
"""


def test_a_damaged_compiled_program_is_compiled_and_stored_again():
    out, err = launch("-c", COMPILING, JAX_PLATFORMS="cpu").communicate(timeout=300)
    assert out.split() == ["miss"] + ["miss", "hit"] * 4, err
