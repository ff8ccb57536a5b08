"""Every saved model has a card that is true of it, and nobody's own words are replaced."""

import re

import huggingface_hub
import pytest
from markdown_it import MarkdownIt

import flax_embed as fe
from support import small_encoder


@pytest.mark.parametrize(
    ("task", "labels"),
    [
        ("masked_lm", ()),
        ("none", ()),
        ("classification", ("a", "b")),
        ("multi_label", ("a", "b")),
        ("regression", ("value",)),
        ("tagging", ("B-X", "O")),
    ],
)
def test_the_snippets_run(task, labels, tokenizer, tmp_path, monkeypatch, capsys):
    fe.Model(small_encoder("bert", num_layers=1, task=task, labels=labels), tokenizer).save(
        tmp_path
    )
    card = huggingface_hub.ModelCard.load(tmp_path / "README.md")
    assert card.data.library_name == "transformers"
    monkeypatch.chdir(tmp_path)
    snippets = re.findall("```python\n(.*?)```", card.text, re.DOTALL)
    assert len(snippets) == (2 if labels else 1)
    for snippet in snippets:
        exec(snippet, {})
        assert capsys.readouterr().out.startswith("[")


def test_a_run_s_scores_stay_only_with_its_weights(run, tmp_path):
    card = (run / "README.md").read_text()
    assert re.search(r"Training tokens: \d.*guessing by frequency \| \d", card, re.DOTALL)
    model = fe.load(run)
    model.save(tmp_path)
    assert (tmp_path / "README.md").read_text() == card
    model.encoder.head.bias[...] += 1
    model.save(tmp_path)
    changed = (tmp_path / "README.md").read_text()
    assert ("Base: run\n" in changed, "scores" in changed) == (True, False)


def test_an_edited_card_stays(tokenizer, tmp_path):
    model = fe.Model(small_encoder(num_layers=1), tokenizer)
    model.save(tmp_path)
    edited = (tmp_path / "README.md").read_text().replace("# A", "# Our own")
    (tmp_path / "README.md").write_text(edited)
    model.save(tmp_path)
    assert (tmp_path / "README.md").read_text() == edited


def test_labels_stay_text(tokenizer, tmp_path):
    labels = ("<img src=x>", "![a](b)", "_a_ *b* `c`", "d\n```python", "{{ 7 * 7 }}", "e_f &lt;")
    encoder = small_encoder(num_layers=1, task="classification", labels=labels)
    fe.Model(encoder, tokenizer).save(tmp_path)
    tokens = MarkdownIt().parse((tmp_path / "README.md").read_text())
    (line,) = (token.children for token in tokens if token.content.startswith("Labels"))
    assert [(part.type, part.content) for part in line] == [
        ("text", "Labels: " + ", ".join(labels).replace("\n", " "))
    ]
