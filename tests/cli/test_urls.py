"""A URL in place of a path is refused, from the terminal and from Python, with nothing written."""

import sys
from pathlib import Path

import pytest

import flax_embed as fe
from flax_embed import cli
from flax_embed._base import storage
from flax_embed.jobs.encode import encode_file
from flax_embed.jobs.vectors import save_vectors
from support import QUICK, small_encoder

URL = "gs://bucket/run"
REFUSAL = "gs://bucket/run.* is a URL.*gcsfuse"


@pytest.fixture(autouse=True)
def nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    assert not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def model(tokenizer):
    return fe.Model(small_encoder(), tokenizer)


@pytest.mark.parametrize(
    "url", [URL, "s3://b", "hdfs:///a", "HTTPS://a.b/c", "simplecache::s3://b"]
)
@pytest.mark.parametrize("kind", [str, Path])
def test_any_scheme_is_refused(url, kind):
    with pytest.raises(fe.InputError, match="is a URL"):
        storage.local_path(kind(url))


@pytest.mark.parametrize("path", ["runs/12:30/a", "run:1", "12:/a", "C:/runs", "/mnt/gs:/a", "."])
def test_a_colon_alone_makes_no_url(path):
    assert storage.local_path(path) == Path(path)


@pytest.mark.parametrize(
    "command",
    [
        "demo --out",
        "train a.txt --out",
        "train a.txt --dry-run --out",
        "adapt ./model a.txt --out",
        "finetune ./model a.csv --out",
        "tokenizer a.txt --out",
        "encode ./model a.txt --out",
        "vectors ./model --out",
        "doctor ./model --html",
        "predict ./model",
    ],
)
def test_a_command_refuses_before_it_looks_at_its_inputs(command, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["flax-embed", *command.split(), URL])
    with pytest.raises(SystemExit, match="2"):
        cli.main()
    assert capsys.readouterr().err.startswith(f"Error: {URL} is a URL")


CALLS = {
    "train": lambda model, corpus: fe.train(corpus, URL, **QUICK),
    "adapt": lambda model, corpus: fe.adapt("./model", corpus, URL),
    "learn_tokenizer": lambda model, corpus: fe.learn_tokenizer(corpus, URL),
    "Model.save": lambda model, corpus: model.save(URL),
    "Tokenizer.save": lambda model, corpus: model.tokenizer.save(Path(URL)),
    "encode": lambda model, corpus: encode_file(model, corpus, Path(URL, "a.npy")),
    "vectors": lambda model, corpus: save_vectors(model, Path(URL, "a.npy")),
    "report": lambda model, corpus: fe.doctor(model, html=f"{URL}/a.html"),
    "load": lambda model, corpus: fe.load(URL),
    "corpus": lambda model, corpus: fe.Corpus([corpus, URL]),
    "labels": lambda model, corpus: fe.finetune("./model", f"{URL}/a.parquet", "out"),
    "config": lambda model, corpus: fe.train(corpus, "out", config=URL),
    "word vectors": lambda model, corpus: fe.read_word_vectors(URL),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_python_refuses_outputs_and_inputs(call, model, corpus):
    with pytest.raises(fe.InputError, match=REFUSAL):
        call(model, corpus)


@pytest.mark.parametrize("job", [fe.train, fe.learn_tokenizer])
def test_the_cache_cannot_be_a_url(job, corpus, monkeypatch):
    monkeypatch.setenv("FLAX_EMBED_CACHE", URL)
    with pytest.raises(fe.InputError, match=REFUSAL):
        job(corpus, "out")
