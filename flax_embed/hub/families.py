"""Each model family's structure, and its names for settings and tensors."""

import dataclasses
import re
from collections.abc import Iterable, Mapping

from flax_embed._base.outputs import HeadName
from flax_embed.encoder.config import MODERN_STRUCTURE, EncoderConfig, Family


@dataclasses.dataclass(frozen=True)
class FamilyTable:
    """One family as transformers has it."""

    class_prefix: str
    body_prefix: str
    """What the names of `body` start with when the model has a head."""
    keys: Mapping[str, str]
    """Field of `EncoderConfig` to key of config.json."""
    defaults: Mapping[str, object]
    """Field of `EncoderConfig` to its value where config.json is silent."""
    body: Mapping[str, str]
    """Our path to their name, `{}` being the layer. Paths that share a name are stacked in it."""
    heads: Mapping[HeadName, Mapping[str, str]]
    structure: Mapping[str, object] = dataclasses.field(default_factory=dict)
    """Field of `EncoderConfig` to the value that the family's code fixes, if it is not BERT's."""


def _heads(
    masked_lm: tuple[str, str, str, str], dense: str, classifier: str = "classifier", norm: str = ""
) -> dict[HeadName, dict[str, str]]:
    def head(dense: str, norm: str, table: str, bias: str | None = None) -> dict[str, str]:
        last = {"head/table": f"{table}.weight", "head/bias": bias or f"{table}.bias"}
        return {"head/dense": dense, "head/norm": norm, **last}

    pooled = head(dense, norm, classifier)
    return {
        "masked_lm": head(*masked_lm),
        "classification": pooled,
        "multi_label": pooled,
        "regression": pooled,
        "tagging": head(dense, norm, "classifier"),
        "none": {},
    }


_SIZE_KEYS = {
    "vocab_size": "vocab_size",
    "features": "hidden_size",
    "num_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "mlp_features": "intermediate_size",
    "max_length": "max_position_embeddings",
    "padding_id": "pad_token_id",
}
_POST_NORM_INPUT = {
    "embed/embedding": "embeddings.word_embeddings.weight",
    "embed/position_table": "embeddings.position_embeddings.weight",
    "embed/segment_table": "embeddings.token_type_embeddings.weight",
    "embed/norm": "embeddings.LayerNorm",
}
_DROPOUTS = dict.fromkeys(("dropout", "embedding_dropout", "attention_dropout"), 0.1)

