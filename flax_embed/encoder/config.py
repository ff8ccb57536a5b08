"""Everything that decides what an encoder computes."""

import dataclasses
from typing import Any, Literal, Self

from flax_embed._base.errors import InputError, check_choice, check_positive
from flax_embed._base.options import (
    Arch,
    Combine,
    DropoutOrder,
    Layout,
    Norm,
    Pooling,
    Positions,
    Segments,
    Size,
)

Family = Literal["bert", "roberta", "xlm-roberta", "distilbert", "modernbert"]
Task = Literal["masked_lm", "classification", "regression", "tagging", "none"]
Activation = Literal["gelu", "gelu_new", "gelu_pytorch_tanh", "relu", "silu", "tanh"]

SIZES: dict[Size, tuple[int, int]] = {  # Layers and width.
    "tiny": (2, 128),
    "mini": (4, 256),
    "small": (4, 512),
    "base": (12, 768),
    "large": (24, 1024),
}
HEAD_FEATURES = 64


@dataclasses.dataclass(frozen=True, kw_only=True)
class EncoderConfig:
    """BERT, RoBERTa, XLM-R, DistilBERT and ModernBERT are all values of this class.

    The defaults are BERT's. The input layer's fields are described at `TransformerEmbedding`.
    """

    family: Family = "bert"
    """ModernBERT is pre-norm with a gated MLP. The others differ only in heads and file names."""
    vocab_size: int
    features: int
    num_layers: int
    num_heads: int
    mlp_features: int
    max_length: int
    activation: Activation = "gelu"
    epsilon: float = 1e-12
    attention_bias: bool = True
    mlp_bias: bool = True
    norm_bias: bool = True

    padding_id: int = 0
    positions: Positions = "learned"
    position_offset: int = 0
    position_layout: Layout = "halves"
    position_base: float = 10_000.0
    position_scale: float = 1.0
    combine: Combine = "add"
    segments: Segments = "on"
    num_segments: int = 2
    scale_tokens: bool = False
    embedding_norm: Norm = "on"

    local_layers: tuple[int, ...] = ()
    """These layers see only `local_window` tokens to each side, and use `local_position_base`."""
    local_window: int = 64
    local_position_base: float = 10_000.0

    dropout: float = 0.0
    """On each sublayer's output; in ModernBERT, inside the MLP."""
    attention_dropout: float = 0.0
    embedding_dropout: float = 0.0
    dropout_order: DropoutOrder = "after"
    head_dropout: float = 0.0

    task: Task = "masked_lm"
    labels: tuple[str, ...] = ()
    tied_head: bool = True
    head_bias: bool = True
    pooling: Pooling = "cls"
    """What a classification or regression head reads."""

    def __post_init__(self) -> None:
        check_choice("family", self.family, Family)
        check_choice("task", self.task, Task)
        check_choice("activation", self.activation, Activation)
        sizes = ("vocab_size", "features", "num_layers", "num_heads", "mlp_features", "max_length")
        check_positive(**{name: getattr(self, name) for name in sizes})
        if self.features % self.num_heads:
            raise InputError(
                f"`features={self.features}` does not split into {self.num_heads} heads."
            )
        if self.positions == "rope" and self.features // self.num_heads % 2:
            raise InputError(
                f"RoPE needs heads of even width, got {self.features // self.num_heads}."
            )

    @property
    def modern(self) -> bool:
        """Whether the layers are pre-norm with a gated MLP."""
        return self.family == "modernbert"

    @classmethod
    def preset(
        cls, arch: Arch = "modern", size: Size = "tiny", *, vocab_size: int, **changes: Any
    ) -> Self:
        """Returns a configuration to train from scratch. `changes` override any field.

        >>> EncoderConfig.preset("bert", "base", vocab_size=30522).mlp_features
        3072
        """
        check_choice("arch", arch, Arch)
        check_choice("size", size, Size)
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
            fields |= {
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
