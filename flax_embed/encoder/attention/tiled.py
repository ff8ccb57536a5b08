"""Attention over long rows, a tile at a time, skipping the tiles in which nothing may attend.

Time follows the documents' lengths and the window; memory is linear in the row's length, because
the backward pass computes each tile's weights again (Dao et al. 2022).
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from flax_embed.encoder.attention.softmax import LOWEST, NO_DOCUMENT, Partial, Places, Rule


def tiled_attention(
    query: Float[Array, "rows queries heads features"],
    key: Float[Array, "rows keys heads features"],
    value: Float[Array, "rows keys heads features"],
    places: tuple[Places, Places],
    dropout_keys: PRNGKeyArray | None,
    *,
    rule: Rule,
    tile: int,
) -> Float[Array, "rows queries heads features"]:
    """Attends with a scaled `query`. It is fastest when the queries are in order of column."""

    def cut(x: Array, **padding: Any) -> Array:
        """From `(rows, tokens, ...)` to `(rows, tiles, at most tile, ...)`."""
        tiles = -(-x.shape[1] // tile)
        widths = [(0, 0), (0, -x.shape[1] % tiles), *[(0, 0)] * (x.ndim - 2)]
        return jnp.pad(x, widths, **padding).reshape(len(x), tiles, -1, *x.shape[2:])

    queries, keys = jax.tree.map(partial(cut, mode="edge"), places)
    keys = keys._replace(documents=cut(places[1].documents, constant_values=NO_DOCUMENT))
    tiles = [cut(x.astype(jnp.float32)).swapaxes(2, 3) for x in (query, key, value)]
    mixed = _attend(rule, *tiles, (queries, keys), dropout_keys).swapaxes(2, 3)
    return mixed.reshape(len(query), -1, *query.shape[2:])[:, : query.shape[1]]


def _live(rule: Rule, queries: Places, keys: Places) -> Bool[Array, "rows query_tiles key_tiles"]:
    """Marks every pair of tiles in which some query may see some key, and few others."""

    def overlap(a: Array, b: Array, least: int, reach: int = 0) -> Array:
        (a_low, a_high), (b_low, b_high) = (
            (x.min(-1, where=x >= least, initial=2**30), x.max(-1)) for x in (a, b)
        )
        return (a_low[:, :, None] <= b_high[:, None] + reach) & (
            b_low[:, None] <= a_high[:, :, None] + reach
        )

    padded = [(places.documents == 0).any(-1) for places in (queries, keys)]
    live = overlap(queries.documents, keys.documents, 1) | padded[0][..., None] & padded[1][:, None]
    if rule.window is not None:
        live &= overlap(queries.columns, keys.columns, 0, rule.window)
    return live


def _over_live_tiles(
    rule: Rule, places: tuple[Places, Places], dropout_keys: Any, visit: Any, start: Any
) -> Any:
    """Folds `visit(carry, query tile, key tile, their attention)` over the live pairs."""
    live = _live(rule, *places)
    rows, query_tiles, key_tiles = jnp.nonzero(live, size=live.size)

    def body(index: Array, carry: Any) -> Any:
        row, i, j = rows[index], query_tiles[index], key_tiles[index]
        here = Places(*(x[row, i] for x in places[0])), Places(*(x[row, j] for x in places[1]))
        key = None
        if dropout_keys is not None:
            key = jax.random.fold_in(dropout_keys[row], i * live.shape[2] + j)
        return visit(carry, (row, i), (row, j), partial(rule.partial, places=here, dropout_key=key))

    return jax.lax.fori_loop(0, live.sum(), body, start)


def _forward(
    rule: Rule, query: Array, key: Array, value: Array, places: Any, dropout_keys: Any
) -> tuple[Array, Any]:
    def visit(sums: Partial, i: Any, j: Any, attend: Any) -> Partial:
        old, new = Partial(*(x[i] for x in sums)), attend(query[i], key[j], value[j])
        shift = jnp.maximum(old.shift, new.shift)
        a, b = jnp.exp(old.shift - shift), jnp.exp(new.shift - shift)
        merged = a * old.mixed + b * new.mixed, a * old.total + b * new.total, shift
        return Partial(*(x.at[i].set(y) for x, y in zip(sums, merged, strict=True)))

    column = jnp.zeros_like(query[..., :1])
    start = Partial(jnp.zeros_like(query), column, column + LOWEST)
    mixed, total, shift = _over_live_tiles(rule, places, dropout_keys, visit, start)
    output = mixed / total
    return output, (query, key, value, places, dropout_keys, output, shift + jnp.log(total))


def _backward(rule: Rule, saved: Any, gradient: Array) -> tuple[Any, ...]:
    query, key, value, places, dropout_keys, output, shift = saved
    # With this shift the totals add up to 1, which makes the quotient's derivative simple.
    of_total = -(gradient * output).sum(-1, keepdims=True)

    def visit(sums: tuple[Array, ...], i: Any, j: Any, attend: Any) -> tuple[Array, ...]:
        _, pull = jax.vjp(lambda *x: attend(*x, shift=shift[i])[:2], query[i], key[j], value[j])
        changes = pull((gradient[i], of_total[i]))
        return tuple(
            x.at[at].set(x[at] + y) for x, at, y in zip(sums, (i, j, j), changes, strict=True)
        )

    zeros = tuple(map(jnp.zeros_like, (query, key, value)))
    return *_over_live_tiles(rule, places, dropout_keys, visit, zeros), None, None


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(
    rule: Rule, query: Array, key: Array, value: Array, places: Any, dropout_keys: Any
) -> Array:
    return _forward(rule, query, key, value, places, dropout_keys)[0]


_attend.defvjp(_forward, _backward)
