"""Tiny random model folders, written by transformers."""

import json
import string

import safetensors.numpy
import torch
import transformers
from tokenizers import pre_tokenizers

from reference import AUTO

SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "pad_token_id": 0,
}
ROBERTA = {"intermediate_size": 48, "layer_norm_eps": 1e-5, "max_position_embeddings": 513}
FAMILIES = {
    "bert": {"intermediate_size": 48},
    "roberta": ROBERTA,
    "xlm-roberta": ROBERTA | {"hidden_act": "gelu_new"},
    "distilbert": {"hidden_dim": 48},
    "modernbert": {"intermediate_size": 48, "num_hidden_layers": 4, "classifier_pooling": "mean"}
    | dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 2),
}


def random_folder(folder, tokenizer, family="bert", task="masked_lm", *, save=None, **changes):
    labels = {"num_labels": 1 if task == "regression" else 3}
    if task == "multi_label":
        labels["problem_type"] = "multi_label_classification"
    config = transformers.AutoConfig.for_model(
        family, **SIZES | FAMILIES[family] | labels | changes
    )
    torch.manual_seed(0)
    model = AUTO[task].from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder, **save or {})
    if tokenizer is not None:
        tokenizer.save(folder, segments=family not in ("distilbert", "modernbert"))
    return folder


def edit_tensors(folder, edit):
    path = folder / "model.safetensors"
    safetensors.numpy.save_file(edit(safetensors.numpy.load_file(path)), path)


def edit_json(path, **changes):
    settings = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(settings | changes))


def edit_config(folder, **changes):
    edit_json(folder / "config.json", **changes)


CHARACTERS = [*string.ascii_letters, *"é.,<>[]/12中国超检查"]
ROBERTA_SPECIALS = ["<s>", "<pad>", "</s>", "<unk>"]
WORDPIECES = [
    *("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "The", "cat"),
    *CHARACTERS,
    *(f"##{c}" for c in CHARACTERS),
]
MERGES = [("h", "e"), ("Ġ", "t"), ("Ġt", "he"), ("a", "t"), ("Ġ", "c"), ("Ġc", "at")]
BYTE_PAIRS = [
    *ROBERTA_SPECIALS,
    *sorted(pre_tokenizers.ByteLevel.alphabet()),
    *map("".join, MERGES),
    "<mask>",
]
UNIGRAMS = [*ROBERTA_SPECIALS, "▁", "▁the", "▁cat", "▁a", "tern", *CHARACTERS, "<mask>"]
KINDS = {"wordpiece": "bert", "bpe": "roberta", "unigram": "xlm-roberta"}


def numbered(tokens):
    return {token: index for index, token in enumerate(tokens)}


def peer_tokenizer(kind, **settings):
    if kind == "wordpiece":
        return transformers.BertTokenizer(numbered(WORDPIECES), **settings)
    if kind == "bpe":
        return transformers.RobertaTokenizer(numbered(BYTE_PAIRS), MERGES, **settings)
    return transformers.XLMRobertaTokenizer([(piece, -1.0) for piece in UNIGRAMS], **settings)


def peer_folder(folder, kind="wordpiece", task="none", *, tokenizer=None, family=None, **changes):
    """One layer, with spare rows for added tokens."""
    tokenizer = tokenizer or peer_tokenizer(kind)
    tokenizer.save_pretrained(folder)
    sizes = {"vocab_size": 288, "num_hidden_layers": 1, "pad_token_id": tokenizer.pad_token_id}
    return random_folder(folder, None, family or KINDS[kind], task, **sizes | changes)
