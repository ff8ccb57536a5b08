"""Flax's standard layers, over the faster and more exact functions of `ops`."""

from typing import Any

from flax import nnx
from jaxtyping import Array, Float

from flax_embed import ops
from flax_embed._base.errors import InputError


class LayerNorm(nnx.LayerNorm):
    """`nnx.LayerNorm` over the last axis, computed and returned in float32."""

    def __call__(self, x: Float[Array, "*batch features"]) -> Float[Array, "*batch features"]:  # type: ignore[override]
        return ops.layer_norm(x, *self.weights(), epsilon=self.epsilon)

    def weights(self) -> tuple[Any, ...]:
        """Returns the scale and the shift, each None if there is none."""
        return tuple(None if p is None else p[...] for p in (self.scale, self.bias))


class Dropout(nnx.Dropout):
    """`nnx.Dropout` with a cheaper mask. It follows `train()` and `eval()` in the same way."""

    def __call__(  # type: ignore[override]
        self,
        x: Float[Array, "*shape"],
        *,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> Float[Array, "*shape"]:
        if not self.rate or (self.deterministic if deterministic is None else deterministic):
            return x
        stream = self.rngs if rngs is None else rngs[self.rng_collection]
        if stream is None:
            raise InputError("Dropout needs `rngs`: pass them, or pass `deterministic=True`.")
        return ops.dropout(x, self.rate, stream())
