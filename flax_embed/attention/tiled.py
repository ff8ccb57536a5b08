"""Attention over long sequences, a tile at a time, skipping tiles in which nothing may attend.

Time follows the documents' lengths and the window; memory is linear in the length, because
the backward pass computes each tile's weights again (Dao et al. 2022).
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Key

from flax_embed._base.arrays import AnyArray, pad_to_multiple, with_gradient
from flax_embed.attention import softmax
from flax_embed.attention.softmax import AttentionSpec, CoordinatePair, Coordinates


def tiled_attention(
    query: softmax.Queries,
    key: softmax.Keys,
    value: softmax.Keys,
    coordinates: CoordinatePair,
    dropout_keys: Key[Array, " batch"] | None,
    *,
    spec: AttentionSpec,
    tile: int,
) -> softmax.Queries:
    """Attends with a scaled `query`. It is fastest when the queries are in order."""

    def cut(x: Array, **padding: Any) -> Array:
        """From `(batch, tokens, ...)` to `(batch, tiles, at most tile, ...)`."""
        tiles = -(-x.shape[1] // tile)
        return pad_to_multiple(x, tiles, 1, **padding).reshape(len(x), tiles, -1, *x.shape[2:])

    queries, keys = jax.tree.map(partial(cut, mode="edge"), coordinates)
    documents = cut(coordinates[1].documents, constant_values=softmax.NO_DOCUMENT)
    keys = keys._replace(documents=documents)
    tiles = [cut(x.astype(jnp.float32)).swapaxes(2, 3) for x in (query, key, value)]
    mixed = _attend(spec, *tiles, (queries, keys), dropout_keys).swapaxes(2, 3)
    return mixed.reshape(len(query), -1, *query.shape[2:])[:, : query.shape[1]]


def _live(
    spec: AttentionSpec, queries: Coordinates, keys: Coordinates
) -> Bool[AnyArray, "batch query_tiles key_tiles"]:
    """Marks every pair of tiles in which some query may see some key, and few others."""

    def overlap(a: Array, b: Array, least: int, reach: int = 0) -> Array:
        a_low, b_low = (x.min(-1, where=x >= least, initial=2**30) for x in (a, b))
        a_starts_in_time = a_low[:, :, None] <= b.max(-1)[:, None] + reach
        return a_starts_in_time & (b_low[:, None] <= a.max(-1)[:, :, None] + reach)

    padded = [(side.documents == 0).any(-1) for side in (queries, keys)]
    live = overlap(queries.documents, keys.documents, 1) | padded[0][..., None] & padded[1][:, None]
    if spec.window is not None:
        live &= overlap(queries.indices, keys.indices, 0, spec.window)
    if spec.causal:
        live &= queries.indices.max(-1)[:, :, None] >= keys.indices.min(-1)[:, None]
    return live


def _over_live_tiles(
    spec: AttentionSpec, coordinates: CoordinatePair, dropout_keys: Any, visit: Any, start: Any
) -> Any:
    """Folds `visit(carry, query tile, key tile, their attention)` over the live pairs."""
    live = _live(spec, *coordinates)
    live_tiles = jnp.nonzero(live, size=live.size)

    def body(index: Array, carry: Any) -> Any:
        sequence, i, j = (x[index] for x in live_tiles)
        queries = Coordinates(*(x[sequence, i] for x in coordinates[0]))
        keys = Coordinates(*(x[sequence, j] for x in coordinates[1]))
        key = None
        if dropout_keys is not None:
            key = jax.random.fold_in(dropout_keys[sequence], i * live.shape[2] + j)
        attend = partial(spec.attend, coordinates=(queries, keys), dropout_key=key)
        return visit(carry, (sequence, i), (sequence, j), attend)

    return jax.lax.fori_loop(0, live.sum(), body, start)


def _forward(
    spec: AttentionSpec, query: Array, key: Array, value: Array, coordinates: Any, dropout_keys: Any
) -> tuple[Array, Any]:
    def visit(sums: softmax.SoftmaxSums, i: Any, j: Any, attend: Any) -> softmax.SoftmaxSums:
        old = softmax.SoftmaxSums(*(x[i] for x in sums))
        new = attend(query[i], key[j], value[j])
        shift = jnp.maximum(old.shift, new.shift)
        a, b = jnp.exp(old.shift - shift), jnp.exp(new.shift - shift)
        merged = a * old.mixed + b * new.mixed, a * old.total + b * new.total, shift
        return softmax.SoftmaxSums(*(x.at[i].set(y) for x, y in zip(sums, merged, strict=True)))

    zeros = jnp.zeros_like(query[..., :1])
    start = softmax.SoftmaxSums(jnp.zeros_like(query), zeros, zeros + softmax.LOWEST)
    mixed, total, shift = _over_live_tiles(spec, coordinates, dropout_keys, visit, start)
    output = mixed / total
    return output, (query, key, value, coordinates, dropout_keys, output, shift + jnp.log(total))


def _backward(spec: AttentionSpec, saved: Any, gradient: Array) -> tuple[Any, ...]:
    query, key, value, coordinates, dropout_keys, output, shift = saved
    # With this shift the totals add up to 1, which makes the quotient's derivative simple.
    of_total = -(gradient * output).sum(-1, keepdims=True)

    def visit(sums: tuple[Array, ...], i: Any, j: Any, attend: Any) -> tuple[Array, ...]:
        _, pull = jax.vjp(lambda *x: attend(*x, shift=shift[i])[:2], query[i], key[j], value[j])
        changes = pull((gradient[i], of_total[i]))
        updates = zip(sums, (i, j, j), changes, strict=True)
        return tuple(x.at[at].set(x[at] + change) for x, at, change in updates)

    zeros = tuple(map(jnp.zeros_like, (query, key, value)))
    return *_over_live_tiles(spec, coordinates, dropout_keys, visit, zeros), None, None


_attend = with_gradient(_forward, _backward, static=(0,))
