"""Flax's standard layers, over the faster and more exact functions of `ops`."""

from typing import Any

from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from flax_embed._base.compute import Compute
from flax_embed._base.errors import InputError
from flax_embed._base.sharding import gathered
from flax_embed.ops.functions import dropout, layer_norm, rms_norm
from flax_embed.ops.matmul import add_bias, matmul

NEEDS_RNGS = "Dropout needs `rngs`: pass them, or pass `deterministic=True`."


class Linear(nnx.Linear):
    """`nnx.Linear` that multiplies as `compute` says. A `wide` one returns float32."""

    def __init__(self, *sizes: int, compute: Compute, wide: bool = False, **options: Any) -> None:
        super().__init__(*sizes, **options)
        self.compute = compute
        self.wide = wide

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:  # type: ignore[override]
        kernel = gathered(self.kernel[...].astype(self.compute.activation_dtype))
        y = matmul(x, kernel, self.compute, wide=self.wide)
        return add_bias(y, None if self.bias is None else self.bias[...], self.compute)


class LayerNorm(nnx.LayerNorm):
    """`nnx.LayerNorm` over the last axis, computed and returned in float32."""

    def __call__(self, x: Float[Array, "*batch features"]) -> Float[Array, "*batch features"]:  # type: ignore[override]
        return layer_norm(x, *self.weights(), epsilon=self.epsilon)

    def weights(self) -> tuple[Any, ...]:
        """Returns the scale and the shift, each None if there is none."""
        return tuple(None if p is None else p[...] for p in (self.scale, self.bias))


class RMSNorm(nnx.RMSNorm):
    """`nnx.RMSNorm` over the last axis, computed and returned in float32."""

    def __call__(self, x: Float[Array, "*batch features"]) -> Float[Array, "*batch features"]:  # type: ignore[override]
        return rms_norm(x, self.weights()[0], epsilon=self.epsilon)

    def weights(self) -> tuple[Any, ...]:
        """Returns the scale, and None for the shift."""
        return None if self.scale is None else self.scale[...], None


class Dropout(nnx.Dropout):
    """`nnx.Dropout` with a cheaper mask. It follows `train()` and `eval()` in the same way."""

    def __call__(  # type: ignore[override]
        self,
        x: Float[Array, "*shape"],
        *,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> Float[Array, "*shape"]:
        key = self.next_key(deterministic, rngs)
        return x if key is None else dropout(x, self.rate, key)

    def next_key(self, deterministic: bool | None, rngs: nnx.Rngs | None) -> PRNGKeyArray | None:
        """Draws the key of one call's mask, or returns None if nothing is to be dropped."""
        if not self.rate or (self.deterministic if deterministic is None else deterministic):
            return None
        stream = self.rngs if rngs is None else rngs[self.rng_collection]
        if stream is None:
            raise InputError(NEEDS_RNGS)
        return stream()