_BERT = FamilyTable(
    class_prefix="Bert",
    body_prefix="bert.",
    keys={
        **_SIZE_KEYS,
        "activation": "hidden_act",
        "epsilon": "layer_norm_eps",
        "num_segments": "type_vocab_size",
        "embedding_dropout": "hidden_dropout_prob",
        "dropout": "hidden_dropout_prob",
        "attention_dropout": "attention_probs_dropout_prob",
        "head_dropout": "classifier_dropout",
    },
    defaults=_DROPOUTS,
    body={
        **_POST_NORM_INPUT,
        "layers/{}/attention/query": "encoder.layer.{}.attention.self.query",
        "layers/{}/attention/key": "encoder.layer.{}.attention.self.key",
        "layers/{}/attention/value": "encoder.layer.{}.attention.self.value",
        "layers/{}/attention/out": "encoder.layer.{}.attention.output.dense",
        "layers/{}/attention_norm": "encoder.layer.{}.attention.output.LayerNorm",
        "layers/{}/up": "encoder.layer.{}.intermediate.dense",
        "layers/{}/down": "encoder.layer.{}.output.dense",
        "layers/{}/mlp_norm": "encoder.layer.{}.output.LayerNorm",
    },
    heads=_heads(
        (
            "cls.predictions.transform.dense",
            "cls.predictions.transform.LayerNorm",
            "cls.predictions.decoder",
            "cls.predictions.bias",
        ),
        "bert.pooler.dense",
    ),
)
_ROBERTA = dataclasses.replace(
    _BERT,
    class_prefix="Roberta",
    body_prefix="roberta.",
    defaults={**_DROPOUTS, "padding_id": 1},
    structure={"head_activation": "gelu", "reuse_pooler": False},
    heads=_heads(
        ("lm_head.dense", "lm_head.layer_norm", "lm_head.decoder", "lm_head.bias"),
        "classifier.dense",
        "classifier.out_proj",
    ),
)
_DISTILBERT = FamilyTable(
    class_prefix="DistilBert",
    body_prefix="distilbert.",
    keys={
        **_SIZE_KEYS,
        "features": "dim",
        "num_layers": "n_layers",
        "num_heads": "n_heads",
        "mlp_features": "hidden_dim",
        "activation": "activation",
        "embedding_dropout": "dropout",
        "dropout": "dropout",
        "attention_dropout": "attention_dropout",
        "head_dropout": "seq_classif_dropout",
    },
    defaults={**_DROPOUTS, "head_dropout": 0.2, "segments": "off"},
    structure={"pooler_activation": "relu", "reuse_pooler": False},
    body={
        **_POST_NORM_INPUT,
        "layers/{}/attention/query": "transformer.layer.{}.attention.q_lin",
        "layers/{}/attention/key": "transformer.layer.{}.attention.k_lin",
        "layers/{}/attention/value": "transformer.layer.{}.attention.v_lin",
        "layers/{}/attention/out": "transformer.layer.{}.attention.out_lin",
        "layers/{}/attention_norm": "transformer.layer.{}.sa_layer_norm",
        "layers/{}/up": "transformer.layer.{}.ffn.lin1",
        "layers/{}/down": "transformer.layer.{}.ffn.lin2",
        "layers/{}/mlp_norm": "transformer.layer.{}.output_layer_norm",
    },
    heads=_heads(
        ("vocab_transform", "vocab_layer_norm", "vocab_projector", "vocab_projector.bias"),
        "pre_classifier",
    ),
)
_MODERNBERT = FamilyTable(
    class_prefix="ModernBert",
    body_prefix="model.",
    keys={
        **_SIZE_KEYS,
        "activation": "hidden_activation",
        "epsilon": "norm_eps",
        "attention_bias": "attention_bias",
        "mlp_bias": "mlp_bias",
        "norm_bias": "norm_bias",
        "head_bias": "classifier_bias",
        "pooling": "classifier_pooling",
        "dropout": "mlp_dropout",
        "embedding_dropout": "embedding_dropout",
        "attention_dropout": "attention_dropout",
        "head_dropout": "classifier_dropout",
    },
    defaults={
        **dict.fromkeys(("attention_bias", "mlp_bias", "norm_bias", "head_bias"), False),
        "head_dropout": 0.0,
        "epsilon": 1e-5,
        "padding_id": 50283,
        "positions": "rope",
        "segments": "off",
    },
    structure=MODERN_STRUCTURE,
    body={
        "embed/embedding": "embeddings.tok_embeddings.weight",
        "embed/norm": "embeddings.norm",
        "layers/{}/attention/query": "layers.{}.attn.Wqkv",
        "layers/{}/attention/key": "layers.{}.attn.Wqkv",
        "layers/{}/attention/value": "layers.{}.attn.Wqkv",
        "layers/{}/attention/out": "layers.{}.attn.Wo",
        "layers/{}/attention_norm": "layers.{}.attn_norm",
        "layers/{}/up": "layers.{}.mlp.Wi",
        "layers/{}/gate": "layers.{}.mlp.Wi",
        "layers/{}/down": "layers.{}.mlp.Wo",
        "layers/{}/mlp_norm": "layers.{}.mlp_norm",
        "final_norm": "final_norm",
    },
    heads=_heads(
        ("head.dense", "head.norm", "decoder", "decoder.bias"), "head.dense", norm="head.norm"
    ),
)

FAMILIES: dict[Family, FamilyTable] = {
    "bert": _BERT,
    "roberta": _ROBERTA,
    "xlm-roberta": dataclasses.replace(_ROBERTA, class_prefix="XLMRoberta"),
    "distilbert": _DISTILBERT,
    "modernbert": _MODERNBERT,
}
_LEAVES = {"": "", "/kernel": ".weight", "/scale": ".weight", "/bias": ".bias"}


def tensor_names(config: EncoderConfig, paths: Iterable[str]) -> dict[str, list[str]]:
    """Returns each of transformers' tensor names with those of our `paths` that it holds."""
    table = FAMILIES[config.family]
    present = set(paths)
    prefix = "" if config.outputs is None else table.body_prefix
    modules = {
        ours.format(layer): prefix + theirs.format(layer)
        for ours, theirs in table.body.items()
        for layer in range(config.num_layers)
    }
    names: dict[str, list[str]] = {}
    for ours, theirs in (modules | dict(table.heads[config.task])).items():
        for leaf, ending in _LEAVES.items():
            if ours + leaf in present:
                names.setdefault(theirs + ending, []).append(ours + leaf)
    return names


def plain_name(name: str, family: Family) -> str:
    """Drops what differs between files of one family: the body's prefix, and TensorFlow's words.

    >>> plain_name("bert.embeddings.LayerNorm.gamma", "bert")
    'embeddings.LayerNorm.weight'
    """
    name = re.sub(r"(?<=LayerNorm\.)gamma$", "weight", name)
    return re.sub(r"(?<=LayerNorm\.)beta$", "bias", name).removeprefix(FAMILIES[family].body_prefix)
