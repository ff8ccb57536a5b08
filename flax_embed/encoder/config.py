"""Everything that decides what an encoder computes."""

import dataclasses
from typing import Any, Literal, Self

from flax_embed._base import options
from flax_embed._base.errors import InputError, check_choice, check_positive
from flax_embed._base.outputs import OUTPUTS, HeadName, Outputs

Family = Literal["bert", "roberta", "xlm-roberta", "distilbert", "modernbert"]
Activation = Literal["gelu", "gelu_new", "gelu_pytorch_tanh", "relu", "silu", "tanh"]
HeadActivation = Literal[Activation, "mlp"]

SIZES: dict[options.Size, tuple[int, int]] = {  # Layers and width.
    "tiny": (2, 128),
    "mini": (4, 256),
    "small": (4, 512),
    "base": (12, 768),
    "large": (24, 1024),
}
HEAD_FEATURES = 64
MODERN_STRUCTURE = {"pre_norm": True, "gated_mlp": True, "head_norm": True, "reuse_pooler": False}


@dataclasses.dataclass(frozen=True, kw_only=True)
class EncoderConfig:
    """An encoder's architecture. BERT, RoBERTa, XLM-R, DistilBERT and ModernBERT are all values.

    The defaults are BERT's. The input layer's fields are described at `TransformerEmbedding`, and
    the others beside their definitions.

    Raises:
      InputError: If a size is not positive, a name is unknown, or the heads do not fit the width.

    Example:
      >>> config = EncoderConfig.preset("bert", vocab_size=100, pre_norm=True, task="regression")
      >>> config.outputs
      Outputs(per_token=False, over_vocabulary=False, continuous=True, independent=False)
    """

    family: Family = "bert"
    """The `model_type` to save under, if the other fields fit it. It decides no computation."""
    vocab_size: int
    features: int
    num_layers: int
    num_heads: int
    mlp_features: int
    max_length: int
    pre_norm: bool = False
    """Normalises each sublayer's input and the last layer's output, not each residual sum."""
    gated_mlp: bool = False
    """Multiplies the MLP's activation by a second projection, as in GeGLU."""
    activation: Activation = "gelu"
    epsilon: float = 1e-12
    attention_bias: bool = True
    mlp_bias: bool = True
    norm_bias: bool = True

    padding_id: int = 0
    positions: options.Positions = "learned"
    position_offset: int = 0
    position_layout: options.Layout = "halves"
    position_base: float = 10_000.0
    position_scale: float = 1.0
    yarn_length: int = 0
    """If not 0, RoPE was trained at this length, and `position_scale` is YaRN's factor."""
    combine: options.Combine = "add"
    segments: options.Segments = "on"
    num_segments: int = 2
    scale_tokens: bool = False
    embedding_norm: options.Norm = "on"

    local_layers: tuple[int, ...] = ()
    """These layers see only `local_window` tokens to each side, and use `local_position_base`."""
    local_window: int = 64
    local_position_base: float = 10_000.0

    dropout: float = 0.0
    """On each sublayer's output; with `pre_norm`, inside the MLP."""
    attention_dropout: float = 0.0
    embedding_dropout: float = 0.0
    dropout_order: options.DropoutOrder = "after"
    head_dropout: float = 0.0

    task: HeadName = "masked_lm"
    labels: tuple[str, ...] = ()
    tied_head: bool = True
    head_bias: bool = True
    head_norm: bool = False
    """Every head starts with a dense layer, an activation and a norm, as masked-LM heads do."""
    head_activation: HeadActivation = "mlp"
    """Of a head that has a norm. "mlp" stands for `activation`."""
    pooler_activation: Activation = "tanh"
    """Of a classification or regression head that has none."""
    reuse_pooler: bool = True
    """A new classification or regression head starts from the checkpoint's pooler, if any."""
    pooling: options.Pooling = "cls"
    """What a classification or regression head reads."""

    def __post_init__(self) -> None:
        check_choice("family", self.family, Family)
        check_choice("task", self.task, HeadName)
        check_choice("activation", self.activation, Activation)
        check_choice("head_activation", self.head_activation, HeadActivation)
        check_choice("pooler_activation", self.pooler_activation, Activation)
        sizes = ("vocab_size", "features", "num_layers", "num_heads", "mlp_features", "max_length")
        check_positive(**{name: getattr(self, name) for name in sizes})
        if self.features % (heads := self.num_heads):
            raise InputError(f"`features={self.features}` does not split into {heads} heads.")
        if self.positions == "rope" and self.head_features % 2:
            raise InputError(f"RoPE needs heads of even width, got {self.head_features}.")
        if self.yarn_length and self.positions != "rope":
            raise InputError(f"`yarn_length={self.yarn_length}` needs `positions='rope'`.")

    @property
    def head_features(self) -> int:
        """The width of one attention head."""
        return self.features // self.num_heads

    def rope_parameters(self, *, local: bool) -> dict[str, Any]:
        """Returns what `rope_frequencies` takes, for the local layers or for the others."""
        return self.rope_scaling | {
            "rope_theta": self.local_position_base if local else self.position_base
        }

    @property
    def rope_scaling(self) -> dict[str, Any]:
        """What all layers' `rope_parameters` share."""
        factor = float(self.position_scale)
        if self.yarn_length:
            trained = {"original_max_position_embeddings": self.yarn_length}
            return {"rope_type": "yarn", "factor": factor, **trained}
        return (
            {"rope_type": "default"} if factor == 1 else {"rope_type": "linear", "factor": factor}
        )

    @property
    def outputs(self) -> Outputs | None:
        """The structure of the head's outputs, or None if there is no head."""
        return OUTPUTS.get(self.task)

    @property
    def has_masked_lm_head(self) -> bool:
        """Whether there is a head that scores the vocabulary."""
        return self.outputs is not None and self.outputs.over_vocabulary

    @property
    def has_pooled_head(self) -> bool:
        """Whether there is a head with one output for a whole text."""
        return self.outputs is not None and not self.outputs.per_token

    @classmethod
    def preset(
        cls,
        arch: options.Arch = "modern",
        size: options.Size = "tiny",
        *,
        vocab_size: int,
        **changes: Any,
    ) -> Self:
        """Builds a configuration to train from scratch.

        Args:
          arch: "bert", or "modern" for pre-norm layers with RoPE and a gated MLP, as in ModernBERT.
          size: Sets depth and width, from "tiny" (2 × 128) to "large" (24 × 1024).
          vocab_size: The number of token embeddings.
          **changes: Override any field.

        Returns:
          The configuration.

        Raises:
          InputError: If `arch` or `size` is unknown, or a change is not valid.

        Example:
          >>> EncoderConfig.preset("bert", "base", vocab_size=30522).mlp_features
          3072
        """
        check_choice("arch", arch, options.Arch)
        check_choice("size", size, options.Size)
        layers, features = SIZES[size]
        features = changes.get("features", features)
        fields: dict[str, Any] = {
            "num_layers": layers,
            "features": features,
            "num_heads": max(features // HEAD_FEATURES, 1),
            "mlp_features": 4 * features,
            "max_length": 128,
        }
        if arch == "modern":
            fields |= MODERN_STRUCTURE | {
                "family": "modernbert",
                "mlp_features": 2 * features,
                "epsilon": 1e-5,
                "mlp_bias": False,
                "norm_bias": False,
                "positions": "rope",
                "segments": "off",
                "embedding_norm": "scale",
                "head_bias": False,
            }
        if changes.get("positions") == "sinusoidal":
            fields |= {"scale_tokens": True, "position_layout": "interleaved"}
        return cls(vocab_size=vocab_size, **fields | changes)
