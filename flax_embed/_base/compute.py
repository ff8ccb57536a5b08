"""How a model's arithmetic is carried out, as one value that is chosen once and passed down."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

AttentionKernel = Literal["plain", "cudnn", "splash"]


@dataclasses.dataclass(frozen=True)
class Compute:
    """Decides a step's kernels, and nothing about the function that they compute.

    On every platform a layer's matrix multiplications may return `dtype`, while norms, softmax
    sums, the residual stream, logits and the loss are float32.

    Args:
      dtype: What the operands of matrix multiplications are rounded to.
      platform: Whose kernels to write for: "cpu", "gpu" or "tpu". It need not be this machine's.
      attention: A fused kernel, or "plain" for XLA's own operations.
      remat: Whether the backward pass computes each layer again, in place of keeping activations.

    Example:
      >>> Compute("bfloat16", "gpu").activation_dtype, Compute("bfloat16", "cpu").activation_dtype
      (dtype(bfloat16), dtype('float32'))
    """

    dtype: DTypeLike = jnp.float32
    platform: str = dataclasses.field(default_factory=jax.default_backend)
    attention: AttentionKernel = "plain"
    remat: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", jnp.dtype(self.dtype))  # Equal values share programs.

    @classmethod
    def of(cls, value: "Compute | DTypeLike") -> "Compute":
        """Takes a bare dtype to mean that precision on this machine's platform."""
        return value if isinstance(value, Compute) else cls(value)

    @property
    def on_cpu(self) -> bool:
        """Whether the kernels are a CPU's."""
        return self.platform == "cpu"

    @property
    def activation_dtype(self) -> jnp.dtype:
        """What passes between a layer's kernels. A CPU has no arithmetic narrower than float32."""
        return jnp.dtype(jnp.float32 if self.on_cpu else self.dtype)

    @property
    def narrow(self) -> bool:
        """Whether activations are 16 bits wide, which is where memory traffic sets the pace."""
        return self.activation_dtype != jnp.float32
