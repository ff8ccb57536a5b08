"""The page, in a real browser."""

import shutil

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

import flax_embed as fe
from support import QUICK, small_encoder, story

HOSTILE = ["<script>alert(1)</script>", "</text><img/src=//x>", "[/bold]", "甲方"]


@pytest.fixture(scope="module")
def visit():
    """Opens a file, and fails on any console message, error, dialog or other request."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("Chromium is not on the PATH.")
    with sync_playwright() as playwright:
        page, events = playwright.chromium.launch(executable_path=chromium).new_page(), []
        for kind in ("console", "pageerror", "dialog"):
            page.on(kind, lambda event: events.append(event))
        page.on("request", lambda request: events.append(request.url))

        def visit(path):
            events.clear()
            page.goto(path.as_uri(), wait_until="networkidle")
            assert [e for e in events if not str(e).startswith("data:")] == [path.as_uri()]
            assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
            return page

        yield visit


def test_a_run_leaves_a_report_whose_tokens_are_text_and_show_on_hover(visit, tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(story(99) + HOSTILE * 9), encoding="utf-8")
    (tmp_path / "terms.txt").write_text("\n".join(HOSTILE), encoding="utf-8")
    settings = QUICK | {"report": True, "arch": "bert", "terms": tmp_path / "terms.txt"}
    fe.train(tmp_path / "a.txt", tmp_path / "<b>run", **settings)
    page = visit(tmp_path / "<b>run/report.html")
    assert page.locator("h1").inner_text() == "<b>run"
    assert page.locator("h2, h3").all_inner_texts() == [
        "Held-out scores",
        "Training",
        "Loss",
        "Gradients",
        "The embeddings' health",
        "Embedding norms",
        "Norm against frequency",
        "Position similarity",
        "Map of the tokens",
    ]
    assert page.locator("script").count() == 0
    assert set(HOSTILE) <= set(page.locator(".point text").all_text_contents())
    last = page.locator(".point").last
    assert last.locator("text").is_hidden()
    last.locator("circle").hover()
    assert last.locator("text").is_visible()


def test_a_fine_tuned_model_s_report_starts_with_its_task(visit, tokenizer, tmp_path):
    data = [(text, label) for text in HOSTILE for label in HOSTILE[:2]]
    model = fe.Model(small_encoder(num_layers=1), tokenizer)
    fe.finetune(model, data, tmp_path, valid=data, steps=1)
    page = visit(tmp_path / "report.html")
    assert page.locator("h2").all_inner_texts() == [
        "Held-out scores",
        "Commonest confusions",
        "Most confident mistakes",
        "Each label, weakest first",
        "Training",
        "The embeddings' health",
    ]
    # Each text has both labels, so it is wrong just once.
    assert sorted(page.locator(".texts td:first-child").all_inner_texts()) == sorted(HOSTILE)
    assert page.locator("script").count() == 0


@pytest.mark.parametrize("fill", [np.nan, 0.0, 1.0])
@pytest.mark.parametrize("rows", [1, 40])
def test_even_a_ruined_table_gets_a_page(visit, tmp_path, fill, rows):
    findings = fe.doctor(np.full((rows, 8), fill), html=tmp_path / "a.html")["findings"]
    assert visit(tmp_path / "a.html").locator(".finding").count() == len(findings) > 0


@pytest.mark.parametrize("name", ["corpus.txt", "index.html"])
def test_the_page_never_replaces_another_kind_of_file(tmp_path, name):
    precious = '<!doctype html>\n<html lang="en">\n<head>\n<title>Precious</title>'
    (tmp_path / name).write_text(precious)
    with pytest.raises(fe.InputError, match="is not a report"):
        fe.doctor(np.eye(4), html=tmp_path / name)
    assert (tmp_path / name).read_text() == precious


def test_the_page_replaces_an_earlier_report(tmp_path):
    for rows in (2, 3):
        fe.doctor(np.eye(rows), html=tmp_path / "a.html")
    assert "An embedding table of 3 × 3" in (tmp_path / "a.html").read_text(encoding="utf-8")
