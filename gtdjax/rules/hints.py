"""Two hints by which a rule helps the compiler. Neither changes a result, and both are inert by default."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

T = TypeVar("T")

_barrier: ContextVar[Callable[[Any], Any] | None] = ContextVar("barrier", default=None)


@contextlib.contextmanager
def followed(barrier: Callable[[Any], Any] | None) -> Iterator[None]:
    """Follow the hints in what is traced here, with ``barrier`` to materialise values. None ignores them."""
    token = _barrier.set(barrier)
    try:
        yield
    finally:
        _barrier.reset(token)


def active() -> bool:
    return _barrier.get() is not None


def once(tree: T) -> T:
    """Compute these arrays once, rather than again wherever they are used."""
    barrier = _barrier.get()
    return tree if barrier is None else barrier(tree)


def only_if(needed: Array, change: Callable[[T], T], value: T) -> T:
    """``change(value)``, which may be skipped if no run needs it. It must leave the other runs as they are."""
    if not active():
        return change(value)
    shapes = jax.eval_shape(change, value)
    value = jax.tree.map(lambda leaf, wide: jnp.broadcast_to(leaf, wide.shape), value, shapes)
    # A loop that runs once or never works in place, whereas lax.cond copies the value.
    return lax.while_loop(lambda loop: loop[0], lambda loop: (False, change(loop[1])), (_anywhere(needed), value))[1]


@jax.custom_batching.custom_vmap
def _anywhere(flags: Array) -> Array:
    return jnp.any(flags)


@_anywhere.def_vmap
def _anywhere_in_batch(size: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return _anywhere(flags), False
