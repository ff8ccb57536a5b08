"""Downloads, from a stand-in for the Hub on this machine."""

import hashlib
import json
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, hf_api

import flax_embed as fe
from flax_embed.cli import app, terminal
from folders import edit_config
from support import small_encoder

NAME = "owner/model"


class Hub(BaseHTTPRequestHandler):
    """Serves each of the server's `revisions` of one model, unless it has a `fault`."""

    def do_GET(self):
        hub = self.server
        if hub.fault == "silent":
            hub.closing.wait()
            return
        listing = self.path.startswith("/api/models/")
        path = self.path.removeprefix("/api/models")
        if not path.startswith(f"/{NAME}"):
            self.answer(401, {"X-Error-Code": "RepoNotFound"})
            return
        revision, _, file = path.removeprefix(f"/{NAME}/").partition("/")[2].partition("/")
        revision = revision if "/revision/" in path or not listing else "main"
        commits = {hashlib.sha1(name.encode()).hexdigest(): name for name in hub.revisions}
        revision = commits.get(revision, revision)
        if revision not in hub.revisions:
            self.answer(404, {"X-Error-Code": "RevisionNotFound"})
            return
        folder, commit = hub.revisions[revision], hashlib.sha1(revision.encode()).hexdigest()
        if listing:
            files = [{"rfilename": path.name} for path in folder.iterdir()]
            self.answer(
                200, {}, json.dumps({"id": NAME, "sha": commit, "siblings": files}).encode()
            )
        elif hub.fault == "gated":
            self.answer(401, {"X-Error-Code": "GatedRepo"})
        else:
            hub.asked.add(file)
            body = (folder / file).read_bytes()
            headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()}
            self.answer(200, headers, body, cut=hub.fault == file)

    do_HEAD = do_GET

    def answer(self, status, headers, body=b"", *, cut=False):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if cut else body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("model")
    fe.Model(small_encoder(num_layers=1), tokenizer).save(folder)
    (folder / "pytorch_model.bin").write_bytes(b"")
    return folder


@pytest.fixture
def hub(tmp_path, model_folder, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.fault, server.asked, server.closing = None, set(), threading.Event()
    server.revisions = {r: shutil.copytree(model_folder, tmp_path / r) for r in ("main", "v1")}
    # The library reads HF_ENDPOINT once, on being imported.
    endpoint = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(time, "sleep", lambda _: None)  # Between its retries.
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.closing.set()
    server.shutdown()
    server.server_close()


def silence(hub, monkeypatch):
    hub.fault = "silent"
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.1)


def test_a_revision_is_the_one_that_is_read(hub):
    edit_config(hub.revisions["v1"], max_position_embeddings=16)
    assert [fe.load(NAME, revision=r).max_length for r in (None, "v1")] == [32, 16]
    assert "pytorch_model.bin" not in hub.asked
    for load in (fe.load, fe.Tokenizer.load):
        with pytest.raises(fe.InputError, match="no such revision"):
            load(NAME, revision="v2")
        with pytest.raises(fe.InputError, match="is a folder"):
            load(hub.revisions["v1"], revision="v1")


@pytest.mark.parametrize("changes", [{"model_type": "llama"}, {"tokenizer_class": "Other"}])
def test_a_model_is_refused_before_its_weights_are_fetched(hub, changes):
    (hub.revisions["main"] / "tokenizer_config.json").unlink()
    edit_config(hub.revisions["main"], **changes)
    with pytest.raises(fe.InputError, match="the supported"):
        fe.load(NAME)
    assert hub.asked == {"config.json"}


def test_a_download_cut_short_is_an_error_that_trying_again_mends(hub, monkeypatch):
    hub.fault = "model.safetensors"
    with pytest.raises(fe.InputError, match=r"safetensors was not downloaded.*try again"):
        fe.load(NAME)
    with monkeypatch.context() as patch:
        silence(hub, patch)
        with pytest.raises(fe.InputError, match="Only part of it is in the cache"):
            fe.load(NAME)
    hub.fault = None
    assert fe.load(NAME).config.num_layers == 1


def test_a_hub_that_never_answers_leaves_the_cache(hub, monkeypatch):
    expected = fe.load(NAME).config
    silence(hub, monkeypatch)
    assert fe.load(NAME).config == expected
    with pytest.raises(fe.InputError, match="Check the network"):
        fe.load(NAME, revision="v1")


@pytest.mark.parametrize("seconds", [2**31 // 1000 + 1, 10**12])
def test_a_timeout_that_means_for_ever_does_not_stop_a_download(hub, monkeypatch, seconds):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", seconds)
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", seconds)
    assert fe.load(NAME).config.num_layers == 1


def test_a_gated_model_says_how_to_get_access(hub):
    hub.fault = "gated"
    with pytest.raises(fe.InputError, match=r"is gated.*hf auth login"):
        fe.load(NAME)


def test_a_name_without_an_owner_gets_a_hint(hub):
    with pytest.raises(fe.InputError, match="sentence-transformers/all-MiniLM-L6-v2"):
        fe.load("all-MiniLM-L6-v2")


def test_a_home_that_cannot_be_written_does_not_stop_a_download(hub, tmp_path, monkeypatch):
    (tmp_path / "home").touch()
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "home/cache"))
    assert fe.load(NAME).config.num_layers == 1


@pytest.mark.parametrize(
    "arguments",
    [
        ["train", "a.csv", "--out", "out", "--from", NAME],
        ["adapt", NAME, "a.csv", "--out", "out"],
        ["finetune", NAME, "a.csv", "--out", "out"],
        ["evaluate", NAME, "a.csv"],
        ["encode", NAME, "a.csv", "--out", "a.npy"],
        ["predict", NAME, "a.csv"],
        ["fill", NAME, "[MASK]"],
        ["vectors", NAME, "--out", "a.npy"],
        ["doctor", NAME],
        ["inspect", NAME, "cat"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_every_command_takes_a_revision(hub, tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(terminal, "start", lambda **_: None)
    (tmp_path / "a.csv").write_text("text,label\ncat,a\ndog,b\n")
    with pytest.raises(fe.InputError, match="no such revision"):
        app([*arguments, "--revision", "v2"], standalone_mode=False)
