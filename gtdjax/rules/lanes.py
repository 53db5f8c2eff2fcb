"""Arithmetic on vectors whose first axis is the feature.

Any further axes are lanes: runs side by side, which broadcast. One rule thus serves a single run, ``vmap``
and the engine's tiles, and what several runs share (a trajectory, a trace) is computed once.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gtdjax.rules import hints

SHORT_SUM = 16
PARTIAL_SUM = 8


def total(terms: Array) -> Array:
    """The sum over the first axis."""
    length, lanes = terms.shape[0], terms.shape[1:]
    whole, alone = length - length % PARTIAL_SUM, terms.size == length
    if length <= SHORT_SUM or (alone and length > SHORT_SUM * PARTIAL_SUM) or not hints.active():
        return jnp.sum(terms, 0)
    # The compiler vectorises short sums across the lanes, or in a single run across each other.
    partial = hints.once(jnp.sum(terms[:whole].reshape(-1, PARTIAL_SUM, *lanes), 0 if alone else 1))
    return total(partial) + jnp.sum(terms[whole:], 0)


def dot(u: Array, v: Array) -> Array:
    """uᵀv in each lane."""
    return total(u * v)


def norm(v: Array) -> Array:
    """‖v‖₂ in each lane, with derivative 0 at v = 0."""
    squared = dot(v, v)
    return jnp.where(squared == 0, 0, jnp.sqrt(jnp.where(squared == 0, 1, squared)))


def power(base: Array, exponent: Any) -> Array:
    """base^exponent for base ≥ 0 and exponent > 0. Unlike ``**``, it is vectorised."""
    return jnp.where(base == 0, 0, jnp.exp(exponent * jnp.log(jnp.where(base == 0, 1, base))))


def shrinkage(size: Array, bound: Any) -> Array:
    """min(1, bound / size), which is exactly 1 up to the bound."""
    over = size > bound
    return jnp.where(over, jnp.where(over, bound, 1) / jnp.where(over, size, 1), 1)


def with_lanes(table: Any, ndim: int) -> Array:
    """``table`` with axes of length 1 appended, up to ``ndim`` axes."""
    table = jnp.asarray(table)
    return table.reshape(table.shape + (1,) * (ndim - table.ndim))


def gather(table: Array, index: Any) -> Array:
    """table[index] for indices that are known to be in range."""
    return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def lookup(table: Any, index: Any) -> Array:
    """table[index] in each lane, for a table (S, …lanes)."""
    return lookup_row(jnp.asarray(table)[:, None], index)[0]


def lookup_row(table: Any, index: Any) -> Array:
    """table[index] in each lane, for a table (S, d, …lanes). The result is (d, …lanes)."""
    ndim = max(jnp.ndim(table), jnp.ndim(index) + 2)
    table, index = with_lanes(table, ndim), with_lanes(index, ndim - 2).astype(jnp.int32)
    if index.size == 1:
        return gather(table, index.ravel()[0])
    # Gathering whole rows would lay the lanes out apart from each other.
    within_row = jnp.arange(table[0].size, dtype=jnp.int32).reshape(table.shape[1:])
    return gather(table.ravel(), index[None] * table[0].size + within_row)


def one_hot(index: Any, length: int) -> Array:
    """Whether each position along a new first axis is ``index``."""
    index = jnp.asarray(index)
    return with_lanes(jnp.arange(length, dtype=index.dtype), index.ndim + 1) == index[None]


def unbatched(function: Callable[..., Any]) -> Callable[..., Any]:
    """``function``, which factorises a matrix, applied to one run at a time on a CPU even under ``vmap``.

    There a batched factorisation waits for the thread pool that it runs on, and two at once can deadlock.
    """
    one_by_one = jax.custom_batching.sequential_vmap(function)
    return lambda *arguments: lax.platform_dependent(*arguments, cpu=one_by_one, default=function)


def per_run(function: Callable[..., Any], depth: int, *arguments: Any, shared: Any = False) -> Any:
    """Apply a function of one run in each lane of arrays that end in ``depth`` lane axes.

    ``shared`` is a pytree prefix that marks the outputs known to be the same in all lanes.
    """
    if not depth:
        return function(*arguments)

    def inner(*one_lane: Any) -> Any:
        return per_run(function, depth - 1, *one_lane, shared=shared)

    def varies(leaf: Any) -> bool:
        return jnp.ndim(leaf) > 0 and jnp.shape(leaf)[-1] > 1

    squeezed = jax.tree.map(lambda leaf: leaf[..., 0] if jnp.ndim(leaf) and not varies(leaf) else leaf, arguments)
    if not any(map(varies, jax.tree.leaves(arguments))):
        return jax.tree.map(lambda leaf: jnp.asarray(leaf)[..., None], inner(*squeezed))
    in_axes = jax.tree.map(lambda leaf: -1 if varies(leaf) else None, arguments)
    outputs = jax.vmap(inner, in_axes, jax.tree.map(lambda same: None if same else -1, shared))(*squeezed)
    return jax.tree.map(lambda same, output: output[..., None] if same else output, shared, outputs)
