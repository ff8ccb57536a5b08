"""What transformers makes of a folder, to compare with."""

import numpy as np
import torch
import transformers

from flax_embed.data.examples import text_example
from flax_embed.inference import engine

ENGLISH = "The cat purrs in the barn today, doesn't it? Café naïveté."
CHINESE = "我爱机器学习，也爱自然语言处理。"
FULL_WIDTH = "Ｔｈｅ　ｄｏｇ ２０２７！"
PAIR = ("The owl hoots.", "The cow moos in the field.")
AUTO = {
    "masked_lm": transformers.AutoModelForMaskedLM,
    "classification": transformers.AutoModelForSequenceClassification,
    "multi_label": transformers.AutoModelForSequenceClassification,
    "regression": transformers.AutoModelForSequenceClassification,
    "tagging": transformers.AutoModelForTokenClassification,
    "none": transformers.AutoModel,
}


def open_in_transformers(source, task):
    model, info = AUTO[task].from_pretrained(source, output_loading_info=True, dtype=torch.float32)
    assert not info["missing_keys"]
    assert not info["mismatched_keys"]
    return model.eval(), transformers.AutoTokenizer.from_pretrained(source)


def assert_matches_transformers(
    model, source, texts=(ENGLISH, CHINESE, FULL_WIDTH, PAIR), *, relative=False
):
    """Checks the ids, and the outputs within 1e-4, for each text alone and for all packed."""
    task = model.config.task
    theirs, tokenizer = open_in_transformers(source, task)
    examples, expected = [], []
    for text in texts:
        parts = [text] if isinstance(text, str) else text
        inputs = tokenizer(*parts, return_tensors="pt")
        assert model.ids(*parts) == inputs["input_ids"][0].tolist()
        with torch.no_grad():
            expected.append(theirs(**inputs)[0].numpy())
        example = text_example(model.tokenizer, *model.tokenizer.encode(parts))
        each_token = expected[-1].ndim == 3
        examples.append(
            example._replace(targets=np.arange(len(example.ids))) if each_token else example
        )
    reading = engine.hidden_states if task == "none" else engine.logits
    packed = engine.run(model.encoder, reading, examples, share=1)
    for example, together, wanted in zip(examples, packed, expected, strict=True):
        (alone,) = engine.run(model.encoder, reading, [example], share=1)
        tolerance = 1e-4 * (np.abs(wanted).max() if relative else 1)
        for actual in (alone, together):
            np.testing.assert_allclose(actual, wanted.reshape(actual.shape), atol=tolerance, rtol=0)
