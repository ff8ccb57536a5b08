import json
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

XLMR = "FacebookAI/xlm-roberta-base"


@pytest.fixture(scope="session")
def abridged_xlm_roberta(tmp_path_factory):
    """XLM-R's tokenizer with its commonest subwords. All 250,000 take seconds for each edit."""
    description = json.loads(Path(hf_hub_download(XLMR, "tokenizer.json")).read_bytes())
    vocabulary = description["model"]["vocab"]
    del vocabulary[35_000:-1]
    description["added_tokens"][-1]["id"] = len(vocabulary) - 1  # <mask>
    folder = tmp_path_factory.mktemp("xlm-roberta")
    (folder / "tokenizer.json").write_text(json.dumps(description))
    (folder / "config.json").write_text('{"model_type": "xlm-roberta"}')
    return folder


@pytest.fixture(
    params=[
        "google-bert/bert-base-uncased",
        "FacebookAI/roberta-base",
        "answerdotai/ModernBERT-base",
        "abridged_xlm_roberta",
        pytest.param(XLMR, marks=pytest.mark.large),
    ]
)
def pretrained(request):
    """The name or folder of each kind of pretrained tokenizer."""
    return request.param if "/" in request.param else request.getfixturevalue(request.param)
